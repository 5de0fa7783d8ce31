// Package snapshotter is the seam between the driver and the ways in which storage can keep a snapshot. Snapshots,
// clones, reverts and the moments of a standby are all made through it, so its callers name no filesystem.
//
// Each kind is a subpackage: copies works on any disk, layers keeps the changed blocks of a protected image, reflinks
// shares the blocks of any other image, and subvolumes uses the snapshots of btrfs. To add a kind, write a package that
// passes the tests in contract_test.go, and list it in builtins.Snapshotters.
package snapshotter

import (
	"context"
	"errors"
	"io"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/delta"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Snapshotter is one way to keep the snapshots of a volume. Unless it is a Layerer, it is a Differ.
type Snapshotter interface {
	// Serves reports whether this snapshotter can keep the snapshots of a volume on a disk.
	Serves(of Subject, d *disk.Disk) bool
	// IsInstant reports whether a snapshot shows one instant of a busy volume, and holds up its workload only briefly.
	IsInstant() bool

	// Clone makes a durable, independent copy of a source in an instant, by sharing its blocks. Where it cannot, it
	// makes nothing and returns errors.ErrUnsupported.
	Clone(ctx context.Context, src *transfer.Source, to Target) error
	// Copy makes a durable copy by reading the source. The target of a directory may exist, if it is empty.
	Copy(ctx context.Context, src *transfer.Source, to Target) error
	// Delete removes what Clone, Copy or MakeEmpty has made. It succeeds if that is gone already.
	Delete(d *disk.Disk, path string) error
	// Room measures the blocks of a volume or a snapshot.
	Room(ctx context.Context, d *disk.Disk, path string) (Room, error)
	// KnownBytes returns the room that a snapshot takes, or 0 if it is absent or only a walk of its files could tell.
	KnownBytes(path string) int64
}

// Differ is a Snapshotter whose snapshots are images or directories at their paths, and are read there. A new volume or
// a revert is a copy of a snapshot, made in the same way as the snapshot itself. A sync sends the difference of two.
type Differ interface {
	Snapshotter

	// Equal reports whether two snapshots, or a snapshot and an idle volume, have the same content.
	Equal(ctx context.Context, a, b string) (bool, error)
	// Send writes the changes from base to target, or all of target if base is empty. from is a position at which an
	// earlier Receive has made a checkpoint, or 0. Size estimates how many bytes that is.
	Send(ctx context.Context, w io.Writer, base, target string, from int64) error
	Size(ctx context.Context, base, target string, from int64) (int64, error)
	// Receive applies what Send has written to a clone of its base, or to what MakeEmpty has made.
	Receive(ctx context.Context, stream io.Reader, path string, o delta.Options) error
	// MakeEmpty makes storage without content, to receive a first copy in.
	MakeEmpty(s volume.Storage) error
}

// ExtentSharer is a Snapshotter whose clones share a file's extents one by one. Its costs grow with their number.
type ExtentSharer interface {
	// LimitCopyOnWrite has an image take new room only for the shared blocks that are really overwritten.
	LimitCopyOnWrite(path string) error
	// Unshare gives an image its own copy of each shared block, or returns errors.ErrUnsupported.
	Unshare(ctx context.Context, d *disk.Disk, path string) error
	// RefreshesQuickly reports whether Refresh is quicker on a disk than a new clone.
	RefreshesQuickly(d *disk.Disk) bool
	// Refresh makes an earlier clone equal to a source, durably.
	Refresh(ctx context.Context, src *transfer.Source, path string) error
}

// Target is where a copy goes.
type Target struct {
	Disk  *disk.Disk
	Path  string
	Floor *tree.Floor // if set, the copy fails rather than leave less of the disk free
}

// Room tells which blocks a volume or a snapshot has.
type Room struct {
	tree.Sharing
	// Shareable is how many bytes would be shared after a clone.
	Shareable int64
	// IsCopiedOnWrite says that each overwrite of an image takes new blocks, even where it shares none.
	IsCopiedOnWrite bool
}

// Subject is what decides, together with its disk, how a volume's snapshots are kept.
type Subject struct {
	Plugin string
	Kind   state.Kind
	// Layered is for a snapshot of a protected image, and not for any other copy of it.
	Layered bool
}

// OfVolume returns the subject that a volume is.
func OfVolume(rec *state.Volume) Subject { return Subject{Plugin: rec.Plugin, Kind: rec.Kind} }

// OfSnapshot returns the subject that a snapshot's volume was.
func OfSnapshot(rec *state.Snapshot) Subject { return Subject{rec.Plugin, rec.Kind, rec.Layered} }

// OfSource returns the subject that a snapshot of a source on this node is.
func OfSource(src *transfer.Source) Subject {
	switch {
	case src.Storage.Device:
		return Subject{Plugin: src.Content.Plugin, Kind: state.Device}
	case src.Content.Image:
		return Subject{src.Content.Plugin, state.Image, src.Protected}
	}
	return Subject{Plugin: src.Content.Plugin, Kind: state.Directory}
}

// Set is the snapshotters of a node, the best first. The last must serve every volume.
type Set []Snapshotter

// For returns the snapshotter of a volume on a disk. The answer changes only if the disk's filesystem does.
func (s Set) For(of Subject, d *disk.Disk) Snapshotter {
	last := len(s) - 1
	for _, candidate := range s[:last] {
		if candidate.Serves(of, d) {
			return candidate
		}
	}
	return s[last]
}

// Take clones a source if it can, and otherwise copies it.
func Take(ctx context.Context, s Snapshotter, src *transfer.Source, to Target) error {
	if err := s.Clone(ctx, src, to); !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return s.Copy(ctx, src, to)
}
