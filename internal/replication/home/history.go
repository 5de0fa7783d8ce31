package home

import (
	"context"
	"errors"
	"io"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/delta"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/room"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/snapshots"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/snapshotter"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// History copies a volume's snapshots from one node to another. The node that lacks one fetches it. A layer is made of
// the blocks that this node's own copy of the volume has, and only the others cross the network. Any other snapshot is
// a clone of a moment or a snapshot that both nodes have, to which the delta between the two is applied.
type History struct {
	work        *work.Worker
	snapshots   *live.Snapshots
	disks       *disk.Set
	room        *room.Keeper
	layers      snapshotter.Layerer
	snapshotOps *snapshots.Snapshots
	records     *Records
	moments     *Moments
}

// Part names what a node asks for of a snapshot.
type Part struct {
	Kind PartKind
	// Snapshot is the whole ID of the base of a delta, or the UUID of the asker's head for an offer.
	Snapshot string
	// Moment is the base of a delta in place of a snapshot. Without either, the delta is of the whole.
	Moment ownership.Moment
	Blocks *blocks.Set
}

// PartKind says how a snapshot is to be sent.
type PartKind int

// The kinds; see snapshotter.Differ and snapshotter.Holder.
const (
	AsDelta PartKind = iota
	AsOffer
	AsBlocks
)

// Holder is another node that has a snapshot.
type Holder struct {
	// Snapshots are all that it has of the volume, and Moment is its last, or zero.
	Snapshots []*state.Snapshot
	Moment    ownership.Moment
	// Read runs read on what Send writes there.
	Read func(ctx context.Context, part Part, read func(io.Reader) error) error
}

func (h Holder) Offer(ctx context.Context, head string, read func(io.Reader) error) error {
	return h.Read(ctx, Part{Kind: AsOffer, Snapshot: head}, read)
}

func (h Holder) Blocks(ctx context.Context, wanted *blocks.Set, read func(io.Reader) error) error {
	return h.Read(ctx, Part{Kind: AsBlocks, Blocks: wanted}, read)
}

var errBaseGone = volume.ErrPending.Errorf("what the snapshot's changes were to build on is gone: try again")

// Send writes a part of a snapshot. It holds no pin, so that a slow node holds up no delete, and fails after one instead.
func (h *History) Send(ctx context.Context, snapshotID string, part Part, w io.Writer) error {
	src, err := h.open(ctx, snapshotID)
	if err != nil {
		return err
	}
	err = h.send(ctx, src, part, w)
	if after, gone := h.open(ctx, snapshotID); gone != nil {
		return gone
	} else if after.Storage.Path != src.Storage.Path {
		return errBaseGone
	}
	return err
}

func (h *History) send(ctx context.Context, src *transfer.Source, part Part, w io.Writer) error {
	switch {
	case part.Kind == AsDelta && !src.IsLayered():
		return h.sendDelta(ctx, src, part, w)
	case part.Kind == AsOffer && src.Content.Image:
		return h.layers.Offer(ctx, src, part.Snapshot, w)
	case part.Kind == AsBlocks && src.Content.Image:
		return h.sendBlocks(ctx, src, part.Blocks, w)
	}
	return volume.ErrInvalid.Errorf("snapshot %q cannot be sent in that way: run the same release on both nodes", src.Storage.Name)
}

func (h *History) open(ctx context.Context, snapshotID string) (*transfer.Source, error) {
	src, err := h.snapshotOps.Pin(ctx, snapshotID)
	src.Close()
	return src, err
}

func (h *History) sendBlocks(ctx context.Context, src *transfer.Source, wanted *blocks.Set, w io.Writer) (err error) {
	var image blocks.Image
	if src.IsLayered() {
		image, err = h.layers.Open(src.Storage.Path, wanted)
	} else {
		image, err = src.OpenImage()
	}
	if err != nil {
		return err
	}
	defer func() { _ = image.Close() }()
	return delta.SendBlocks(w, delta.Blocks{Size: image.Size(), Give: func(to blocks.Writer) error {
		_, err := blocks.Copy(ctx, image, wanted, to, blocks.Fast)
		return err
	}})
}

func (h *History) sendDelta(ctx context.Context, src *transfer.Source, part Part, w io.Writer) error {
	s := h.snapshots.ByID(src.Storage.ID)
	if s == nil {
		return volume.NotFound("snapshot", src.Storage.ID)
	}
	rec, d := s.Record(), h.disks.Named(src.Disk)
	base, err := h.basePath(ctx, rec, part)
	if err != nil {
		return err
	}
	err = h.moments.snapshotters.For(snapshotter.OfSnapshot(rec), d).(snapshotter.Differ).Send(ctx, w, base, src.Storage.Path, 0)
	if _, gone := h.basePath(ctx, rec, part); gone != nil {
		return gone
	}
	return err
}

// basePath returns where this node has the base of a snapshot's delta, which is nothing for the whole.
func (h *History) basePath(ctx context.Context, of *state.Snapshot, part Part) (string, error) {
	switch {
	case part.Snapshot != "":
		if base, err := h.open(ctx, part.Snapshot); err == nil && !base.IsLayered() && base.Disk == of.Disk {
			return base.Storage.Path, nil
		}
	case part.Moment == ownership.Moment{}:
		return "", nil
	case moments.IsValid(part.Moment):
		// The image of a tracked standby changes in place.
		v := h.moments.volumes.RecordOf(of.VolumeID)
		if path := moments.Of(h.disks.Named(of.Disk), of.VolumeID).Path(part.Moment); v != nil && !h.moments.IsTracked(v) && !fspath.IsAbsent(path) {
			return path, nil
		}
	}
	return "", errBaseGone
}

// Fetch copies a snapshot of a volume of which this node is a home. It replaces a copy that is damaged or gone.
func (h *History) Fetch(caller context.Context, id string, theirs *state.Snapshot, from Holder) error {
	v, err := h.records.find(id)
	if err != nil {
		return err
	}
	return h.work.ForCaller(caller, nil, func(ctx context.Context) error {
		rec := *theirs
		rec.Disk, rec.Layered = v.Record().Disk, theirs.Layered || theirs.Filesystem != "" && h.moments.IsTracked(v.Record())
		fill := func(rec *state.Snapshot, d *disk.Disk, path string) error {
			if rec.Layered {
				return h.importLayer(ctx, v, rec, d, from)
			}
			return h.receiveClone(ctx, v, rec, snapshotter.Target{Disk: d, Path: path, Floor: d.Floor("")}, from)
		}
		if own := h.snapshots.ByID(rec.ID); own != nil && own.Record().Phase == state.Ready {
			return transfer.Explain(h.snapshotOps.RepairCopy(ctx, own, state.Place{Disk: rec.Disk, Layered: rec.Layered}, fill))
		}
		return transfer.Explain(h.snapshotOps.AddCopy(ctx, rec, fill))
	})
}

func (h *History) importLayer(ctx context.Context, v *live.Volume, rec *state.Snapshot, d *disk.Disk, from Holder) error {
	var local *transfer.Read
	// Without this node's own copy, all of the snapshot crosses the network. So a sync that is under way is waited for.
	err := h.moments.withMoments(ctx, v.WholeID(), func(ctx context.Context, v *live.Volume, dir moments.Dir) error {
		own := v.Record()
		src := &transfer.Source{Storage: h.moments.backings.Storage(own), Live: true}
		if image := dir.ImagePath(own.Replica.History.Last()); own.IsStandby() && !fspath.IsAbsent(image) {
			src.Storage.Path = image
		}
		local, _ = h.moments.copier.BeginRead(ctx, src)
		return nil
	})
	if local != nil {
		defer local.Close()
	}
	if err != nil {
		return err
	}
	return h.layers.Import(ctx, snapshotter.Target{Disk: d, Path: d.PathOf(rec), Floor: d.ScratchFloor()}, rec.Bytes, local, from)
}

// receiveClone tries each base in turn, and the whole last.
func (h *History) receiveClone(ctx context.Context, v *live.Volume, rec *state.Snapshot, to snapshotter.Target, from Holder) (err error) {
	kind := h.moments.differ(asOf(v.Record(), rec))
	for _, part := range append(h.basesFor(v.Record(), rec, from), Part{}) {
		if err = h.cloneBase(ctx, v, rec, part, to); err == nil {
			fault.Point("copy.cloned")
			err = from.Read(ctx, part, func(stream io.Reader) error {
				return kind.Receive(ctx, stream, to.Path, delta.Options{Floor: to.Floor})
			})
		}
		if !errors.Is(err, volume.ErrPending) || ctx.Err() != nil {
			break
		}
		if err := kind.Delete(to.Disk, to.Path); err != nil {
			return err
		}
	}
	if err != nil {
		return err
	}
	// The volume now shares its blocks, and must still be able to overwrite them.
	h.room.Measure(ctx, v)
	_, err = h.room.Find(ctx, to.Disk, func(space disk.Space) error {
		if space.IsTight() {
			return space.CheckHeadroom()
		}
		return nil
	})
	return err
}

// asOf returns a volume's record, or for a snapshot from before its conversion, that of a plain directory in its place.
func asOf(v *state.Volume, s *state.Snapshot) *state.Volume {
	if v.ConvertedFrom == "" || s.Kind != state.Directory {
		return v
	}
	before := *v
	before.Plugin, before.Kind, before.Filesystem = volume.DefaultDirectoryPlugin, state.Directory, ""
	return &before
}

// basesFor returns what both nodes have that is closest in time to a snapshot: a moment and another snapshot at most.
func (h *History) basesFor(v *state.Volume, rec *state.Snapshot, from Holder) (bases []Part) {
	if asOf(v, rec) != v {
		return nil
	}
	distance := func(created int64) time.Duration { return time.Duration(created - rec.Created).Abs() }
	var closest *state.Snapshot
	for _, theirs := range from.Snapshots {
		s := h.snapshots.ByID(theirs.ID)
		if s == nil || theirs.ID == rec.ID || theirs.Layered || theirs.Deleted != 0 {
			continue
		}
		if own := s.Record(); own.Phase == state.Ready && !own.Layered && own.Kind == rec.Kind && own.Disk == rec.Disk && (closest == nil || distance(own.Created) < distance(closest.Created)) {
			closest = own
		}
	}
	if last := v.Replica.History.Last(); last == from.Moment && last != (ownership.Moment{}) {
		bases = append(bases, Part{Moment: last})
	}
	if closest != nil {
		bases = append(bases, Part{Snapshot: closest.WholeID()})
		if distance(closest.Created) < distance(v.Replica.AsOf) {
			slices.Reverse(bases)
		}
	}
	return bases
}

// cloneBase makes what a delta is applied to. A whole begins with a clone of this node's moment, if there is one, so
// that the copy takes room only for what differs.
func (h *History) cloneBase(ctx context.Context, v *live.Volume, rec *state.Snapshot, part Part, to snapshotter.Target) error {
	return h.moments.withMoments(ctx, v.WholeID(), func(ctx context.Context, v *live.Volume, dir moments.Dir) error {
		base, err := h.basePath(ctx, rec, part)
		if last := dir.Path(v.Record().Replica.History.Last()); err == nil && base == "" && asOf(v.Record(), rec).Kind == v.Record().Kind && !fspath.IsAbsent(last) {
			base = last
		}
		if err == nil {
			err = h.moments.cloneOrMakeEmpty(ctx, asOf(v.Record(), rec), base, to.Path)
		}
		if _, gone := h.basePath(ctx, rec, part); gone != nil {
			return gone
		}
		return err
	})
}
