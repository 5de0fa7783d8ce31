package moments

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
)

// The standby of a tracked image has just one image, which each sync changes in place. So that it is one whole moment
// through any crash, a moment N arrives as a directory "N.on.M" with the deltas from M's image, numbered in order. N is
// then staged, and counts as being there. Once the volume's record says N, the image is renamed to "N.applying", is given
// the deltas, and is renamed to N. Each delta can be applied any number of times.
const (
	stagedInfix    = ".on."
	applyingSuffix = ".applying"
)

// staged is a moment that is there as deltas.
type staged struct{ moment, root ownership.Moment }

func (s staged) name() string { return nameOf(s.moment) + stagedInfix + nameOf(s.root) }

func parseStaged(name string) (s staged, ok bool) {
	moment, root, _ := strings.Cut(name, stagedInfix)
	if s.moment, ok = parse(moment); ok {
		s.root, ok = parse(root)
	}
	return s, ok
}

// imageOf returns the file that the deltas of a staged moment go to, or nothing if that is gone.
func (d Dir) imageOf(s staged) string {
	for _, path := range []string{d.Path(s.moment) + applyingSuffix, d.Path(s.root)} {
		if !fspath.IsAbsent(path) {
			return path
		}
	}
	return ""
}

// findStaged reports whether a moment is there as deltas, and not yet as an image.
func (d Dir) findStaged(m ownership.Moment) (staged, bool) {
	if !fspath.IsAbsent(d.Path(m)) {
		return staged{}, false
	}
	entries, _ := os.ReadDir(d.path) // What cannot be read is not there.
	for _, entry := range entries {
		if s, ok := parseStaged(entry.Name()); ok && s.moment == m && d.imageOf(s) != "" {
			return s, true
		}
	}
	return staged{}, false
}

// Staged reports whether a moment has yet to be applied, and to the image of which other.
func (d Dir) Staged(m ownership.Moment) (root ownership.Moment, isStaged bool) {
	s, isStaged := d.findStaged(m)
	return s.root, isStaged
}

// ImagePath returns the file that holds a moment, or that will once the moment has been applied.
func (d Dir) ImagePath(m ownership.Moment) string {
	if s, isStaged := d.findStaged(m); isStaged {
		return d.imageOf(s)
	}
	return d.Path(m)
}

// withRoots adds to some moments those whose images the staged ones among them need.
func (d Dir) withRoots(keep []ownership.Moment) []ownership.Moment {
	for _, m := range keep {
		if root, isStaged := d.Staged(m); isStaged {
			keep = append(slices.Clip(keep), root)
		}
	}
	return keep
}

// Deltas returns the files of a staged moment in their order, or none for any other moment.
func (d Dir) Deltas(m ownership.Moment) (paths []string, _ error) {
	s, isStaged := d.findStaged(m)
	if !isStaged {
		return nil, nil
	}
	entries, err := os.ReadDir(filepath.Join(d.path, s.name()))
	for i := range max(len(entries), 1) {
		paths = append(paths, filepath.Join(d.path, s.name(), strconv.Itoa(i)))
	}
	return paths, err
}

// DropStaged removes the deltas of all staged moments but one.
func (d Dir) DropStaged(keep ownership.Moment) error {
	_, err := d.dropStaged([]ownership.Moment{keep})
	return err
}

// dropStaged removes the deltas of all staged moments but some, and those that have been applied or have lost their image.
func (d Dir) dropStaged(keep []ownership.Moment) (int, error) {
	return d.remove(func(name string) bool {
		if applying, is := strings.CutSuffix(name, applyingSuffix); is {
			m, _ := parse(applying)
			return !slices.Contains(keep, m)
		}
		s, ok := parseStaged(name)
		return ok && (!slices.Contains(keep, s.moment) || d.imageOf(s) == "" || !fspath.IsAbsent(d.Path(s.moment)))
	})
}

// Stage makes a moment of a base and a delta, which fill writes, durably. If the base is staged itself, the moment takes
// its place. Any other staged moment is dropped.
func (d Dir) Stage(base, m ownership.Moment, fill func(*os.File) error) error {
	if !fspath.IsAbsent(d.Path(base) + applyingSuffix) {
		return fmt.Errorf("the changes of the last sync are only partly applied to %s: try again", d.Path(base)+applyingSuffix)
	}
	if err := d.DropStaged(base); err != nil {
		return err
	}
	file, err := os.OpenFile(d.Path(m)+".delta", os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer func() { _, _ = file.Close(), os.Remove(file.Name()) }()
	if err := fill(file); err != nil {
		return err
	}
	if err := file.Sync(); err != nil {
		return err
	}
	fault.Point("stage.written")

	next, part := staged{m, base}, d.PartPath(m)
	if earlier, isStaged := d.findStaged(base); isStaged {
		next.root, err = earlier.root, os.Rename(filepath.Join(d.path, earlier.name()), part)
		if err == nil {
			err = durable.Sync(d.path) // The base must not come back with this delta in it.
		}
	} else {
		err = os.Mkdir(part, 0o700)
	}
	if err != nil {
		return err
	}
	earlier, err := os.ReadDir(part)
	if err != nil {
		return err
	}
	if err := os.Rename(file.Name(), filepath.Join(part, strconv.Itoa(len(earlier)))); err != nil {
		return err
	}
	if err := durable.Sync(part); err != nil {
		return err
	}
	fault.Point("stage.gathered")
	if err := os.Rename(part, filepath.Join(d.path, next.name())); err != nil {
		return err
	}
	return durable.Sync(d.path)
}

// ApplyStaged turns a staged moment into an image, in place of its root. apply gives the image one delta, durably.
func (d Dir) ApplyStaged(m ownership.Moment, apply func(image, delta string) error) error {
	s, isStaged := d.findStaged(m)
	if !isStaged {
		return nil
	}
	image := d.Path(m) + applyingSuffix
	if err := os.Rename(d.imageOf(s), image); err != nil {
		return err
	}
	if err := durable.Sync(d.path); err != nil {
		return err
	}
	fault.Point("apply.before")
	deltas, err := d.Deltas(m)
	if err != nil {
		return err
	}
	for _, delta := range deltas {
		if err := apply(image, delta); err != nil {
			return err
		}
	}
	fault.Point("apply.after")
	if err := os.Rename(image, d.Path(m)); err != nil {
		return err
	}
	if err := durable.Sync(d.path); err != nil {
		return err
	}
	fault.Point("apply.renamed")
	return os.RemoveAll(filepath.Join(d.path, s.name()))
}

// Spoil gives up a moment whose image is not whole, or whose deltas cannot be applied. Its image stays as a draft, so that the next sync sends
// only what differs.
func (d Dir) Spoil(m ownership.Moment) error {
	if err := os.Rename(d.ImagePath(m), d.Path(NewDraft(m))); err != nil {
		return err
	}
	if err := durable.Sync(d.path); err != nil {
		return err
	}
	_, err := d.dropStaged(nil)
	return err
}

// MoveOut makes the image of a moment a volume's storage. The moment leaves a trace.
func (d Dir) MoveOut(m ownership.Moment, storage string) error {
	if err := os.WriteFile(d.Path(m)+traceSuffix, nil, 0o600); err != nil {
		return err
	}
	if err := durable.Sync(d.path); err != nil {
		return err
	}
	return d.move(d.Path(m), storage)
}

// MoveIn is the inverse of MoveOut.
func (d Dir) MoveIn(m ownership.Moment, storage string) error {
	if err := d.move(storage, d.Path(m)); err != nil {
		return err
	}
	if err := os.Remove(d.Path(m) + traceSuffix); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func (d Dir) move(from, to string) error {
	if err := unix.Renameat2(unix.AT_FDCWD, from, unix.AT_FDCWD, to, unix.RENAME_NOREPLACE); err != nil {
		return &os.LinkError{Op: "rename", Old: from, New: to, Err: err}
	}
	// Without a journal, a power cut between the two syncs must find the file under its new name.
	if err := durable.Sync(filepath.Dir(to)); err != nil {
		return err
	}
	return durable.Sync(filepath.Dir(from))
}
