package hostvol

import (
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/tree"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// No copy or import takes a disk's reserve. One whose size is known is refused before it begins, and every one is
// stopped when it reaches the reserve, since others write to the disk too.

func (m *Manager) setFloors() {
	for _, d := range m.disks {
		if m.cfg.Reserve != (Reserve{}) {
			d.floor = &tree.Floor{Dir: d.dir, Bytes: m.cfg.Reserve.of}
		}
	}
}

// reserveFloor returns the floor for copies that take room on a disk, which may be nil.
func (d *disk) reserveFloor() *tree.Floor {
	if d == nil {
		return nil
	}
	return d.floor
}

// diskTakenBy returns the disk that has less room once data is written to a volume. There is none for a thick image,
// which has its room already, nor for what a plugin keeps elsewhere.
func (m *Manager) diskTakenBy(rec *state.Volume) *disk {
	if rec.Managed && (rec.Kind == state.Directory || rec.Thin) {
		return m.disk(rec.Disk)
	}
	for _, d := range m.disks {
		if !rec.Managed && rec.Kind == state.Directory && sameFilesystem(rec.RealPath, d.dir) {
			return d
		}
	}
	return nil
}

// checkRoomForCopy refuses a copy that is known not to fit above a disk's reserve.
func (m *Manager) checkRoomForCopy(ctx context.Context, src *source, s space) error {
	content, room := src.content(), m.unreserved(s)
	if content == nil {
		return nil
	}
	// The size of a snapshot or an enforced volume is a bound, which usually saves the walk.
	if isBound := src.stream == nil && (src.live == nil || src.enforced); isBound && content.Bytes <= room {
		return nil
	}
	if src.stream == nil && room > 0 && s.disk.canShare(src.storage.Path) {
		return nil
	}
	needed, err := src.measure(ctx)
	if err == nil && needed > room {
		return ErrNoRoom.Errorf("disk %q of node %q has room for %s above its reserve, and the copy takes %s: free some space, delete a volume or snapshot, or add a disk",
			s.disk.name, m.key, human(room), human(needed))
	}
	return err
}

// measure returns how much a copy of the source would write, or 0 if that cannot be told without reading it.
func (s *source) measure(ctx context.Context) (bytes int64, err error) {
	switch {
	case s.dataBytes != nil:
		return *s.dataBytes, nil
	case s.stream != nil:
		return s.described.DataBytes, nil
	case s.storage.Device:
		return 0, nil
	case s.described.Image:
		err = withFile(s.storage.Path, os.O_RDONLY, func(image *os.File) (err error) {
			bytes, err = tree.DataBytes(ctx, image)
			return err
		})
	default:
		var used tree.Usage
		used, err = tree.Measure(ctx, s.storage.Path)
		bytes = used.Bytes
	}
	if err == nil {
		s.dataBytes = &bytes
	}
	return bytes, err
}

// allocator is the plugin of a new thick image. Creates that were admitted side by side have each seen the same
// free space, so they take it one at a time, and look again.
type allocator struct {
	Plugin
	m *Manager
	d *disk
}

func (a allocator) Create(ctx context.Context, req Request) (Answer, error) {
	a.d.allocating.Lock()
	defer a.d.allocating.Unlock()
	s, err := a.m.measure(a.d)
	if err != nil {
		return Answer{}, err
	}
	// The record of the intent may have taken a little since the volume was admitted.
	if room := a.m.unreserved(s); req.MinBytes > room+mebibyte {
		return Answer{}, ErrNoRoom.Errorf("disk %q of node %q has room for only %s above its reserve now: ask for less, delete a volume or snapshot, or add a disk",
			a.d.name, a.m.key, human(room))
	}
	return a.Plugin.Create(ctx, req)
}

// canShare reports whether a copy of path on this disk would share its blocks, and so take neither time nor room.
func (d *disk) canShare(path string) bool {
	if !sameFilesystem(path, d.dir) {
		return false
	}
	if known := d.reflinks.Load(); known != nil {
		return *known
	}
	err := filesystem.TryReflink(d.dir)
	if err == nil || errors.Is(err, unix.EOPNOTSUPP) {
		d.reflinks.Store(new(err == nil))
	}
	return err == nil
}

// sectorBytes returns the sector size for a new filesystem in an image on this disk, or 0 for the usual one.
func (d *disk) sectorBytes() int {
	if d.sector.Load() == 0 {
		d.sector.Store(int64(filesystem.DirectSector(d.dir)))
	}
	if sector := int(d.sector.Load()); sector != filesystem.SmallSector {
		return sector
	}
	return 0
}
