package blocks

import (
	"bufio"
	"context"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/loop"
)

// Image is anything whose blocks can be read, by several readers at once.
type Image interface {
	// Size returns its length in bytes.
	Size() int64
	// ReadBlocks fills a buffer of whole blocks from one block on. The buffer must be aligned to a block in memory.
	ReadBlocks(first int64, into []byte) error
	// Data gives visit, in order, the parts of a run that may hold anything but zeros.
	Data(ctx context.Context, within Run, visit func(Run) error) error
	Close() error
}

// DataOf returns the blocks of an image that may hold anything but zeros.
func DataOf(ctx context.Context, image Image) (*Set, error) {
	data := new(Set)
	err := image.Data(ctx, Covering(0, image.Size()), func(r Run) error {
		data.Add(r)
		return nil
	})
	return data, err
}

// InHoles returns how many bytes of a set of blocks lie in an image's holes.
func InHoles(ctx context.Context, image Image, set *Set) (int64, error) {
	// To find where data ends can take a walk of all extents, so that is done once, and not for each run.
	var span Run
	for r := range set.Runs() {
		if span.Count == 0 {
			span.First = r.First
		}
		span.Count = r.End() - span.First
	}
	rest := set.Clone()
	err := image.Data(ctx, span, func(data Run) error {
		rest.Remove(data)
		return nil
	})
	return rest.Bytes(), err
}

// Empty is an image without data.
type Empty struct{}

func (Empty) Size() int64                                      { return 0 }
func (Empty) Data(context.Context, Run, func(Run) error) error { return nil }
func (Empty) Close() error                                     { return nil }

func (Empty) ReadBlocks(_ int64, into []byte) error {
	clear(into)
	return nil
}

// File is an Image in a plain file, which may be growing.
type File struct {
	file *os.File
	fd   int
	// isDirect says that it is read past the page cache.
	isDirect bool
}

// FileOf returns the image in a file that is open.
func FileOf(file *os.File) *File { return &File{file: file, fd: int(file.Fd())} }

// Open opens an image file. It is read past the page cache if its loop device writes that way, so that reading it does
// not push out the data of workloads.
func Open(path string) (*File, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	f := FileOf(file)
	if loop.SuitsDirectIO(file) {
		_, err := unix.FcntlInt(uintptr(f.fd), unix.F_SETFL, unix.O_DIRECT) // If this fails, the reads are merely cached.
		f.isDirect = err == nil
	}
	return f, nil
}

// Size returns the file's length as it is now, or 0 if its disk has failed.
func (f *File) Size() int64 {
	var st unix.Stat_t
	_ = unix.Fstat(f.fd, &st) // A read then fails too.
	return st.Size
}

func (f *File) ReadBlocks(first int64, into []byte) error {
	for offset := first * Size; len(into) > 0; {
		n, err := unix.Pread(f.fd, into, offset)
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case err != nil:
			return &os.PathError{Op: "read", Path: f.file.Name(), Err: err}
		case n == 0 || n%Size != 0: // That is the end of the file.
			clear(into[n:])
			return nil
		}
		into, offset = into[n:], offset+int64(n)
	}
	return nil
}

func (f *File) Data(ctx context.Context, within Run, visit func(Run) error) error {
	done := within.First
	return tree.DataRanges(ctx, f.file, within.First*Size, within.End()*Size, func(offset, length int64) error {
		r := Covering(offset, length)
		first := max(r.First, done) // On a filesystem with small blocks, two ranges can meet in one of ours.
		if done = r.End(); first == done {
			return nil
		}
		return visit(Run{first, done - first})
	})
}

func (f *File) Close() error { return f.file.Close() }

// Sparse returns an image as the package tree copies and packs it.
func Sparse(image Image) tree.Sparse {
	size := image.Size()
	return tree.Sparse{
		Size: size,
		Data: func(ctx context.Context, visit func(offset, length int64)) error {
			return image.Data(ctx, Covering(0, size), func(r Run) error {
				visit(r.First*Size, min(r.End()*Size, size)-r.First*Size)
				return nil
			})
		},
		Read: func(offset int64, into []byte) error { return ReadAt(image, offset, into) },
	}
}

// NewReader returns an image's bytes as a stream.
func NewReader(image Image) io.Reader {
	return bufio.NewReaderSize(io.NewSectionReader(readerAt{image}, 0, image.Size()), len(buffer{}))
}

type readerAt struct{ Image }

func (r readerAt) ReadAt(into []byte, offset int64) (int, error) {
	if err := ReadAt(r.Image, offset, into); err != nil {
		return 0, err
	}
	return len(into), nil
}

// ReadAt fills any buffer from any offset of an image.
func ReadAt(image Image, offset int64, into []byte) error {
	whole := buffers.Get().(*buffer)
	defer buffers.Put(whole)
	for len(into) > 0 {
		r := Covering(offset, int64(len(into)))
		part := whole[:min(r.Count, bufferBlocks)*Size]
		if err := image.ReadBlocks(r.First, part); err != nil {
			return err
		}
		n := copy(into, part[offset%Size:])
		into, offset = into[n:], offset+int64(n)
	}
	return nil
}
