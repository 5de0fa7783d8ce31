package pax

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"path"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// Writer writes an archive.
type Writer struct {
	out     *bufio.Writer
	owed    int64 // data bytes of the current entry
	written int64
}

// NewWriter starts an archive.
func NewWriter(w io.Writer) *Writer { return &Writer{out: bufio.NewWriterSize(w, 64<<10)} }

// WriteHeader starts an entry. The data of its extents must follow.
func (w *Writer) WriteHeader(h *Header) error {
	if err := w.align(); err != nil {
		return err
	}
	var b block
	var extra records
	name, data := h.Name, h.DataBytes()
	var sparseMap []byte
	switch {
	case h.Kind == unix.S_IFDIR:
		name += "/"
	case h.Kind == unix.S_IFSOCK:
		extra.add("comment", socketComment)
	case data < h.Size:
		extra.add("GNU.sparse.major", "1")
		extra.add("GNU.sparse.minor", "0")
		extra.add("GNU.sparse.name", name)
		extra.add("GNU.sparse.realsize", strconv.FormatInt(h.Size, 10))
		// A tar that knows no sparse files extracts the raw entry, which must not pass for the file.
		name = "GNUSparseFile.0/" + path.Base(name)
		name = name[:min(len(name), nameField.length)]
		sparseMap = formatSparseMap(h)
	}
	extra.text(&b, nameField, "path", name)
	extra.text(&b, linkField, "linkpath", h.Link)
	extra.number(&b, uidField, "uid", int64(h.UID))
	extra.number(&b, gidField, "gid", int64(h.GID))
	extra.number(&b, sizeField, "size", int64(len(sparseMap))+data)
	if !b.setNumber(mtimeField, h.Modified.Unix()) || h.Modified.Nanosecond() != 0 {
		extra.add("mtime", formatTime(h.Modified))
	}
	if !h.Accessed.IsZero() {
		extra.add("atime", formatTime(h.Accessed))
	}
	for _, x := range h.Xattrs {
		extra.add(xattrPrefix+escapeKey.Replace(x.Name), x.Value)
	}
	b.setNumber(modeField, int64(h.Mode))
	b.setNumber(majorField, int64(h.Major))
	b.setNumber(minorField, int64(h.Minor))

	if err := w.writeRecords(extra); err != nil {
		return err
	}
	w.owed = data
	return w.write(b.seal(typeOfKind[h.Kind]), sparseMap)
}

func (w *Writer) writeRecords(extra records) error {
	if len(extra) == 0 {
		return nil
	}
	if len(extra) > maxRecords {
		return fmt.Errorf("its name and extended attributes exceed %d bytes", maxRecords)
	}
	var b block
	copy(b.at(nameField), "PaxHeader")
	for _, f := range []field{modeField, uidField, gidField, mtimeField} {
		b.setNumber(f, 0)
	}
	b.setNumber(sizeField, int64(len(extra)))
	if err := w.write(b.seal('x'), extra); err != nil {
		return err
	}
	return w.align()
}

// WriteData continues the current entry.
func (w *Writer) WriteData(data []byte) error {
	w.owed -= int64(len(data))
	return w.write(data)
}

// Finish writes the end marker, by which a reader knows that the archive is whole.
func (w *Writer) Finish() error {
	if err := w.align(); err != nil {
		return err
	}
	if err := w.write(make([]byte, 2*blockSize)); err != nil {
		return err
	}
	return w.out.Flush()
}

func (w *Writer) align() error {
	if w.owed != 0 {
		return errors.New("an entry's data does not match its header")
	}
	var blank block
	return w.write(blank[:padding(w.written)])
}

func (w *Writer) write(pieces ...[]byte) error {
	for _, piece := range pieces {
		w.written += int64(len(piece))
		if _, err := w.out.Write(piece); err != nil {
			return fmt.Errorf("write the archive: %w", err)
		}
	}
	return nil
}

// setNumber writes a number if it fits, and else zero.
func (b *block) setNumber(f field, n int64) (fits bool) {
	digits := b.at(f)[:f.length-1]
	if fits = n >= 0 && n < 1<<(3*len(digits)); !fits {
		n = 0
	}
	for i := len(digits) - 1; i >= 0; i, n = i-1, n>>3 {
		digits[i] = '0' + byte(n&7)
	}
	return fits
}

func (b *block) seal(entryType byte) []byte {
	b[typeOffset] = entryType
	copy(b.at(magicField), ustarMagic)
	b.setNumber(checksumField, b.checksum())
	return b[:]
}

// records is the content of an extended header.
type records []byte

func (r *records) add(key, value string) {
	// The length counts its own digits.
	rest := len(key) + len(value) + len(" =\n")
	length := rest + len(strconv.Itoa(rest+len(strconv.Itoa(rest))))
	*r = fmt.Appendf(*r, "%d %s=%s\n", length, key, value)
}

func (r *records) text(b *block, f field, key, value string) {
	if copy(b.at(f), value) < len(value) {
		r.add(key, value)
	}
}

func (r *records) number(b *block, f field, key string, n int64) {
	if !b.setNumber(f, n) {
		r.add(key, strconv.FormatInt(n, 10))
	}
}

func formatTime(t time.Time) string {
	seconds, nanos := t.Unix(), t.Nanosecond()
	if seconds < 0 && nanos > 0 {
		return fmt.Sprintf("-%d.%09d", -(seconds + 1), 1e9-nanos)
	}
	return fmt.Sprintf("%d.%09d", seconds, nanos)
}
