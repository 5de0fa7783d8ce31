package disk

import (
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
)

// RoomAt returns the free space of a path's filesystem beyond the reserve and the headroom of volumes, or 0 if that is
// not known. The path need not be on a disk.
func (s *Set) RoomAt(path string) int64 {
	var st unix.Statfs_t
	if unix.Statfs(path, &st) != nil {
		return 0
	}
	kept := s.disks[0].headroomOn(filesystemAt(path)).claimed.kept(s.policy.Overcommit)
	return max(int64(st.Bavail)*st.Frsize-s.policy.Reserve.of(int64(st.Blocks)*st.Frsize)-kept, 0)
}

// ScratchFloor is Floor for a copy that will be thrown away, such as a trial restore. It also leaves what thin volumes
// and quotas can still take.
func (d *Disk) ScratchFloor() *tree.Floor {
	return &tree.Floor{Dir: d.Dir, Bytes: func(total int64) int64 {
		return d.set.policy.Reserve.of(total) + d.headroomOn(d.probes.lastFilesystem()).claimed.total(d.set.policy.Overcommit)
	}}
}

// ScratchRoom returns how much can be written above ScratchFloor.
func (s Space) ScratchRoom() int64 { return max(s.free-s.Disk.ScratchFloor().Bytes(s.total), 0) }

// LostWith returns the names of the disks that would be lost together with a path: those on the path's filesystem, and
// the pools in files there. It looks at the path, and so hangs if that does.
func (s *Set) LostWith(path string) (names []string) {
	filesystem := filesystemAt(path)
	for _, d := range s.disks {
		isOnHost := d.IsPool() && d.pool.host.probes.lastFilesystem() == filesystem
		if filesystem != (filesystemID{}) && (isOnHost || d.probes.lastFilesystem() == filesystem) {
			names = append(names, d.Name)
		}
	}
	return names
}
