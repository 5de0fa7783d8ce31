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
	// Recover undoes what a killed driver left half done. The engine calls it once, when it has the state.
	// known tells whether a volume has a record.
	Recover(ctx context.Context, known func(id string) bool) error

	// Mount and Unmount are idempotent.
	Mount(ctx context.Context, s Storage, target Target) error
	Unmount(ctx context.Context, s Storage, target Target) error
	// Mounts asks the kernel which of a volume's targets still hold it.
	Mounts(id string) []string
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
	// Freeze runs fn while an image or device is flushed and its filesystem takes no writes. That is
	// for MostFrozen at most: then fn's context ends. No Grow or other Freeze of the volume runs meanwhile.
	Freeze(ctx context.Context, s Storage, fn func(context.Context) error) error
	// Usage returns the figures of a filesystem that is mounted now.
	Usage(s Storage) (Usage, bool)
}

// Examiner is an Attacher that can tell what is wrong with a volume's mounts.
type Examiner interface {
	// Examine returns nil if each target still serves the volume, or if there is none.
	Examine(s Storage) *Problem
}

// Tidier is an Attacher that has mounts of an earlier release to bring up to date.
type Tidier interface {
	// Tidy is called once for each volume after a start.
	Tidy(ctx context.Context, s Storage) error
}

// ErrUnmountable marks an error of Mount that is the fault of the volume's filesystem, not of the request.
var ErrUnmountable = errors.New("its filesystem does not mount")

// Viewer is an Attacher that can show a filesystem in an image without writing to the image.
type Viewer interface {
	// View runs fn on the root of the files. It returns ErrNotClean, and has not run fn, if the filesystem's journal
	// must be replayed first. wasFrozen says that the image is a copy of a frozen filesystem, which never needs that.
	View(s Storage, wasFrozen bool, fn func(root string) error) error
}

// ErrNotClean is the refusal of View.
var ErrNotClean = errors.New("its filesystem does not mount read-only")

// StageLister is an Attacher that can tell a volume's stages from its publishes.
type StageLister interface {
	// Stages returns those of Mounts that are staging paths.
	Stages(id string) []string
}

// TrafficCounter is an Attacher that can tell how much a volume is read and written.
type TrafficCounter interface {
	// Traffic returns that of each device under the volume's targets. For a plain directory, that is a whole disk's.
	Traffic(id string) []Traffic
}

// Traffic counts the requests that have reached one of a volume's devices since the volume was mounted. What the page
// cache answers is not among them.
type Traffic struct {
	Device               string // as the kernel names it
	Reads, ReadBytes     int64
	Writes, WrittenBytes int64
}
