package backing

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// external is a directory or a device that a plugin keeps where it likes. The plugin's delete may remove that
// whatever path it is given, since many go by the volume's name. So it is run only on evidence that nobody else's
// data is there.
type external struct {
	placed
	answered string // the path of the last replay or expansion, whether or not it was accepted
}

func (x *external) Plugin(rec *state.Volume) (volume.Plugin, *volume.Problem) {
	return x.node.namedPlugin(rec)
}

func (x *external) Refusal(*state.Volume, Operation) error { return nil }

func (x *external) Create(ctx context.Context, plugin volume.Plugin, rec *state.Volume, req volume.Request) (volume.Answer, error) {
	if req.First {
		awaitFileClock(rec.Begun()) // A rollback tells new storage from old by its birth time.
		return plugin.Create(ctx, req)
	}
	answer, err := plugin.Create(ctx, req)
	x.answered = answer.Path
	return answer, err
}

func (x *external) delete(ctx context.Context, plugin volume.Plugin, rec *state.Volume, req volume.Request) error {
	err := plugin.Delete(ctx, req)
	// The volume can no longer be mounted to lift what "chattr" has protected, and plugins don't think of it.
	if err != nil && rec.Kind == state.Directory && x.findRecorded(rec, req.Path) == ours && tree.UnlockAll(ctx, fspath.Resolve(req.Path)) {
		return plugin.Delete(ctx, req)
	}
	return err
}

func (x *external) Locate(rec *state.Volume, answer volume.Answer) (volume.Location, error) {
	l, err := x.placed.Locate(rec, answer)
	if err != nil && !errors.Is(err, volume.ErrExists) {
		return l, fmt.Errorf("plugin %q answered with a bad path: %v", rec.Plugin, err) //nolint:errorlint // The plugin is at fault, not the request.
	}
	return l, err
}

// Salvage goes by the directory's birth time.
func (x *external) Salvage(rec *state.Volume) bool {
	if rec.Kind != state.Directory || rec.Birth == 0 {
		return false
	}
	l, err := x.Locate(rec, volume.Answer{Path: rec.RealPath})
	if err != nil || l.Info.Birth != rec.Birth || l.Info.InMemory != rec.InMemory {
		return false
	}
	x.Confirm(l)
	return true
}

func (x *external) Occupancy(rec *state.Volume) (Occupancy, error) {
	switch {
	case rec.Claimed:
		return Occupancy{Ours: true}, nil
	case rec.Kind == state.Directory:
		return Occupancy{Empty: findEmpty(rec.RealPath) == empty}, nil
	}
	blank, found, err := x.node.cfg.Inspect(x.node.Storage(rec))
	if err != nil {
		return Occupancy{}, fmt.Errorf("device %q cannot be read: %w", rec.Path, err)
	}
	return Occupancy{Empty: blank, Filesystem: found}, nil
}

func (x *external) JudgeFailedCreate(rec *state.Volume, cause error, resumed bool) Verdict {
	return Verdict{x.describeFailure(rec, cause, resumed).action(), x.createdPath(rec)}
}

// JudgeRollback looks at the storage again, since someone may have put data there after the rollback began.
func (x *external) JudgeRollback(rec *state.Volume) Verdict {
	switch f := x.describeFailure(rec, nil, true); {
	case f.found == foreign:
		return Verdict{}
	case f.action() == runDelete:
		return Verdict{runDelete, x.createdPath(rec)}
	}
	return Verdict{action: nothingLeft} // What it had made under its ID is gone.
}

func (x *external) describeFailure(rec *state.Volume, cause error, resumed bool) failedCreate {
	_, overlaps := errors.AsType[overlapError](cause)
	f := failedCreate{answered: rec.Path != "", declined: errors.Is(cause, volume.ErrDeclined), resumed: resumed, overlaps: overlaps}
	if f.answered {
		f.found = x.findAnswered(rec)
	} else {
		f.found = x.findUnderID(rec)
	}
	return f
}

// createdPath returns the path that the plugin is told to delete: the recorded one, unless that is unknown or is a
// device's name that this run has not confirmed. Then the plugin is left to find the volume by its ID.
func (x *external) createdPath(rec *state.Volume) string {
	if rec.Path == "" || rec.Kind == state.Device && x.node.paths.ownerOf(fspath.Resolve(rec.Path)) != rec.ID {
		return x.node.entryPath(rec)
	}
	return rec.Path
}

// JudgeDelete refuses if the plugin's delete might remove other data, or might miss the volume's.
func (x *external) JudgeDelete(rec *state.Volume) (Verdict, error) {
	if problem := Unconfirmed(rec); problem != nil {
		return Verdict{}, volume.AsError(problem)
	}
	if rec.Kind != state.Directory {
		return Verdict{runDelete, x.createdPath(rec)}, nil
	}
	look := func(path string) sighting { return sighting{path, x.findRecorded(rec, path), path == x.answered} }
	sightings := []sighting{look(rec.Path)}
	for _, path := range []string{rec.RealPath, x.answered} {
		if filepath.IsAbs(path) && path != rec.Path {
			sightings = append(sightings, look(path))
		}
	}
	// A delete that is resumed has no replay to say that the volumes directory has moved.
	volumesDir := x.node.cfg.Disks.Named(rec.Disk).VolumesDir()
	if at := strings.LastIndex(rec.Path, "/"+filepath.Base(volumesDir)+"/"); at >= 0 && sightings[0].found == absent {
		if moved := look(filepath.Dir(volumesDir) + rec.Path[at:]); moved.found != taken {
			sightings = append(sightings, moved)
		}
	}
	return judgeSightings(sightings)
}
