package hostvol

import (
	"cmp"
	"errors"
	"io/fs"
	"math"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// reservation returns the room that a record holds on its disk. An executable's storage is its own affair.
func reservation(rec *state.Volume) int64 {
	if rec.Managed && rec.Enforced {
		return max(rec.Bytes, rec.Growing.Min)
	}
	return 0
}

// account sets what one record holds on a disk. Manager.mu is held.
func (m *Manager) account(diskName string, held *int64, bytes int64) {
	if d := m.disk(diskName); d != nil {
		d.reserved += bytes - *held
	}
	*held = bytes
}

// space is a reading of a disk's filesystem.
type space struct {
	disk        *disk
	total, free int64
	noInodes    bool
	sharers     []*disk // all disks on this filesystem, which draw on the same room
}

// StatFilesystem returns the figures of the whole filesystem that holds path.
func StatFilesystem(path string) (Usage, error) {
	var s unix.Statfs_t
	if err := unix.Statfs(path, &s); err != nil {
		return Usage{}, &fs.PathError{Op: "statfs", Path: path, Err: err}
	}
	return Usage{
		TotalBytes: int64(s.Blocks) * s.Frsize, UsedBytes: int64(s.Blocks-s.Bfree) * s.Frsize, AvailableBytes: int64(s.Bavail) * s.Frsize,
		TotalInodes: int64(s.Files), UsedInodes: int64(s.Files - s.Ffree), AvailableInodes: int64(s.Ffree),
	}, nil
}

func (m *Manager) measure(d *disk) (space, error) {
	if err := cmp.Or(d.check(), d.present()); err != nil {
		return space{}, err
	}
	u, err := StatFilesystem(d.dir)
	s := space{disk: d, total: u.TotalBytes, free: u.AvailableBytes, noInodes: u.TotalInodes > 0 && u.AvailableInodes == 0}
	for _, other := range m.disks {
		if other == d || sameFilesystem(d.dir, other.dir) {
			s.sharers = append(s.sharers, other)
		}
	}
	return s, err
}

func sameFilesystem(a, b string) bool {
	var sa, sb unix.Stat_t
	if unix.Stat(a, &sa) == nil && unix.Stat(b, &sb) == nil && sa.Dev == sb.Dev {
		return true
	}
	// Each btrfs subvolume has a device number of its own, but they share the first half of their fsid.
	var fa, fb unix.Statfs_t
	return unix.Statfs(a, &fa) == nil && unix.Statfs(b, &fb) == nil &&
		uint32(fa.Type) == unix.BTRFS_SUPER_MAGIC && fb.Type == fa.Type && fa.Fsid.Val[0] == fb.Fsid.Val[0]
}

func (r Reserve) of(total int64) int64 { return max(r.Bytes, int64(float64(total)*r.Fraction)) }

func (m *Manager) reserveOf(s space) int64 { return m.cfg.Reserve.of(s.total) }

// unreserved returns the free space beyond the reserve.
func (m *Manager) unreserved(s space) int64 { return max(s.free-m.reserveOf(s), 0) }

// promisable returns the largest size that can still be promised, in whole MiB. Space that others have
// filled is not promised, and a thick image must fit in what is free now. Manager.mu is held.
func (m *Manager) promisable(s space, thick bool) int64 {
	scale := func(bytes int64) int64 { return int64(math.Min(float64(bytes)*m.cfg.Overcommit, maxBytes)) }
	room := scale(s.total - m.reserveOf(s))
	for _, d := range s.sharers {
		room -= d.reserved
	}
	free := m.unreserved(s)
	if !thick {
		free = max(free, scale(free))
	}
	return max(min(room, free), 0) / mebibyte * mebibyte
}

// fits returns ErrNoRoom unless more bytes can be promised. Manager.mu is held.
func (m *Manager) fits(s space, bytes int64, thick bool) error {
	if room := m.promisable(s, thick); bytes > room {
		return ErrNoRoom.Errorf("disk %q of node %q has room for %s, not %s: ask for less, delete a volume or snapshot, or add a disk",
			s.disk.name, m.key, human(room), human(bytes))
	}
	return nil
}

// headroom returns the free space that is not offered, so that the largest volume on offer can be made. Its record
// takes a little, and where no reserve holds them, so do its extents and the notes of its mounts.
func (m *Manager) headroom(s space) int64 {
	return max(4*mebibyte, 16*mebibyte+s.total/2048-m.reserveOf(s))
}

// Capacity returns the room for new volumes with these parameters, which is none where the plugin is
// missing or unhealthy.
func (m *Manager) Capacity(parameters map[string]string, access Access) (Capacity, error) {
	o, err := parseOptions(parameters)
	if err != nil {
		return Capacity{}, err
	}
	var c Capacity
	plugin, err := m.plugins.healthy(m.ctx, o.pluginFor(access, nil))
	if err != nil {
		return c, nil //nolint:nilerr // No room here is the answer; another node may have the plugin.
	}
	counted := map[*disk]bool{}
	for _, d := range m.disks {
		s, err := m.measure(d)
		if err != nil || o.disk != "" && o.disk != d.name {
			continue
		}
		rec := state.Volume{Name: "capacity", Namespace: o.namespace, Parameters: o.rest, Disk: d.name, Block: access.Block, Filesystem: access.Filesystem}
		plan, err := m.plan(plugin, &rec, Range{}.bounds(defaultBytes), true)
		// A scheduler that sees room sends the create, whose refusal then shows the user a bad parameter.
		if err != nil && !errors.Is(err, ErrInvalid) {
			continue
		}
		room := m.unreserved(s)
		if plan.Enforced {
			s.free -= m.headroom(s)
			m.mu.Lock()
			room = m.promisable(s, plan.thick())
			m.mu.Unlock()
		}
		c.LargestBytes = max(c.LargestBytes, room)
		if err == nil && !plan.Managed {
			c.LargestBytes = maxBytes // Only the plugin knows where it keeps its volumes, and what fits there.
		}
		if !counted[s.sharers[0]] {
			counted[s.sharers[0]] = true
			c.AvailableBytes += room
		}
	}
	return c, nil
}

func (p Plan) thick() bool { return p.Image && !p.Thin }

// Disks returns the state of each disk.
func (m *Manager) Disks() []DiskStatus {
	list := make([]DiskStatus, len(m.disks))
	for i, d := range m.disks {
		s, err := m.measure(d)
		m.mu.Lock()
		list[i] = DiskStatus{Name: d.name, Dir: d.dir, TotalBytes: s.total, FreeBytes: s.free, ReservedBytes: d.reserved, AvailableBytes: m.promisable(s, false)}
		m.mu.Unlock()
		if problem := diskProblem(s, err); problem != nil {
			list[i].Problems = []Problem{*problem}
		}
	}
	return list
}

// diskProblem judges the result of measure.
func diskProblem(s space, err error) *Problem {
	switch {
	case errors.Is(err, errDiskFailed):
		return &Problem{DiskFailed, err.Error(), true}
	case err != nil:
		return &Problem{DiskAbsent, err.Error(), true}
	case s.free < min(s.total/100, 64*mebibyte) || s.noInodes:
		return &Problem{DiskFull, "disk " + strconv.Quote(s.disk.name) + " is out of space or inodes: free some, or delete a volume or snapshot", false}
	}
	return nil
}
