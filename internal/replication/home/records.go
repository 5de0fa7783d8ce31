package home

import (
	"context"
	"reflect"
	"slices"
	"sync/atomic"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/snapshots"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/volumes"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Records reads and commits what this node knows of each volume's homes.
type Records struct {
	nodeKey     string
	log         hclog.Logger
	work        *work.Worker
	store       *records.Store
	volumes     *live.Volumes
	disks       *disk.Set
	backings    *backing.Node
	rules       *volumes.Rules
	remover     *volumes.Remover
	sources     *volumes.Sources
	snapshotOps *snapshots.Snapshots

	observer atomic.Pointer[Observer]
}

// Observer is the service that talks to volumes' other homes.
type Observer interface {
	// Changed is told of a volume with other homes whose record has changed or gone, or that has been unmounted.
	// It must not block.
	Changed(id string)
	// Status tells how the contact with a volume's other homes is going.
	Status(rec *state.Volume) ([]volume.Home, *volume.Problem)
	// DivergedElsewhere returns the divergence snapshots that nodes which are no longer homes have told of.
	DivergedElsewhere(rec *state.Volume) []Divergence
}

// Observe has f told of each replicated volume: now, and whenever one changes.
func (r *Records) Observe(f Observer) {
	r.observer.Store(&f)
	for _, id := range r.IDs() {
		f.Changed(id)
	}
	r.work.Go(r.prepareRestored)
}

func (r *Records) changed(v *live.Volume, _ live.Event) {
	if f := r.observer.Load(); f != nil && v.Record().Replica != nil {
		(*f).Changed(v.WholeID())
	}
}

// IDs returns the volumes that have or have had other homes, in any role, and deleted ones too.
func (r *Records) IDs() (ids []string) {
	for _, v := range r.volumes.Under(records.ReplicatedVolumes) {
		if v.Record().Phase == state.Ready {
			ids = append(ids, v.WholeID())
		}
	}
	slices.Sort(ids)
	return ids
}

// find returns a ready volume in any role, deleted or not.
func (r *Records) find(id string) (*live.Volume, error) {
	v, err := r.volumes.FindAny(id)
	if err != nil || v.Record().Phase != state.Ready {
		return nil, volume.NotFound("volume", id)
	}
	return v, nil
}

// Record returns the record of a ready volume in any role, or nil. The caller must not change it.
func (r *Records) Record(id string) *state.Volume {
	if v, err := r.find(id); err == nil {
		return v.Record()
	}
	return nil
}

// Named returns the ID of the volume that holds a name, or nothing.
func (r *Records) Named(name string) string {
	if v := r.volumes.ByName(name); v != nil {
		return v.WholeID()
	}
	return ""
}

// Describe is Volumes.Get for a volume in any role that is not deleted.
func (r *Records) Describe(id string) (volume.Volume, bool) {
	rec := r.Record(id)
	if rec == nil || rec.Deleted != 0 {
		return volume.Volume{}, false
	}
	return r.backings.Describe(rec), true
}

// Locate tells what this node has of a volume. To find a tombstone takes a reading of the record logs.
func (r *Records) Locate(id string, tombstone bool) volume.Whereabouts {
	return r.volumes.Locate(id, tombstone)
}

// IsDurable reports whether other homes may be told of a record that has been read before this call.
func (r *Records) IsDurable(rec *state.Volume) bool { return r.store.IsLogged(rec.ID) }

// locked runs fn under the lock of a ready volume with other homes.
func (r *Records) locked(ctx context.Context, id string, fn func(context.Context, *live.Volume) error) error {
	v, err := r.find(id)
	if err != nil {
		return err
	}
	return r.work.Do(ctx, v.LockRecord, func(ctx context.Context) error {
		if rec := v.Record(); rec.Phase != state.Ready || rec.Replica == nil {
			return volume.NotFound("volume", id)
		}
		return fn(ctx, v)
	})
}

// underLock runs fn under the lock of a volume that is still ready.
func underLock(ctx context.Context, v *live.Volume, fn func() error) error {
	unlock, err := v.LockRecord(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	if v.Record().Phase != state.Ready {
		return live.ErrBeingDeleted
	}
	return fn()
}

// saveHome commits the next state of a volume's home, if that is another. Its lock is held.
func (r *Records) saveHome(step string, v *live.Volume, rec state.Volume, home ownership.Home) error {
	rec.SetHome(home)
	if reflect.DeepEqual(&rec, v.Record()) {
		return nil
	}
	if err := r.store.EnsureVerified(v.Record()); err != nil {
		return err
	}
	hasNewRole := home.Role != v.Record().Replica.Role
	if err := v.Save(step, rec); err != nil {
		return err
	}
	if hasNewRole {
		r.volumes.Announce(v, live.NewSettings)
	}
	return nil
}
