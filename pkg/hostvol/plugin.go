package hostvol

import "github.com/hostpath-csi/hostpath-csi/internal/volume"

// What a plugin's author implements, and is given. The fields and methods are described where they are declared.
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
	// Usage is how much of a volume is taken.
	Usage = volume.Usage
	// Refiller is a Plugin whose thick images can be allocated again.
	Refiller = volume.Refiller
)

// ErrDeclined marks an error of a Plugin's Create after which it has cleaned up for itself, so that Delete is not run.
var ErrDeclined = volume.ErrDeclined

// The kinds of error that a plugin can give, as with ErrInvalid.Errorf. Each becomes a gRPC code.
const (
	ErrInvalid      = volume.ErrInvalid
	ErrOutOfRange   = volume.ErrOutOfRange
	ErrNoRoom       = volume.ErrNoRoom
	ErrPrecondition = volume.ErrPrecondition
)
