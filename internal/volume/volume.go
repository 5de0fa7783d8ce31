package volume

import (
	"context"
	"io"
	"iter"
	"time"

	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Range is a requested size. Zero means no bound.
type Range struct {
	Min int64
	Max int64
}

// Access is the way in which a volume is to be used.
type Access struct {
	Block      bool
	Filesystem string // empty for the plugin's default
	MultiNode  bool   // needs the parameter shared=true
}

// Source names the snapshot or the volume that a new volume is filled from, by ID. At most one is set.
type Source struct {
	Snapshot string `json:"snapshot,omitempty"`
	Volume   string `json:"volume,omitempty"`
}

// Spec asks for a volume.
type Spec struct {
	Name       string
	Size       Range
	Access     Access
	Parameters map[string]string // the driver's and the plugin's together
	// Mutable are parameters that can be changed later. They take precedence over Parameters.
	Mutable    map[string]string
	Source     Source
	MountFlags []string // are only checked, so that no volume is made that could not be mounted as asked
	Claim      string   // NAMESPACE/NAME of the Kubernetes claim that it is for, if any
	// Archive, if set, is a tar stream to fill the volume from: of files, or for block access of one image.
	// Create does not read from it after returning.
	Archive io.Reader
}

// Volume describes a volume.
type Volume struct {
	ID         string
	Name       string
	Namespace  string
	Claim      string // NAMESPACE/NAME of its Kubernetes claim or its Nomad volume
	Owner      string // the Nomad namespace that may use it, if one has been recorded
	Plugin     string // "path" for a registered directory, "static" for a static volume
	Parameters map[string]string
	Disk       string
	Path       string
	Bytes      int64
	Enforced   bool
	Block      bool
	Filesystem string // empty for directories and raw block
	Shared     bool
	Source     Source
	Created    time.Time
	// Ungrown is set while the filesystem, or a loop device in use, may be smaller than Bytes.
	Ungrown bool
	Inline  bool // it lasts only for as long as its pod
	// ConvertedFrom is set if it was made as a directory, for which its users may name any type of filesystem.
	ConvertedFrom string
	// LeftBy is as in state.Volume.
	LeftBy state.IntentKind
	// Homes are the keys of the nodes on which it can be mounted, the primary's first. They are not set for a volume
	// that has never had another home.
	Homes []string
}

// Snapshot describes a snapshot.
type Snapshot struct {
	ID            string
	Name          string
	VolumeID      string
	Bytes         int64 // the least size to ask for in a restore, which may make the volume larger
	Created       time.Time
	Maker         state.Maker
	Owner         string // that of its volume
	IsOfDirectory bool
	// GroupID and GroupName are set for a member of a group snapshot.
	GroupID, GroupName string
}

// Group describes snapshots that show one moment across their volumes.
type Group struct {
	ID        string
	Name      string
	Created   time.Time
	Snapshots []Snapshot // in the order of their volumes' IDs
}

// ForGood is the time for which a delete keeps what is not to be undeleted.
const ForGood time.Duration = 0

// Deleted describes a volume that can still be undeleted, unless its purge has begun.
type Deleted struct {
	Volume
	At, KeptUntil time.Time
	Problem       *Problem // why its purge has failed, if it has
}

// DeletedSnapshot describes a snapshot that can still be undeleted.
type DeletedSnapshot struct {
	Snapshot
	At, KeptUntil time.Time
}

// Protection tells how far a volume can be undone.
type Protection struct {
	LastSnapshot time.Time     // zero if it has none
	Period       time.Duration // the shortest of its schedule, or 0
	Failures     int           // of its scheduled snapshots, in a row
	Backups      BackupStatus
	Warmup       Warmup
	// CopiesVerified is when this node last compared the copies of all homes, or zero.
	CopiesVerified time.Time
	Tracking       Tracking
}

// Tracking tells whether an image's writes are tracked, and counts since the start what that has cost.
type Tracking struct {
	IsOn        bool
	ExtraPauses int64 // freezes beyond the one that each read needs
	Losses      int64 // times that the changed blocks were not known, so that checksums had to be compared
}

// RoomStatus tells how many deleted volumes a disk keeps, and how many snapshots its schedules have dropped for room since the start.
type RoomStatus struct {
	Disk             string
	DeletedVolumes   int
	SnapshotsGivenUp int64
}

// Content describes what a Source holds, which is what a node needs to know to restore it.
type Content struct {
	Plugin          string `json:"plugin"`
	Image           bool   `json:"image,omitempty"` // the bytes of a device, not a tree of files
	Filesystem      string `json:"filesystem,omitempty"`
	Bytes           int64  `json:"bytes"`
	FilesystemBytes int64  `json:"filesystem_bytes,omitempty"`
	DataBytes       int64  `json:"data_bytes,omitempty"`   // what a copy would write; 0 if that is not known
	LeastBytes      int64  `json:"least_bytes,omitempty"`  // a request that is enough for a copy; 0 for Bytes
	SectorBytes     int    `json:"sector_bytes,omitempty"` // of an image; 0 for 512
	Advisory        bool   `json:"advisory,omitempty"`     // it may hold more than Bytes
	// ChargedBytes is how much of Bytes the data of a quota volume uses, or 0 if that is not known. A copy may take more.
	ChargedBytes int64 `json:"charged_bytes,omitempty"`
	// AnyKind says that its files can also go into a new filesystem, as those of a backup can.
	AnyKind bool `json:"any_kind,omitempty"`
	// Owner is that of the source, and so of every copy.
	Owner string `json:"owner,omitempty"`
}

// Remote reaches sources on other nodes, whose engines answer with Describe and Send.
type Remote interface {
	Describe(ctx context.Context, source Source) (Content, error)
	// Open returns what Send writes. The stream ends in io.EOF only if it was whole and undamaged.
	Open(ctx context.Context, source Source) (io.ReadCloser, error)
}

// Usage is how much of a volume is taken. The inode figures are zero where they are unknown.
type Usage struct {
	TotalBytes      int64
	UsedBytes       int64
	AvailableBytes  int64
	TotalInodes     int64
	UsedInodes      int64
	AvailableInodes int64
}

// PluginStatus describes a plugin of this node.
type PluginStatus struct {
	Name    string
	Version string
	Builtin bool
	Err     error // nil while it is healthy
}

// DiskStatus describes a disk of this node.
type DiskStatus struct {
	Name           string
	Dir            string
	TotalBytes     int64
	FreeBytes      int64
	ReservedBytes  int64 // promised to enforced volumes and snapshots
	AvailableBytes int64 // what can still be promised
	Problems       []Problem
}

// Capacity is the room for new volumes of one kind.
type Capacity struct {
	AvailableBytes int64 // on all disks that qualify
	LargestBytes   int64 // for one volume
}

// Leftover is a failed creation whose storage was not deleted, because it may hold someone's data.
// The same request is given the same ID again, so retries leave no more of it.
type Leftover struct {
	ID      string
	Name    string
	Plugin  string
	Path    string // empty if the plugin gave no usable answer
	Failure string
}

// Paged yields all of a list that is sorted by ID, from after an ID on. It holds one page in memory at a time.
func Paged[T any](afterID string, list func(afterID string, limit int) []T, id func(T) string) iter.Seq[T] {
	const pageSize = 256
	return func(yield func(T) bool) {
		for page := list(afterID, pageSize); len(page) > 0; page = list(id(page[len(page)-1]), pageSize) {
			for _, item := range page {
				if !yield(item) {
					return
				}
			}
			if len(page) < pageSize {
				return
			}
		}
	}
}
