package hostvol

import "github.com/hostpath-csi/hostpath-csi/internal/volume"

// What a plugin's author implements, and is given.
type (
	// Plugin makes and removes the storage behind volumes, by its methods Fingerprint, Create and Delete.
	Plugin = volume.Plugin
	// Request describes a volume to a plugin.
	Request = volume.Request
	// Answer is where a plugin put a volume.
	Answer = volume.Answer
	// Planner is a Plugin that can judge a request without making anything.
	Planner = volume.Planner
	// Plan is what a plugin will do for a request.
	Plan = volume.Plan
	// Root is the mode and owner asked for a volume's root directory.
	Root = volume.Root
	// Meter is a Plugin that knows a volume's usage without walking it.
	Meter = volume.Meter
	// Cloner is a Plugin that can copy its own volumes in an instant.
	Cloner = volume.Cloner
	// Refiller is a Plugin whose thick images can be allocated again.
	Refiller = volume.Refiller
	// Catalog offers plugins that come and go while the driver runs.
	Catalog = volume.Catalog
)

// ErrDeclined marks an error of a Plugin's Create after which it has cleaned up for itself, so that Delete is not run.
var ErrDeclined = volume.ErrDeclined

// What a program implements that brings its own way to mount, or to reach other nodes.
type (
	// Attacher brings storage to workloads, and does what takes a mount or a loop device.
	Attacher = volume.Attacher
	// Storage is what an Attacher needs to know of a volume.
	Storage = volume.Storage
	// Target is a place where a volume is staged or published.
	Target = volume.Target
	// Remote reaches sources on other nodes.
	Remote = volume.Remote
)

// MostFrozen is the longest that an Attacher's Freeze holds up a workload's writes.
const MostFrozen = volume.MostFrozen

// ErrUnmountable marks an error of an Attacher's Mount that is the fault of the volume's filesystem.
var ErrUnmountable = volume.ErrUnmountable
