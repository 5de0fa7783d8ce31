package volume

import (
	"context"
	"errors"

	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Plugin makes and removes the storage behind volumes. The engine runs one call at a time for a volume.
type Plugin interface {
	// Fingerprint returns the plugin's version, or why it cannot serve and how to fix that.
	Fingerprint(ctx context.Context) (version string, err error)
	// Create makes, grows or restores a volume. It is idempotent and never shrinks one.
	Create(ctx context.Context, req Request) (Answer, error)
	// Delete removes a volume. It succeeds if the volume is already gone.
	Delete(ctx context.Context, req Request) error
}

// ErrDeclined marks an error of Create after which the plugin has cleaned up for itself. Delete is not
// run then, because what the plugin found in its way may be someone else's.
var ErrDeclined = errors.New("the plugin declined")

// Request describes a volume to a plugin.
type Request struct {
	ID         string // the UUID alone
	Name       string
	Namespace  string
	Parameters map[string]string // the plugin's own, without the driver's
	MinBytes   int64
	MaxBytes   int64
	HadBytes   int64 // the recorded size; 0 during the first creation
	// ExcessBytes is to be added to a directory's limit, since its data takes that much more here than where it came from.
	ExcessBytes int64
	Block       bool   // raw block access was asked for
	Filesystem  string // the type that was asked for, if any

	VolumesDir string
	TrashDir   string // on the same disk; whatever is moved here is purged in the background
	Path       string // the last accepted answer, else VolumesDir/ID

	// First is set during the recorded first creation. At any other time, missing data has been lost and
	// must not be replaced by an empty volume.
	First bool
	// TrashIsPurged says that the purge of TrashDir also frees btrfs subvolumes. It waits for a tree's last
	// holder, so a plugin should prefer it to removing anything itself.
	TrashIsPurged bool
}

// Answer is where a plugin put a volume: a directory, an image file or a block device.
type Answer struct {
	Path  string
	Bytes int64 // 0 if the size is only advisory
}

// Plan is what a plugin will do for a request, told before anything is made.
type Plan struct {
	Bytes      int64  // the size that it will have, within the request's range
	Enforced   bool   // the size is a real limit, and is reserved on the disk
	Managed    bool   // the volume is the entry VolumesDir/ID, and nothing else can be there
	Borrowed   bool   // the storage was there before and is not the driver's to fill or remove
	Image      bool   // the answer will be an image file
	Filesystem string // what the engine is to make in that image
	Thin       bool   // the image may have holes
	Root       Root
	// Bare says that a managed volume is an empty directory, and that Create makes nothing else. Removing that
	// directory undoes an interrupted Create, so the engine records no intent first.
	Bare bool
}

// Root is the mode and owner asked for a volume's root directory. Nil means not given.
type Root struct {
	Mode *uint32
	UID  *uint32
	GID  *uint32
}

// Planner is a Plugin that can judge a request without making anything. The engine asks before a first
// creation, once for each disk that it considers, and before an expansion.
type Planner interface {
	Plan(req Request) (Plan, error)
}

// Meter is a Plugin that knows a volume's usage without walking it.
type Meter interface {
	Usage(req Request) (Usage, error)
}

// Refiller is a Plugin whose thick images can be allocated again after they have got holes.
type Refiller interface {
	// Refill changes neither the image's data nor its size.
	Refill(ctx context.Context, req Request) error
}

// Repairer is a Plugin whose volumes can lose their form, as in a restore of their disk from an archive.
type Repairer interface {
	// Repair runs before each replay. It changes none of the volume's data, and may take as long as a copy of it.
	Repair(ctx context.Context, req Request) error
}

// Catalog offers plugins that come and go while the driver runs.
type Catalog interface {
	// Names lists the plugins that are there now.
	Names() ([]string, error)
	// Lookup returns the named plugin, or an error if it is not there.
	Lookup(name string) (Plugin, error)
}

// IsThick reports whether a plan is for an image that takes all its room at once.
func IsThick(p Plan) bool { return p.Image && !p.Thin }

// IsThickImage is IsThick for a volume that has been made.
func IsThickImage(rec *state.Volume) bool { return rec.Kind == state.Image && !rec.Thin }

// IsWrittenOver reports whether a revert of a volume writes over its storage, or has begun to.
func IsWrittenOver(rec *state.Volume) bool { return !rec.Managed || rec.Intent.InPlace }
