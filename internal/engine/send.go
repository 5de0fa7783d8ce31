package engine

import (
	"context"
	"io"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/delta"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Delta names the changes from one moment to another.
type Delta struct {
	// Base is zero for a copy of the whole.
	Base   ownership.Moment `json:"base,omitzero"`
	Moment ownership.Moment `json:"moment"`
	// Position is from where a copy of the whole that was cut off is resumed.
	Position int64 `json:"position,omitempty"`
}

func (d Delta) paths(dir moments.Dir, t Taken) (base, target string) {
	if d.Base != (ownership.Moment{}) {
		base = dir.Path(d.Base)
	}
	if t.live != nil && d.Moment == t.Moment() {
		return base, t.live.path
	}
	return base, dir.Path(d.Moment)
}

// Measure estimates how many bytes Send writes, or returns 0 if it cannot.
func (r *Replicas) Measure(ctx context.Context, t Taken, d Delta) (bytes int64) {
	if t.Record.Replica.Whole {
		content, _ := (&Exports{r.parts, r.volumeOps.sources, nil}).Describe(volume.Source{Volume: volume.Describe(t.Record, "").ID})
		return content.DataBytes
	}
	base, target := d.paths(r.momentsOf(t.Record), t)
	bytes, _ = delta.Size(ctx, base, target, d.Position)
	return bytes
}

// Send writes a delta. It holds no lock, so that a slow standby holds up nothing.
func (r *Replicas) Send(ctx context.Context, t Taken, d Delta, w io.Writer) error {
	if t.Record.Replica.Whole {
		return r.sendWhole(ctx, t, w)
	}
	dir := r.momentsOf(t.Record)
	base, target := d.paths(dir, t)
	err := delta.Send(ctx, w, base, target, d.Position)
	// A moment that is being given up just seems to hold less. The standby keeps nothing of a stream that ends in an error.
	isLive := target != dir.Path(d.Moment)
	if !isLive && !dir.Has(d.Moment) || base != "" && !dir.Has(d.Base) {
		return volume.ErrPending.Errorf("what was being sent has been given up for room, or deleted: try again")
	}
	if err != nil || !isLive {
		return err
	}
	return t.live.verify()
}
