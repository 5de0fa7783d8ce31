package volume

import (
	"errors"
	"fmt"

	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// IsFilesystemImage reports whether a volume is a built-in image with a filesystem, which can be frozen and tracked.
func IsFilesystemImage(rec *state.Volume) bool {
	return rec.Managed && rec.Kind == state.Image && rec.Filesystem != "" && !rec.Block
}

// IsProtected reports whether a volume is a filesystem image with a schedule or with other homes. Its writes are
// tracked, and its snapshots are layers, on any node that can track writes.
func IsProtected(rec *state.Volume) bool {
	if rec == nil || !IsFilesystemImage(rec) {
		return false
	}
	return ScheduleText(rec) != "" || rec.IsStandby() || rec.IsHome() && len(rec.Replica.View.Homes) > 1
}

// IsConvertible reports whether a volume is a built-in directory that can become an image.
func IsConvertible(rec *state.Volume) bool {
	return rec.Managed && rec.Kind == state.Directory && rec.Maker != state.Pod
}

// SuggestConversion adds the command that makes an image of a volume to an error, if there is one and the volume is convertible.
func SuggestConversion(rec *state.Volume, err error) error {
	if err == nil || !IsConvertible(rec) {
		return err
	}
	return fmt.Errorf("%w; \"hostpath-csi volume convert %s --plugin image\" makes it an image, which can be copied while it is written", err, rec.WholeID())
}

// ErrDamaged marks the failure to read a snapshot whose files are not as they were written.
var ErrDamaged = errors.New("its data is damaged")
