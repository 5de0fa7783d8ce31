package blocks

import (
	"context"

	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
)

// relayBuffers bounds a relay's memory to 32 MiB.
const relayBuffers = 64

// Relay takes blocks into bounded memory, and passes them on in order from a goroutine of its own. So a copy into it can
// end on time, however slow the destination is.
type Relay struct {
	filling *batch // or nil
	full    chan *batch
	taken   int64

	ended chan struct{}
	err   error // the destination's, once ended is closed
}

// NewRelay returns a relay to a destination, which nothing else may use until Close.
func NewRelay(to Writer) *Relay {
	r := &Relay{full: make(chan *batch, relayBuffers), ended: make(chan struct{})}
	go func() {
		defer close(r.ended)
		fault.Point("relay.begun")
		for b := range r.full {
			for _, p := range b.pieces {
				if r.err = b.give(p, to); r.err != nil {
					return
				}
			}
			buffers.Put(b.buffer)
		}
	}()
	return r
}

// Until returns a writer to the relay that fails with the cause of ctx once that has ended. If there is room, it still
// takes its first blocks then, so that a copy from a slow disk gets on.
func (r *Relay) Until(ctx context.Context) Writer { return relayWriter{r, ctx, r.taken} }

// Taken returns a count that grows with each block that the relay takes.
func (r *Relay) Taken() int64 { return r.taken }

// Close waits until the destination has all that the relay has taken. It may be called again, and on nil.
func (r *Relay) Close() error {
	if r == nil {
		return nil
	}
	select {
	case <-r.ended:
	default:
		if r.send(context.Background()) == nil {
			close(r.full)
		}
		<-r.ended
	}
	return r.err
}

// send queues the batch that is being filled.
func (r *Relay) send(ctx context.Context) error {
	if r.filling == nil {
		return nil
	}
	select {
	case r.full <- r.filling:
		r.filling = nil
		return nil
	case <-r.ended:
		return r.err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

type relayWriter struct {
	relay       *Relay
	ctx         context.Context
	takenBefore int64
}

// add takes a run of zeros, or one of data that fits into a buffer.
func (w relayWriter) add(run Run, data []byte) error {
	r := w.relay
	if w.ctx.Err() != nil && r.taken > w.takenBefore {
		return context.Cause(w.ctx)
	}
	count := int64(len(data) / Size)
	if b := r.filling; b != nil && (b.used+count > bufferBlocks || len(b.pieces) == bufferBlocks) {
		if err := r.send(w.ctx); err != nil {
			return err
		}
	}
	if r.filling == nil {
		r.filling = &batch{buffer: buffers.Get().(*buffer)}
	}
	b := r.filling
	copy(b.buffer[b.used*Size:], data)
	b.pieces = append(b.pieces, piece{Run: run, at: b.used, isHole: data == nil})
	b.used, r.taken = b.used+count, r.taken+run.Count
	return nil
}

func (w relayWriter) Zero(r Run) error { return w.add(r, nil) }

func (w relayWriter) Write(first int64, data []byte) error {
	for len(data) > 0 {
		part := Run{first, min(int64(len(data)/Size), bufferBlocks)}
		if err := w.add(part, data[:part.Count*Size]); err != nil {
			return err
		}
		first, data = part.End(), data[part.Count*Size:]
	}
	return nil
}
