package engine

import (
	"context"
	"errors"
	"io"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// sources opens what is to be copied. A volume or a snapshot on this node is pinned, so that it is not deleted
// meanwhile, but its lock is not kept.
type sources struct {
	*parts
	replayer *replayer
	remote   volume.Remote // nil for a node on its own
}

// open returns the source of a new volume, or nil if it is to be empty.
func (s *sources) open(ctx context.Context, from volume.Source, archive io.Reader) (*transfer.Source, error) {
	switch {
	case archive != nil:
		return transfer.FromArchive(archive), nil
	case from == volume.Source{}:
		return nil, nil
	case ident.IsBackupID(from.Snapshot):
		return s.openBackup(ctx, from.Snapshot)
	}
	if s.remote != nil && s.isElsewhere(from) {
		return transfer.FromRemote(ctx, s.remote, from)
	}
	return s.pin(ctx, from)
}

// isElsewhere reports whether another node may have a source. A snapshot stays where it was born, and a volume need not.
func (s *sources) isElsewhere(from volume.Source) bool {
	bornOn := ident.Node(from.Snapshot + from.Volume)
	if from.Snapshot != "" || bornOn == "" {
		return bornOn != "" && bornOn != s.nodeKey
	}
	return s.replayer.replicas.Locate(from.Volume, false).Presence != volume.AsPrimary
}

// pin opens a source on this node.
func (s *sources) pin(ctx context.Context, from volume.Source) (*transfer.Source, error) {
	if from.Snapshot != "" {
		return s.pinSnapshot(ctx, from.Snapshot)
	}
	return s.pinVolume(ctx, from.Volume)
}

func (s *sources) pinVolume(ctx context.Context, id string) (*transfer.Source, error) {
	v, err := s.volumes.Find(id)
	if err != nil {
		return nil, err
	}
	unlock, err := v.Lock(ctx)
	if errors.Is(err, records.ErrRemoved) {
		return nil, volume.NotFound("volume", id)
	} else if err != nil {
		return nil, err
	}
	defer unlock()
	if err := s.replayer.ready(s.work.ctx, v); err != nil {
		return nil, volume.About("source volume", v.Record().Name, err)
	}
	return s.pinLocked(v)
}

// pinLocked opens a volume whose lock is held, and whose storage has been located.
func (s *sources) pinLocked(v *liveVolume) (_ *transfer.Source, err error) {
	rec := v.Record()
	content := &volume.Content{
		Plugin: rec.Plugin, Image: rec.Kind != state.Directory, Filesystem: rec.Filesystem, Bytes: rec.Bytes, FilesystemBytes: rec.FilesystemBytes,
		LeastBytes: s.leastRequest(v), SectorBytes: rec.SectorBytes, Advisory: !rec.Enforced, Owner: rec.Owner,
	}
	if content.Image {
		// A plugin may have made more than the recorded size, and all of it must be copied.
		if content.Bytes, err = fspath.Size(s.backings.Path(rec)); err != nil {
			return nil, volume.About("source volume", rec.Name, err)
		}
	}
	return &transfer.Source{Content: content, Storage: s.backings.Storage(rec), Disk: rec.Disk, Live: true, Enforced: rec.Enforced, Unpin: v.Pin()}, nil
}

// leastRequest returns a size that is enough to ask for in a copy of a volume, and no more than was asked for the
// volume itself: Kubernetes refuses to restore into a claim below a snapshot's size.
func (s *sources) leastRequest(v *liveVolume) int64 {
	rec := v.Record()
	if rec.Requested > 0 || rec.Bytes == 0 {
		return min(rec.Requested, rec.Bytes)
	}
	// The record is of the first release, and has only what the request was rounded to.
	if plugin, err := pluginOf(v); err == nil && rec.Managed {
		if plan, err := s.backings.Plan(plugin, rec, volume.Bounds(volume.Range{Min: 1}, 0)); err == nil && plan.Bytes >= rec.Asked.Min {
			return 1
		}
	}
	return max(rec.Asked.Min-volume.MiB+1, 1)
}

func (s *sources) pinSnapshot(ctx context.Context, id string) (*transfer.Source, error) {
	if ident.IsBackupID(id) {
		return nil, volume.ErrInvalid.Errorf("%s is a backup, which only a new volume can be made from: use \"hostpath-csi backup restore\"", id)
	}
	snapshot, err := s.snapshots.Find(id)
	if err != nil {
		return nil, err
	}
	d, err := s.disks.Usable(snapshot.Record().Disk)
	if err != nil {
		return nil, volume.About("snapshot", snapshot.Record().Name, err)
	}
	unlock, err := snapshot.Lock(ctx)
	if err == nil {
		defer unlock()
	}
	rec := snapshot.Record()
	switch {
	case errors.Is(err, records.ErrRemoved) || rec.Phase != state.Ready || rec.Deleted != 0:
		return nil, volume.NotFound("snapshot", id)
	case err != nil:
		return nil, err
	}
	if _, err := volume.KindAt(d.SnapshotPath(rec.ID)); err != nil {
		return nil, volume.ErrPrecondition.Errorf("the data of snapshot %q is gone (%w): bring it back, or delete the snapshot", rec.Name, err)
	}
	src := snapshotSource(d, rec)
	src.Content.Owner, src.Unpin = s.ownerOr(rec.Owner, rec.VolumeID), snapshot.Pin()
	return src, nil
}

func snapshotSource(d *disk.Disk, rec *state.Snapshot) *transfer.Source {
	image := rec.Kind == state.Image
	return &transfer.Source{
		Content: &volume.Content{
			Plugin: rec.Plugin, Image: image, Filesystem: rec.Filesystem, Bytes: rec.Bytes, FilesystemBytes: rec.FilesystemBytes,
			LeastBytes: rec.LeastBytes, SectorBytes: rec.SectorBytes, ChargedBytes: rec.ChargedBytes, Owner: rec.Owner,
			Advisory: !image, // A disk that compresses makes a tree larger than it measures.
		},
		Storage: volume.Storage{ID: rec.ID, Name: rec.Name, Path: d.SnapshotPath(rec.ID), Image: image, Filesystem: rec.Filesystem, Thin: true, SectorBytes: rec.SectorBytes},
		Disk:    rec.Disk, WasFrozen: rec.Frozen,
	}
}
