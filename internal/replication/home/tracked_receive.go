package home

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/delta"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/volumes"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/changes"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// The standby of a tracked image has one image, which each sync changes in place; see moments/staged.go. At a handover
// that is only renamed, on both nodes. It has bookmarks like the primary's, so it can go on from them when it takes over.
// The empty bookmark of its own moment is the evidence that nobody has changed it.

// comparedBookmark stands in for that evidence from when a delta arrives that builds on a comparison.
const comparedBookmark = "compared"

// logAt returns the bookmarks of a standby's image.
func (m *Moments) logAt(rec *state.Volume, image string) changes.Log {
	return m.copier.Changes().Of(rec.ID, image)
}

// offered returns the name under which a standby offers its own moment as a base, or zero if it has no image of it.
func (m *Moments) offered(rec *state.Volume) ownership.Moment {
	last := rec.Replica.History.Last()
	image := m.volumes.MomentsOf(rec).Path(last)
	if fspath.IsAbsent(image) {
		image = m.backings.Path(rec) // It has just handed the volume over.
	}
	log := m.logAt(rec, image)
	switch {
	case last == ownership.Moment{} || fspath.IsAbsent(image):
		return ownership.Moment{}
	case log.IsAt(moments.Bookmark(last)):
		return last
	case log.IsNew() && image != m.backings.Path(rec) && log.Mark(moments.Bookmark(last)) == nil:
		return last // It is a clone from before the volume was tracked.
	}
	return moments.AsDraft(last, image)
}

// withOffer puts the name that offered returns in the place of a standby's own moment.
func (m *Moments) withOffer(rec *state.Volume, found []ownership.Moment) []ownership.Moment {
	last := rec.Replica.History.Last()
	if _, isStaged := m.volumes.MomentsOf(rec).Staged(last); isStaged {
		return found
	}
	offered := m.offered(rec)
	if i := slices.Index(found, last); i >= 0 && offered != (ownership.Moment{}) {
		found[i] = offered
	} else if offered != (ownership.Moment{}) {
		found = append(found, offered)
	}
	return found
}

// resolve returns the moment that a primary means by a name from withOffer, or errNoBase.
func (m *Moments) resolve(rec *state.Volume, dir moments.Dir, named ownership.Moment) (ownership.Moment, error) {
	last := rec.Replica.History.Last()
	switch isOwn := named == last || named == moments.AsDraft(last, dir.Path(last)); {
	case isOwn && dir.Has(last) && (!m.IsTracked(rec) || m.offered(rec) == named):
		return last, nil
	case !isOwn && dir.Has(named):
		return named, nil
	}
	return named, errNoBase
}

// stage checks a delta, and makes it durable beside the image that it is for.
func (r *Receiver) stage(ctx context.Context, rec *state.Volume, dir moments.Dir, d Delta, stream io.Reader) error {
	base, err := r.moments.resolve(rec, dir, d.Base)
	if err != nil {
		return err
	}
	log := r.moments.logAt(rec, dir.Path(base))
	if _, isStaged := dir.Staged(base); base != d.Base {
		err = log.Mark(comparedBookmark)
	} else if !isStaged && base != rec.Replica.History.Last() {
		err = log.Mark(moments.Bookmark(base))
	}
	if err == nil {
		err = dir.DropParts()
	}
	if err != nil {
		return err
	}
	floor := r.disks.Named(rec.Disk).PassingFloor(rec.ID)
	err = dir.Stage(base, d.Moment, func(file *os.File) error {
		staged, touched := blocks.NewGrowingOutput(ctx, file, floor), new(blocks.Set)
		err := scanData(ctx, io.TeeReader(stream, io.NewOffsetWriter(staged, 0)), touched)
		if err == nil {
			err = staged.Flush()
		}
		if err != nil || moments.IsDraft(d.Moment) {
			return err
		}
		return checkRoomToApply(ctx, rec, dir, base, touched, floor.Room())
	})
	// Drafts that cannot be completed would keep their room, and each further attempt would add to them.
	if errors.Is(err, tree.ErrBelowFloor) || volume.IsFull(err) || errors.Is(err, delta.ErrDamaged) {
		return errors.Join(err, dir.DropStaged(rec.Replica.History.Last()))
	}
	return err
}

// scanData checks a delta, and adds to a set the blocks for which it has data.
func scanData(ctx context.Context, stream io.Reader, touched *blocks.Set) error {
	return delta.Scan(ctx, stream, func(offset, length int64, data []byte) error {
		if data != nil {
			touched.AddBytes(offset, length)
		}
		return nil
	})
}

// readDelta runs read on a staged delta.
func readDelta(path string, read func(io.Reader) error) error {
	file, err := blocks.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return delta.ErrDamaged
	} else if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	return read(blocks.NewReader(file))
}

// checkRoomToApply refuses a delta whose blocks, with those of the drafts before it, the image could not take. Once it is
// committed, there is no way back.
func checkRoomToApply(ctx context.Context, rec *state.Volume, dir moments.Dir, base ownership.Moment, touched *blocks.Set, room int64) error {
	path := dir.ImagePath(base)
	drafts, err := dir.Deltas(base)
	if err != nil || len(drafts) == 0 && touched.Bytes() <= room {
		return err
	}
	image, err := blocks.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = image.Close() }()
	if unallocated := fspath.Holes(path) + max(rec.Bytes-image.Size(), 0); touched.Bytes()+unallocated <= room {
		return nil
	}
	for _, draft := range drafts {
		if err := readDelta(draft, func(stream io.Reader) error { return scanData(ctx, stream, touched) }); err != nil {
			return err
		}
	}
	if touched.Bytes() <= room {
		return nil
	}
	added, err := blocks.InHoles(ctx, image, touched)
	if err == nil && added > room {
		return tree.ErrBelowFloor
	}
	return err
}

// applyStaged gives a standby's image the deltas of its own moment, if that has not been done.
func (r *Receiver) applyStaged(ctx context.Context, rec *state.Volume, dir moments.Dir) error {
	last := rec.Replica.History.Last()
	root, isStaged := dir.Staged(last)
	if !isStaged {
		return nil
	}
	log := r.moments.logAt(rec, dir.ImagePath(last))
	evidence := moments.Bookmark(root)
	if log.Since(evidence) == nil {
		evidence = comparedBookmark
	}
	err := log.Edit(func(e *changes.Editing) error {
		e.Becomes, e.Needs = moments.Bookmark(last), evidence
		return dir.ApplyStaged(last, func(image, deltaPath string) error {
			return readDelta(deltaPath, func(stream io.Reader) error {
				return delta.Apply(ctx, stream, image, delta.Options{Touched: e.Touched.AddBytes})
			})
		})
	})
	if errors.Is(err, delta.ErrDamaged) {
		r.log.Error("the changes of a standby's last sync are damaged, so it has no whole copy until the next", "name", rec.Name, "id", rec.ID, "error", err)
		return dir.Spoil(last)
	}
	return err
}

// moveOut makes a standby's image the volume's storage. After a crash before the commit, retireStorage moves it back.
func (r *Receiver) moveOut(rec *state.Volume, dir moments.Dir) error {
	held, path := rec.Replica.History.Last(), r.backings.Path(rec)
	if err := dir.DropStaged(held); err != nil { // No sync will complete a draft now.
		return err
	}
	defer fault.Point("replica.materialised")
	if err := r.moments.logAt(rec, dir.Path(held)).Rename(func() error { return dir.MoveOut(held, path) }); err != nil {
		return err
	}
	if length, err := fspath.Size(path); err != nil || length >= rec.Bytes {
		return err
	}
	return r.moments.logOf(rec).Preserve(func() error { return volumes.Lengthen(path, rec.Bytes) })
}

// hasImageOf reports whether a home has a moment: as a clone, or as the storage that a tracked primary has left.
func (m *Moments) hasImageOf(rec *state.Volume, moment ownership.Moment) bool {
	dir := m.volumes.MomentsOf(rec)
	return dir.Has(moment) || volume.IsFilesystemImage(rec) && dir.WasTaken(moment) && !fspath.IsAbsent(m.backings.Path(rec))
}
