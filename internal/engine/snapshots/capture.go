package snapshots

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/google/uuid"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/room"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/snapshotter"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Take makes a snapshot of a volume or of one of its moments, which the caller has pinned.
func (ss *Snapshots) Take(ctx context.Context, src *transfer.Source, name string, maker state.Maker) (*live.Snapshot, error) {
	c := &capture{ss: ss, source: src}
	if maker == state.Schedule {
		c.serial = 1
		if earlier := ss.snapshots.Scheduled(src.Storage.ID); len(earlier) > 0 {
			c.serial += earlier[0].Record().Serial
		}
	}
	err := c.run(ctx, name, maker, func() error {
		c.rec.Phase = state.Ready
		return c.s.Save("snapshot.ready", c.rec)
	})
	if err == nil && maker == state.User {
		c.announce()
	}
	return c.s, err
}

// announce has the volume's other homes get a user's snapshot now. A scheduled one follows the next sync.
func (c *capture) announce() {
	if v := c.ss.volumes.ByID(c.rec.VolumeID); v != nil {
		c.ss.volumes.Announce(v, live.NewContent)
	}
}

// TimedName returns a name for a snapshot that the driver takes of a volume now.
func TimedName(volumeName, occasion string) string {
	return ident.Derive(volumeName, occasion+time.Now().UTC().Format("-20060102-150405"))
}

// capture is one copy of a source into a snapshot.
type capture struct {
	ss     *Snapshots
	source *transfer.Source
	// cloneOnly has the capture of a directory fail with errors.ErrUnsupported, unless it can be cloned.
	cloneOnly bool
	serial    uint64      // of a scheduled snapshot
	group     state.Group // of a member

	snapshotter snapshotter.Snapshotter
	disk        *disk.Disk
	claim       *room.Claim // for the headroom of the source, if the snapshot shares its blocks
	shares      bool
	s           *live.Snapshot
	rec         state.Snapshot // the record as far as the capture has got
}

// run records an intent, makes the copy durable, and calls the function then with the snapshot's lock held. Unless then
// has made the snapshot Ready, run removes the snapshot again.
func (c *capture) run(ctx context.Context, name string, maker state.Maker, then func() error) error {
	if err := c.ss.copier.RecentFailure(c.source); err != nil {
		return err
	}
	unlock, err := c.reserve(ctx, name, maker)
	if err != nil {
		return err
	}
	defer unlock()
	defer c.abandonUnlessReady()
	defer c.claim.End()
	if err := c.s.Save("snapshot.intent", c.rec); err != nil {
		return err
	}
	if err := c.copy(ctx); err != nil {
		return transfer.Explain(err)
	}
	if err := c.finish(ctx); err != nil {
		return err
	}
	return then()
}

// finish syncs the copy's directory entry, after checking that the disk can still keep the source's headroom.
func (c *capture) finish(ctx context.Context) error {
	if c.rec.Maker == state.Divergence {
		c.claim.End()
	} else if err := c.claim.Confirm(ctx); err != nil {
		return err
	}
	c.rec.Frozen, c.rec.ChargedBytes = c.source.WasFrozen, c.ss.backings.Charge(c.source, true)
	c.s.Remember(c.rec)
	return durable.Sync(c.disk.SnapshotsDir())
}

func (c *capture) abandonUnlessReady() {
	if c.s.Record().Phase != state.Ready {
		c.ss.abandon(c.s)
	}
}

// reserve gives the snapshot its ID, its name and its room, in memory. It returns with the snapshot's lock held.
func (c *capture) reserve(ctx context.Context, name string, maker state.Maker) (unlock func(), err error) {
	src, content := c.source, c.source.Content
	c.rec = state.Snapshot{
		Meta: c.ss.store.NewMeta(maker), ID: uuid.NewString(), Name: name, Phase: state.Creating, Created: time.Now().UnixNano(),
		VolumeID: src.Storage.ID, Plugin: content.Plugin,
		Disk: cmp.Or(src.Disk, disk.Default), Kind: state.Directory, Filesystem: content.Filesystem, SectorBytes: content.SectorBytes,
		Fuzzy: src.Fuzzy, Bytes: content.Bytes, FilesystemBytes: content.FilesystemBytes, LeastBytes: content.LeastBytes,
		Holds: maker.FirstHolds(), Serial: c.serial, Group: c.group, Owner: content.Owner,
	}
	if of := c.ss.volumes.RecordOf(src.Storage.ID); of != nil && of.BornOn != c.ss.nodeKey {
		c.rec.VolumeBornOn = of.BornOn
	}
	if content.Image {
		c.rec.Kind = state.Image
	}
	if c.disk, err = c.ss.disks.Usable(c.rec.Disk); err != nil {
		return nil, err
	}
	subject := snapshotter.OfSource(src)
	subject.Layered = c.isLayered(ctx)
	c.rec.Layered, c.snapshotter = subject.Layered, c.ss.snapshotters.For(subject, c.disk)
	if !c.rec.Layered {
		if err := c.estimate(ctx); err != nil {
			return nil, err
		}
		c.claim = c.ss.room.Claim(ctx, src, c.disk)
	}
	space, err := c.ss.room.Find(ctx, c.disk, func(space disk.Space) error { return c.fits(ctx, space) })
	if errors.Is(err, volume.ErrNoRoom) && maker == state.Schedule && c.giveUpOldest(ctx, space) {
		space, err = c.ss.room.Find(ctx, c.disk, func(space disk.Space) error { return c.fits(ctx, space) })
	}
	if err == nil {
		c.s = new(live.Snapshot)
		unlock, err = c.ss.snapshots.Insert(c.s, c.rec, space, false)
	}
	if err != nil {
		c.claim.End()
	}
	return unlock, err
}

// fits returns ErrNoRoom unless the snapshot fits in space, which already counts the claim for the source's headroom.
func (c *capture) fits(ctx context.Context, space disk.Space) error {
	// Where blocks are shared, a divergence snapshot and the temporary copy of a snapshot take no room, since nothing
	// writes to their sources. The snapshot before a revert takes none unless it adds to the headroom of its volume.
	switch maker := c.rec.Maker; {
	case !c.shares:
	case maker == state.Divergence, maker == state.Driver && !c.source.Live:
		return nil
	case maker == state.Reversion && (!c.claim.IsNeeded() || !space.IsTight()):
		return nil
	}
	if err := space.CheckHeadroom(); err != nil {
		return err
	}
	if c.rec.Layered {
		return c.ss.room.CheckLayer(ctx, c.source, space)
	}
	if err := c.source.CheckRoom(ctx, space); err != nil {
		return err
	}
	return space.Fits(c.rec.Reserved, false)
}

// estimate finds the room that the snapshot takes, which is none if it shares its blocks with its volume.
func (c *capture) estimate(ctx context.Context) error {
	if c.source.Storage.Device {
		c.rec.Reserved = c.rec.Bytes // Its holes show only when it is read.
		return nil
	}
	c.shares = c.source.SharesWith(c.disk)
	if c.shares && c.source.Enforced {
		return nil
	}
	used, err := c.source.Measure(ctx)
	if !c.shares {
		c.rec.Reserved = used
	}
	c.growToContent(used)
	return err
}

// growToContent raises the snapshot's size to the bytes in use, since an advisory volume may hold more than its size.
func (c *capture) growToContent(used int64) {
	if !c.source.Enforced && used > c.rec.Bytes {
		c.rec.Bytes, c.rec.LeastBytes = volume.Bounds(volume.Range{Min: used}, volume.MiB).Min, 0
	}
}

// floor returns the free space that the copy must leave on its disk, or nil for a copy that needs no room.
func (c *capture) floor() *tree.Floor {
	if c.shares && (c.rec.Maker == state.Reversion || c.rec.Maker == state.Divergence) {
		return nil
	} else if c.rec.Layered {
		return c.disk.ScratchFloor()
	}
	return c.disk.Floor("")
}

func (c *capture) target() snapshotter.Target {
	return snapshotter.Target{Disk: c.disk, Path: c.disk.PathOf(&c.rec), Floor: c.floor()}
}

func (c *capture) copy(ctx context.Context) (err error) {
	fault.Point("snapshot.copy.before")
	if c.rec.Kind == state.Image {
		if err = snapshotter.Take(ctx, c.snapshotter, c.source, c.target()); err == nil {
			err = c.measureImage()
		}
	} else if err = c.cloneTree(ctx); errors.Is(err, errors.ErrUnsupported) && !c.cloneOnly {
		err = c.copyTree(ctx)
	}
	if err != nil {
		return err
	}
	fault.Point("snapshot.copy.after")
	return nil
}

// cloneTree copies a directory in an instant, or returns errors.ErrUnsupported.
func (c *capture) cloneTree(ctx context.Context) error {
	return c.snapshotter.Clone(ctx, c.source, c.target())
}

// copyTree copies a directory file by file, and brings the record up to date with the copy.
func (c *capture) copyTree(ctx context.Context) error {
	to := c.target()
	if err := c.snapshotter.Copy(ctx, c.source, to); err != nil || c.source.Enforced && c.rec.Reserved == 0 {
		return err
	}
	used, err := tree.Measure(ctx, to.Path)
	if c.rec.Reserved > 0 {
		c.rec.Reserved = used.Bytes
	}
	c.growToContent(used.Bytes)
	return err
}

// measureImage brings the record up to date with the copy of an image.
func (c *capture) measureImage() (err error) {
	path := c.target().Path
	// The volume may have been expanded since it was described.
	if c.rec.Layered {
		c.rec.Bytes, err = c.ss.snapshotters.Layers().Length(path)
	} else {
		c.rec.Bytes, err = fspath.Size(path)
	}
	if c.rec.Bytes != c.source.Content.Bytes {
		c.rec.LeastBytes = 0
	}
	if c.rec.Reserved > 0 {
		c.rec.Reserved = c.rec.Bytes - fspath.Holes(path)
	}
	return err
}
