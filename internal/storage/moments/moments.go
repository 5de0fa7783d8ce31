// Package moments keeps the clones that a volume's homes compare and send. Each is an image or a btrfs subvolume, is
// named after its moment, and never changes. The volume's record says which one is a standby's copy. Any other is only
// a base for a delta, whose loss costs a longer copy. engine/snapshots keeps their records, which say who holds each.
//
// A tracked image has no clones: its primary has only traces, and its standby one image; see staged.go.
//
// A clone is made under the name of its moment with ".part", and renamed once it is whole and durable.
//
// To clone an image takes time for each of its extents, of which a database soon has very many, and so does its
// removal. So on XFS one clone that is no longer needed stays as the spare, and the next is made by bringing that up
// to date. Nothing depends on what the spare holds.
package moments

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
)

const (
	partSuffix     = ".part"
	positionSuffix = ".position"
	spareName      = "spare"
	// traceSuffix marks a trace: an empty file for a moment that was taken but has no clone, as after GiveUp. Without the
	// trace, the disk would seem to be an older copy from before that moment; see WasTaken.
	traceSuffix = ".trace"
)

// Dir is one volume's directory of moments. Whoever changes it holds a lock of the engine's.
type Dir struct {
	disk *disk.Disk
	path string
}

// Of returns the directory of the volume with a UUID, which need not exist.
func Of(d *disk.Disk, id string) Dir { return Dir{d, d.MomentsPath(id)} }

var branchText = regexp.MustCompile(`^[A-Za-z0-9]{1,32}$`)

// IsValid reports whether a moment that another node has named can be the name of a file.
func IsValid(m ownership.Moment) bool { return m.Serial > 0 && branchText.MatchString(m.Branch) }

func nameOf(m ownership.Moment) string { return strconv.FormatUint(m.Serial, 10) + "-" + m.Branch }

func parse(name string) (m ownership.Moment, ok bool) {
	serial, branch, _ := strings.Cut(name, "-")
	m.Serial, _ = strconv.ParseUint(serial, 10, 64)
	m.Branch = branch
	return m, IsValid(m) && nameOf(m) == name
}

// Make makes the directory, durably.
func (d Dir) Make() error { return durable.MkdirAll(d.path) }

// Path returns where a moment is.
func (d Dir) Path(m ownership.Moment) string { return filepath.Join(d.path, nameOf(m)) }

// PartPath returns where a moment is made.
func (d Dir) PartPath(m ownership.Moment) string { return d.Path(m) + partSuffix }

// Has reports whether a moment is there, and whole.
func (d Dir) Has(m ownership.Moment) bool {
	_, err := os.Lstat(d.Path(m))
	_, isStaged := d.findStaged(m)
	return err == nil || isStaged
}

// WasTaken reports whether a moment is there, or has left a trace. If not, the disk is from before that moment.
func (d Dir) WasTaken(m ownership.Moment) bool {
	return d.Has(m) || !fspath.IsAbsent(d.Path(m)+traceSuffix)
}

// LeaveTrace notes durably that a moment is taken without a clone. Of the other traces, only that of last stays.
func (d Dir) LeaveTrace(m, last ownership.Moment) error {
	if err := d.Make(); err != nil {
		return err
	}
	if _, err := d.remove(func(name string) bool { return name == nameOf(m) || isTrace(name) && name != nameOf(last)+traceSuffix }); err != nil {
		return err
	}
	if err := os.WriteFile(d.Path(m)+traceSuffix, nil, 0o600); err != nil {
		return err
	}
	return durable.Sync(d.path)
}

func isTrace(name string) bool { return strings.HasSuffix(name, traceSuffix) }

// Contents is what a directory holds.
type Contents struct {
	// Moments are whole, and in the order of their serial numbers.
	Moments []ownership.Moment `json:"moments,omitempty"`
	// Partial is a moment whose first copy was cut off, and Position is from where that can be resumed.
	Partial  ownership.Moment `json:"partial,omitzero"`
	Position int64            `json:"position,omitempty"`
}

// List returns what is there.
func (d Dir) List() (c Contents, err error) {
	entries, err := os.ReadDir(d.path)
	if errors.Is(err, fs.ErrNotExist) {
		return c, nil
	}
	for _, entry := range entries {
		name, isPosition := strings.CutSuffix(entry.Name(), positionSuffix)
		s, isStaged := parseStaged(name)
		switch m, ok := parse(name); {
		case isStaged && d.imageOf(s) != "" && fspath.IsAbsent(d.Path(s.moment)):
			c.Moments = append(c.Moments, s.moment)
		case ok && isPosition && !fspath.IsAbsent(d.PartPath(m)):
			text, _ := os.ReadFile(d.Path(m) + positionSuffix)
			c.Partial = m
			c.Position, _ = strconv.ParseInt(string(text), 10, 64) // Without one, the copy begins anew.
		case ok && !isPosition:
			c.Moments = append(c.Moments, m)
		}
	}
	slices.SortFunc(c.Moments, func(a, b ownership.Moment) int { return cmp.Compare(a.Serial, b.Serial) })
	return c, err
}

// Finished returns the moments that are whole, which are none if the directory cannot be read.
func (d Dir) Finished() []ownership.Moment {
	found, _ := d.List()
	return found.Moments
}

// Checkpoint records how far the part of a moment is durable.
func (d Dir) Checkpoint(m ownership.Moment, position int64) error {
	return durable.WriteFile(d.Path(m)+positionSuffix, strconv.AppendInt(nil, position, 10))
}

// Finish renames a part, which must be durable already, to the name of its moment.
func (d Dir) Finish(m ownership.Moment) error {
	if err := tree.Rename(d.PartPath(m), d.Path(m), 0); err != nil {
		return err
	}
	return durable.Sync(d.path)
}

// DropParts removes the unfinished clones and their checkpoints, and keeps only whole moments, traces and the spare. The
// removal is synced, so that an old checkpoint cannot come back and be applied to a later part.
func (d Dir) DropParts() error {
	removed, err := d.remove(func(name string) bool {
		_, isMoment := parse(name)
		_, isStaged := parseStaged(name)
		return !isMoment && !isStaged && name != spareName && !isTrace(name) && !strings.HasSuffix(name, applyingSuffix)
	})
	if err != nil || removed == 0 {
		return err
	}
	return durable.Sync(d.path)
}

// Drop removes one moment.
func (d Dir) Drop(m ownership.Moment) error {
	_, err := d.remove(func(name string) bool { return name == nameOf(m) })
	return err
}

// Prune removes the whole moments and the traces that are not in keep, and returns how many it removed.
func (d Dir) Prune(keep []ownership.Moment) (int, error) {
	keep = d.withRoots(keep)
	staged, err := d.dropStaged(keep)
	if err != nil {
		return staged, err
	}
	removed, err := d.remove(func(name string) bool {
		m, isMoment := parse(strings.TrimSuffix(name, traceSuffix))
		return isMoment && !slices.Contains(keep, m)
	})
	return staged + removed, err
}

// GiveUp is Prune for a disk that is short of room, and removes the spare too. It frees the blocks of an image at once,
// even if the image is open. So a reader must make sure afterwards that the moment is still there.
// last is the moment that the volume's record ends in, which leaves a trace if it goes.
func (d Dir) GiveUp(keep []ownership.Moment, last ownership.Moment) (removed int, err error) {
	if err := d.DropSpare(); err != nil {
		return 0, err
	}
	keep = d.withRoots(keep)
	if removed, err = d.dropStaged(keep); err != nil {
		return removed, err
	}
	_ = os.Truncate(d.Path(last)+traceSuffix, 0) // A crash may have left it with its data.
	for _, m := range d.Finished() {
		if slices.Contains(keep, m) {
			continue
		}
		if err := d.giveUp(d.Path(m)); err != nil {
			return removed, err
		}
		removed++
	}
	_, err = d.remove(func(name string) bool { return isTrace(name) && name != nameOf(last)+traceSuffix })
	return removed, err
}

// giveUp turns a moment into its trace. For an image, that takes no room.
func (d Dir) giveUp(path string) error {
	trace := path + traceSuffix
	if info, err := os.Lstat(path); err == nil && info.IsDir() {
		if err := os.WriteFile(trace, nil, 0o600); err != nil {
			return err
		}
		if err := durable.Sync(d.path); err != nil {
			return err
		}
		return d.disk.Discard(path)
	}
	if err := os.Rename(path, trace); err != nil {
		return err
	}
	// The name must not come back after a power cut, with the data gone.
	if err := durable.Sync(d.path); err != nil {
		return err
	}
	return os.Truncate(trace, 0)
}

// Recycle renames the latest moment that is not in keep to the spare, and returns the spare's path. The path is empty if
// there is no such moment.
func (d Dir) Recycle(keep []ownership.Moment) (string, error) {
	found, err := d.List()
	keep = d.withRoots(keep)
	unneeded := slices.DeleteFunc(found.Moments, func(m ownership.Moment) bool { return slices.Contains(keep, m) || fspath.IsAbsent(d.Path(m)) })
	if err != nil || len(unneeded) == 0 {
		return "", err
	}
	spare := filepath.Join(d.path, spareName)
	if err := d.DropSpare(); err != nil {
		return "", err
	}
	if err := os.Rename(d.Path(unneeded[len(unneeded)-1]), spare); err != nil {
		return "", err
	}
	return spare, durable.Sync(d.path) // It must not come back under its old name with other content.
}

// TakeSpare moves the spare to a path, and reports whether there was one.
func (d Dir) TakeSpare(path string) bool {
	return os.Rename(filepath.Join(d.path, spareName), path) == nil
}

// DropSpare removes the spare, if there is one.
func (d Dir) DropSpare() error {
	_, err := d.remove(func(name string) bool { return name == spareName })
	return err
}

// Remove removes the directory with all that it holds.
func (d Dir) Remove() error {
	if fspath.IsAbsent(d.path) {
		return nil
	}
	if _, err := d.remove(func(string) bool { return true }); err != nil {
		return err
	}
	if err := os.Remove(d.path); err != nil {
		return err
	}
	return durable.Sync(filepath.Dir(d.path))
}

func (d Dir) remove(unwanted func(name string) bool) (removed int, err error) {
	entries, err := os.ReadDir(d.path)
	if errors.Is(err, fs.ErrNotExist) {
		return 0, nil
	}
	for _, entry := range entries {
		if unwanted(entry.Name()) {
			removed++
			failure := d.discard(entry)
			err = cmp.Or(err, failure) // The others are removed all the same.
		}
	}
	return removed, err
}

// discard spares the trash an empty trace, of which each sync leaves one.
func (d Dir) discard(entry fs.DirEntry) error {
	path := filepath.Join(d.path, entry.Name())
	if info, err := entry.Info(); err == nil && info.Mode().IsRegular() && info.Size() == 0 {
		return os.Remove(path)
	}
	return d.disk.Discard(path)
}
