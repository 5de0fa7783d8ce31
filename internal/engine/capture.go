package engine

import (
	"cmp"
	"context"
	"errors"
	"os"
	"time"

	"github.com/google/uuid"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// capture is one copy of a source into a snapshot.
type capture struct {
	*Snapshots
	source *transfer.Source
	// nativeOnly has the capture of a directory fail with errors.ErrUnsupported, unless its plugin can clone it.
	nativeOnly bool
	serial     uint64      // of a scheduled snapshot
	group      state.Group // of a member

	disk   *disk.Disk
	claim  *claim // for the headroom of the source, if the snapshot shares its blocks
	shares bool
	s      *liveSnapshot
	rec    state.Snapshot // the record as far as the capture has got
}

// keep makes a snapshot that stays.
func (c *capture) keep(ctx context.Context, name string, maker state.Maker) error {
	return c.run(ctx, name, maker, func() error {
		c.rec.Phase = state.Ready
		return c.s.Save("snapshot.ready", c.rec)
	})
}

// run records an intent, makes the copy durable, and calls then with the snapshot's lock held. Unless that has made
// the snapshot Ready, it is removed again.
func (c *capture) run(ctx context.Context, name string, maker state.Maker, then func() error) error {
	if err := c.copier.RecentFailure(c.source); err != nil {
		return err
	}
	unlock, err := c.reserve(ctx, name, maker)
	if err != nil {
		return err
	}
	defer unlock()
	defer c.abandonUnlessReady()
	defer c.claim.end()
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

// finish makes the entry of a copy durable, once it is certain that its disk has the room for it.
func (c *capture) finish(ctx context.Context) error {
	if c.rec.Maker == state.Divergence {
		c.claim.end()
	} else if err := c.claim.confirm(ctx); err != nil {
		return err
	}
	c.rec.Frozen, c.rec.ChargedBytes = c.source.WasFrozen, c.charge(c.source, true)
	c.s.Remember(c.rec)
	return durable.Sync(c.disk.SnapshotsDir())
}

func (c *capture) abandonUnlessReady() {
	if c.s.Record().Phase != state.Ready {
		c.abandon(c.s)
	}
}

// reserve gives the snapshot its ID, its name and its room, in memory. It returns with the snapshot's lock held.
func (c *capture) reserve(ctx context.Context, name string, maker state.Maker) (unlock func(), err error) {
	src, content := c.source, c.source.Content
	c.rec = state.Snapshot{
		Meta: c.store.NewMeta(maker), ID: uuid.NewString(), Name: name, Phase: state.Creating, Created: time.Now().UnixNano(),
		VolumeID: src.Storage.ID, Plugin: content.Plugin, Native: c.plugins.Cloner(content.Plugin) != nil,
		Disk: cmp.Or(src.Disk, disk.Default), Kind: state.Directory, Filesystem: content.Filesystem, SectorBytes: content.SectorBytes,
		Fuzzy: src.Fuzzy, Bytes: content.Bytes, FilesystemBytes: content.FilesystemBytes, LeastBytes: content.LeastBytes,
		Serial: c.serial, Group: c.group, Owner: content.Owner,
	}
	if of := c.volumeRecord(src.Storage.ID); of != nil && of.BornOn != c.nodeKey {
		c.rec.VolumeBornOn = of.BornOn
	}
	if content.Image {
		c.rec.Kind = state.Image
	}
	if c.disk, err = c.disks.Usable(c.rec.Disk); err != nil {
		return nil, err
	}
	if err := c.estimate(ctx); err != nil {
		return nil, err
	}
	c.claim = c.room.claim(ctx, src, c.disk)
	space, err := c.room.find(ctx, c.disk, func(space disk.Space) error { return c.fits(ctx, space) })
	if errors.Is(err, volume.ErrNoRoom) && maker == state.Schedule && c.giveUpOldest(ctx, space) {
		space, err = c.room.find(ctx, c.disk, func(space disk.Space) error { return c.fits(ctx, space) })
	}
	if err == nil {
		c.s = new(liveSnapshot)
		unlock, err = c.snapshots.Insert(c.s, c.rec, space, false)
	}
	if err != nil {
		c.claim.end()
	}
	return unlock, err
}

// fits returns ErrNoRoom unless the snapshot can be taken in some room, which has the claim for its source's headroom.
func (c *capture) fits(ctx context.Context, space disk.Space) error {
	// The way back, and the keeping of a history, take no room where blocks are shared. Only what a revert replaces
	// adds to the headroom of the volume, which goes on being written.
	switch maker := c.rec.Maker; {
	case !c.shares:
	case maker == state.Divergence, maker == state.Driver && !c.source.Live:
		return nil
	case maker == state.Reversion && (c.claim == nil || !c.claim.isNeeded || !space.IsTight()):
		return nil
	}
	if err := space.CheckHeadroom(); err != nil {
		return err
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
	c.shares = c.disk.CanShare(c.source.Storage.Path)
	if c.shares && c.source.Enforced {
		return nil
	}
	used, err := c.source.Measure(ctx)
	if !c.shares {
		c.rec.Reserved = used
	}
	c.cover(used)
	return err
}

// cover makes the snapshot of an advisory volume as large as what that holds.
func (c *capture) cover(used int64) {
	if !c.source.Enforced && used > c.rec.Bytes {
		c.rec.Bytes, c.rec.LeastBytes = volume.Bounds(volume.Range{Min: used}, volume.MiB).Min, 0
	}
}

// floor returns what stops the copy, which is nothing for one that needs no room.
func (c *capture) floor() *tree.Floor {
	if c.shares && (c.rec.Maker == state.Reversion || c.rec.Maker == state.Divergence) {
		return nil
	}
	return c.disk.Floor("")
}

func (c *capture) path() string { return c.disk.SnapshotPath(c.rec.ID) }

func (c *capture) copy(ctx context.Context) (err error) {
	fault.Point("snapshot.copy.before")
	if c.rec.Kind == state.Image {
		if err = c.copier.CopyImage(ctx, c.source, c.path(), c.floor()); err == nil {
			err = c.measureImage()
		}
	} else if err = c.cloneTree(ctx); errors.Is(err, errors.ErrUnsupported) && !c.nativeOnly {
		err = c.copyTree(ctx)
	}
	if err != nil {
		return err
	}
	fault.Point("snapshot.copy.after")
	return nil
}

// cloneTree has the plugin copy a directory in an instant, or returns errors.ErrUnsupported.
func (c *capture) cloneTree(ctx context.Context) error {
	if cloner := c.plugins.Cloner(c.rec.Plugin); cloner != nil {
		return cloner.Clone(ctx, c.source.Storage.Path, c.path())
	}
	return errors.ErrUnsupported
}

// measureImage brings the record up to date with the copy of an image.
func (c *capture) measureImage() (err error) {
	path := c.path()
	// The volume may have been expanded since it was described.
	if c.rec.Bytes, err = fspath.Size(path); c.rec.Bytes != c.source.Content.Bytes {
		c.rec.LeastBytes = 0
	}
	if c.rec.Reserved > 0 {
		c.rec.Reserved = c.rec.Bytes - fspath.Holes(path)
	}
	return err
}

func (c *capture) copyTree(ctx context.Context) error {
	path := c.path()
	c.rec.Native = false
	if err := os.Mkdir(path, 0o700); err != nil {
		return err
	}
	if err := c.copier.CopyTree(ctx, c.source, path, tree.Options{Floor: c.floor()}); err != nil {
		return err
	}
	if err := durable.SyncFilesystem(path); err != nil || c.source.Enforced && c.rec.Reserved == 0 {
		return err
	}
	used, err := tree.Measure(ctx, path)
	if c.rec.Reserved > 0 {
		c.rec.Reserved = used.Bytes
	}
	c.cover(used.Bytes)
	return err
}
