package volumes

import (
	"context"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// removalPatience is how long an unpublish waits for its volume to go. The rest happens without it.
const removalPatience = 3 * time.Second

// Inline are the operations on volumes that a pod asks for in its own specification. Such a volume is made by its
// publish and named after the handle that the kubelet has chosen. Both steps run under the lock of that name, so
// whoever has the lock and finds the volume not mounted may delete it: an unpublish, or a sweep after a reboot.
type Inline struct {
	work           *work.Worker
	chores         *work.Chores
	volumes        *live.Volumes
	volumeOps      *Volumes
	mounts         *Mounts
	inlineMaxBytes int64
}

// Publish makes an inline volume, unless it is there already, and mounts it.
func (in *Inline) Publish(caller context.Context, handle string, attributes map[string]string, access volume.Access, target volume.Target) error {
	spec, err := volume.InlineSpec(handle, attributes, access, in.inlineMaxBytes)
	if err != nil {
		return err
	}
	spec.MountFlags = target.Flags
	o, err := volume.CheckSpec(spec)
	if err != nil {
		return err
	}
	o.Disk = disk.Default // The other disks, and the pools' room for snapshots, are the operator's to give out.
	return in.work.Do(caller, in.volumes.NameLock(handle), func(ctx context.Context) error {
		in.removeIfUnused(ctx, handle) // After a reboot, this call may come before the sweep.
		made, err := in.volumeOps.create(ctx, spec, o, state.Pod)
		if err != nil {
			return volume.About("inline volume", handle, err)
		}
		if err = in.mounts.Mount(ctx, made.ID, access, target); err != nil {
			in.removeIfUnused(ctx, handle) // The kubelet sends no unpublish for a publish that has failed.
		}
		return err
	})
}

func (in *Inline) find(handle string) *live.Volume {
	if v := in.volumes.ByName(handle); v != nil && v.Record().Maker == state.Pod {
		return v
	}
	return nil
}

// Resolve returns the ID of the inline volume with a handle. Any other text comes back as it is.
func (in *Inline) Resolve(handle string) string {
	if v := in.find(handle); v != nil {
		return v.WholeID()
	}
	return handle
}

// Unpublished follows an unmount, and deletes the volume if the handle is that of an inline one. It never fails, so
// that teardown gets through: a later sweep takes what stays.
func (in *Inline) Unpublished(caller context.Context, handle string) {
	if in.find(handle) != nil {
		caller, cancel := context.WithTimeout(caller, removalPatience)
		defer cancel()
		in.remove(caller, handle)
	}
}

// Sweep deletes the inline volumes of one disk that are no longer mounted, as after a reboot.
func (in *Inline) Sweep(d *disk.Disk) {
	for _, v := range in.volumes.Under(records.InlineVolumes) {
		if rec := v.Record(); rec.Disk == d.Name && !in.volumes.IsMounted(rec) {
			in.remove(in.work.Context(), rec.Name)
		}
	}
}

func (in *Inline) remove(caller context.Context, handle string) {
	_ = in.work.Do(caller, in.volumes.NameLock(handle), func(ctx context.Context) error {
		in.removeIfUnused(ctx, handle)
		return nil
	})
}

func (in *Inline) removeIfUnused(ctx context.Context, handle string) {
	v := in.find(handle)
	if v == nil || in.volumes.IsMounted(v.Record()) {
		return
	}
	if err := in.volumeOps.Delete(ctx, v.WholeID()); err != nil && !in.work.IsStop(err) {
		in.chores.NoteUnremoved("the inline volume of a pod that has gone", handle, v.Record().ID, v.Record().Disk, err)
	}
}
