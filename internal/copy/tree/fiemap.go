package tree

import (
	"fmt"
	"math"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/ioctl"
)

// From linux/fs.h and linux/fiemap.h.
const (
	ioctlFiemap = 0xc020660b // _IOWR('f', 11, struct fiemap)

	fiemapSync = 0x1

	extentLast      = 0x1
	extentUnwritten = 0x800
	extentMerged    = 0x1000
	extentShared    = 0x2000
)

// fiemap is struct fiemap, with room for one batch of extents. A batch holds the file's lock, so it is short.
type fiemap struct {
	start, length              uint64
	flags, mapped, capacity, _ uint32
	extents                    [512]struct {
		logical, physical, length uint64
		_                         [2]uint64
		flags                     uint32
		_                         [3]uint32
	}
}

// read asks the kernel for a batch of a file's extents, from an offset on.
func (b *fiemap) read(fd int, offset int64, flags uint32) error {
	b.start, b.length, b.flags, b.mapped, b.capacity = uint64(offset), uint64(math.MaxInt64-offset), flags, 0, uint32(len(b.extents))
	if err := ioctl.Do(fd, ioctlFiemap, b); err != nil {
		return fmt.Errorf("read the map of extents: %w", err)
	}
	return nil
}

// These are the special values of a mapping's shift.
const (
	// unallocated marks a range that reads as zeros: a hole, or space that is only reserved.
	unallocated = math.MinInt64
	// unknown is the place of data that its address does not identify. It is not yet allocated, or lies inline, or is
	// compressed, and then the address is that of an extent of which the file may show any part.
	unknown = math.MinInt64 + 1
)

// mapping says where a range of a file lies.
type mapping struct {
	start, end int64
	shift      int64 // the address on the disk less the offset in the file, or nowhere, or unknown
}

// layout reads where a file's data lies, from its start to its end, in bounded memory.
type layout struct {
	fd      int
	pending []mapping // read from the kernel, and not yet passed
	known   int64     // the offset up to which the kernel has been asked
	batch   *fiemap
}

// at returns the mapping that begins at an offset. Offsets must not go down from call to call.
func (l *layout) at(offset int64) (mapping, error) {
	for {
		for len(l.pending) > 0 && l.pending[0].end <= offset {
			l.pending = l.pending[1:]
		}
		switch {
		case len(l.pending) > 0 && l.pending[0].start > offset:
			return mapping{offset, l.pending[0].start, unallocated}, nil
		case len(l.pending) > 0:
			return mapping{offset, l.pending[0].end, l.pending[0].shift}, nil
		case l.known > offset:
			return mapping{offset, l.known, unallocated}, nil
		}
		l.known = offset
		if err := l.readBatch(); err != nil {
			return mapping{}, err
		}
	}
}

// readAhead reads about so many mappings now, which is right only for a file that will not change.
func (l *layout) readAhead(most int) error {
	for len(l.pending) < most && l.known < math.MaxInt64 {
		if err := l.readBatch(); err != nil {
			return err
		}
	}
	return nil
}

func (l *layout) readBatch() error {
	var flags uint32
	if l.batch == nil {
		// Until it is written out, data in memory may lie over what the map shows as a hole, as reserved or as shared.
		l.batch, flags = new(fiemap), fiemapSync
	}
	b := l.batch
	if err := b.read(l.fd, l.known, flags); err != nil {
		return err
	}
	l.known = math.MaxInt64
	for _, e := range b.extents[:b.mapped] {
		m := mapping{start: int64(e.logical), end: int64(e.logical + e.length), shift: unknown}
		switch e.flags &^ (extentLast | extentMerged | extentShared) {
		case 0:
			m.shift = int64(e.physical - e.logical)
		case extentUnwritten:
			m.shift = unallocated
		}
		// An inline extent ends within a block, and is given again when the rest of that block is asked for.
		if m.end > int64(b.start) {
			l.pending, l.known = append(l.pending, m), m.end
		}
	}
	return nil
}
