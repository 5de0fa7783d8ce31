package volumes

import (
	"cmp"
	"context"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Rename gives a volume another name, in one commit. Its standbys take the name with their next sync, and its plugin
// goes on knowing it by the first. Without force, it refuses a volume that an orchestrator is known to have.
func (vs *Volumes) Rename(ctx context.Context, id, name string, force bool) error {
	v, err := vs.volumes.Find(id)
	if err := cmp.Or(err, volume.CheckName(name)); err != nil {
		return err
	}
	return volume.About("volume", v.Record().Name, vs.work.Do(ctx, vs.volumes.NameLock(name), func(ctx context.Context) error {
		unlock, err := v.LockRecord(ctx)
		if err != nil {
			return err
		}
		defer unlock()
		rec := *v.Record()
		switch holder, refusal := vs.volumes.ByName(name), vs.checkModifiable(v); {
		case refusal != nil:
			return refusal
		case holder == v:
			return v.RewriteIfUncertain() // The answer to an earlier call may have been lost.
		case holder != nil:
			return volume.ErrExists.Errorf("volume %s has the name %q: choose another", holder.WholeID(), name)
		case rec.Maker == state.Pod:
			return volume.ErrPrecondition.Errorf("it is an inline volume, which its pod finds by this name: clone it under the new one")
		case volume.IsOrchestrated(&rec) && !force:
			return volume.ErrPrecondition.Errorf("its orchestrator knows it by this name, and would get a new, empty volume by creating that again: " +
				"rename it with --force, and on Nomad put the new name into its specification")
		}
		volume.SetName(&rec, name)
		rec.Amend()
		if err := v.Save("rename.record", rec); err != nil {
			return err
		}
		vs.volumes.Announce(v, live.NewSettings)
		return nil
	}))
}
