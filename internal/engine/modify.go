package engine

import (
	"cmp"
	"context"
	"fmt"

	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Modify changes a volume's mutable parameters, all of them or none. It is one commit, and touches no storage.
func (vs *Volumes) Modify(ctx context.Context, id string, mutable map[string]string) error {
	v, err := vs.volumes.Find(id)
	if err != nil {
		return err
	}
	return vs.change(ctx, v, func(ctx context.Context) error {
		rec := *v.Record()
		switch {
		case rec.Deleted != 0:
			return records.ErrKept
		case rec.Phase != state.Ready:
			return errBeingDeleted
		}
		if err := cmp.Or(v.backing.Refusal(&rec, backing.Modify), volume.RefuseStandby(&rec), vs.store.EnsureVerified(&rec), volume.Modify(&rec, mutable)); err != nil {
			return err
		}
		if err := cmp.Or(vs.checkSchedule(&rec, rec.Kind), vs.checkBackupSchedule(&rec, v.Record())); err != nil {
			return err
		}
		if len(volume.ScheduleOf(&rec)) > 0 && len(volume.ScheduleOf(v.Record())) == 0 {
			if err := vs.checkRoomToShare(ctx, v); err != nil {
				return fmt.Errorf("its scheduled snapshots would have no room: %w", err)
			}
		}
		rec.Amend()
		if err := v.Save("modify.record", rec); err != nil {
			return err
		}
		vs.announce(v)
		return nil
	})
}
