package engine

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Arrival is a volume as its primary describes it to a node that is to keep a copy.
type Arrival struct {
	Record *state.Volume // the primary's
	Disk   string        // of this node; empty for any
}

// recordHere returns the record of a new standby, as far as it does not depend on the disk.
func (r *Replicas) recordHere(a Arrival, home ownership.Home, whole bool) state.Volume {
	rec := begunHere(*a.Record)
	rec.Replica = &state.Replica{Home: home, Whole: whole}
	return rec
}

// begunHere returns a volume's record without all that is about its storage and its homes elsewhere.
func begunHere(rec state.Volume) state.Volume {
	rec.Format, rec.Revision, rec.Phase, rec.Arrived = state.Format(), 0, state.Creating, time.Now().UnixNano()
	rec.Path, rec.RealPath, rec.Birth, rec.InMemory, rec.Claimed, rec.Replica = "", "", 0, false, false, nil
	rec.MountFailure, rec.GrowthFailure = "", ""
	rec.Intent = state.Intent{}
	return rec
}

// makeWay makes sure that this node has nothing under an arriving volume's ID or name. Unless it is only asking, it
// purges the copy that an earlier move has left. The lock of the name is held.
func (r *Replicas) makeWay(ctx context.Context, a Arrival, onlyAsking bool) error {
	id := a.Record.ID
	if holder := r.volumes.ByName(a.Record.Name); holder != nil && holder.Record().ID != id {
		return volume.ErrExists.Errorf("node %q has another volume of that name, %s: delete that one, or choose another node", r.nodeKey, holder.WholeID())
	}
	if v := r.volumes.ByID(id); v != nil {
		unlock, err := v.Lock(ctx)
		if errors.Is(err, records.ErrRemoved) {
			return nil
		} else if err != nil {
			return err
		}
		defer unlock()
		switch rec := v.Record(); {
		case rec.Phase == state.Ready && (rec.Replica == nil || rec.Replica.Role != ownership.Former):
			return volume.ErrPending.Errorf("node %q still has an earlier copy of it: try again when that has gone, as \"hostpath-csi volume inspect\" shows", r.nodeKey)
		case onlyAsking:
			return nil
		case rec.Phase == state.Ready:
			return r.volumeOps.delete(ctx, v, forGood)
		}
		if err := r.volumeOps.reconcile(ctx, v); !v.IsRemoved() {
			return cmp.Or(err, volume.ErrPending.Errorf("node %q is still at work on an earlier copy of it: try again", r.nodeKey))
		}
		return nil
	}
	if _, tombstone := r.store.Fate(id); tombstone != nil && tombstone.Outranks(a.Record.Replica.Home) {
		return volume.ErrPrecondition.Errorf("node %q knows that it has been deleted after a promotion", r.nodeKey)
	}
	return r.checkNoStray(ctx, id)
}

// checkNoStray refuses to make a volume under an ID that storage without a record has. The lock of its name is held.
func (p *parts) checkNoStray(ctx context.Context, id string) error {
	for _, d := range p.disks.All() {
		if d.Usable(watchdog.ShortWait) != nil {
			continue
		}
		if err := p.dropHalfCopy(ctx, d, id); err != nil {
			return err
		}
		if found, _ := moments.Of(d, id).List(); len(found.Moments) > 0 || !fspath.IsAbsent(d.VolumePath(id)) && p.store.Leftovers.ByID(id) == nil {
			return volume.ErrPrecondition.Errorf("disk %q of node %q has data under its ID without a record, which may be an earlier copy: move %s and %s away, if they are there",
				d.Name, p.nodeKey, d.VolumePath(id), d.MomentsPath(id))
		}
	}
	return nil
}

// CheckJoin returns nil if Join would succeed now.
func (r *Replicas) CheckJoin(ctx context.Context, a Arrival) error {
	return r.work.do(ctx, r.volumes.NameLock(a.Record.Name), func(ctx context.Context) error {
		if err := r.makeWay(ctx, a, true); err != nil {
			return err
		}
		rec := r.recordHere(a, ownership.Home{}, false)
		return r.chooseStandbyDisk(ctx, a, &rec, nil)
	})
}

// Join makes this node a standby of a volume, with its name and its room, and no copy so far. It is one commit.
func (r *Replicas) Join(ctx context.Context, a Arrival) error {
	home, err := ownership.Join(r.nodeKey, newToken(), a.Record.Replica.Home)
	if err != nil {
		return err
	}
	return r.work.do(ctx, r.volumes.NameLock(a.Record.Name), func(ctx context.Context) error {
		if known := r.volumeRecord(a.Record.ID); known != nil && known.Phase == state.Ready && known.HasOnlyMoments() {
			return nil
		}
		if err := r.makeWay(ctx, a, false); err != nil {
			return err
		}
		rec := r.recordHere(a, home, false)
		return r.chooseStandbyDisk(ctx, a, &rec, func(space disk.Space) error {
			v := r.newVolume(&rec)
			unlock, err := r.volumes.Insert(v, rec, space, isThick(&rec))
			if err != nil {
				return err
			}
			defer unlock()
			if rec.Phase, err = state.Ready, r.momentsOf(&rec).Make(); err == nil {
				err = v.Save("replica.join", rec)
			}
			if err != nil {
				return errors.Join(volume.AsNoRoom(err), r.momentsOf(&rec).Remove(), r.volumeOps.removeRecord("rollback.record", v))
			}
			r.log.Info("this node is now a standby of a volume", "name", rec.Name, "id", v.WholeID(), "primary", home.View.Term.Primary)
			r.room.measure(ctx, v)
			r.announceHomes(v)
			return nil
		})
	})
}

// chooseStandbyDisk sets the record's disk to one with instant snapshots and room, and calls take, unless that is nil.
func (r *Replicas) chooseStandbyDisk(ctx context.Context, a Arrival, rec *state.Volume, take func(disk.Space) error) error {
	plugin, err := r.backings.PluginForNew(ctx, volume.Options{}, rec.Plugin)
	if err != nil {
		return err
	}
	candidates, err := r.disks.Candidates(a.Disk, a.Record.Disk)
	if err != nil {
		return err
	}
	fits := func(space disk.Space) error {
		return space.Fits(records.Reservation(rec), isThick(rec))
	}
	var refusal error
	for _, d := range candidates {
		rec.Disk = d.Name
		space, err := d.Measure(watchdog.ShortWait)
		if err == nil {
			err = r.checkInstant(rec, rec.Kind, d)
		}
		if err == nil {
			_, err = r.planExisting(plugin, rec)
		}
		if err == nil {
			space, err = r.room.find(ctx, d, fits)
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

// planExisting asks a plugin what it would do for a volume that has been made elsewhere, and so is not held to the
// rules for a new request.
func (p *parts) planExisting(plugin volume.Plugin, rec *state.Volume) (volume.Plan, error) {
	existing := *rec
	existing.Phase = state.Ready
	plan, err := p.backings.Plan(plugin, &existing, rec.Asked)
	plan.Root = volume.Root{} // The root stays as the workload has left it.
	return plan, err
}
