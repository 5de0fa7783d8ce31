package hostvol

import (
	"context"
	"errors"
	"fmt"

	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// disposal is what becomes of the storage of a failed creation.
type disposal int

const (
	keepAsLeftover disposal = iota // it stays, and is reported
	runDelete
	nothingMade // only the record goes
)

// failedCreate is what is known of a first creation that failed.
type failedCreate struct {
	builtIn  bool    // its storage can only be the driver's own, or is never removed
	answered bool    // the plugin gave a path that was accepted
	found    finding // at that path, or else under the volume's ID
	declined bool    // the plugin said that it failed, and so has cleaned up after this run
	resumed  bool    // an earlier run may have made something
	overlaps bool    // the plugin answered with another volume's storage
}

func (f failedCreate) disposal() disposal {
	switch {
	case f.builtIn:
		return runDelete
	case f.found == taken:
		return nothingMade
	case f.answered && f.found != foreign:
		return runDelete
	case f.answered, f.declined && f.resumed:
		return keepAsLeftover
	case f.declined, f.overlaps && f.found == absent:
		return nothingMade
	case f.found == ours:
		return runDelete
	}
	return keepAsLeftover
}

func (m *Manager) describeFailure(v *volume, cause error, resumed bool) failedCreate {
	rec := v.record()
	_, overlaps := errors.AsType[overlapError](cause)
	f := failedCreate{
		builtIn: !isExternal(rec), answered: rec.Path != "", declined: errors.Is(cause, ErrDeclined), resumed: resumed, overlaps: overlaps,
	}
	switch {
	case f.builtIn:
	case f.answered:
		f.found = m.findAnswered(v)
	default:
		f.found = m.findUnderID(rec)
	}
	return f
}

// isExternal reports whether a plugin decides where the storage is, and removes it.
func isExternal(rec *state.Volume) bool { return !rec.Managed && !isReservedPlugin(rec.Plugin) }

// rollBack removes what a failed first creation made, as far as that is known, and returns the failure.
func (m *Manager) rollBack(ctx context.Context, v *volume, cause error, resumed bool) error {
	cause = asNoRoom(cause)
	rec := *v.record()
	if ctx.Err() != nil {
		return errClosing // The intent stands, and the next start acts on it.
	}
	var err error
	switch m.describeFailure(v, cause, resumed).disposal() {
	case keepAsLeftover:
		err = m.keepLeftover(v, cause.Error())
		cause = fmt.Errorf("%w; the driver left the storage alone and did not run the plugin's delete, since it may hold someone's data: see \"hostpath-csi doctor\"", cause)
	case nothingMade:
		err = m.forget("rollback.record", v)
	case runDelete:
		rec.Phase = state.Abandoned
		// Even unrecorded, the rollback goes ahead: the intent that remains is as good a hold on the name.
		if m.ballast.spend(func() error { return m.save("rollback.intent", v, rec) }) != nil {
			m.adopt(v, &rec)
		}
		err = m.destroy(ctx, "rollback", v, m.createdPath(v))
	}
	if err != nil {
		m.log.Error("rollback failed, and will be retried", "name", rec.Name, "id", rec.ID, "error", err)
		return fmt.Errorf("%w; undoing it failed too, and will be retried: %v", cause, err) //nolint:errorlint // The kind is the cause's.
	}
	return cause
}

// resumeRollback looks at the storage again, since someone may have put data there after the rollback began.
func (m *Manager) resumeRollback(ctx context.Context, v *volume) error {
	if _, err := m.pluginOf(v.record()); err != nil {
		return err
	}
	switch f := m.describeFailure(v, nil, true); {
	case !f.builtIn && f.found == foreign:
		return m.keepLeftover(v, "data appeared in its storage while it was being rolled back")
	case f.disposal() == nothingMade, f.disposal() == keepAsLeftover:
		return m.forget("delete.record", v) // What it had made under its ID is gone.
	}
	return m.destroy(ctx, "delete", v, m.createdPath(v))
}
