package layers

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/changes"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
)

// reversal is what it takes to give an image the content of a snapshot.
type reversal struct {
	view      *view
	differing *blocks.Set
}

func (s *Snapshotter) CheckRevert(ctx context.Context, path, image string) (bytes int64, _ error) {
	r, err := s.planRevert(ctx, path, image)
	if err != nil {
		return 0, err
	}
	defer func() { _ = r.view.Close() }()
	if _, err := blocks.Copy(ctx, r.view, r.differing, blocks.Discard{}, blocks.Fast); err != nil {
		return 0, err
	}
	written, err := r.view.checksums(ctx, r.differing)
	if err != nil {
		return 0, err
	}
	return addedBy(ctx, written.Data, image)
}

// addedBy returns how many bytes of some blocks fall into the holes of a file.
func addedBy(ctx context.Context, written *blocks.Set, path string) (bytes int64, _ error) {
	image, err := blocks.Open(path)
	if err != nil {
		return 0, err
	}
	defer func() { _ = image.Close() }()
	return blocks.InHoles(ctx, image, written)
}

func (s *Snapshotter) Revert(ctx context.Context, path, image string) error {
	r, err := s.planRevert(ctx, path, image)
	if err != nil {
		return err
	}
	defer func() { _ = r.view.Close() }()
	log := s.logOf(filepath.Dir(path), image)
	log.Touch(r.differing) // A sync may still be reading the idle image.
	return log.Edit(func(e *changes.Editing) error {
		e.Touched.Union(r.differing)
		file, err := os.OpenFile(image, os.O_RDWR, 0)
		if err != nil {
			return err
		}
		return errors.Join(r.writeTo(ctx, file), file.Close())
	})
}

func (r reversal) writeTo(ctx context.Context, file *os.File) error {
	info, err := file.Stat()
	if err != nil {
		return err
	}
	length := max(info.Size(), r.view.Size())
	if err := file.Truncate(length); err != nil {
		return err
	}
	out := blocks.NewOutput(ctx, file, tree.NewEditor(file, nil))
	out.Limit = func() int64 { return length }
	if _, err := blocks.Copy(ctx, r.view, r.differing, out, blocks.Fast); err != nil {
		return err
	}
	if err := out.Flush(); err != nil {
		return err
	}
	fault.Point("revert.layers.written")
	return file.Sync()
}

// planRevert finds the blocks in which an idle image differs from a snapshot. It keeps them as a bookmark, so that a
// second call is quick.
func (s *Snapshotter) planRevert(ctx context.Context, path, image string) (r reversal, err error) {
	log := s.logOf(filepath.Dir(path), image)
	cursor, err := log.Begin()
	if err != nil {
		return r, err
	}
	defer cursor.Close()
	var suspects *blocks.Set // nil for all
	err = s.withLayer(path, func(ls *listing, l *layer) (err error) {
		suspects = suspectsOf(ls, l, log, cursor)
		r.view, err = ls.open(l, suspects)
		return err
	})
	if err != nil {
		return r, err
	}
	if r.differing, err = differences(ctx, image, r.view, suspects); err == nil {
		err = cursor.Keep(bookmarkOf(r.view.top.Snapshot), r.differing)
	}
	if err != nil {
		return r, errors.Join(err, r.view.Close())
	}
	return r, nil
}

// suspectsOf returns the blocks in which an image may differ from a layer, or nil if no bookmark tells.
func suspectsOf(ls *listing, l *layer, log changes.Log, cursor *changes.Cursor) *blocks.Set {
	if own := cursor.Since(bookmarkOf(l.Snapshot)); own != nil {
		return own
	}
	for _, name := range log.Names() {
		snapshot, isSnapshot := strings.CutPrefix(name, bookmarkPrefix)
		if changed := cursor.Since(name); isSnapshot && changed != nil {
			// Damage to a later layer does not concern this one.
			if between, err := ls.between(l, snapshot); err == nil && between != nil {
				return changed.Union(between)
			}
		}
	}
	return nil
}

// differences returns those of some blocks, or of all if suspects is nil, in which an image differs from a view.
func differences(ctx context.Context, path string, v *view, suspects *blocks.Set) (*blocks.Set, error) {
	image, err := blocks.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = image.Close() }()
	want, err := v.checksums(ctx, suspects)
	if err != nil {
		return nil, err
	}
	if suspects == nil {
		return blocks.Differences(ctx, image, want, blocks.Fast)
	}
	return blocks.DifferencesIn(ctx, image, suspects, want, blocks.Fast)
}
