package engine

import (
	"cmp"
	"context"
	"errors"
	"io"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// A volume without instant snapshots on both nodes moves as one copy of the whole. The target makes it like any volume
// that is filled from a source, but under its old ID and as a standby. A handover follows.

// sendWhole writes an idle volume as a tar stream. It gives way to any use of the volume, and then fails with ErrInUse.
func (r *Replicas) sendWhole(caller context.Context, t Taken, w io.Writer) error {
	v, err := r.find(volume.Describe(t.Record, "").ID)
	if err != nil {
		return err
	}
	ctx, end := beginBackground(caller, &lazily(&v.replica).sending)
	defer end()
	src, err := r.volumeOps.sources.pinVolume(ctx, v.WholeID())
	if err != nil {
		return err
	}
	defer src.Close()
	if v.isSettled() {
		err = src.Pack(ctx, w)
	}
	if caller.Err() == nil && (!v.isSettled() || ctx.Err() != nil) {
		return volume.ErrPrecondition.Errorf("%w again", ErrInUse)
	}
	if errors.Is(err, tree.ErrChanged) {
		return volume.ErrPrecondition.Errorf("%w, though it is not mounted: stop what writes to %q, then move it again", err, src.Storage.Path)
	}
	return err
}

// arrivingWhole returns the creation of an arriving volume, and what it is asked for with.
func (r *Replicas) arrivingWhole(a Arrival, home ownership.Home, content volume.Content, stream io.Reader) (*creation, volume.Spec, volume.Options) {
	return r.creationAs(r.recordHere(a, home, true), transfer.FromStream(content, stream)), volume.Spec{Name: a.Record.Name}, volume.Options{Disk: a.Disk}
}

// creationAs returns the creation of a volume that has its ID and its record already.
func (p *parts) creationAs(rec state.Volume, src *transfer.Source) *creation {
	rec.Kind, rec.Answered = "", 0
	least := max(rec.Asked.Min, rec.Bytes, src.Content.Bytes)
	rec.Asked = state.Bounds{Min: least, Max: max(least, rec.Asked.Max)}
	return &creation{parts: p, source: src, maker: rec.Maker, arriving: &rec}
}

// dropHalfCopy removes what a move had copied of a built-in volume when this node lost its state.
func (p *parts) dropHalfCopy(ctx context.Context, d *disk.Disk, id string) error {
	// The next move passes here before it has a record, and has one before it makes its copy.
	unlock, err := p.momentLocks.Lock(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	path := d.VolumePath(id)
	if fspath.IsAbsent(path) || p.hasRecord(id) || !records.ReadLog(d, func(other string) bool { return other == id }).HasHalfCopy(d, id) {
		return nil
	}
	p.log.Warn("removing the half copy of a move that was interrupted", "path", path)
	return cmp.Or(d.Discard(path), d.SyncVolumes())
}

// CheckArrive returns nil if Arrive would take on a volume with that content now.
func (r *Replicas) CheckArrive(ctx context.Context, a Arrival, content volume.Content) error {
	return r.work.do(ctx, r.volumes.NameLock(a.Record.Name), func(ctx context.Context) error {
		if err := r.makeWay(ctx, a, true); err != nil {
			return err
		}
		c, spec, o := r.arrivingWhole(a, ownership.Home{}, content, nil)
		return c.chooseDisk(ctx, spec, o, nil)
	})
}

// Arrive makes this node a standby of a volume, with storage that holds what sendWhole writes. After a failure or a
// crash it is rolled back, as any creation is.
func (r *Replicas) Arrive(ctx context.Context, a Arrival, s Shipment, stream io.Reader) error {
	home, err := ownership.Join(r.nodeKey, newToken(), a.Record.Replica.Home)
	if err == nil {
		home, err = home.Receive(a.Record.Replica.Home)
	}
	if err != nil {
		return err
	}
	// The stream is the caller's, so the caller must outwait the reading of it.
	return r.work.do(context.WithoutCancel(ctx), r.volumes.NameLock(a.Record.Name), func(ctx context.Context) error {
		if err := r.makeWay(ctx, a, false); err != nil {
			return err
		}
		c, spec, o := r.arrivingWhole(a, home, s.Content, stream)
		c.arriving.Replica.AsOf = s.AsOf.UnixNano()
		if err := r.volumeOps.locateNamesakes(ctx, volume.NameForPlugin(a.Record), a.Record.Plugin); err != nil {
			return err
		}
		return r.volumeOps.make(ctx, c, spec, o)
	})
}
