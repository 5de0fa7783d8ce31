package delta

import (
	"bytes"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
)

// content applies the records of one regular file, and returns the record that follows them.
func (r *receiver) content(file *os.File) (record, error) {
	first, err := r.next()
	if err != nil {
		return record{}, err
	}
	if first.kind != resize && first.kind != rewrite || first.number < 0 {
		return record{}, unexpected(first)
	}
	info, err := file.Stat()
	if err != nil {
		return record{}, err
	}
	p := patch{receiver: r, file: file, size: first.number, oldSize: info.Size(), compares: first.kind == rewrite}
	if p.compares && p.oldSize > 0 {
		// What an earlier attempt failed to write out may still be in memory, and would pass for being on the disk.
		advise(file, 0, 0, unix.FADV_DONTNEED)
	}
	if p.size < p.oldSize && r.options.Touched != nil {
		r.options.Touched(p.size, p.oldSize-p.size)
	}
	if p.size != p.oldSize {
		if err := file.Truncate(p.size); err != nil {
			return record{}, err
		}
	}
	r.out = blocks.NewOutput(r.ctx, file, r.editor)
	for {
		next, err := r.next()
		switch {
		case err != nil:
		case next.kind == data:
			err = p.data(next.number, next.payload)
		case next.kind == zeros && len(next.payload) == 8:
			err = p.zeros(next.number, int64(order.Uint64(next.payload)))
		default:
			return next, r.out.Flush()
		}
		if err != nil {
			return record{}, err
		}
	}
}

// patch changes one regular file, from its start to its end.
type patch struct {
	*receiver
	file          *os.File
	size, oldSize int64
	// compares says that the file may have the data already, in blocks that it shares with an older moment.
	compares bool

	done         int64 // the end of the last range
	cacheDropper cacheDropper
}

func (p *patch) advance(offset, length int64) error {
	if offset < p.done || length <= 0 || length > p.size-offset {
		return damaged("%d bytes at offset %d are out of order, or outside a file of %d", length, offset, p.size)
	}
	p.done = offset + length
	if p.options.Touched != nil {
		p.options.Touched(offset, length)
	}
	return nil
}

func (p *patch) zeros(offset, length int64) error {
	if err := p.advance(offset, length); err != nil || offset >= p.oldSize {
		return err
	}
	return p.editor.Zero(p.ctx, p.file, offset, length)
}

func (p *patch) data(offset int64, is []byte) error {
	if err := p.advance(offset, int64(len(is))); err != nil {
		return err
	}
	if !p.compares || !p.hasData(offset, p.done) {
		return p.write(offset, is)
	}
	p.cacheDropper.pass(p.file, len(is), offset)
	was := buffers.Get().(*buffer)
	defer buffers.Put(was)
	if err := readAt(p.file, was[:len(is)], offset); err != nil {
		return err
	}
	return inRuns(len(is), func(start, stop int) bool {
		return bytes.Equal(is[start:stop], was[start:stop])
	}, func(equal bool, start, stop int) error {
		if equal {
			return nil
		}
		return p.write(offset+int64(start), is[start:stop])
	})
}

// hasData saves reading holes, of which a resumed first copy mostly consists.
func (p *patch) hasData(start, stop int64) bool {
	if start >= p.oldSize {
		return false
	}
	found, err := p.file.Seek(start, unix.SEEK_DATA)
	return !errors.Is(err, unix.ENXIO) && found < stop
}

func (p *patch) write(offset int64, data []byte) error {
	_, err := p.out.WriteAt(data, offset)
	return err
}
