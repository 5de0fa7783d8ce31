// Package live holds a node's volumes and snapshots while the driver runs: each record with its lock, and what this run
// has learnt of it. Every operation finds its volume here, and the parts on top of the engine hear of changes here.
package live

import (
	"context"
	"sync/atomic"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// ErrBeingDeleted refuses a request for a volume whose delete has begun.
var ErrBeingDeleted = volume.ErrPrecondition.Errorf("it is being deleted: repeat the delete to finish that")

// Volume is a volume's record, with what this run has learnt of it. All of that can be read without its lock.
type Volume struct {
	records.Entry[state.Volume]
	backing backing.Backing

	replayed               atomic.Bool
	replacements           atomic.Uint32
	uses                   atomic.Uint64
	problem, replayProblem atomic.Pointer[volume.Problem]
	looks                  watchdog.Guard
	attachments            atomic.Pointer[attachment]
}

// Backing returns the storage behind the volume.
func (v *Volume) Backing() backing.Backing { return v.backing }

// Plugin returns the volume's plugin, if that and the volume's disk are there.
func (v *Volume) Plugin() (volume.Plugin, error) {
	plugin, lack := v.backing.Plugin(v.Record())
	return plugin, volume.AsError(lack)
}

// Lock waits for the right to change the volume. It counts as a use, since its holder may change the content.
func (v *Volume) Lock(ctx context.Context) (unlock func(), err error) {
	if unlock, err = v.Entry.Lock(ctx); err == nil {
		v.NoteUse()
	}
	return unlock, err
}

// LockRecord is Lock for a caller who leaves the content as it is. It does not count as a use.
func (v *Volume) LockRecord(ctx context.Context) (unlock func(), err error) { return v.Entry.Lock(ctx) }

// Uses returns a count that rises before anything that may change the content of an unmounted volume, a mount included.
func (v *Volume) Uses() uint64 { return v.uses.Load() }

// NoteUse counts a use by a caller who holds only a pin or LockRecord, and turns out to change the content after all.
func (v *Volume) NoteUse() {
	v.uses.Add(1)
	if runs := Peek[backgroundRuns](v); runs != nil {
		runs.untilUse.Interrupt()
	}
}

// NoteReplaced says that the volume has other storage now, so that what was known of the old one no longer holds.
func (v *Volume) NoteReplaced() {
	v.problem.Store(nil)
	v.replacements.Add(1)
}

// Replacements returns how often NoteReplaced has been called.
func (v *Volume) Replacements() uint32 { return v.replacements.Load() }

// IsReplayed reports whether the data has been found at its path since the start.
func (v *Volume) IsReplayed() bool { return v.replayed.Load() }

// SetReplayed sets what IsReplayed reports. With false, the next use runs the plugin again.
func (v *Volume) SetReplayed(replayed bool) { v.replayed.Store(replayed) }

// Problem returns why the last replay, revert or delete has failed, or nil.
func (v *Volume) Problem() *volume.Problem { return v.problem.Load() }

// SetProblem sets what Problem returns.
func (v *Volume) SetProblem(p *volume.Problem) { v.problem.Store(p) }

// ReplayProblem returns why the last replay has failed, for a volume that is used anyway since its directory is in place.
func (v *Volume) ReplayProblem() *volume.Problem { return v.replayProblem.Load() }

// SetReplayProblem sets what ReplayProblem returns.
func (v *Volume) SetReplayProblem(p *volume.Problem) { v.replayProblem.Store(p) }

// Looks returns the watchdog for looks at the storage, which may hang.
func (v *Volume) Looks() *watchdog.Guard { return &v.looks }

// backgroundRuns are those that read a volume's storage now.
type backgroundRuns struct{ untilRequest, untilUse work.Background }

// BeginBackground starts work that no user has asked for, such as a scheduled snapshot, a sync or a backup. Its context
// ends when a request needs the storage to itself. The work calls end after it has dropped its pin.
func (v *Volume) BeginBackground(ctx context.Context) (_ context.Context, end func()) {
	return Attached[backgroundRuns](v).untilRequest.Begin(ctx)
}

// BeginWhileIdle is BeginBackground for work that any use of the volume ends too.
func (v *Volume) BeginWhileIdle(ctx context.Context) (_ context.Context, end func()) {
	return Attached[backgroundRuns](v).untilUse.Begin(ctx)
}

// AwaitUnpinned refuses a change to a volume that a user is copying. Background work is interrupted instead, since no
// user could know when it runs. The volume's lock is held, so no other copy can begin.
func (v *Volume) AwaitUnpinned(ctx context.Context) error {
	if runs := Peek[backgroundRuns](v); runs != nil {
		runs.untilRequest.InterruptAndWait(ctx)
		runs.untilUse.InterruptAndWait(ctx)
	}
	return v.CheckUnpinned()
}
