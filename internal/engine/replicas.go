package engine

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync/atomic"

	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Replicas are what the keeper of a volume's other homes needs. It decides when to talk to whom; the package
// ownership decides what may follow from that; and the engine keeps the records and the storage in step with it.
//
// A standby has the volume's record, name and reservation, but no storage that could be mounted: only moments.
// An old copy of the state that takes it for the primary thus finds nothing to mount.
type Replicas struct {
	*parts
	volumeOps *Volumes
}

// Follower is the keeper of the other homes.
type Follower interface {
	// Changed is told of a volume with other homes whose record has changed or gone, or that has been unmounted.
	// It must not block.
	Changed(id string)
	// Status tells how the contact with a volume's other homes is going.
	Status(rec *state.Volume) ([]volume.Home, *volume.Problem)
	// DivergedElsewhere returns the divergence snapshots that nodes which are no longer homes have told of.
	DivergedElsewhere(rec *state.Volume) []Divergence
	// CheckLost returns nil if no node has a copy of a volume, and otherwise says what to do with that copy.
	CheckLost(ctx context.Context, id string) error
}

// replicaState is what this run has learnt of a volume with other homes.
type replicaState struct {
	// uses counts what may have changed the volume's content.
	uses atomic.Uint64
	// settled, while uses is as it was then, names a moment that has all of the idle volume's content.
	settled atomic.Pointer[settledMoment]
	// branch is that of the moments taken in this run and term. The volume's lock guards it.
	branch     string
	branchTerm ownership.Term
	// running is the work on its moments, and sending the copy of the whole of it.
	running, sending atomic.Pointer[backgroundRun]
}

type settledMoment struct {
	uses   uint64
	moment ownership.Moment
}

// isSettled reports whether the volume is known to hold just what its last moment does.
func (v *liveVolume) isSettled() bool {
	rs := lazily(&v.replica)
	s := rs.settled.Load()
	return s != nil && s.uses == rs.uses.Load() && s.moment == v.Record().Replica.History.Last()
}

// touch comes before anything that may change a volume's content.
func (v *liveVolume) touch() {
	if rs := v.replica.Load(); rs != nil {
		rs.uses.Add(1)
		if run := rs.sending.Load(); run != nil {
			run.interrupt()
		}
	}
}

// newToken returns a random name for a branch or a copy.
func newToken() string { return rand.Text()[:12] }

// Follow has f told of each volume with other homes: now, and whenever one changes.
func (r *Replicas) Follow(f Follower) {
	r.follower.Store(&f)
	for _, id := range r.IDs() {
		f.Changed(id)
	}
}

// announce tells those who work on top of the engine that a volume has changed.
func (p *parts) announce(v *liveVolume) {
	p.announceSchedule(v)
	p.announceHomes(v)
	p.announceToBackups(v)
}

func (p *parts) announceHomes(v *liveVolume) {
	if f := p.follower.Load(); f != nil && v.Record().Replica != nil {
		(*f).Changed(v.WholeID())
	}
}

// IDs returns the volumes that have or have had other homes, in any role, and deleted ones too.
func (r *Replicas) IDs() (ids []string) {
	for _, v := range r.volumes.Under(records.ReplicatedVolumes) {
		if v.Record().Phase == state.Ready {
			ids = append(ids, v.WholeID())
		}
	}
	slices.Sort(ids)
	return ids
}

// find returns a ready volume in any role, deleted or not.
func (r *Replicas) find(id string) (*liveVolume, error) {
	v, err := r.findAny(id)
	if err != nil || v.Record().Phase != state.Ready {
		return nil, volume.NotFound("volume", id)
	}
	return v, nil
}

// Record returns the record of a ready volume in any role, or nil. The caller must not change it.
func (r *Replicas) Record(id string) *state.Volume {
	if v, err := r.find(id); err == nil {
		return v.Record()
	}
	return nil
}

// Named returns the ID of the volume that holds a name, or nothing.
func (r *Replicas) Named(name string) string {
	if v := r.volumes.ByName(name); v != nil {
		return v.WholeID()
	}
	return ""
}

// Describe is Volumes.Get for a volume in any role that is not deleted.
func (r *Replicas) Describe(id string) (volume.Volume, bool) {
	rec := r.Record(id)
	if rec == nil || rec.Deleted != 0 {
		return volume.Volume{}, false
	}
	return r.backings.Describe(rec), true
}

// Locate tells what this node has of a volume. To find a tombstone takes a reading of the record logs.
func (r *Replicas) Locate(id string, tombstone bool) volume.Whereabouts {
	v, err := r.findAny(id)
	if err != nil {
		var found volume.Whereabouts
		if local, _, _ := ident.Split(id); tombstone {
			found.Presence, found.Tombstone = r.store.Fate(local)
		}
		return found
	}
	rec := v.Record()
	if rec.Replica == nil {
		return volume.Whereabouts{Presence: volume.AsPrimary, Primary: r.nodeKey}
	}
	found := volume.Whereabouts{Presence: volume.AsPrimary, Primary: rec.Replica.View.Term.Primary, Travels: true}
	switch home := rec.Replica; {
	case home.Role == ownership.Former && home.View.HasHome(home.Node):
		found.Presence, found.Tombstone = volume.DeletedHere, new(ownership.Tombstone(home.Home))
	case home.Role == ownership.Former:
		found.Presence = volume.OldCopy
	case rec.Phase == state.Ready && (rec.IsStandby() || r.store.IsUnverified(rec.ID)):
		// A primary whose disk has been absent since the start cannot record that another node has been promoted.
		found.Presence = volume.AsStandby
	case rec.IsStandby():
		found.Presence = volume.Unknown
	}
	return found
}

// ensureAgreed comes before any use of a volume with other homes, and before its record is changed or told to them.
// Its lock is held.
func (p *parts) ensureAgreed(v *liveVolume) error {
	if err := p.store.EnsureLogged(v.Record()); err != nil {
		return err
	}
	return v.RewriteIfUncertain()
}

// locked runs fn under the lock of a ready volume with other homes.
func (r *Replicas) locked(ctx context.Context, id string, fn func(context.Context, *liveVolume) error) error {
	v, err := r.find(id)
	if err != nil {
		return err
	}
	return r.work.do(ctx, v.Lock, func(ctx context.Context) error {
		if rec := v.Record(); rec.Phase != state.Ready || rec.Replica == nil {
			return volume.NotFound("volume", id)
		}
		return fn(ctx, v)
	})
}

// saveHome commits the next state of a volume's home, if that is another. Its lock is held.
func (r *Replicas) saveHome(step string, v *liveVolume, rec state.Volume, home ownership.Home) error {
	if rec.SetHome(home); reflect.DeepEqual(&rec, v.Record()) {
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
		r.announce(v)
	}
	return nil
}

// MayTell reports whether other homes may be told of a record that has been read before this call.
func (r *Replicas) MayTell(rec *state.Volume) bool { return r.store.IsLogged(rec.ID) }

// MountsOf returns where a volume is staged or published here.
func (r *Replicas) MountsOf(id string) []string {
	local, _, _ := ident.Split(id)
	return r.attacher.Mounts(local)
}

// CheckUnmounted returns ErrInUse if a volume is staged or published here.
func (r *Replicas) CheckUnmounted(id string) error {
	if mounts := r.MountsOf(id); len(mounts) > 0 {
		return errInUse(mounts[0])
	}
	return nil
}

// IsMounted reports whether a volume is staged or published here.
func (r *Replicas) IsMounted(id string) bool { return r.CheckUnmounted(id) != nil }

// targets returns where a volume is staged, and where it is published.
func (r *Replicas) targets(local string) (stages, publishes []string) {
	if lister, ok := r.attacher.(volume.StageLister); ok {
		stages = lister.Stages(local)
	}
	return stages, slices.DeleteFunc(slices.Clone(r.attacher.Mounts(local)), func(target string) bool { return slices.Contains(stages, target) })
}

// IsPublished reports whether a workload has a volume here.
func (r *Replicas) IsPublished(id string) bool {
	local, _, _ := ident.Split(id)
	_, publishes := r.targets(local)
	return len(publishes) > 0
}

// Unstage takes off the stages of a volume that has no publish, for an orchestrator that will not get to it.
func (r *Replicas) Unstage(ctx context.Context, id string) error {
	return r.locked(ctx, id, func(ctx context.Context, v *liveVolume) error {
		rec := v.Record()
		stages, publishes := r.targets(rec.ID)
		if len(publishes) > 0 {
			return errInUse(publishes[0])
		}
		for _, stage := range stages {
			if err := r.attacher.Unmount(ctx, r.backings.StorageToUnmount(rec), volume.Target{Path: stage, Staging: true}); err != nil {
				return err
			}
		}
		return nil
	})
}

// ErrInUse marks the refusal of a step that needs the volume idle, and that may be tried again.
var ErrInUse = errors.New("it is in use")

func errInUse(target string) error {
	return volume.ErrPrecondition.Errorf("%w, at %q", ErrInUse, target)
}

// checkIdle makes sure that nothing on the machine uses a volume. Its lock is held.
func (r *Replicas) checkIdle(ctx context.Context, v *liveVolume) error {
	if err := r.CheckUnmounted(v.WholeID()); err != nil {
		return err
	}
	err := r.release(ctx, v)
	if errors.Is(err, volume.ErrPrecondition) {
		return fmt.Errorf("%w: %w", ErrInUse, err)
	}
	return err
}
