package volume

import (
	"context"
	"errors"
	"time"
)

// Storage is what an Attacher needs to know of a volume.
type Storage struct {
	ID         string `json:"id"` // the UUID or static name alone
	Name       string `json:"name"`
	Path       string `json:"path"` // free of links; empty for a volume that the engine doesn't know
	Image      bool   `json:"image"`
	Device     bool   `json:"device"`
	Filesystem string `json:"filesystem"` // in the image or on the device; empty for raw block
	Thin       bool   `json:"thin"`
	// SectorBytes is the sector size of an image's loop device, or 0 for 512.
	SectorBytes int `json:"sector_bytes,omitempty"`
	// External storage is removed by a plugin at once, and not through the trash, which waits for its last holder.
	External bool `json:"external,omitempty"`
	// Borrowed storage is not removed at all.
	Borrowed bool `json:"borrowed,omitempty"`
}

// Raw reports whether the volume is given to workloads as a block device.
func (s Storage) Raw() bool { return (s.Image || s.Device) && s.Filesystem == "" }

// Target is a place where a volume is staged or published.
type Target struct {
	Path      string
	Staging   bool
	ReadOnly  bool
	Exclusive bool // no other publish may be there beside it
	Keep      bool // an unmount leaves the empty target in place
	Flags     []string
}

// MostFrozen is the longest that Freeze holds up a workload's writes.
const MostFrozen = 5 * time.Second

// Attacher brings storage to workloads, and does what takes a mount or a loop device.
type Attacher interface {
	// Watch has a watcher told of the loop devices under filesystems. It comes before all else.
	Watch(DeviceWatcher)
	// Recover undoes what a killed driver left half done. The engine calls it once, when it has the state.
	// known tells whether a volume has a record.
	Recover(ctx context.Context, known func(id string) bool) error

	// Mount and Unmount are idempotent.
	Mount(ctx context.Context, s Storage, target Target) error
	Unmount(ctx context.Context, s Storage, target Target) error
	// Mounts asks the kernel which of a volume's targets still hold it.
	Mounts(id string) []string
	// Stages returns those of Mounts that are staging paths.
	Stages(id string) []string
	// Examine returns nil if each target of an image or a device still serves it, or if there is none.
	Examine(s Storage) *Problem
	// Tidy brings the mounts that an earlier release has made up to date. It is called once for each volume after a start.
	Tidy(ctx context.Context, s Storage) error
	// Release frees what an unused volume still holds, or returns ErrPrecondition if it is in use.
	Release(ctx context.Context, s Storage) error

	// Inspect tells whether a device is blank, and if not, which known filesystem it holds, if any.
	Inspect(s Storage) (blank bool, filesystem string, err error)
	// Format makes the filesystem, whatever is there.
	Format(ctx context.Context, s Storage) error
	// Grow makes the loop devices and the filesystem as large as the storage.
	Grow(ctx context.Context, s Storage) error
	// Visit runs fn on the root of the volume's files. Mount and Unmount don't wait for it.
	Visit(ctx context.Context, s Storage, fn func(root string) error) error
	// View is Visit without writing to the image. It returns ErrNotClean, and has not run fn, if the filesystem's journal
	// must be replayed first. wasFrozen says that the image is a copy of a frozen filesystem, which never needs that.
	View(s Storage, wasFrozen bool, fn func(root string) error) error
	// Show mounts a directory read-only on an empty or absent target. If the driver is killed, Recover takes that off.
	Show(ctx context.Context, dir, target string) (Shown, error)
	Freezer() Freezer
	// Usage returns the figures of a filesystem that is mounted now.
	Usage(s Storage) (Usage, bool)
	// Traffic returns that of each device under the volume's targets. For a plain directory, that is a whole disk's.
	Traffic(id string) []Traffic
}

// Shown is a mount that Attacher.Show has made.
type Shown interface {
	// IsMounted is false once somebody has taken the mount off.
	IsMounted() bool
	// Unmount takes the mount off, or returns ErrPrecondition if a process uses it.
	Unmount() error
	// Close takes the mount off even then. It must be called once, also after Unmount.
	Close()
}

// DeviceWatcher is told of the loop device through which an image's filesystem is written.
type DeviceWatcher interface {
	// Attached comes before the device is mounted, checked or grown, and done follows that. The watcher may keep it open.
	Attached(image Storage, device string) (done func())
	// Unmounted says that the filesystem of the volume with a UUID may no longer be mounted. If so, the watcher closes the device.
	Unmounted(id string)
}

// ErrUnmountable marks an error of Mount that is the fault of the volume's filesystem, not of the request.
var ErrUnmountable = errors.New("its filesystem does not mount")

// ErrNotClean is the refusal of View.
var ErrNotClean = errors.New("its filesystem does not mount read-only")

// Traffic counts the requests that have reached one of a volume's devices since the volume was mounted. What the page
// cache answers is not among them.
type Traffic struct {
	Device               string // as the kernel names it
	Reads, ReadBytes     int64
	Writes, WrittenBytes int64
}

// ErrInUse marks the refusal of a step that needs the volume idle, and that may be tried again.
var ErrInUse = errors.New("it is in use")

// InUseAt returns ErrInUse for a volume that is mounted at a target.
func InUseAt(target string) error { return ErrPrecondition.Errorf("%w, at %q", ErrInUse, target) }

// Freezer stops the writes to a volume's filesystem.
type Freezer interface {
	// Freeze runs fn while an image or device is flushed and its filesystem takes no writes. That is
	// for MostFrozen at most: then fn's context ends. No Grow or other Freeze of the volume runs meanwhile.
	Freeze(ctx context.Context, s Storage, fn func(context.Context) error) error
	// HoldWrites makes the writes to a mounted filesystem wait until AllowWrites, even if the driver ends meanwhile.
	// RefuseWrites makes them fail until it is unmounted. IsHeld is true from either until AllowWrites.
	HoldWrites(ctx context.Context, s Storage) error
	RefuseWrites(ctx context.Context, s Storage) error
	AllowWrites(ctx context.Context, s Storage) error
	IsHeld(id string) bool
}
