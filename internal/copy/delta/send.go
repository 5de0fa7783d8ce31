package delta

import (
	"bytes"
	"context"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
)

// checkpointEvery is the most work, in bytes, that an interruption wastes. Tests lower it.
var checkpointEvery int64 = 64 << 20

// readAhead is how many bytes the disk is asked for before they are needed. A moment is a new file, of which nothing is
// in memory, and scattered pages would otherwise be read one after the other.
const readAhead = 4 << 20

var blank [blockSize]byte

// sender is the output that writes a stream.
type sender struct {
	*writer
	// unsaved is the work that the receiver has been given since the last checkpoint. A record counts as a block or more.
	unsaved int64
}

func (s *sender) put(r record) error {
	s.unsaved += max(blockSize, int64(len(r.payload)))
	return s.write(r)
}

func (*sender) compare(ctx context.Context, c change) error { return c.compare(ctx) }

func (s *sender) reached(position int64) error {
	if s.unsaved < checkpointEvery {
		return nil
	}
	s.unsaved = 0
	return s.write(record{kind: checkpoint, number: position})
}

func (s *sender) content(ctx context.Context, c change) error {
	f := fileSender{sender: s, change: c, was: buffers.Get().(*buffer), is: buffers.Get().(*buffer)}
	defer buffers.Put(f.was)
	defer buffers.Put(f.is)
	first := record{kind: resize, number: c.size}
	if c.base == nil {
		first.kind = rewrite
		advise(c.target, 0, 0, unix.FADV_SEQUENTIAL)
	} else {
		advise(c.target, 0, 0, unix.FADV_RANDOM)
	}
	if err := s.put(first); err != nil {
		return err
	}
	err := c.ranges(ctx, func(d tree.Difference) error {
		if d.Zeros {
			return f.enqueue(d)
		}
		return inPieces(ctx, d, f.enqueue)
	})
	if err != nil {
		return err
	}
	for len(f.queue) > 0 {
		if err := f.sendNext(); err != nil {
			return err
		}
	}
	return f.flushZeros()
}

// fileSender sends the changed ranges of one file.
type fileSender struct {
	*sender
	change
	was, is      *buffer
	cacheDropper cacheDropper

	queue  []tree.Difference // the pieces that the disk is reading
	queued int64             // their weight

	zerosFrom, zerosTo int64 // a range of zeros that is not yet sent, since it may go on
}

func weight(piece tree.Difference) int64 {
	if piece.Zeros {
		return blockSize
	}
	return max(blockSize, piece.Length)
}

func (f *fileSender) enqueue(piece tree.Difference) error {
	if !piece.Zeros && f.base != nil {
		advise(f.target, piece.Offset, piece.Length, unix.FADV_WILLNEED)
	}
	f.queue, f.queued = append(f.queue, piece), f.queued+weight(piece)
	for f.queued > readAhead {
		if err := f.sendNext(); err != nil {
			return err
		}
	}
	return nil
}

func (f *fileSender) sendNext() error {
	piece := f.queue[0]
	f.queue, f.queued = f.queue[1:], f.queued-weight(piece)
	if piece.Zeros {
		return f.addZeros(piece.Offset, piece.Length)
	}
	if err := f.sendPiece(piece); err != nil {
		return err
	}
	if f.unsaved < checkpointEvery {
		return nil
	}
	if err := f.flushZeros(); err != nil {
		return err
	}
	return f.reached(f.position(piece.Offset + piece.Length))
}

func (f *fileSender) sendPiece(piece tree.Difference) error {
	const unchanged kind = 0
	was, is := f.was[:piece.Length], f.is[:piece.Length]
	if err := readAt(f.target, is, piece.Offset); err != nil {
		return err
	}
	f.cacheDropper.pass(f.target, len(is), piece.Offset+piece.Length)
	if piece.Uncertain {
		if err := readAt(f.base, was, piece.Offset); err != nil {
			return err
		}
	}
	return inRuns(len(is), func(start, stop int) kind {
		switch block := is[start:stop]; {
		case piece.Uncertain && bytes.Equal(block, was[start:stop]):
			return unchanged
		case bytes.Equal(block, blank[:len(block)]):
			return zeros
		default:
			return data
		}
	}, func(class kind, start, stop int) error {
		offset := piece.Offset + int64(start)
		switch class {
		case unchanged:
			return nil
		case zeros:
			return f.addZeros(offset, int64(stop-start))
		}
		if err := f.flushZeros(); err != nil {
			return err
		}
		return f.put(record{data, offset, is[start:stop]})
	})
}

func (f *fileSender) addZeros(offset, length int64) error {
	if offset != f.zerosTo {
		if err := f.flushZeros(); err != nil {
			return err
		}
		f.zerosFrom = offset
	}
	f.zerosTo = offset + length
	return nil
}

func (f *fileSender) flushZeros() error {
	offset, length := f.zerosFrom, f.zerosTo-f.zerosFrom
	if length == 0 {
		return nil
	}
	f.zerosFrom = f.zerosTo
	return f.put(record{zeros, offset, order.AppendUint64(nil, uint64(length))})
}
