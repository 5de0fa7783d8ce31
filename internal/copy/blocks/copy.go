package blocks

import (
	"bytes"
	"context"
	"sync"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/aio"
)

// Writer is given blocks. A later call for a block replaces an earlier one.
type Writer interface {
	// Write takes whole blocks, none of which is all zeros. The data is valid only during the call.
	Write(first int64, data []byte) error
	Zero(r Run) error
}

// Pace says how much of a disk a copy may take.
type Pace struct {
	// Readers is how many reads may be under way at one time.
	Readers int
	// Rest is for how many times its working time the copy pauses.
	Rest float64
	// Together gives the disk the scattered reads of each reader at once.
	Together bool
}

// The paces: for changed blocks, for long work that a protection waits for, and for a routine check.
var (
	Fast   = Pace{Readers: 16, Together: true}
	Gentle = Pace{Readers: 2}
	Slow   = Pace{Readers: 1, Rest: 4}
)

const (
	bufferBlocks = 128
	// batchReads bounds the reads that one reader makes in a row, so that a few scattered blocks keep all readers busy.
	batchReads = aio.MostRequests
	// directReaders bounds the batches that are on their way to a disk that is read directly, which together have no more
	// than batchReads reads. A workload's requests queue behind them.
	directReaders = 4
	// longestGap is how many unwanted blocks are read, to spare a second request.
	longestGap = 4
)

// holesFrom is the length from which a run is searched for holes before it is read. The search can take a walk of all
// later extents. Tests lower it, to get by with small images.
var holesFrom int64 = 8192

// A buffer is large enough for Go to align it to a page, which reads past the page cache need.
type buffer [bufferBlocks * Size]byte

var (
	buffers = sync.Pool{New: func() any { return new(buffer) }}
	zeros   [Size]byte
)

// batch is what one reader reads into one buffer.
type batch struct {
	reads  []Run // they lie in the buffer one after the other
	used   int64 // blocks of the buffer
	pieces []piece
	buffer *buffer
	result chan error
}

// piece is a wanted run, and the block of the buffer at which it lies, or else a hole.
type piece struct {
	Run
	at     int64
	isHole bool
}

// Copy gives a writer a set of an image's blocks, in order and from the calling goroutine. It returns the block
// before which all have been given, also with an error.
func Copy(ctx context.Context, from Image, set *Set, to Writer, pace Pace) (reached int64, err error) {
	c := &copier{ctx: ctx, from: from, to: to, pace: pace, next: new(batch), rested: time.Now()}
	if file, isFile := from.(*File); isFile && file.isDirect && pace.Together {
		c.direct, c.pace.Readers = file, min(pace.Readers, directReaders)
	}
	defer func() {
		for _, b := range c.reading {
			<-b.result
			buffers.Put(b.buffer)
		}
	}()
	for r := range set.Runs() {
		if err := c.addRun(r); err != nil {
			return c.reached, err
		}
	}
	for err = c.start(); err == nil && len(c.reading) > 0; {
		err = c.deliver()
	}
	return c.reached, err
}

type copier struct {
	ctx  context.Context
	from Image
	to   Writer
	pace Pace
	// direct is the image, if each batch's reads go to its disk together.
	direct *File

	next    *batch
	reading []*batch
	reads   int // of those batches
	reached int64
	rested  time.Time
}

func (c *copier) addRun(r Run) error {
	if r.Count < holesFrom {
		return c.addData(r)
	}
	done := r.First
	holeUntil := func(block int64) {
		if block > done {
			c.next.pieces = append(c.next.pieces, piece{Run: Run{done, block - done}, isHole: true})
		}
	}
	err := c.from.Data(c.ctx, r, func(data Run) error {
		holeUntil(data.First)
		done = data.End()
		return c.addData(data)
	})
	holeUntil(r.End())
	return err
}

func (c *copier) addData(r Run) error {
	for r.Count > 0 {
		b := c.next
		gap := int64(longestGap + 1)
		if len(b.reads) > 0 {
			gap = r.First - b.reads[len(b.reads)-1].End()
		}
		joins := gap <= longestGap && b.used+gap < bufferBlocks
		switch {
		case joins:
			b.used += gap
		case b.used == bufferBlocks || len(b.reads) == batchReads:
			if err := c.start(); err != nil {
				return err
			}
			continue
		default:
			b.reads = append(b.reads, Run{First: r.First})
		}
		part, read := Run{r.First, min(r.Count, bufferBlocks-b.used)}, &b.reads[len(b.reads)-1]
		b.pieces = append(b.pieces, piece{Run: part, at: b.used})
		b.used, read.Count = b.used+part.Count, part.End()-read.First
		r = Run{part.End(), r.Count - part.Count}
	}
	return nil
}

// start has the next batch read, once there is a reader for it.
func (c *copier) start() error {
	b := c.next
	if len(b.pieces) == 0 {
		return nil
	}
	for len(c.reading) == c.pace.Readers || c.direct != nil && c.reads+len(b.reads) > batchReads {
		if err := c.deliver(); err != nil {
			return err
		}
	}
	b.buffer, b.result = buffers.Get().(*buffer), make(chan error, 1)
	c.next, c.reading, c.reads = new(batch), append(c.reading, b), c.reads+len(b.reads)
	go func() { b.result <- c.read(b) }()
	return nil
}

// read runs in a goroutine of its own.
func (c *copier) read(b *batch) error {
	rest, requests := b.buffer[:], make([]aio.Request, len(b.reads))
	for i, r := range b.reads {
		requests[i], rest = aio.Request{Offset: r.First * Size, Data: rest[:r.Count*Size]}, rest[r.Count*Size:]
	}
	if c.direct != nil && len(requests) > 1 {
		requests = aio.Read(c.direct.file, requests)
	}
	for _, r := range requests {
		if err := c.from.ReadBlocks(r.Offset/Size, r.Data); err != nil {
			return err
		}
	}
	return nil
}

func (b *batch) give(p piece, to Writer) error {
	if p.isHole {
		return to.Zero(p.Run)
	}
	return Put(to, p.First, b.buffer[p.at*Size:][:p.Count*Size])
}

// deliver gives the oldest batch to the writer.
func (c *copier) deliver() error {
	b := c.reading[0]
	c.reading, c.reads = c.reading[1:], c.reads-len(b.reads)
	defer buffers.Put(b.buffer)
	if err := <-b.result; err != nil {
		return err
	}
	for _, p := range b.pieces {
		if err := b.give(p, c.to); err != nil {
			return err
		}
		c.reached = p.End()
	}
	const longestStretch = 20 * time.Millisecond
	if worked := time.Since(c.rested); c.pace.Rest > 0 && worked > longestStretch {
		select {
		case <-c.ctx.Done():
		case <-time.After(time.Duration(c.pace.Rest * float64(min(worked, time.Second)))):
		}
		c.rested = time.Now()
	}
	return c.ctx.Err()
}

// Put gives a writer whole blocks, of which some may be zeros.
func Put(to Writer, first int64, data []byte) error {
	isZero := func(at int) bool { return bytes.Equal(data[at:at+Size], zeros[:]) }
	for len(data) > 0 {
		areZeros, length := isZero(0), Size
		for length < len(data) && isZero(length) == areZeros {
			length += Size
		}
		var err error
		if areZeros {
			err = to.Zero(Run{first, int64(length / Size)})
		} else {
			err = to.Write(first, data[:length])
		}
		if err != nil {
			return err
		}
		first, data = first+int64(length/Size), data[length:]
	}
	return nil
}

// Discard is a writer that keeps nothing.
type Discard struct{}

func (Discard) Write(int64, []byte) error { return nil }
func (Discard) Zero(Run) error            { return nil }
