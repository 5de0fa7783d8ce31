// Package transfer copies what a volume, a snapshot or a stream holds, as it was at one instant. It knows nothing of
// records: the engine keeps a source from being deleted, and says where the copy goes.
//
// No copy takes a disk's reserve. One whose size is known is refused before it begins, and every one is stopped when
// it reaches the reserve, since others write to the disk too.
//
// A mounted image is cloned where its disk allows that, and is otherwise copied by a consistent Read. That takes a node
// which tracks writes. Without one, and for a plugin's device, the filesystem is frozen for the whole copy, but only if
// that is forecast to end within the freeze. Otherwise the copy runs without a freeze, and fails if the image changes.
// No filesystem is grown while it is frozen.
package transfer

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fsquota"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Source is data to copy: storage on this node, or else a stream or a backup.
type Source struct {
	Content *volume.Content // nil for an archive, which could hold anything

	// These describe storage on this node.
	Storage  volume.Storage
	Disk     string
	Live     bool // it is a volume, which may be changing
	Enforced bool // it is a volume whose size is a limit
	Fuzzy    bool // a copy may show more than one instant
	// Protected says that it is an image whose snapshots are to be layers.
	Protected bool
	// OpenLayers is set for a snapshot that is kept as layers, whose path is no image.
	OpenLayers func() (blocks.Image, error)
	// FreezeOnlyIfBusy skips the freeze for a mounted image that nothing is writing to. The clone is then
	// crash-consistent: its journal must be replayed, as after a power cut.
	FreezeOnlyIfBusy bool
	// WasFrozen says that a snapshot's filesystem was frozen for it. For a volume, the copy sets it.
	WasFrozen bool
	// Unpin, if set, lets the storage be deleted again.
	Unpin func()

	stream    func(context.Context) (io.ReadCloser, error)
	backup    *backupSource
	dataBytes *int64 // what a copy would write, once that has been measured
}

// FromArchive returns a user's tar stream as a source.
func FromArchive(archive io.Reader) *Source {
	return &Source{stream: func(context.Context) (io.ReadCloser, error) { return io.NopCloser(archive), nil }}
}

// FromStream returns what Pack writes on another node as a source.
func FromStream(content volume.Content, stream io.Reader) *Source {
	src := FromArchive(stream)
	src.Content = &content
	return src
}

// FromRemote returns a volume or a snapshot on another node as a source.
func FromRemote(ctx context.Context, remote volume.Remote, from volume.Source) (*Source, error) {
	content, err := remote.Describe(ctx, from)
	if err != nil {
		return nil, err
	}
	return &Source{Content: &content, stream: func(ctx context.Context) (io.ReadCloser, error) { return remote.Open(ctx, from) }}, nil
}

func (s *Source) isLocal() bool { return s.stream == nil && s.backup == nil }

// IsLayered reports whether a source is a snapshot that is kept as layers.
func (s *Source) IsLayered() bool { return s.OpenLayers != nil }

// SharesWith reports whether a copy of a source on a disk could share its blocks, and so take neither time nor room.
func (s *Source) SharesWith(d *disk.Disk) bool { return !s.IsLayered() && d.CanShare(s.Storage.Path) }

// OpenImage opens an image on this node, however it is kept.
func (s *Source) OpenImage() (blocks.Image, error) {
	if s.IsLayered() {
		return s.OpenLayers()
	}
	return blocks.Open(s.Storage.Path)
}

func (s *Source) withImage(fn func(blocks.Image) error) error {
	image, err := s.OpenImage()
	if err != nil {
		return err
	}
	defer func() { _ = image.Close() }()
	return fn(image)
}

// Close ends the use of a source, which may be nil.
func (s *Source) Close() {
	if s != nil && s.Unpin != nil {
		s.Unpin()
	}
}

// Measure returns how much a copy would write, or 0 if that cannot be told without reading it.
func (s *Source) Measure(ctx context.Context) (bytes int64, err error) {
	switch {
	case s.dataBytes != nil:
		return *s.dataBytes, nil
	case !s.isLocal():
		return s.Content.DataBytes, nil
	case s.Storage.Device:
		return 0, nil
	case s.IsLayered():
		err = s.withImage(func(image blocks.Image) error {
			data, err := blocks.DataOf(ctx, image)
			bytes = data.Bytes()
			return err
		})
	case s.Content.Image:
		err = withFile(s.Storage.Path, os.O_RDONLY, func(image *os.File) (err error) {
			bytes, err = tree.DataBytes(ctx, image)
			return err
		})
	default:
		var used tree.Usage
		used, err = tree.Measure(ctx, s.Storage.Path)
		bytes = used.Bytes
	}
	if err == nil {
		s.dataBytes = &bytes
	}
	return bytes, err
}

// CheckRoom refuses a copy that is known not to fit above a disk's reserve.
func (s *Source) CheckRoom(ctx context.Context, space disk.Space) error {
	if s.Content == nil {
		return nil
	}
	room, isLocal := space.AboveReserve(), s.isLocal()
	// The size of a snapshot or an enforced volume is a bound, which usually saves the walk.
	// That does not hold for files that may share blocks or be compressed, or that have been.
	isBound := (!s.Live || s.Enforced) && s.Content.ChargedBytes == 0 && !fsquota.IsSubvolume(s.Storage.Path)
	if isLocal && isBound && s.Content.Bytes <= room {
		return nil
	}
	if isLocal && room > 0 && s.SharesWith(space.Disk) {
		return nil
	}
	needed, err := s.Measure(ctx)
	if err == nil && needed > room {
		return volume.ErrNoRoom.Errorf("%s has room for %s above its reserve, and the copy takes %s: %s, delete a volume or snapshot, or add a disk",
			space, volume.Human(room), volume.Human(needed), space.Remedy(needed+space.Reserve()+space.Kept()-space.Free()))
	}
	return err
}

// Pack writes storage on this node as a tar stream: of its files, or of its one image.
func (s *Source) Pack(ctx context.Context, w io.Writer) error {
	opts := tree.Options{Fuzzy: s.Fuzzy}
	if !s.Content.Image {
		return tree.Pack(ctx, s.Storage.Path, w, opts)
	}
	if s.IsLayered() {
		return s.withImage(func(image blocks.Image) error { return blocks.Sparse(image).Pack(ctx, w) })
	}
	return withFile(s.Storage.Path, os.O_RDONLY, func(image *os.File) error { return tree.PackImage(ctx, image, w, opts) })
}

// read gives fn the stream, and then reads it to its end, where a sender's checksum is verified.
func (s *Source) read(ctx context.Context, fn func(io.Reader) error) error {
	stream, err := s.stream(ctx)
	if err != nil {
		return err
	}
	defer func() { _ = stream.Close() }()
	if err := fn(stream); err != nil {
		return Explain(err)
	}
	// tar pads an archive to a whole record, which is 10 KiB unless it is told otherwise.
	const mostPadding = 16 * volume.MiB
	if _, err := io.CopyN(io.Discard, stream, mostPadding); !errors.Is(err, io.EOF) {
		return cmp.Or(err, volume.ErrInvalid.Errorf("data goes on after the end of the archive: give one tar archive"))
	}
	return nil
}

func withFile(path string, flag int, fn func(*os.File) error) error {
	file, err := os.OpenFile(path, flag, 0o600)
	if err != nil {
		return err
	}
	err = fn(file)
	if closeErr := file.Close(); err == nil {
		return closeErr
	}
	return err
}
