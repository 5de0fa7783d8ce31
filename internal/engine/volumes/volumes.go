package volumes

import (
	"context"
	"iter"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/room"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/snapshotter"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Volumes are the operations that make, find, change and remove volumes.
type Volumes struct {
	log            hclog.Logger
	work           *work.Worker
	chores         *work.Chores
	store          *records.Store
	volumes        *live.Volumes
	disks          *disk.Set
	backings       *backing.Node
	snapshotters   snapshotter.Set
	copier         *transfer.Copier
	attacher       volume.Attacher
	room           *room.Keeper
	keepDeleted    time.Duration
	rules          *Rules
	storage        *Storage
	replayer       *Replayer
	remover        *Remover
	sources        *Sources
	allowsStandbys bool
}

// Get returns a volume.
func (vs *Volumes) Get(id string) (volume.Volume, error) {
	v, err := vs.volumes.Find(id)
	if err != nil {
		return volume.Volume{}, err
	}
	return vs.backings.Describe(v.Record()), nil
}

// Holds reports whether a volume has the name, even one that is still being made or removed.
func (vs *Volumes) Holds(name string) bool { return vs.volumes.ByName(name) != nil }

// List returns the volumes after an ID, in the order of their IDs, but for those of which this node is only a standby.
// A limit of 0 means all.
func (vs *Volumes) List(afterID string, limit int) []volume.Volume {
	return vs.list(afterID, limit, false)
}

// AfterWithStandbys is After with the volumes of which this node is only a standby.
func (vs *Volumes) AfterWithStandbys(afterID string) iter.Seq[volume.Volume] {
	list := func(afterID string, limit int) []volume.Volume { return vs.list(afterID, limit, true) }
	return volume.Paged(afterID, list, func(v volume.Volume) string { return v.ID })
}

func (vs *Volumes) list(afterID string, limit int, standbys bool) []volume.Volume {
	page := vs.volumes.Page(afterID, limit, func(rec *state.Volume) bool { return standbys || !rec.IsStandby() })
	list := make([]volume.Volume, len(page))
	for i, rec := range page {
		list[i] = vs.backings.Describe(rec)
	}
	return list
}

// After yields what List returns, without holding it all in memory.
func (vs *Volumes) After(afterID string) iter.Seq[volume.Volume] {
	return volume.Paged(afterID, vs.List, func(v volume.Volume) string { return v.ID })
}

// Validate returns ErrInvalid with the reason unless a volume can be used as spec says, and has each of the spec's
// parameters.
func (vs *Volumes) Validate(id string, spec volume.Spec) error {
	v, err := vs.volumes.Find(id)
	if err != nil {
		return err
	}
	return volume.CheckUse(v.Record(), spec)
}

// Reconcile finishes whatever a record says was under way, and replays the volume if it stays. Its lock is held.
func (vs *Volumes) Reconcile(ctx context.Context, v *live.Volume) error {
	switch v.Record().Phase {
	case state.Creating:
		if err := vs.resumeCreate(ctx, v); err != nil {
			return err
		}
	case state.Deleting:
		return vs.remover.Delete(ctx, v, volume.ForGood)
	case state.Abandoned:
		return vs.remover.resumeRollback(ctx, v)
	}
	if rec := v.Record(); rec.HasOnlyMoments() {
		return nil
	} else if rec.Deleted != 0 || rec.IsStandby() {
		return vs.replayer.EnsureReplayed(ctx, v) // That keeps new volumes from its storage.
	}
	if err := vs.sources.EnsureReady(ctx, v); err != nil {
		return err
	}
	if err := vs.attacher.Tidy(ctx, vs.backings.Storage(v.Record())); err != nil {
		vs.log.Warn("left a staging mount of an earlier release in place", "name", v.Record().Name, "error", err)
	}
	vs.storage.Reallocate(ctx, v)
	if intent := v.Record().Intent; intent.Kind == state.Expand {
		v.NoteUse()
		return vs.grow(ctx, v, intent.Size, 0)
	}
	return nil
}
