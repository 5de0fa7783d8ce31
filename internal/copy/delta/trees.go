package delta

import (
	"cmp"
	"context"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
)

// trees is a directory tree in two moments.
type trees struct {
	ctx          context.Context
	base, target *tree.Node // base is nil for a whole
	suspects     tree.Suspects
	// at is the file that was opened last, for the message of an error.
	at *tree.Place
}

func describeTree(ctx context.Context, out output, base, target string, from int64) (err error) {
	t := &trees{ctx: ctx}
	if t.target, err = tree.OpenTree(target); err != nil {
		return err
	}
	defer t.target.Close()
	if base != "" {
		if t.base, err = tree.OpenTree(base); err != nil {
			return err
		}
		defer t.base.Close()
	}
	if err := out.put(record{kind: beginTree, number: version}); err != nil {
		return err
	}
	if _, comparing := out.(comparison); comparing {
		err = t.compare()
	} else {
		err = t.describe(out, from)
	}
	if err != nil {
		return t.at.Failed(err)
	}
	return out.put(record{kind: end})
}

func (t *trees) describe(out output, from int64) (err error) {
	if t.suspects, err = tree.FindSuspects(t.ctx, t.base, t.target); err != nil || t.suspects.None() {
		return err
	}
	w := newWalk(t, out, from)
	// There is no checkpoint among the moves, so a receiver that has a position has made them all.
	if w.moved, err = t.findMoves(func(source, destination *tree.Place) error {
		if from > 0 {
			return nil
		}
		return putMove(out, source, destination)
	}); err != nil {
		return err
	}
	return w.directory("", t.base, t.target)
}

// compare returns errDifferent unless the trees are the same.
func (t *trees) compare() error {
	once := func() (err error) {
		if t.suspects, err = tree.FindSuspects(t.ctx, t.base, t.target); err != nil || t.suspects.None() {
			return err
		}
		return newWalk(t, comparison{}, 0).directory("", t.base, t.target)
	}
	if err := once(); err != nil || !t.suspects.Known() {
		return err
	}
	// A live volume may have changes that are still only in memory, where the search for suspects does not see them.
	// Writing them out waits for all volumes on the disk, so it is done only when no other difference has been found.
	root, err := t.target.Open(os.O_RDONLY)
	if err != nil {
		return err
	}
	if err := unix.Syncfs(int(root.Fd())); err != nil {
		return err
	}
	return once()
}

// sameInode reports whether two files have the same inode number. They then mostly are one file in two moments.
func (t *trees) sameInode(was, is *tree.Node) bool {
	return was != nil && is != nil && t.inRoot(was) && t.inRoot(is) && was.ID().Number == is.ID().Number
}

// inRoot is false for a file in a nested subvolume, which has inode numbers of its own.
func (t *trees) inRoot(n *tree.Node) bool {
	return n.ID().Device == t.target.ID().Device || t.base != nil && n.ID().Device == t.base.ID().Device
}

// children gives visit each file in a directory, with the file of the same name in other, which may be nil or no
// directory. It skips files that are known to be the same in both, but calls count for every name.
func (t *trees) children(dir, other *tree.Node, count func(), visit func(name string, child, counterpart *tree.Node) error) error {
	related := t.sameInode(other, dir)
	return dir.List(func(l tree.Listed) error {
		count()
		if err := t.ctx.Err(); err != nil || related && !l.IsDir && !t.suspects.Has(l.Number) {
			return err
		}
		t.at = dir.Place()
		child, err := dir.Child(l.Name)
		if child == nil {
			return cmp.Or(err, tree.ErrChanged)
		}
		defer child.Close()
		t.at = child.Place()
		counterpart, err := other.Child(l.Name)
		if err != nil {
			return err
		}
		defer counterpart.Close()
		return visit(l.Name, child, counterpart)
	})
}

func putPath(out output, names []string) error {
	for _, name := range names {
		if err := out.put(record{kind: step, payload: []byte(name)}); err != nil {
			return err
		}
	}
	return nil
}
