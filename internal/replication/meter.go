package replication

import (
	"cmp"
	"context"
	"io"
	"slices"
	"time"
)

// throttledBytes is how much is sent at a time under a limit.
const throttledBytes = 64 << 10

// meteredWriter counts what is sent to a standby, and keeps to the node's limit. It stops if the node has ceased to be one.
type meteredWriter struct {
	ctx      context.Context
	to       io.Writer
	follower *follower
	node     string
	contact  *contact
}

func (w *meteredWriter) Write(data []byte) (written int, _ error) {
	f := w.follower
	for piece := range slices.Chunk(data, throttledBytes) {
		if rec, err := f.primaryRecord(); err != nil || !rec.Replica.View.HasHome(w.node) {
			return written, cmp.Or(err, errNoHome(w.node))
		}
		if f.limiter != nil && f.urgent.Load() == 0 {
			if !pause(w.ctx, f.limiter.ReserveN(time.Now(), len(piece)).Delay()) {
				return written, w.ctx.Err()
			}
		}
		w.contact.stall.start()
		n, err := w.to.Write(piece)
		w.contact.stall.stop()
		w.contact.sent.Add(int64(n))
		if written += n; err != nil {
			return written, err
		}
	}
	return written, nil
}
