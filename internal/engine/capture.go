package engine

import (
	"cmp"
	"context"
	"errors"
	"os"
	"time"

	"github.com/google/uuid"

	"github.com/hostpath-csi/hostpath-csi/internal/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/tree"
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

	disk *disk.Disk
	s    *liveSnapshot
	rec  state.Snapshot // the record as far as the capture has got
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
	if err := c.s.Save("snapshot.intent", c.rec); err != nil {
		return err
	}
	if err := c.copy(ctx); err != nil {
		return transfer.Explain(err)
	}
	c.s.Remember(c.rec)
	return then()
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
	fits := func(space disk.Space) error {
		if err := needsReserve(space); err != nil {
			return err
		}
		if err := src.CheckRoom(ctx, space); err != nil {
			return err
		}
		return space.Fits(c.rec.Reserved, false)
	}
	find := c.room.find
	if maker == state.Schedule {
		find = measureFor // Nobody is asking, so nothing is given up.
	}
	space, err := find(ctx, c.disk, fits)
	if err != nil {
		return nil, err
	}
	c.s = new(liveSnapshot)
	return c.snapshots.Insert(c.s, c.rec, space, false)
}

// estimate finds the room that the snapshot takes, which is none if it shares its blocks with its volume.
func (c *capture) estimate(ctx context.Context) error {
	if c.source.Storage.Device {
		c.rec.Reserved = c.rec.Bytes // Its holes show only when it is read.
		return nil
	}
	shares := c.disk.CanShare(c.source.Storage.Path)
	if shares && c.source.Enforced {
		return nil
	}
	used, err := c.source.Measure(ctx)
	if !shares {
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

func (c *capture) path() string { return c.disk.SnapshotPath(c.rec.ID) }

func (c *capture) copy(ctx context.Context) (err error) {
	fault.Point("snapshot.copy.before")
	if c.rec.Kind == state.Image {
		if err = c.copier.CopyImage(ctx, c.source, c.path(), c.disk.Floor()); err == nil {
			err = c.measureImage()
		}
	} else if err = c.cloneTree(ctx); errors.Is(err, errors.ErrUnsupported) && !c.nativeOnly {
		err = c.copyTree(ctx)
	}
	if err != nil {
		return err
	}
	fault.Point("snapshot.copy.after")
	return durable.Sync(c.disk.SnapshotsDir())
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
	if err := c.copier.CopyTree(ctx, c.source, path, tree.Options{Floor: c.disk.Floor()}); err != nil {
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
