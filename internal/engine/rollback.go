package engine

import (
	"context"
	"fmt"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// rollBack removes what a failed first creation made, as far as that is known to be ours, and returns the failure.
func (vs *Volumes) rollBack(ctx context.Context, v *liveVolume, cause error, resumed bool) error {
	if ctx.Err() != nil {
		return errClosing // The intent stands, and the next start acts on it.
	}
	cause = volume.AsNoRoom(cause)
	rec := *v.Record()
	var err error
	switch verdict := v.backing.JudgeFailedCreate(&rec, cause, resumed); {
	case verdict.Keeps():
		err = vs.keepAsLeftover(v, cause.Error())
		cause = fmt.Errorf("%w; the driver left the storage alone and did not run the plugin's delete, since it may hold someone's data: see \"hostpath-csi doctor\"", cause)
	case verdict.NothingLeft():
		err = vs.removeRecord("rollback.record", v)
	default:
		// Even unrecorded, the rollback goes ahead: the intent that remains is as good a hold on the name.
		if rec.Phase = state.Abandoned; v.Save("rollback.intent", rec) != nil {
			v.Remember(rec)
		}
		err = vs.destroy(ctx, "rollback", v, verdict)
	}
	if err != nil {
		vs.noteUnremoved("an unfinished volume", rec.Name, rec.ID, rec.Disk, err)
		return fmt.Errorf("%w; undoing it failed too, and will be retried: %v", cause, err) //nolint:errorlint // The kind is the cause's.
	}
	return cause
}

// resumeRollback takes up a rollback that was interrupted or has failed.
func (vs *Volumes) resumeRollback(ctx context.Context, v *liveVolume) error {
	if _, err := pluginOf(v); err != nil {
		return err
	}
	switch verdict := v.backing.JudgeRollback(v.Record()); {
	case verdict.Keeps():
		return vs.keepAsLeftover(v, "data appeared in its storage while it was being rolled back")
	case verdict.NothingLeft():
		return vs.removeRecord("delete.record", v)
	default:
		return vs.destroy(ctx, "delete", v, verdict)
	}
}

// keepAsLeftover turns the record of a failed creation into that of a leftover, which frees its name.
func (vs *Volumes) keepAsLeftover(v *liveVolume, failure string) error {
	rec := *v.Record()
	rec.Phase, rec.Claimed, rec.Failure = state.Abandoned, false, failure
	defer vs.releaseIfRemoved(v)
	if err := vs.store.Leftovers.Put("rollback.record", rec, v.Remove()); err != nil {
		return err
	}
	vs.log.Warn("left the storage of a failed create alone", "name", rec.Name, "id", rec.ID, "plugin", rec.Plugin, "path", rec.Path)
	return nil
}
