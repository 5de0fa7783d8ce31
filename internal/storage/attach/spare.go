package attach

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const (
	spareMarkers     = 8
	spareMarkerBytes = 4096
)

// spares are files and a mount point in the data directory that are made in advance. A workload can fill that disk at
// any time, and snapshots and exports of volumes on other disks must still work.
type spares struct {
	dir string

	mu    sync.Mutex
	users int // of the tmpfs
}

func (s *spares) mountPoint() string { return filepath.Join(s.dir, "mounts") }

func (s *spares) markerPath(n int) string { return filepath.Join(s.dir, "marker-"+strconv.Itoa(n)) }

// prepare makes the spares that are missing, as far as there is room, and takes off what a killed driver has left.
func (s *spares) prepare() {
	_ = unix.Unmount(s.mountPoint(), unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
	if os.MkdirAll(s.mountPoint(), 0o700) != nil {
		return
	}
	for n := range spareMarkers {
		if size, _ := fspath.Size(s.markerPath(n)); size < spareMarkerBytes {
			_ = os.WriteFile(s.markerPath(n), make([]byte, spareMarkerBytes), 0o600)
		}
	}
}

// openDir returns a directory in memory, which lasts until release is called.
func (s *spares) openDir() (dir string, release func(), _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.users == 0 {
		if err := unix.Mount("tmpfs", s.mountPoint(), "tmpfs", unix.MS_NODEV|unix.MS_NOSUID, "size=1m,mode=0700"); err != nil {
			return "", nil, &os.PathError{Op: "mount a tmpfs at", Path: s.mountPoint(), Err: err}
		}
	}
	s.users++
	return s.mountPoint(), func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.users--; s.users == 0 {
			_ = unix.Unmount(s.mountPoint(), unix.MNT_DETACH) // The next start tries again.
		}
	}, nil
}

// writeMarker makes a locked file with some content. On a full disk, it is a second name of a spare.
func (s *spares) writeMarker(path string, content []byte) (*os.File, error) {
	marker, err := writeLocked(path, os.O_CREATE|os.O_TRUNC, content)
	if !volume.IsFull(err) {
		return marker, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for n := range spareMarkers {
		var st unix.Stat_t
		if unix.Stat(s.markerPath(n), &st) == nil && st.Nlink == 1 && os.Link(s.markerPath(n), path) == nil {
			return writeLocked(path, 0, fmt.Appendf(nil, "%-*s", spareMarkerBytes-1, content))
		}
	}
	return nil, err
}

func writeLocked(path string, flags int, content []byte) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_WRONLY|flags, 0o600)
	if err != nil {
		return nil, err
	}
	// The lock tells a second driver that is started by mistake to leave this freeze alone.
	_ = unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	if _, err := file.Write(append(content, '\n')); err != nil {
		_, _ = os.Remove(path), file.Close()
		return nil, err
	}
	return file, nil
}
