package home

import (
	"cmp"
	"context"
	"errors"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/room"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/volumes"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Placement brings volumes to this node, and between its disks.
type Placement struct {
	nodeKey   string
	log       hclog.Logger
	work      *work.Worker
	store     *records.Store
	volumes   *live.Volumes
	disks     *disk.Set
	backings  *backing.Node
	room      *room.Keeper
	rules     *volumes.Rules
	remover   *volumes.Remover
	diskMoves *volumes.DiskMoves
	volumeOps *volumes.Volumes
	arrivals  *volumes.Arrivals
	records   *Records
}

// Arrival is a volume as its primary describes it to a node that is to keep a copy.
type Arrival struct {
	Record *state.Volume // the primary's
	Disk   string        // of this node; empty for any
}

// recordHere returns the record of a new standby, as far as it does not depend on the disk.
func recordHere(a Arrival, home ownership.Home, whole bool) state.Volume {
	rec := volumes.ArrivingRecord(*a.Record)
	rec.Replica = &state.Replica{Home: home, OneStream: whole}
	return rec
}

// makeWay makes sure that this node has nothing under an arriving volume's ID or name. Unless it is only asking, it
// purges the copy that an earlier move has left. The lock of the name is held.
func (p *Placement) makeWay(ctx context.Context, a Arrival, onlyAsking bool) error {
	id := a.Record.ID
	if holder := p.volumes.ByName(a.Record.Name); holder != nil && holder.Record().ID != id {
		return volume.ErrExists.Errorf("node %q has another volume of that name, %s: delete that one, or choose another node", p.nodeKey, holder.WholeID())
	}
	if v := p.volumes.ByID(id); v != nil {
		unlock, err := v.LockRecord(ctx)
		if errors.Is(err, records.ErrRemoved) {
			return nil
		} else if err != nil {
			return err
		}
		defer unlock()
		switch rec := v.Record(); {
		case rec.Phase == state.Ready && (rec.Replica == nil || rec.Replica.Role != ownership.Former):
			return volume.ErrPending.Errorf("node %q still has an earlier copy of it: try again when that has gone, as \"hostpath-csi volume inspect\" shows", p.nodeKey)
		case onlyAsking:
			return nil
		case rec.Phase == state.Ready:
			return p.remover.Delete(ctx, v, volume.ForGood)
		}
		if err := p.volumeOps.Reconcile(ctx, v); !v.IsRemoved() {
			return cmp.Or(err, volume.ErrPending.Errorf("node %q is still at work on an earlier copy of it: try again", p.nodeKey))
		}
		return nil
	}
	if _, tombstone := p.store.Tombstone(id); tombstone != nil && tombstone.Outranks(a.Record.Replica.Home) {
		return volume.ErrPrecondition.Errorf("node %q knows that it has been deleted after a promotion", p.nodeKey)
	}
	return p.arrivals.CheckNoStray(ctx, id)
}

// CheckJoin returns nil if Join would succeed now.
func (p *Placement) CheckJoin(ctx context.Context, a Arrival) error {
	return p.work.Do(ctx, p.volumes.NameLock(a.Record.Name), func(ctx context.Context) error {
		if err := p.makeWay(ctx, a, true); err != nil {
			return err
		}
		rec := recordHere(a, ownership.Home{}, false)
		return p.chooseStandbyDisk(ctx, a, &rec, nil)
	})
}

// Join makes this node a standby of a volume, with its name and its room, and no copy so far. It is one commit.
func (p *Placement) Join(ctx context.Context, a Arrival) error {
	home, err := ownership.Join(p.nodeKey, ownership.NewToken(), a.Record.Replica.Home)
	if err != nil {
		return err
	}
	return p.work.Do(ctx, p.volumes.NameLock(a.Record.Name), func(ctx context.Context) error {
		if known := p.volumes.RecordOf(a.Record.ID); known != nil && known.Phase == state.Ready && known.HasOnlyMoments() {
			return nil
		}
		if err := p.makeWay(ctx, a, false); err != nil {
			return err
		}
		rec := recordHere(a, home, false)
		return p.chooseStandbyDisk(ctx, a, &rec, func(space disk.Space) error {
			v := p.volumes.New(&rec)
			unlock, err := p.volumes.Insert(v, rec, space, volume.IsThickImage(&rec))
			if err != nil {
				return err
			}
			defer unlock()
			rec.Phase = state.Ready
			if err = p.volumes.MomentsOf(&rec).Make(); err == nil {
				err = v.Save("replica.join", rec)
			}
			if err != nil {
				return errors.Join(volume.AsNoRoom(err), p.volumes.MomentsOf(&rec).Remove(), p.remover.RemoveRecord("rollback.record", v))
			}
			p.log.Info("this node is now a standby of a volume", "name", rec.Name, "id", v.WholeID(), "primary", home.View.Term.Primary)
			p.room.Measure(ctx, v)
			p.volumes.Announce(v, live.NewContent)
			return nil
		})
	})
}

// chooseStandbyDisk sets the record's disk to one with instant snapshots and room, and calls take, unless that is nil.
func (p *Placement) chooseStandbyDisk(ctx context.Context, a Arrival, rec *state.Volume, take func(disk.Space) error) error {
	plugin, err := p.backings.PluginForNew(ctx, volume.Options{}, rec.Plugin)
	if err != nil {
		return err
	}
	candidates, err := p.disks.Candidates(a.Disk, a.Record.Disk)
	if err != nil {
		return err
	}
	fits := func(space disk.Space) error {
		return space.Fits(records.Reservation(rec), volume.IsThickImage(rec))
	}
	var refusal error
	for _, d := range candidates {
		rec.Disk = d.Name
		space, err := d.Measure(watchdog.ShortWait)
		if err == nil {
			err = p.rules.CheckStandbysOn(rec, rec.Kind, d)
		}
		if err == nil {
			_, err = p.backings.PlanExisting(plugin, rec)
		}
		if err == nil {
			space, err = p.room.Find(ctx, d, fits)
		}
		if err == nil && take != nil {
			return take(space)
		} else if err == nil {
			return nil
		}
		// A disk that could serve at another time says more than one that never could.
		if refusal == nil || errors.Is(refusal, volume.ErrInvalid) {
			refusal = err
		}
	}
	return refusal
}

// Discard deletes for good a volume that its creator has never been told of.
func (p *Placement) Discard(ctx context.Context, id string) error {
	v, err := p.volumes.Find(id)
	if err != nil {
		return err
	}
	return p.volumes.Change(ctx, v, func(ctx context.Context) error { return p.remover.Delete(ctx, v, volume.ForGood) })
}
