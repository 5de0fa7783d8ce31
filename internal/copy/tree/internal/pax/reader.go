package pax

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	errCutOff = FormatError("it is cut off")
	errHeader = FormatError("it is damaged, or not an uncompressed tar archive")
	errNumber = FormatError("a header has an impossible number")

	// maxPreambles bounds the extended headers and long names before one entry.
	maxPreambles = 16
	// maxTrailer bounds the zeros with which tar fills its last record.
	maxTrailer = 16 << 20
)

// Reader reads an archive.
type Reader struct {
	in     *bufio.Reader
	unread int64 // data bytes of the current entry
	offset int64
	global extended // of the latest global header
}

// NewReader starts to read an archive.
func NewReader(r io.Reader) *Reader { return &Reader{in: bufio.NewReaderSize(r, 64<<10)} }

// Next returns the next entry, whose data must then be read. After the last one it returns nil, but only
// if the end marker is there and the stream ends well.
func (r *Reader) Next() (*Header, error) {
	if r.unread != 0 {
		return nil, errors.New("an entry's data was left unread")
	}
	var extra extended
	for preambles := range maxPreambles {
		var b block
		if err := r.read(b[:padding(r.offset)]); err != nil {
			return nil, err
		}
		if err := r.read(b[:]); err != nil {
			return nil, err
		}
		if b == (block{}) && (preambles == 0 || extra.empty()) {
			return nil, r.finish()
		}
		if sum, ok := b.number(checksumField); !ok || sum != b.checksum() {
			return nil, errHeader
		}
		if !strings.ContainsRune("xgLKV", rune(b[typeOffset])) {
			return r.entry(&b, &extra)
		}
		if err := r.preamble(&b, &extra); err != nil {
			return nil, err
		}
	}
	return nil, errHeader
}

// preamble reads what precedes an entry. Volume labels are passed over.
func (r *Reader) preamble(b *block, extra *extended) error {
	size, ok := b.number(sizeField)
	if !ok || size < 0 || size > maxRecords-extra.bytes {
		return FormatError("an extended header is too large")
	}
	text := make([]byte, size)
	if err := r.read(text); err != nil {
		return err
	}
	switch b[typeOffset] {
	case 'x':
		extra.bytes += size
		return extra.parse(string(text))
	case 'g':
		r.global = extended{}
		return r.global.parse(string(text))
	case 'L':
		extra.set("path", unix.ByteSliceToString(text))
	case 'K':
		extra.set("linkpath", unix.ByteSliceToString(text))
	}
	return nil
}

func (r *Reader) entry(b *block, extra *extended) (*Header, error) {
	for _, key := range []string{"uid", "gid", "mtime", "atime"} {
		if _, own := extra.values[key]; !own && r.global.values[key] != "" {
			extra.set(key, r.global.values[key])
		}
	}
	entryType := b[typeOffset]
	kind, known := kindOfType[entryType]
	if !known {
		return nil, FormatError(fmt.Sprintf("an entry has the unknown type %q", entryType))
	}
	name := unix.ByteSliceToString(b.at(nameField))
	if prefix := unix.ByteSliceToString(b.at(prefixField)); prefix != "" && string(b.at(magicField)) == ustarMagic {
		name = prefix + "/" + name
	}
	h := &Header{
		Name:   extra.text("GNU.sparse.name", extra.text("path", name)),
		Link:   extra.text("linkpath", unix.ByteSliceToString(b.at(linkField))),
		Kind:   kind,
		Mode:   uint32(extra.number("", b, modeField, math.MaxUint32)) & 0o7777,
		UID:    uint32(extra.number("uid", b, uidField, math.MaxUint32-1)),
		GID:    uint32(extra.number("gid", b, gidField, math.MaxUint32-1)),
		Xattrs: extra.xattrs,
	}
	h.Modified, h.Accessed = extra.times(b)
	stored := extra.number("size", b, sizeField, math.MaxInt64)
	switch {
	case kind == unix.S_IFBLK || kind == unix.S_IFCHR:
		h.Major = uint32(extra.number("", b, majorField, 1<<12-1))
		h.Minor = uint32(extra.number("", b, minorField, 1<<20-1))
	case kind == unix.S_IFIFO && extra.text("comment", "") == socketComment:
		h.Kind = unix.S_IFSOCK
	case kind == unix.S_IFREG && stored == 0 && strings.HasSuffix(h.Name, "/"):
		h.Kind = unix.S_IFDIR
	case kind == unix.S_IFLNK && (h.Link == "" || strings.ContainsRune(h.Link, 0)):
		return nil, FormatError("a symbolic link has an impossible target")
	}
	if extra.err != nil {
		return nil, extra.err
	}
	if err := extra.addACLs(h); err != nil {
		return nil, err
	}
	if entryType == 'D' { // An incremental archive lists the directory's names here.
		if _, err := io.CopyN(io.Discard, r.in, min(stored, math.MaxInt32)); err != nil {
			return nil, readError(err)
		}
		r.offset += stored
	}
	if h.Kind != unix.S_IFREG {
		return h, nil
	}
	r.unread = stored
	return h, r.readExtents(h, b, extra)
}

func (r *Reader) readExtents(h *Header, b *block, extra *extended) error {
	var err error
	switch major := extra.text("GNU.sparse.major", "0"); {
	case b[typeOffset] == 'S':
		err = r.readOldSparseMap(h, *b)
	case major == "1":
		h.Size = extra.number("GNU.sparse.realsize", b, sizeField, math.MaxInt64)
		err = r.readSparseMap(h)
	case major != "0":
		err = errSparseMap
	case extra.text("GNU.sparse.size", "") != "":
		h.Size = extra.number("GNU.sparse.size", b, sizeField, math.MaxInt64)
		err = parseSparseList(h, extra.text("GNU.sparse.map", string(extra.sparseList)))
	default:
		h.Size = r.unread
		err = h.addExtent(0, h.Size)
	}
	if err != nil {
		return err
	}
	if extra.err != nil || h.DataBytes() != r.unread {
		return errSparseMap
	}
	h.Extents = slices.DeleteFunc(h.Extents, func(e Extent) bool { return e.Length == 0 })
	return nil
}

// ReadData fills data from the current entry.
func (r *Reader) ReadData(data []byte) error {
	r.unread -= int64(len(data))
	return r.read(data)
}

func (r *Reader) read(data []byte) error {
	r.offset += int64(len(data))
	_, err := io.ReadFull(r.in, data)
	return readError(err)
}

func readError(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return errCutOff
	default:
		return fmt.Errorf("read the archive: %w", err)
	}
}

// finish reads on to the end of the stream, where a transport reports a checksum that did not match.
func (r *Reader) finish() error {
	for count := range maxTrailer {
		c, err := r.in.ReadByte()
		if err == io.EOF && count >= blockSize { // A wrapped EOF is a failure of the transport.
			return nil
		}
		if err != nil {
			return readError(err)
		}
		if c != 0 {
			break
		}
	}
	return FormatError("it goes on after its end marker")
}

// number reads a field in octal, or in GNU's base 256.
func (b *block) number(f field) (n int64, ok bool) {
	raw := b.at(f)
	if raw[0]&0x80 == 0 {
		text := strings.Trim(string(raw), " \x00")
		u, err := strconv.ParseUint(text, 8, 63)
		return int64(u), err == nil || text == ""
	}
	n = int64(int8(raw[0]<<1) >> 1)
	for _, c := range raw[1:] {
		if n<<8>>8 != n {
			return 0, false
		}
		n = n<<8 | int64(c)
	}
	return n, true
}
