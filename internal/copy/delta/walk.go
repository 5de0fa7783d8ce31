package delta

import (
	"cmp"
	"errors"
	"os"

	"github.com/cespare/xxhash/v2"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
)

// A position in a tree is the count of an entry, in the order of the walk, and then an offset in that file. The offset is
// rounded down, which only means that a little is sent twice.
const (
	offsetBits = 28
	offsetUnit = maxPayload
)

func positionOf(entry, offset int64) int64 {
	return entry<<offsetBits | min(offset/offsetUnit, 1<<offsetBits-1)
}

// walk goes through the target, with the base beside it, and tells an output what differs.
type walk struct {
	*trees
	out   output
	moved moves

	// entry counts the names that have been met. The receiver has all before fromOffset in the one numbered fromEntry.
	entry, fromEntry, fromOffset int64

	// path has the names of the directories that the walk is in. The output has been told of the first few, and is told
	// of the others only if something in them differs.
	path    []string
	entered int

	links tree.Links[*firstName]
	// taken has the base's files with several names that have become a file of the target. Each can become only one.
	taken map[tree.ID]bool
}

// firstName records where the walk first met a file with several hard links.
type firstName struct {
	place *tree.Place
	was   tree.ID // the file of the base that it kept, if any
}

func newWalk(t *trees, out output, from int64) *walk {
	return &walk{
		trees: t, out: out, taken: map[tree.ID]bool{},
		fromEntry: from >> offsetBits, fromOffset: (from & (1<<offsetBits - 1)) * offsetUnit,
	}
}

// due is false while a resumed walk passes the entries that the receiver already has.
func (w *walk) due() bool { return w.entry >= w.fromEntry }

// enter brings the output into the current directory.
func (w *walk) enter() error {
	for ; w.entered < len(w.path); w.entered++ {
		if err := w.out.put(record{kind: enter, payload: []byte(w.path[w.entered])}); err != nil {
			return err
		}
	}
	return nil
}

// put gives the output a record about a name in the current directory.
func (w *walk) put(k kind, name string) error {
	if err := w.enter(); err != nil {
		return err
	}
	return w.out.put(record{kind: k, payload: []byte(name)})
}

func (w *walk) directory(name string, was, is *tree.Node) error {
	w.path = append(w.path, name)
	defer func() {
		w.path = w.path[:len(w.path)-1]
		w.entered = min(w.entered, len(w.path))
	}()
	resumed := !w.due()
	if !resumed {
		if err := w.removals(was, is); err != nil {
			return err
		}
	}
	if err := w.children(is, was, func() { w.entry++ }, w.child); err != nil || !w.due() {
		return err
	}
	w.at = is.Place()
	attributes, err := is.Attributes()
	if err != nil {
		return err
	}
	// Any change inside, even one before the interruption, has changed the times of the receiver's directory.
	if !resumed && w.entered < len(w.path) {
		if same, err := hasAttributes(was, attributes); same || err != nil {
			return err
		}
	}
	if err := w.enter(); err != nil {
		return err
	}
	return putAttributes(w.out, attributes)
}

// removals comes first in a directory, since it makes room for the rest.
func (w *walk) removals(was, is *tree.Node) error {
	if w.base == nil {
		return w.listing(is)
	}
	if !was.IsDir() || w.sameInode(was, is) && !w.suspects.Has(is.ID().Number) {
		return nil
	}
	return w.children(was, is, func() {}, func(name string, _, counterpart *tree.Node) error {
		if counterpart != nil {
			return nil
		}
		return w.put(remove, name)
	})
}

// listing lets a receiver whose content is unknown find what to remove.
func (w *walk) listing(dir *tree.Node) error {
	if err := w.enter(); err != nil {
		return err
	}
	var hashes []byte
	flush := func() error {
		defer func() { hashes = hashes[:0] }()
		return w.out.put(record{kind: listing, payload: hashes})
	}
	err := dir.List(func(l tree.Listed) error {
		if hashes = order.AppendUint64(hashes, xxhash.Sum64String(l.Name)); len(hashes) < gathered {
			return nil
		}
		return flush()
	})
	if err != nil {
		return err
	}
	if err := flush(); err != nil {
		return err
	}
	return w.out.put(record{kind: prune})
}

func (w *walk) child(name string, is, was *tree.Node) error {
	if w.entry > w.fromEntry {
		if err := w.out.reached(positionOf(w.entry, 0)); err != nil {
			return err
		}
	}
	if is.IsDir() {
		return w.directory(name, was, is)
	}
	first, again := w.links.Meet(is, &firstName{place: is.Place()})
	if again {
		return w.link(name, was, first)
	}
	if source, moved := w.moved[is.ID().Number]; moved && w.inRoot(is) {
		was, err := w.base.Find(source.Names())
		if was == nil {
			return cmp.Or(err, tree.ErrChanged)
		}
		defer was.Close()
		return w.file(name, was, is, true)
	}
	if !w.canKeep(was, is) {
		was = nil
	}
	if is.IsRegular() {
		w.keep(was, first)
		return w.file(name, was, is, false)
	}
	return w.special(name, was, is, first)
}

// canKeep reports whether the receiver's file of the same name can become this one. A change to it shows under all its
// names, so those that do not go with it are replaced when the walk comes to them.
func (w *walk) canKeep(was, is *tree.Node) bool {
	if was == nil || was.IsDir() || was.IsRegular() != is.IsRegular() || w.taken[was.ID()] {
		return false
	}
	return was.Names() == 1 || was.Names() == is.Names() || w.sameInode(was, is)
}

func (w *walk) keep(was *tree.Node, first *firstName) {
	if was != nil && was.Names() > 1 {
		w.taken[was.ID()], first.was = true, was.ID()
	}
}

func (w *walk) link(name string, was *tree.Node, first *firstName) error {
	if !w.due() || was != nil && was.ID() == first.was {
		return nil
	}
	if err := w.enter(); err != nil {
		return err
	}
	if err := putPath(w.out, first.place.Names()); err != nil {
		return err
	}
	return w.put(link, name)
}

func (w *walk) special(name string, was, is *tree.Node, first *firstName) error {
	attributes, err := is.Attributes()
	if err != nil {
		return err
	}
	same, err := hasAttributes(was, attributes)
	if same {
		w.keep(was, first)
	}
	if same || err != nil || !w.due() {
		return err
	}
	if err := w.put(special, name); err != nil {
		return err
	}
	return putAttributes(w.out, attributes)
}

// file describes a regular file. was is nil if the receiver has none to make it from.
func (w *walk) file(name string, was, is *tree.Node, moved bool) error {
	if !w.due() {
		return nil
	}
	c, err := w.changeOf(was, is)
	if err != nil {
		return err
	}
	attributes, err := is.Attributes()
	if err != nil {
		return err
	}
	same, err := hasAttributes(was, attributes)
	if err != nil {
		return err
	}
	// A file that was moved or partly sent is never skipped: its directory's times, or its own, must be set again.
	if same && !moved && c.from == 0 {
		if err := w.out.compare(w.ctx, c); !errors.Is(err, errDifferent) {
			return err
		}
	}
	k := newFile
	if was != nil || c.from > 0 {
		k = oldFile
	}
	if err := w.put(k, name); err != nil {
		return err
	}
	if err := w.out.content(w.ctx, c); err != nil {
		return err
	}
	return putAttributes(w.out, attributes)
}

func (w *walk) changeOf(was, is *tree.Node) (c change, err error) {
	c.size, c.position = is.Size(), func(offset int64) int64 { return positionOf(w.entry, offset) }
	if w.entry == w.fromEntry {
		c.from = w.fromOffset
	}
	if c.target, err = is.Open(os.O_RDONLY); err == nil && was != nil {
		c.baseSize = was.Size()
		c.base, err = was.Open(os.O_RDONLY)
	}
	return c, err
}
