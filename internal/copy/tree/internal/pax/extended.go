package pax

import (
	"strconv"
	"strings"
	"time"
)

// extended is what extended headers and long names say about the entry that follows them.
type extended struct {
	values     map[string]string
	xattrs     []Xattr
	sparseList []byte
	bytes      int64
	// err is set when a value that was asked for is unusable.
	err error
}

func (x *extended) empty() bool { return x.bytes == 0 && len(x.values) == 0 }

func (x *extended) set(key, value string) {
	if x.values == nil {
		x.values = map[string]string{}
	}
	x.values[key] = value
}

// parse reads records of the form "length key=value\n".
func (x *extended) parse(text string) error {
	const damaged = FormatError("an extended header is damaged")
	for text != "" {
		digits, _, _ := strings.Cut(text, " ")
		length, err := strconv.Atoi(digits)
		if err != nil || length < len(digits)+2 || length > len(text) || text[length-1] != '\n' {
			return damaged
		}
		key, value, ok := strings.Cut(text[len(digits)+1:length-1], "=")
		if !ok || key == "" || strings.ContainsRune(key, 0) {
			return damaged
		}
		text = text[length:]
		if name, ok := strings.CutPrefix(key, xattrPrefix); ok {
			x.xattrs = append(x.xattrs, Xattr{strings.Clone(unescapeKey.Replace(name)), strings.Clone(value)})
		} else if key == "GNU.sparse.offset" || key == "GNU.sparse.numbytes" {
			x.sparseList = append(append(x.sparseList, value...), ',')
		} else {
			x.set(key, value)
		}
	}
	return nil
}

func (x *extended) text(key, otherwise string) string {
	if value := x.values[key]; value != "" {
		return value
	}
	return otherwise
}

// number reads a record, or without one the field that it stands in for.
func (x *extended) number(key string, b *block, f field, limit int64) int64 {
	n, ok := b.number(f)
	if text := x.values[key]; text != "" {
		var err error
		n, err = strconv.ParseInt(text, 10, 64)
		ok = err == nil
	}
	if !ok || n < 0 || n > limit {
		x.err = errNumber
		return 0
	}
	return n
}

func (x *extended) times(b *block) (modified, accessed time.Time) {
	seconds, ok := b.number(mtimeField)
	if !ok {
		x.err = errNumber
	}
	return x.time("mtime", time.Unix(seconds, 0)), x.time("atime", time.Time{})
}

func (x *extended) time(key string, otherwise time.Time) time.Time {
	text := x.values[key]
	if text == "" {
		return otherwise
	}
	whole, fraction, _ := strings.Cut(text, ".")
	seconds, err1 := strconv.ParseInt(whole, 10, 64)
	nanos, err2 := strconv.ParseUint((fraction + "000000000")[:9], 10, 32)
	if err1 != nil || err2 != nil {
		x.err = errNumber
	}
	if text[0] == '-' {
		return time.Unix(seconds, -int64(nanos))
	}
	return time.Unix(seconds, int64(nanos))
}
