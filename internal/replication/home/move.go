package home

import (
	"context"
	"io"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// A volume without instant snapshots on both nodes moves as one copy of the whole. The target makes it like any volume
// that is filled from a source, but under its old ID and as a standby. A handover follows.

// CheckArrive returns nil if Arrive would take on a volume with that content now.
func (p *Placement) CheckArrive(ctx context.Context, a Arrival, content volume.Content) error {
	return p.work.Do(ctx, p.volumes.NameLock(a.Record.Name), func(ctx context.Context) error {
		if err := p.makeWay(ctx, a, true); err != nil {
			return err
		}
		_, err := p.arrivals.Plan(ctx, recordHere(a, ownership.Home{}, true), transfer.FromStream(content, nil), a.Disk, nil)
		return err
	})
}

// Arrive makes this node a standby of a volume, with storage that holds what Sender.Send writes. After a failure or a
// crash it is rolled back, as any creation is.
func (p *Placement) Arrive(ctx context.Context, a Arrival, s Shipment, stream io.Reader) error {
	home, err := ownership.Join(p.nodeKey, ownership.NewToken(), a.Record.Replica.Home)
	if err == nil {
		home, err = home.Receive(a.Record.Replica.Home)
	}
	if err != nil {
		return err
	}
	// The stream is the caller's, so the caller must outwait the reading of it.
	return p.work.Do(context.WithoutCancel(ctx), p.volumes.NameLock(a.Record.Name), func(ctx context.Context) error {
		if err := p.makeWay(ctx, a, false); err != nil {
			return err
		}
		rec := recordHere(a, home, true)
		rec.Replica.AsOf = s.AsOf.UnixNano()
		_, err := p.arrivals.Make(ctx, rec, transfer.FromStream(s.Content, stream), a.Disk)
		return err
	})
}

// MoveToDisk moves an idle built-in volume to another disk of this node. It fails with volume.ErrInUse if it is not idle.
func (p *Placement) MoveToDisk(ctx context.Context, id, diskName string) error {
	v, err := p.volumes.Find(id)
	if err != nil {
		return err
	}
	return p.work.Do(ctx, v.Lock, func(ctx context.Context) error {
		if volume.IsExternal(v.Record()) {
			return volume.ErrPrecondition.Errorf("its plugin %q decides where it lies on a node: move it to another node, or make a new volume of it with \"hostpath-csi volume create --from\"", v.Record().Plugin)
		}
		if err := p.records.prepare(ctx, v); err != nil || v.Record().Disk == diskName {
			return err
		}
		return p.diskMoves.Move(ctx, v, diskName)
	})
}
