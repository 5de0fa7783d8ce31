// Package copies keeps each snapshot as a whole copy, which works for any volume on any disk. The other snapshotters
// embed this one for all that they cannot do better.
package copies

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/delta"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fsquota"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/snapshotter"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/trash"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Snapshotter implements snapshotter.Snapshotter.
type Snapshotter struct{ copier *transfer.Copier }

// New returns the snapshotter.
func New(copier *transfer.Copier) Snapshotter { return Snapshotter{copier} }

func (Snapshotter) Serves(snapshotter.Subject, *disk.Disk) bool { return true }

func (Snapshotter) IsInstant() bool { return false }

func (Snapshotter) Clone(context.Context, *transfer.Source, snapshotter.Target) error {
	return errors.ErrUnsupported
}

func (s Snapshotter) Copy(ctx context.Context, src *transfer.Source, to snapshotter.Target) error {
	if src.Content.Image {
		return s.copier.CopyImage(ctx, src, to.Path, to.Floor)
	}
	if err := os.Mkdir(to.Path, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	if err := s.copier.CopyTree(ctx, src, to.Path, tree.Options{Floor: to.Floor}); err != nil {
		return err
	}
	return durable.SyncFilesystem(to.Path)
}

func (Snapshotter) Delete(d *disk.Disk, path string) error { return trash.Move(path, d.TrashDir()) }

// Room looks for shared blocks too, since a copy shares those of each file where its disk allows that.
func (s Snapshotter) Room(ctx context.Context, d *disk.Disk, path string) (snapshotter.Room, error) {
	if !d.MayShare() {
		used, err := s.usedBytes(ctx, path)
		return snapshotter.Room{Sharing: tree.Sharing{Written: used}, Shareable: used}, err
	}
	blocks, err := tree.MeasureSharing(ctx, path)
	room := snapshotter.Room{Sharing: blocks, Shareable: blocks.Shared + blocks.Written}
	if d.IsBtrfs() {
		room.Shareable += blocks.Unwritten // XFS leaves such blocks out of a clone.
		room.IsCopiedOnWrite = filesystem.IsCopiedOnWrite(path)
	}
	return room, err
}

func (Snapshotter) KnownBytes(path string) int64 {
	if info, err := os.Lstat(path); err == nil && !info.IsDir() {
		return info.Size() - fspath.Holes(path)
	}
	usage, _ := fsquota.Measure(path) // A directory without a quota is not counted by its filesystem.
	return usage.UsedBytes
}

func (s Snapshotter) usedBytes(ctx context.Context, path string) (int64, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return 0, err
	}
	if known := s.KnownBytes(path); known > 0 || !info.IsDir() {
		return known, nil
	}
	usage, err := tree.Measure(ctx, path)
	return usage.Bytes, err
}

func (Snapshotter) Equal(ctx context.Context, a, b string) (bool, error) {
	return delta.Equal(ctx, a, b)
}

func (Snapshotter) Send(ctx context.Context, w io.Writer, base, target string, from int64) error {
	return delta.Send(ctx, w, base, target, from)
}

func (Snapshotter) Size(ctx context.Context, base, target string, from int64) (int64, error) {
	return delta.Size(ctx, base, target, from)
}

func (Snapshotter) Receive(ctx context.Context, stream io.Reader, path string, o delta.Options) error {
	return delta.Apply(ctx, stream, path, o)
}

// MakeEmpty has the copy of a thick image written in place, as the volume's own image is.
func (Snapshotter) MakeEmpty(s volume.Storage) error {
	if !s.Image {
		return os.Mkdir(s.Path, 0o700)
	}
	file, err := os.OpenFile(s.Path, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	if !s.Thin {
		err = filesystem.WriteInPlace(file)
	}
	return errors.Join(err, file.Close())
}
