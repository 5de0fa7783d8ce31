package volumes

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"slices"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Replayer makes sure that a volume's data is at its path. After a start, and whenever the data may have moved, it
// runs the plugin's create again. That is a replay. The caller holds the volume's lock.
type Replayer struct {
	log      hclog.Logger
	volumes  *live.Volumes
	disks    *disk.Set
	backings *backing.Node
	copier   *transfer.Copier
	attacher volume.Attacher
}

// EnsureReplayed finds a volume's storage. Unlike Sources.EnsureReady, it leaves a revert or a move unfinished.
func (r *Replayer) EnsureReplayed(ctx context.Context, v *live.Volume) error {
	rec := v.Record()
	if rec.Phase != state.Ready {
		return live.ErrBeingDeleted
	}
	if err := r.CheckResponsive(v); err != nil {
		return err
	}
	if err := r.volumes.EnsureDurable(v); err != nil {
		return err
	}
	if err := volume.AsError(backing.Unconfirmed(rec)); err != nil {
		return err
	}
	// A failed replay is tried again until it succeeds, but not under a workload.
	isDue := v.ReplayProblem() != nil && !r.volumes.IsMounted(rec)
	// A replay sets a lost limit again, which disturbs no workload.
	if !r.backings.LacksLimit(rec) && (v.IsReplayed() && !isDue && v.Backing().Undisturbed(rec) || r.confirmInUse(v)) {
		return nil
	}
	v.SetReplayed(false)
	problem := r.replay(ctx, v, false)
	v.SetReplayProblem(nil)
	if problem != nil && problem.Reason == volume.ReplayFailed && ctx.Err() == nil && v.Backing().Salvage(v.Record()) {
		r.log.Error("replay failed, but the volume's directory is in place and will be used", "name", rec.Name, "id", rec.ID, "error", problem.Message)
		v.SetReplayProblem(volume.NewImpairment(volume.ReplayFailed, "its directory is in place and can be mounted, but %s", problem.Message))
		v.SetReplayed(true)
		problem = nil
	}
	v.SetProblem(problem)
	return volume.AsError(problem)
}

// CheckResponsive refuses work that would get stuck, and hold the volume's lock and a thread, in storage that hangs.
func (r *Replayer) CheckResponsive(v *live.Volume) error {
	rec := v.Record()
	if _, err := r.disks.Usable(rec.Disk); errors.Is(err, watchdog.ErrHung) {
		return err
	}
	// Before its first replay, a plugin's path is left to the plugin, which has a time limit and may repair it.
	if rec.Managed || !rec.Borrowed && !v.IsReplayed() {
		return nil
	}
	if _, err := watchdog.Ask(v.Looks(), watchdog.LongWait, func() error { _, err := fspath.Stat(rec.RealPath); return err }); err != nil {
		return ErrHungAt(rec.RealPath)
	}
	return nil
}

// ErrHungAt returns the error for storage that does not answer.
func ErrHungAt(path string) error {
	return volume.ErrPrecondition.Errorf("the storage at %q %w: look for the cause in the kernel's log, or at its server", path, watchdog.ErrHung)
}

// confirmInUse takes a volume that has stayed mounted since the last run as it is, since a plugin's create might
// disturb the workload.
func (r *Replayer) confirmInUse(v *live.Volume) bool {
	rec := v.Record()
	if v.IsReplayed() || v.Problem() != nil || !r.volumes.IsMounted(rec) {
		return false
	}
	if rec.Kind == state.Device && r.attacher.Examine(r.backings.Storage(rec)) != nil {
		return false // The recorded name may be another device's by now.
	}
	l, err := v.Backing().Locate(rec, volume.Answer{Path: rec.Path})
	if err != nil || l.Replaces(rec) || rec.Kind == state.Directory && !r.someTargetShows(rec, cmp.Or(l.RealPath, r.backings.Path(rec))) {
		return false
	}
	v.Backing().Confirm(l)
	v.SetReplayed(true)
	return true
}

// someTargetShows reports whether a workload is using just this directory. It is not if the stage is only a
// placeholder, or if the plugin's mount has come off and left the bare directory at the volume's path.
func (r *Replayer) someTargetShows(rec *state.Volume, dir string) bool {
	want, err := fspath.Stat(dir)
	return err == nil && slices.ContainsFunc(r.attacher.Mounts(rec.ID), func(target string) bool {
		seen, err := fspath.Stat(target)
		return err == nil && seen.ID == want.ID
	})
}

// replay runs the plugin's create for an existing volume. With accept, another directory than before will do.
func (r *Replayer) replay(ctx context.Context, v *live.Volume, accept bool) *volume.Problem {
	old := v.Record()
	plugin, problem := v.Backing().Plugin(old)
	if problem == nil && (old.Managed || plugin == nil) {
		problem = r.backings.Missing(old)
	}
	if problem != nil || plugin == nil {
		v.SetReplayed(problem == nil)
		return problem
	}
	failed := func(err error) *volume.Problem {
		return volume.NewProblem(volume.ReplayFailed, "it could not be restored, which the next use will try again: %v", err)
	}
	if repairer, ok := plugin.(volume.Repairer); ok && !r.volumes.IsMounted(old) {
		if err := repairer.Repair(ctx, r.backings.Request(old, old.Asked)); err != nil {
			return failed(err)
		}
		r.disks.Named(old.Disk).WakePurge()
	}
	// A plugin that has grown the volume may refuse the old size.
	answer, err := r.runPlugin(ctx, "replay.plugin", v, plugin, cmp.Or(old.Intent.Size, old.Asked))
	if err != nil && old.Intent.Kind == state.Expand {
		answer, err = r.runPlugin(ctx, "replay.plugin", v, plugin, old.Asked)
	}
	if errors.Is(err, fs.ErrNotExist) && old.Borrowed {
		return cmp.Or(r.backings.Missing(old), failed(err))
	} else if err != nil {
		return failed(err)
	}
	rec := *old
	if _, replaced, err := r.relocate(v, &rec, answer, accept); err != nil {
		return failed(err)
	} else if replaced != nil {
		return replaced
	}
	if accept && rec.Intent.Kind == state.Revert {
		rec.Intent = state.Intent{} // It would write over the data that the user has just chosen.
	}
	if rec.Intent != old.Intent || rec.Path != old.Path || rec.RealPath != old.RealPath || rec.Birth != old.Birth || rec.InMemory != old.InMemory {
		if err := v.Save("replay.record", rec); err != nil {
			return failed(err)
		}
	}
	v.SetReplayed(true)
	return nil
}

// runPlugin runs the create of a volume that exists. A plugin may grow the filesystem on its own device, so that is
// not frozen meanwhile.
func (r *Replayer) runPlugin(ctx context.Context, step string, v *live.Volume, plugin volume.Plugin, size state.Bounds) (volume.Answer, error) {
	rec := v.Record()
	if rec.Kind == state.Device && !rec.Block {
		unlock, err := r.copier.ExcludeFreeze(ctx, rec.ID)
		if err != nil {
			return volume.Answer{}, err
		}
		defer unlock()
	}
	return runCreate(ctx, step, v, plugin, r.backings.Request(rec, size))
}

// runCreate runs a volume's plugin between the fault points of a step.
func runCreate(ctx context.Context, step string, v *live.Volume, plugin volume.Plugin, req volume.Request) (volume.Answer, error) {
	fault.Point(step + ".before")
	answer, err := v.Backing().Create(ctx, plugin, v.Record(), req)
	fault.Point(step + ".after")
	return answer, volume.AsNoRoom(err)
}

// relocate applies a later answer of the plugin to rec, unless that would put other data in the volume's place.
func (r *Replayer) relocate(v *live.Volume, rec *state.Volume, answer volume.Answer, accept bool) (l volume.Location, replaced *volume.Problem, err error) {
	if l, err = v.Backing().Locate(rec, answer); err != nil {
		return l, nil, err
	}
	if l.Replaces(rec) && !accept {
		r.backings.KeepRecordedPath(rec)
		return l, volume.NewProblem(volume.DataReplaced,
			"%q is not the directory that held its data, so a disk may be missing: bring the data back, or run \"hostpath-csi volume accept\" to go on with what is there", l.Path), nil
	}
	l.Apply(rec)
	v.Backing().Confirm(l)
	return l, nil, nil
}
