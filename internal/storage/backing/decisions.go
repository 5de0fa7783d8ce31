package backing

import (
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// These are the two decisions on a plugin's storage, apart from the gathering of their evidence.

// finding is what lies where a plugin keeps a volume.
type finding int

const (
	foreign finding = iota // data that is not known to be this volume's, or storage that cannot be read
	absent
	empty // an empty directory, or a blank device
	ours  // the recorded directory, or storage that this creation has made or found empty
	taken // another volume's storage, or one of the driver's own directories
)

// failedCreate is what is known of a first creation that failed.
type failedCreate struct {
	answered bool    // the plugin gave a path that was accepted
	found    finding // at that path, or else under the volume's ID
	declined bool    // the plugin said that it failed, and so has cleaned up after this run
	resumed  bool    // an earlier run may have made something
	overlaps bool    // the plugin answered with another volume's storage
}

func (f failedCreate) action() action {
	switch {
	case f.found == taken:
		return nothingLeft
	case f.answered && f.found != foreign:
		return runDelete
	case f.answered, f.declined && f.resumed:
		return keep
	case f.declined, f.overlaps && f.found == absent:
		return nothingLeft
	case f.found == ours:
		return runDelete
	}
	return keep
}

// sighting is what was found at one of the places where a plugin's directory may be.
type sighting struct {
	path     string
	found    finding
	answered bool // the plugin now says that the volume is here
}

// judgeSightings decides on the delete of a plugin's directory. The recorded path comes first.
func judgeSightings(sightings []sighting) (Verdict, error) {
	first := func(wanted finding) int {
		return slices.IndexFunc(sightings, func(s sighting) bool { return s.found == wanted })
	}
	const wayOut = "run \"hostpath-csi volume forget\" to drop the record and keep the files"
	own := first(ours)
	elsewhere := slices.IndexFunc(sightings, func(s sighting) bool { return s.found == taken || s.answered && s.found == empty })
	switch other := first(foreign); {
	case other >= 0:
		return Verdict{}, volume.ErrPrecondition.Errorf("%q is not the directory that held its data, or cannot be read, so it was not deleted: if what is there may go, run \"hostpath-csi volume accept\" and delete again; or %s",
			sightings[other].path, wayOut)
	case own >= 0 && elsewhere >= 0:
		return Verdict{}, volume.ErrPrecondition.Errorf("its data is at %q, but its plugin would now delete %q: make the plugin find the data again, or %s",
			sightings[own].path, sightings[elsewhere].path, wayOut)
	case own >= 0:
		return Verdict{runDelete, sightings[own].path}, nil
	case first(taken) >= 0:
		return Verdict{action: nothingLeft}, nil
	}
	return Verdict{runDelete, sightings[0].path}, nil
}
