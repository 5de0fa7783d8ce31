package backing

import (
	"errors"
	"fmt"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// placed is what the kinds have in common whose path is not the driver's choice, and so is kept in the record.
type placed struct {
	node      *Node
	confirmed fspath.ID // of the storage when it was last confirmed; zero before that
}

func (p *placed) Failure(rec *state.Volume) (*volume.Problem, bool) {
	if rec.Kind != state.Directory {
		return nil, true
	}
	err := filesystem.CheckForeign(rec.RealPath)
	if err == nil {
		return nil, true
	}
	return volume.NewProblem(volume.FilesystemFailed, "the filesystem of %q %v: look for the cause in the kernel's log, stop the workloads, then repair it and mount it again", rec.RealPath, err),
		!errors.Is(err, filesystem.ErrDead)
}

// Locate lets only what a plugin has made lie inside a directory of volumes.
func (p *placed) Locate(rec *state.Volume, answer volume.Answer) (volume.Location, error) {
	l, err := volume.Locate(answer)
	if err != nil {
		return l, err
	}
	if rec.Kind != "" && l.Kind != rec.Kind {
		return l, fmt.Errorf("%q is a %s, where it was a %s before", l.Path, l.Kind, rec.Kind)
	}
	if err := p.node.checkOutsideDriver(l.RealPath, !rec.Borrowed); err != nil {
		return l, err
	}
	return l, p.node.paths.hold(rec.ID, l.RealPath)
}

func (p *placed) Confirm(l volume.Location) { p.confirmed = l.Info.ID }

// Undisturbed looks every time, since a plugin's mount can be taken off at any moment and leaves an empty directory.
func (p *placed) Undisturbed(rec *state.Volume) bool {
	info, err := fspath.Stat(rec.RealPath)
	return err == nil && info.ID == p.confirmed && !volume.Location{RealPath: rec.RealPath, Info: info}.Replaces(rec)
}

// KeepRecordedPath undoes a Locate whose location was not taken, since the data may well still be at the old path.
func (n *Node) KeepRecordedPath(rec *state.Volume) { n.paths.take(rec.ID, rec.RealPath) }
