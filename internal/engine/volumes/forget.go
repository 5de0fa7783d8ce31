package volumes

import (
	"context"
	"errors"

	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// Forget removes the record of a leftover, or of a plugin's volume that is not mounted, and leaves its storage
// as it is. That is the way out where a delete is refused or cannot succeed.
func (vs *Volumes) Forget(ctx context.Context, id string) error {
	v, err := vs.volumes.Find(id)
	if errors.Is(err, records.ErrKept) {
		v, err = vs.volumes.FindAny(id)
	}
	if errors.Is(err, volume.ErrNotFound) {
		return vs.forgetLeftover(ctx, id, err)
	} else if err != nil {
		return err
	}
	return vs.volumes.ChangeRecord(ctx, v, func(ctx context.Context) error {
		rec := v.Record()
		if err := v.Backing().Refusal(rec, backing.Forget); err != nil {
			return err
		}
		if mounts := vs.attacher.Mounts(rec.ID); len(mounts) > 0 {
			return volume.ErrPrecondition.Errorf("it is still mounted at %q: stop the workload, then try again", mounts[0])
		}
		if err := v.AwaitUnpinned(ctx); err != nil {
			return err
		}
		if err := v.PrepareRemoval(); err != nil {
			return err
		}
		defer vs.remover.releaseIfRemoved(v)
		return vs.store.Leftovers.Drop("forget.record", rec.ID, v.Remove())
	})
}

func (vs *Volumes) forgetLeftover(ctx context.Context, id string, notFound error) error {
	local, _, _ := ident.Split(id)
	leftover := vs.store.Leftovers.ByID(local)
	if leftover == nil {
		return notFound
	}
	// A retry of the create that left it holds the name while it uses the leftover's ID.
	return vs.work.Do(ctx, vs.volumes.NameLock(leftover.Name), func(context.Context) error { return vs.store.Leftovers.Drop("forget.record", local) })
}
