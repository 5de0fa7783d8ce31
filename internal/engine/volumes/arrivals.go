package volumes

import (
	"context"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/room"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Arrivals make the volumes that have their IDs and their records already, because they move here from another node or
// come back from a backup. The caller holds the lock of the volume's name.
type Arrivals struct {
	nodeKey   string
	log       hclog.Logger
	store     *records.Store
	volumes   *live.Volumes
	disks     *disk.Set
	backings  *backing.Node
	room      *room.Keeper
	volumeOps *Volumes
}

// ArrivingRecord returns a volume's record without all that is about its storage and its homes elsewhere.
func ArrivingRecord(rec state.Volume) state.Volume {
	rec.Format, rec.Revision, rec.Phase, rec.Arrived = state.Format(), 0, state.Creating, time.Now().UnixNano()
	rec.Path, rec.RealPath, rec.Birth, rec.InMemory, rec.Claimed, rec.Replica = "", "", 0, false, false, nil
	rec.MountFailure, rec.GrowthFailure = "", ""
	rec.Intent = state.Intent{}
	return rec
}

// Make makes a volume with a record from ArrivingRecord, on the named disk or else on any. After a failure or a crash it is
// rolled back, as any creation is.
func (a *Arrivals) Make(ctx context.Context, rec state.Volume, src *transfer.Source, diskName string) (volume.Volume, error) {
	if err := a.volumeOps.locateNamesakes(ctx, volume.NameForPlugin(&rec), rec.Plugin); err != nil {
		return volume.Volume{}, err
	}
	c := a.creation(rec, src)
	if err := a.volumeOps.make(ctx, c, volume.Spec{Name: rec.Name}, volume.Options{Disk: diskName}); err != nil {
		return volume.Volume{}, err
	}
	return a.backings.Describe(&c.rec), nil
}

// Plan returns the record that Make would give a volume now, or else its refusal. It takes the volumes of earlier plans
// for made, and changes nothing.
func (a *Arrivals) Plan(ctx context.Context, rec state.Volume, src *transfer.Source, diskName string, earlier []state.Volume) (state.Volume, error) {
	c := a.creation(rec, src)
	err := c.chooseDisk(ctx, volume.Spec{Name: rec.Name}, volume.Options{Disk: diskName}, func(space disk.Space) error {
		bytes := records.Reservation(&c.rec)
		for _, other := range earlier {
			if a.room.IsIn(space, other.Disk) {
				bytes += records.Reservation(&other)
			}
		}
		return space.Fits(bytes, volume.IsThick(c.plan))
	})
	c.claim.End()
	return c.rec, err
}

// creation returns one that keeps the record, and makes the volume large enough for its source.
func (a *Arrivals) creation(rec state.Volume, src *transfer.Source) *creation {
	rec.Kind, rec.Answered = "", 0
	least := max(rec.Asked.Min, rec.Bytes, src.Content.Bytes)
	rec.Asked = state.Bounds{Min: least, Max: max(least, rec.Asked.Max)}
	return &creation{vs: a.volumeOps, source: src, maker: rec.Maker, arriving: &rec}
}

// CheckNoStray refuses to make a volume under an ID that storage without a record has. The lock of its name is held.
func (a *Arrivals) CheckNoStray(ctx context.Context, id string) error {
	for _, d := range a.disks.All() {
		if d.Usable(watchdog.ShortWait) != nil {
			continue
		}
		if err := a.DropHalfCopy(ctx, d, id); err != nil {
			return err
		}
		if found, _ := moments.Of(d, id).List(); len(found.Moments) > 0 || !fspath.IsAbsent(d.VolumePath(id)) && a.store.Leftovers.ByID(id) == nil {
			return volume.ErrPrecondition.Errorf("disk %q of node %q has data under its ID without a record, which may be an earlier copy: move %s and %s away, if they are there",
				d.Name, a.nodeKey, d.VolumePath(id), d.MomentsPath(id))
		}
	}
	return nil
}

// DropHalfCopy removes what a move had copied of a built-in volume when this node lost its state.
func (a *Arrivals) DropHalfCopy(ctx context.Context, d *disk.Disk, id string) error {
	// The next move passes here before it has a record, and has one before it makes its copy.
	unlock, err := a.volumes.LockMoments(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	path := d.VolumePath(id)
	if fspath.IsAbsent(path) || a.store.Has(id) || !records.ReadLog(d, func(other string) bool { return other == id }).HasHalfCopy(d, id) {
		return nil
	}
	a.log.Warn("removing the half copy of a move that was interrupted", "path", path)
	if err := d.Discard(path); err != nil {
		return err
	}
	return d.SyncVolumes()
}
