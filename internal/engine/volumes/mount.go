package volumes

import (
	"context"
	"errors"
	"os"
	"slices"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/room"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Mounts are the operations that bring volumes to workloads. They record only failures and a first use, since the kernel keeps mounts.
type Mounts struct {
	log      hclog.Logger
	volumes  *live.Volumes
	ballast  *disk.Ballast
	backings *backing.Node
	attacher volume.Attacher
	room     *room.Keeper
	storage  *Storage
	sources  *Sources
}

// Mount stages or publishes a volume. Neither depends on the other having been done. A filesystem that is smaller than
// its storage is grown first, and is mounted even if that fails.
func (m *Mounts) Mount(ctx context.Context, id string, access volume.Access, target volume.Target) error {
	v, err := m.volumes.Find(id)
	if err != nil {
		return err
	}
	if err := volume.Describe(v.Record(), "").Supports(access); err != nil {
		return volume.ErrPrecondition.Errorf("volume %q: %s", v.Record().Name, err.Error()) // CSI gives this another code here.
	}
	if target.Path, err = m.backings.ResolveTarget(target.Path); err != nil {
		return err
	}
	if err := m.volumes.Change(ctx, v, func(ctx context.Context) error { return m.mount(ctx, v, target) }); err != nil {
		return err
	}
	m.room.AfterMount(ctx, v)
	return nil
}

func (m *Mounts) mount(ctx context.Context, v *live.Volume, target volume.Target) error {
	// A replay may bring a plugin's filesystem back. If not, the failure says more than the replay's error.
	err := m.sources.EnsureReady(ctx, v)
	if errors.Is(err, watchdog.ErrHung) {
		return err
	}
	onlyReads := target.Staging || target.ReadOnly || slices.Contains(target.Flags, "ro")
	if failure, readable := v.Backing().Failure(v.Record()); failure != nil && (!readable || !onlyReads) {
		return volume.AsError(failure)
	}
	if err != nil {
		return err
	}
	// After one failure, only a stage or an expansion tries again, or the first use: it can be slow.
	if v.Record().GrowthFailure == "" || target.Staging || !m.volumes.IsMounted(v.Record()) {
		if err := m.storage.growFilesystem(ctx, v); err != nil {
			m.log.Error("mounting a volume whose filesystem could not be grown", "name", v.Record().Name, "id", v.WholeID(), "error", err)
		}
	}
	err = m.ballast.Spend(func() error { return m.attacher.Mount(ctx, m.backings.Storage(v.Record()), target) })
	rec := *v.Record()
	if errors.Is(err, volume.ErrUnmountable) {
		rec.MountFailure = err.Error()
	} else if err == nil {
		rec.MountFailure = ""
		v.SetProblem(nil)
		if rec.Unused {
			rec.Unused, rec.FirstUsed = false, time.Now().UnixNano()
			defer m.volumes.Announce(v, live.NewSettings) // Its schedules take their first copies again.
		}
	}
	m.storage.saveFailures(v, rec)
	return err
}

// saveFailures records a change of a volume's GrowthFailure or MountFailure, or its first use. Its lock is held.
func (st *Storage) saveFailures(v *live.Volume, rec state.Volume) {
	if old := v.Record(); old.MountFailure == rec.MountFailure && old.GrowthFailure == rec.GrowthFailure && old.Unused == rec.Unused {
		return
	}
	if st.store.EnsureVerified(&rec) != nil || v.Save("failure.record", rec) != nil {
		v.Remember(rec) // It is then a problem until the driver stops.
	}
}

// Unmount undoes Mount. It takes no lock of the engine's, and works for a volume that the engine doesn't know.
func (m *Mounts) Unmount(ctx context.Context, id string, target volume.Target) (err error) {
	if target.Path, err = m.backings.ResolveTarget(target.Path); err != nil {
		// Nothing was ever mounted there, and it is not the caller's to remove.
		m.log.Warn("left a target alone", "id", id, "error", err)
		return nil
	}
	local, _, _ := ident.Split(id)
	s := volume.Storage{ID: local, Name: id}
	if v, err := m.volumes.Find(id); err == nil {
		s = m.backings.StorageToUnmount(v.Record())
		defer func() {
			if rec := v.Record(); rec.Replica != nil && !m.volumes.IsMounted(rec) {
				m.volumes.Announce(v, live.NewContent) // Its last user has left.
			}
		}()
	}
	return volume.About("volume", s.Name, m.attacher.Unmount(ctx, s, target))
}

// Targets returns the targets at which a volume is staged or published.
func (m *Mounts) Targets(id string) ([]string, error) {
	v, err := m.volumes.Find(id)
	if err != nil {
		return nil, err
	}
	return m.attacher.Mounts(v.Record().ID), nil
}

// Check returns ErrNotFound unless the volume is at path.
func (m *Mounts) Check(id, path string) error {
	v, err := m.volumes.Find(id)
	if err != nil {
		return err
	}
	rec := v.Record()
	// For raw block, the kubelet names a link of its own making.
	if rec.Block {
		if _, err := os.Lstat(path); err == nil {
			return nil
		}
	}
	// A look at a filesystem that hangs would keep the target busy, and so keep it from being unmounted.
	if slices.Contains(m.attacher.Mounts(rec.ID), fspath.Resolve(path)) {
		return nil
	}
	return volume.ErrNotFound.Errorf("volume %q is not mounted at %q: give a path where it is staged or published", rec.Name, path)
}
