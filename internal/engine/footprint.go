package engine

import (
	"context"
	"os"
	"path/filepath"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/watchdog"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// footprint is the room that the purge of a deleted volume would free. Such a volume does not change, so this is
// found once.
type footprint struct {
	disk  *disk.Disk // nil if a plugin keeps it on none of the node's disks
	bytes int64
	// unwritten is the part of bytes that no snapshot can share.
	unwritten int64
	// tree, if set, is a directory whose files are still to be added to bytes, which takes a walk.
	tree string
}

// footprintOf makes no walk, and gives up on storage that hangs.
func (k *roomKeeper) footprintOf(v *liveVolume) footprint {
	known := &lazily(&v.kept).footprint
	if f := known.Load(); f != nil {
		return *f
	}
	rec := v.Record()
	d := k.disks.Named(rec.Disk)
	if d == nil || d.Usable(watchdog.ShortWait) != nil {
		return footprint{}
	}
	f, err := watchdog.Ask(&v.looks, watchdog.ShortWait, func() footprint { return k.findFootprint(rec, d) })
	if err == nil {
		known.Store(&f)
	}
	return f
}

func (k *roomKeeper) findFootprint(rec *state.Volume, d *disk.Disk) (f footprint) {
	switch path := k.backings.Path(rec); {
	case rec.Kind == state.Image:
		return imageFootprint(d, path, rec.Bytes)
	case rec.Managed:
		return footprint{disk: d, tree: path}
	case rec.Kind == state.Directory && k.disks.Holding(path) != nil:
		return footprint{disk: k.disks.Holding(path), tree: path}
	}
	// A plugin may keep a filesystem or a device in a file that it names after the volume's ID.
	entries, _ := os.ReadDir(d.VolumesDir())
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), rec.ID) || !entry.Type().IsRegular() {
			continue
		}
		if info, err := entry.Info(); err == nil {
			f.disk, f.bytes = d, f.bytes+info.Size()-fspath.Holes(filepath.Join(d.VolumesDir(), entry.Name()))
		}
	}
	return f
}

func imageFootprint(d *disk.Disk, path string, size int64) footprint {
	image, err := os.Open(path)
	if err != nil {
		return footprint{disk: d}
	}
	defer func() { _ = image.Close() }()
	f := footprint{disk: d, bytes: size - fspath.Holes(path)}
	if written, err := tree.DataBytes(context.Background(), image); err == nil {
		f.unwritten = max(f.bytes-written, 0)
	}
	return f
}

// measure makes the walk that a deleted volume's footprint still lacks. What cannot be read is not counted on.
func (k *roomKeeper) measure(ctx context.Context, v *liveVolume) {
	if f := k.footprintOf(v); f.tree != "" {
		used, _ := tree.Measure(ctx, f.tree)
		lazily(&v.kept).footprint.Store(&footprint{disk: f.disk, bytes: used.Bytes})
	}
}

// takesRoomIn returns a test for the deleted volumes whose purge would add to some room.
func (k *roomKeeper) takesRoomIn(space disk.Space) func(*liveVolume, *state.Volume) bool {
	return func(v *liveVolume, rec *state.Volume) bool {
		d := k.disks.Named(rec.Disk)
		if !rec.Managed {
			d = k.footprintOf(v).disk
		}
		return d != nil && space.Includes(d)
	}
}

// withoutDeleted returns the room that there would be if the deleted volumes were given up, as far as they have
// been measured.
func (k *roomKeeper) withoutDeleted(space disk.Space) disk.Space {
	for _, v := range k.deleted.purgeable(k.takesRoomIn(space)) {
		f := k.footprintOf(v)
		for _, s := range k.snapshots.Under(records.SnapshotsOf(v.Record().ID)) {
			if rec := s.Record(); rec.Maker == state.Schedule {
				space = space.Freeing(rec.Reserved, rec.Reserved)
			} else if rec.Reserved == 0 {
				f.bytes = f.unwritten // This snapshot stays, and may share all the rest.
			}
		}
		space = space.Freeing(records.Reservation(v.Record()), f.bytes)
	}
	return space
}
