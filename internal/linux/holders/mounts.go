package holders

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
)

// place names a file in the same way in every namespace: its filesystem's device number, then its path from
// that filesystem's root, then a slash. All that lies in a directory thus has the directory's place as a prefix.
type place string

func (p place) holds(other place) bool { return p != "" && strings.HasPrefix(string(other), string(p)) }

// mount is one line of a mount table.
type mount struct {
	table      *table
	id, parent int
	source     place // what it shows
	point      string
	filesystem string
}

type table struct {
	pid    int
	mounts []*mount // the oldest first
	byID   map[int]*mount
}

func readTable(pid int) (*table, error) {
	file, err := os.Open(procDir(pid) + "/mountinfo")
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	lines, err := mountinfo.GetMountsFromReader(file, nil)
	if err != nil {
		return nil, err
	}
	t := &table{pid: pid, byID: make(map[int]*mount, len(lines))}
	for _, line := range lines {
		source := place(fmt.Sprintf("%d:%d%s/", line.Major, line.Minor, strings.TrimSuffix(line.Root, "/")))
		m := &mount{table: t, id: line.ID, parent: line.Parent, source: source, point: line.Mountpoint, filesystem: line.FSType}
		t.mounts, t.byID[m.id] = append(t.mounts, m), m
	}
	return t, nil
}

func sortBySource(mounts []*mount) {
	slices.SortStableFunc(mounts, func(a, b *mount) int { return strings.Compare(string(a.source), string(b.source)) })
}

// placeOf returns the place of a path that lies in this mount, or nothing for any other path.
func (m *mount) placeOf(path string) place {
	if m == nil || !fspath.Within(path, m.point) {
		return ""
	}
	if rest := strings.Trim(path[len(m.point):], "/"); rest != "" {
		return m.source + place(rest+"/")
	}
	return m.source
}

// covered returns the place that the mount sits on, which its copies in other namespaces share.
func (m *mount) covered() place { return m.table.byID[m.parent].placeOf(m.point) }

func (m *mount) holder() *Holder { return &Holder{MountPoint: m.point, PID: m.table.pid} }

func statCached(path string) (st unix.Statx_t, err error) {
	// Without DONT_SYNC, a file on a dead server would hang the scan.
	const flags = unix.AT_NO_AUTOMOUNT | unix.AT_STATX_DONT_SYNC
	err = unix.Statx(unix.AT_FDCWD, path, flags, unix.STATX_TYPE|unix.STATX_INO|unix.STATX_MNT_ID, &st)
	return st, err
}

// OfDirectory returns something that holds a directory or a part of it, or nil. The path is free of links.
// Mounts through which a plugin provides the directory don't count.
func (s *Scan) OfDirectory(dir string) *Holder {
	st, err := statCached(dir)
	if err != nil {
		return nil
	}
	home := s.own.byID[int(st.Mnt_id)]
	if whole := home.placeOf(dir); whole != "" {
		first, _ := slices.BinarySearchFunc(s.mounts, whole, func(m *mount, p place) int { return strings.Compare(string(m.source), string(p)) })
		for _, m := range s.mounts[first:] {
			if !whole.holds(m.source) {
				break
			}
			if provider := home.point == dir && provides(m, home); !provider && !whole.holds(m.covered()) {
				return m.holder()
			}
		}
	}
	return s.openIn(dir)
}

// provides reports whether m is the mount at a directory, an older one that this may have been bound
// from, or a copy of either in another namespace.
func provides(m, home *mount) bool {
	for _, older := range home.table.mounts {
		if older.source == m.source && (older.point == m.point || m.covered() != "" && older.covered() == m.covered()) {
			return true
		}
		if older == home {
			break
		}
	}
	return false
}

// OfDevice returns something that holds a block device through a bind mount of its node, or nil. Such a mount
// does not keep the device open, so the device itself cannot tell.
func (s *Scan) OfDevice(node string) *Holder {
	own, err := statCached(node)
	if err != nil {
		return nil
	}
	name := "/" + filepath.Base(node) + "/"
	for _, m := range s.mounts {
		if m.point == node || !strings.HasSuffix(string(m.source), name) {
			continue
		}
		st, err := statCached(procDir(m.table.pid) + "/root" + m.point)
		if err != nil && m.filesystem == "devtmpfs" || err == nil && deviceOf(&st) == deviceOf(&own) {
			return m.holder()
		}
	}
	for _, f := range s.files {
		if f.device != 0 && f.device == deviceOf(&own) {
			return &Holder{PID: f.pid}
		}
	}
	return nil
}
