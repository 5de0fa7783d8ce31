package volumes

import (
	"context"
	"fmt"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// rollBack removes what a failed first creation made, as far as that is known to be ours, and returns the failure.
func (r *Remover) rollBack(ctx context.Context, v *live.Volume, cause error, resumed bool) error {
	if ctx.Err() != nil {
		return work.ErrClosing // The intent stands, and the next start acts on it.
	}
	cause = volume.AsNoRoom(cause)
	rec := *v.Record()
	var err error
	switch verdict := v.Backing().JudgeFailedCreate(&rec, cause, resumed); {
	case verdict.Keeps():
		err = r.keepAsLeftover(v, cause.Error())
		cause = fmt.Errorf("%w; the driver left the storage alone and did not run the plugin's delete, since it may hold someone's data: see \"hostpath-csi doctor\"", cause)
	case verdict.NothingLeft():
		err = r.RemoveRecord("rollback.record", v)
	default:
		// Even unrecorded, the rollback goes ahead: the intent that remains is as good a hold on the name.
		rec.Phase = state.Abandoned
		if v.Save("rollback.intent", rec) != nil {
			v.Remember(rec)
		}
		err = r.destroy(ctx, "rollback", v, verdict)
	}
	if err != nil {
		r.chores.NoteUnremoved("an unfinished volume", rec.Name, rec.ID, rec.Disk, err)
		return fmt.Errorf("%w; undoing it failed too, and will be retried: %v", cause, err) //nolint:errorlint // The kind is the cause's.
	}
	return cause
}

// resumeRollback takes up a rollback that was interrupted or has failed.
func (r *Remover) resumeRollback(ctx context.Context, v *live.Volume) error {
	if _, err := v.Plugin(); err != nil {
		return err
	}
	switch verdict := v.Backing().JudgeRollback(v.Record()); {
	case verdict.Keeps():
		return r.keepAsLeftover(v, "data appeared in its storage while it was being rolled back")
	case verdict.NothingLeft():
		return r.RemoveRecord("delete.record", v)
	default:
		return r.destroy(ctx, "delete", v, verdict)
	}
}

// keepAsLeftover turns the record of a failed creation into that of a leftover, which frees its name.
func (r *Remover) keepAsLeftover(v *live.Volume, failure string) error {
	rec := *v.Record()
	rec.Phase, rec.Claimed, rec.Failure = state.Abandoned, false, failure
	defer r.releaseIfRemoved(v)
	if err := r.store.Leftovers.Put("rollback.record", rec, v.Remove()); err != nil {
		return err
	}
	r.log.Warn("left the storage of a failed create alone", "name", rec.Name, "id", rec.ID, "plugin", rec.Plugin, "path", rec.Path)
	return nil
}
