package layers

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
)

const (
	// mergedName is that of the file that is to replace a child.
	mergedName = "merged"
	// A deleted layer waits until its child is more than one part in mergeRatio of its size, unless it is small. So a
	// block is copied only a few times, however often the snapshots behind an old one are deleted.
	mergeRatio = 4
	smallSlots = 2048
)

// merge is a deleted layer with its child.
type merge struct {
	parent, child *layer
	// changed has the blocks that are to be copied from view, which is the child's.
	changed *blocks.Set
	view    *view
	groups  *blocks.Set // of a parent that is a root
}

// mergeOnce merges one deleted layer with its child, and reports whether there was one. The lock for merging is held.
func (s *Snapshotter) mergeOnce(ctx context.Context, d *disk.Disk, dir string) (bool, error) {
	var m *merge
	err := s.withListing(dir, func(ls *listing) (err error) {
		m, err = ls.nextMerge()
		return err
	})
	if err != nil || m == nil {
		return false, err
	}
	defer func() { _ = m.view.Close() }()

	merged, err := os.OpenFile(filepath.Join(dir, mergedName), os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return false, err
	}
	defer func() { _, _ = merged.Close(), remove(merged.Name()) }()
	var x index
	if m.parent.Parent == "" {
		x, err = m.intoBase(ctx, d.PassingFloor(""))
	} else {
		x, err = m.intoPack(ctx, merged, d.PassingFloor(""))
	}
	h := m.child.header
	if h.Parent = m.parent.Parent; err == nil {
		err = seal(merged, h, x)
	}
	if err != nil {
		return false, err
	}
	fault.Point("merge.written")
	return true, s.withListing(dir, func(ls *listing) error {
		child := ls.byLink[m.child.Link] // It may have been deleted meanwhile, or even removed.
		if child == nil {
			return nil
		}
		if err := os.Rename(merged.Name(), child.path); err != nil {
			return err
		}
		if err := durable.Sync(dir); err != nil {
			return err
		}
		fault.Point("merge.replaced")
		return remove(m.parent.path)
	})
}

// nextMerge opens the oldest merge that is due, or returns nil.
func (ls *listing) nextMerge() (*merge, error) {
	byAge := slices.SortedFunc(slices.Values(ls.layers), func(a, b *layer) int { return int(a.Serial) - int(b.Serial) })
	for _, parent := range byAge {
		children := ls.childrenOf(parent)
		if !parent.isDeleted || parent.unreadable != nil || len(children) != 1 || !ls.isNeeded(children[0]) || ls.damageOf(children[0]) != nil {
			continue
		}
		if child := children[0]; parent.Slots <= max(smallSlots, mergeRatio*child.Slots) {
			return ls.openMerge(parent, child)
		}
	}
	return nil, nil
}

func (ls *listing) openMerge(parent, child *layer) (_ *merge, err error) {
	m := &merge{parent: parent, child: child}
	if m.changed, err = child.blocks(); err != nil {
		return nil, err
	}
	file, x, err := parent.open()
	if err != nil {
		return nil, err
	}
	_ = file.Close()
	m.groups = x.groups
	m.view, err = ls.open(child, m.changed.Union(x.Blocks()))
	return m, err
}

// uncached is a view that keeps little of its layers in the page cache, since a merge reads them for the last time.
type uncached struct {
	*view
	read atomic.Int64
}

func (u *uncached) ReadBlocks(first int64, into []byte) error {
	const mostCached = 32 << 20
	if u.read.Add(int64(len(into))) > mostCached {
		u.read.Store(0)
		for _, l := range u.files {
			_ = unix.Fadvise(int(l.file.Fd()), 0, 0, unix.FADV_DONTNEED) // Only speed depends on it.
		}
	}
	return u.view.ReadBlocks(first, into)
}

func (m *merge) intoPack(ctx context.Context, merged *os.File, floor *tree.Floor) (x index, err error) {
	packer := blocks.NewPacker(ctx, merged, 1, floor)
	if _, err := blocks.Copy(ctx, &uncached{view: m.view}, m.changed, packer, blocks.Gentle); err != nil {
		return x, err
	}
	x.groups = new(blocks.Set)
	x.Index, err = packer.Finish()
	return x, err
}

func (m *merge) intoBase(ctx context.Context, floor *tree.Floor) (index, error) {
	b, err := openBase(filepath.Dir(m.parent.path), m.parent.Base, m.groups, os.O_RDWR)
	if err != nil {
		return index{}, err
	}
	defer b.close()
	if err := b.checkLabel([]*layer{m.parent, m.child}); err != nil {
		return index{}, m.parent.note(b.sums.Name(), err)
	}
	// Most blocks take the place of others, so the room is looked at once, and not with each write.
	if room := floor.Room(); room < m.child.Slots*blocks.Size {
		if added, err := m.addedTo(ctx, b); err != nil || added > room {
			return index{}, errors.Join(err, tree.ErrBelowFloor)
		}
	}
	fault.Point("merge.base.before")
	w, err := newBaseWriter(ctx, b, m.child.Link, nil)
	if err != nil {
		return index{}, err
	}
	if _, err := blocks.Copy(ctx, &uncached{view: m.view}, m.changed, w, blocks.Gentle); err != nil {
		return index{}, err
	}
	fault.Point("merge.base.after")
	return w.finish()
}

// addedTo returns by how many bytes the merge makes a base larger.
func (m *merge) addedTo(ctx context.Context, b *base) (int64, error) {
	written, err := m.view.checksums(ctx, m.changed)
	if err != nil {
		return 0, err
	}
	return addedBy(ctx, written.Data, b.image.Name())
}
