package blocks

import (
	"context"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/aio"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/loop"
)

const (
	// heldWrites is how many scattered writes go to the disk together. A workload's requests queue behind them.
	heldWrites = aio.MostRequests
	// growthStep is how far ahead of the writes a growing file's length is kept.
	growthStep = 64 << 20
	// dropBehind is how many bytes go through the page cache before those on the disk are dropped from it.
	dropBehind = 64 << 20
	// temporaryBytes is how much of a temporary file stays there. Any sync of the disk would write out more all at once.
	temporaryBytes = 32 << 20
)

// Output is a writer that puts each block at its own place in a file or a device. It holds writes back until Flush.
//
// Once there are many, they go past the page cache. Filling that would cost more than the copy itself, would push out the
// data of workloads, and would have their syncs queue behind all of it at once.
type Output struct {
	// Limit, if set, returns the offset from which nothing is written.
	Limit func() int64
	// IsTemporary leaves the first data in the page cache, for a file that is removed before it has to be durable.
	IsTemporary bool

	ctx    context.Context
	file   *os.File
	editor tree.Editor

	buffer *buffer
	used   int
	held   []aio.Request // they lie in the buffer one after the other
	// isBulk says that the buffer has been full, and isDirect that the file suits direct I/O too.
	isBulk, isDirect bool
	cached           int64 // how many bytes have gone into the page cache
	// A growing file has length, and is cut to end by Flush.
	isGrowing   bool
	length, end int64
}

// NewOutput returns a writer to a file, which an editor keeps above its disk's floor.
func NewOutput(ctx context.Context, file *os.File, editor tree.Editor) *Output {
	return &Output{ctx: ctx, file: file, editor: editor}
}

// NewGrowingOutput is NewOutput for a file that is written past its end. For a write there, XFS would set aside up to as
// much room again as the file has, and a disk with enough room would seem full. floor may be nil.
func NewGrowingOutput(ctx context.Context, file *os.File, floor *tree.Floor) *Output {
	o := NewOutput(ctx, file, tree.NewEditor(file, floor))
	o.isGrowing = true
	return o
}

func (o *Output) Write(first int64, data []byte) error {
	if o.Limit != nil {
		data = data[:max(min(int64(len(data)), o.Limit()-first*Size), 0)]
	}
	_, err := o.WriteAt(data, first*Size)
	return err
}

// WriteAt implements io.WriterAt.
func (o *Output) WriteAt(data []byte, offset int64) (int, error) {
	if err := o.settle(offset, offset+int64(len(data))); err != nil {
		return 0, err
	}
	for rest := data; len(rest) > 0; {
		n := o.hold(rest, offset)
		if rest, offset = rest[n:], offset+int64(n); n > 0 {
			continue
		}
		if !o.isBulk {
			o.isBulk, o.isDirect = true, loop.SuitsDirectIO(o.file)
		}
		if err := o.writeHeld(); err != nil {
			return 0, err
		}
	}
	return len(data), nil
}

// hold takes as much of a write into the buffer as fits.
func (o *Output) hold(data []byte, offset int64) int {
	if o.buffer == nil {
		o.buffer = buffers.Get().(*buffer)
	}
	if last := len(o.held) - 1; last < 0 || endOf(o.held[last]) != offset {
		start := (o.used + Size - 1) / Size * Size
		if len(o.held) == heldWrites || start == len(o.buffer) {
			return 0
		}
		o.used, o.held = start, append(o.held, aio.Request{Offset: offset, Data: o.buffer[start:start]})
	}
	n, last := copy(o.buffer[o.used:], data), &o.held[len(o.held)-1]
	o.used, last.Data = o.used+n, last.Data[:len(last.Data)+n]
	return n
}

func endOf(r aio.Request) int64 { return r.Offset + int64(len(r.Data)) }

// settle writes what is held if a range meets it, since requests that go together may end in any order.
func (o *Output) settle(start, end int64) error {
	if slices.ContainsFunc(o.held, func(r aio.Request) bool { return r.Offset < end && start < endOf(r) }) {
		return o.writeHeld()
	}
	return nil
}

// writeHeld keeps what is held if it fails, so that a later Flush cannot succeed without it.
func (o *Output) writeHeld() error {
	if len(o.held) == 0 {
		return nil
	}
	if err := o.grow(); err != nil {
		return err
	}
	rest := o.held
	if o.isDirect && (!o.IsTemporary || o.cached >= temporaryBytes) {
		err := o.editor.Allow(int64(o.used), func() error {
			rest = aio.Write(o.file, rest)
			return nil
		})
		if err != nil {
			return err
		}
	}
	before := o.cached
	for _, r := range rest {
		if err := o.editor.Write(o.file, r.Offset, r.Data); err != nil {
			return err
		}
		o.cached += int64(len(r.Data))
	}
	// These only start work, and leave any error for the sync to report.
	switch {
	case o.IsTemporary || !o.isBulk || len(rest) == 0:
	case before/dropBehind != o.cached/dropBehind:
		_ = unix.Fadvise(int(o.file.Fd()), 0, 0, unix.FADV_DONTNEED)
	default:
		_ = unix.SyncFileRange(int(o.file.Fd()), 0, 0, unix.SYNC_FILE_RANGE_WRITE)
	}
	o.held, o.used = o.held[:0], 0
	return nil
}

// grow makes a growing file long enough for what is held.
func (o *Output) grow() (err error) {
	if !o.isGrowing {
		return nil
	}
	if o.length == 0 {
		if o.end, err = o.file.Seek(0, io.SeekEnd); err != nil {
			return err
		}
		o.length = o.end
	}
	for _, r := range o.held {
		o.end = max(o.end, endOf(r))
	}
	if o.end <= o.length {
		return nil
	}
	o.length = o.end + growthStep
	return o.file.Truncate(o.length)
}

// Zero leaves room that the file has reserved, but never written, as it is.
func (o *Output) Zero(r Run) error {
	if err := o.settle(r.First*Size, r.End()*Size); err != nil {
		return err
	}
	return o.editor.Erase(o.ctx, o.file, r.First*Size, r.End()*Size)
}

// Flush gives the file all that has been written, and a growing one its true length. It does not sync the file.
func (o *Output) Flush() error {
	if err := o.writeHeld(); err != nil {
		return err
	}
	if o.buffer != nil {
		buffers.Put(o.buffer)
		o.buffer = nil
	}
	if o.length == o.end {
		return nil
	}
	o.length = o.end
	return o.file.Truncate(o.end)
}
