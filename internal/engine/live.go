package engine

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// liveVolume is a volume's record, with what this run has learnt of it. Health reads the problems without the lock.
type liveVolume struct {
	records.Entry[state.Volume]
	backing backing.Backing

	// replayed says that the data has been found at its path since the start.
	replayed atomic.Bool
	// slowToMeasure says that the last measurement of its headroom took long.
	slowToMeasure atomic.Bool
	// lastProblem is why the last replay or delete failed.
	lastProblem atomic.Pointer[volume.Problem]
	// replayProblem is why the last replay failed, if the volume is used nonetheless because its directory is in place.
	replayProblem atomic.Pointer[volume.Problem]

	looks watchdog.Guard // for looks at the storage, which may hang
	usage atomic.Pointer[directoryUsage]

	schedule atomic.Pointer[scheduleState] // nil until it has had a scheduled snapshot
	replica  atomic.Pointer[replicaState]  // nil unless it has had another home
	// backingUp is a backup that needs the volume's own storage now.
	backingUp atomic.Pointer[backgroundRun]
	// unsharing is the copying of its shared blocks, on a disk that others are filling.
	unsharing atomic.Pointer[backgroundRun]
	kept      atomic.Pointer[keptState] // nil unless it is deleted
}

// liveSnapshot is a snapshot's record.
type liveSnapshot struct {
	records.Entry[state.Snapshot]
	// notBefore is as in keptState, for a snapshot that is deleted and kept.
	notBefore atomic.Pointer[time.Time]
}

// lazily returns what a pointer holds, after giving it a zero value if it has none. Most volumes never need one.
func lazily[T any](p *atomic.Pointer[T]) *T {
	for {
		if value := p.Load(); value != nil {
			return value
		}
		p.CompareAndSwap(nil, new(T))
	}
}

func (p *parts) newVolume(rec *state.Volume) *liveVolume {
	return &liveVolume{backing: p.backings.New(rec)}
}

// volumeRecord returns the record with a UUID or a static name, in whatever phase, or nil.
func (p *parts) volumeRecord(id string) *state.Volume {
	if v := p.volumes.ByID(id); v != nil {
		return v.Record()
	}
	return nil
}

// hasRecord reports whether a volume, a snapshot or a leftover has a UUID.
func (p *parts) hasRecord(id string) bool {
	return p.volumes.ByID(id) != nil || p.snapshots.ByID(id) != nil || p.store.Leftovers.ByID(id) != nil
}

func (p *parts) isBeingCreated(id string) bool {
	v, s := p.volumes.ByID(id), p.snapshots.ByID(id)
	return v != nil && v.Record().Phase == state.Creating || s != nil && s.Record().Phase == state.Creating
}

func (p *parts) isMounted(rec *state.Volume) bool { return len(p.attacher.Mounts(rec.ID)) > 0 }

// pluginOf returns a volume's plugin, if that and the volume's disk are there.
func pluginOf(v *liveVolume) (volume.Plugin, error) {
	plugin, lack := v.backing.Plugin(v.Record())
	return plugin, volume.AsError(lack)
}

// runCreate runs a volume's plugin between the fault points of a step.
func runCreate(ctx context.Context, step string, v *liveVolume, plugin volume.Plugin, req volume.Request) (volume.Answer, error) {
	fault.Point(step + ".before")
	answer, err := v.backing.Create(ctx, plugin, v.Record(), req)
	fault.Point(step + ".after")
	return answer, volume.AsNoRoom(err)
}

// change runs fn on an existing volume, under its lock.
func (p *parts) change(ctx context.Context, v *liveVolume, fn func(context.Context) error) error {
	return volume.About("volume", v.Record().Name, p.work.do(ctx, v.Lock, fn))
}
