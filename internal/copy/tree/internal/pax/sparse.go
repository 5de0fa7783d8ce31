package pax

import (
	"bytes"
	"fmt"
	"strconv"
	"strings"
)

const errSparseMap = FormatError("a sparse file has a damaged map")

// formatSparseMap renders GNU's format 1.0: a count, then offsets and lengths, one number a line.
func formatSparseMap(h *Header) []byte {
	text := fmt.Appendf(nil, "%d\n", len(h.Extents)+1)
	for _, e := range h.Extents {
		text = fmt.Appendf(text, "%d\n%d\n", e.Offset, e.Length)
	}
	// GNU tar takes the file's size from a last, empty extent.
	text = fmt.Appendf(text, "%d\n0\n", h.Size)
	return append(text, make([]byte, padding(int64(len(text))))...)
}

// addExtent appends to the map of a header whose Size is known.
func (h *Header) addExtent(offset, length int64) error {
	var end int64
	if n := len(h.Extents); n > 0 {
		end = h.Extents[n-1].End()
	}
	if offset < end || length < 0 || offset > h.Size || length > h.Size-offset {
		return errSparseMap
	}
	if len(h.Extents) > MaxExtents {
		return FormatError("a sparse file has too many holes")
	}
	h.Extents = append(h.Extents, Extent{offset, length})
	return nil
}

// readSparseMap reads format 1.0 from the start of an entry's data.
func (r *Reader) readSparseMap(h *Header) error {
	var text []byte
	next := func() (int64, error) {
		for bytes.IndexByte(text, '\n') < 0 {
			var b block
			if len(text) > blockSize || r.unread < blockSize {
				return 0, errSparseMap
			}
			if err := r.ReadData(b[:]); err != nil {
				return 0, err
			}
			text = append(text, b[:]...)
		}
		var line []byte
		line, text, _ = bytes.Cut(text, []byte("\n"))
		n, err := strconv.ParseUint(string(line), 10, 63)
		if err != nil {
			return 0, errSparseMap
		}
		return int64(n), nil
	}
	count, err := next()
	for ; err == nil && count > 0; count-- {
		var offset, length int64
		if offset, err = next(); err != nil {
			break
		}
		if length, err = next(); err != nil {
			break
		}
		err = h.addExtent(offset, length)
	}
	return err
}

// parseSparseList reads formats 0.0 and 0.1, whose maps are in the extended header.
func parseSparseList(h *Header, list string) error {
	for list != "" {
		var first, second string
		first, list, _ = strings.Cut(list, ",")
		second, list, _ = strings.Cut(list, ",")
		offset, err1 := strconv.ParseInt(first, 10, 64)
		length, err2 := strconv.ParseInt(second, 10, 64)
		if err1 != nil || err2 != nil {
			return errSparseMap
		}
		if err := h.addExtent(offset, length); err != nil {
			return err
		}
	}
	return nil
}

// readOldSparseMap reads the map of GNU's own format, which starts in the header and goes on in more blocks.
func (r *Reader) readOldSparseMap(h *Header, b block) error {
	const numberSize = 12
	var ok bool
	if h.Size, ok = b.number(field{483, numberSize}); !ok || h.Size < 0 {
		return errSparseMap
	}
	for at, end := 386, 482; ; at, end = 0, 504 {
		if at == 0 && b[0] == 0 {
			return errSparseMap
		}
		for ; at < end && b[at] != 0; at += 2 * numberSize {
			offset, ok1 := b.number(field{at, numberSize})
			length, ok2 := b.number(field{at + numberSize, numberSize})
			if !ok1 || !ok2 {
				return errSparseMap
			}
			if err := h.addExtent(offset, length); err != nil {
				return err
			}
		}
		if more := b[end] != 0; !more {
			return nil
		}
		if err := r.read(b[:]); err != nil {
			return err
		}
	}
}
