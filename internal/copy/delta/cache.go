package delta

import (
	"os"

	"golang.org/x/sys/unix"
)

// dropDistance is far enough behind a writer for its data to have reached the disk.
const dropDistance = 16 << 20

// advise gives the kernel a hint, on which only speed depends.
func advise(file *os.File, offset, length int64, advice int) {
	_ = unix.Fadvise(int(file.Fd()), offset, length, advice)
}

// cacheDropper evicts from the page cache the part of a file that has already been read. Nothing reads a
// moment twice, and a first copy would otherwise push out the workloads' own data.
type cacheDropper struct {
	dropped int64 // the offset up to which that has been done
	passed  int   // the bytes that have been read since
	last    int64 // where the pass was then
}

// pass notes that so many bytes have been read, up to an offset.
func (t *cacheDropper) pass(file *os.File, bytes int, offset int64) {
	if t.passed += bytes; t.passed < dropDistance {
		return
	}
	if t.last > t.dropped {
		advise(file, t.dropped, t.last-t.dropped, unix.FADV_DONTNEED)
	}
	*t = cacheDropper{dropped: t.last, last: offset}
}
