package disk

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync/atomic"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/pool"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// pooled holds the state of a disk that is a pool.
type pooled struct {
	pool.Pool
	disk, host *Disk // the pool itself, and the disk that holds its file

	// These are set before the pool is opened.
	want     pool.Want
	plan     pool.Plan
	found    pool.Found
	granted  int64 // how much the host was found to have room for
	denied   error // why the host has granted no more
	promised int64 // how much of the host's room counts as this pool's

	absent atomic.Pointer[error] // why the pool could not be opened, or has not been yet
	length atomic.Int64          // of the file when it was mounted, or had grown

	sizeProblem atomic.Pointer[volume.Problem] // why the start has left it at another size than it was given
}

// addPools checks a layout's pools against the disks that the set has, and adds them.
func (s *Set) addPools(layout Layout) error {
	for _, declared := range layout.Pools {
		host := s.Named(declared.host())
		switch {
		case s.Named(declared.Name) != nil:
			return fmt.Errorf("pool %q has the name of a disk or of another pool: give each --pool a name of its own", declared.Name)
		case slices.ContainsFunc(layout.Pools, func(p Pool) bool { return p.Name == declared.host() && p.Name != Default }) && (host == nil || host.IsPool()):
			return fmt.Errorf("pool %q cannot lie in pool %q: name the default disk or a --disk after its size", declared.Name, declared.host())
		case host == nil:
			return fmt.Errorf("pool %q is to lie on disk %q, which this node does not have: add --disk %s=DIR, or name another disk", declared.Name, declared.Disk, declared.Disk)
		}
		bytes, err := pool.CheckSize(declared.Name, declared.Bytes)
		if err != nil {
			return err
		}
		place := pool.Pool{Name: declared.Name, HostDir: host.Dir}
		others := []NamedDir{{"--data-dir", fspath.Resolve(layout.DataDir)}}
		for _, d := range s.plain() {
			others = append(others, NamedDir{fmt.Sprintf("disk %q", d.Name), d.Dir})
		}
		for _, other := range others {
			if fspath.Within(other.Dir, pool.Home(host.Dir)) {
				return fmt.Errorf("%s at %s lies where disk %q keeps its pools: move it, or put pool %q on another disk", other.Name, other.Dir, host.Name, declared.Name)
			}
		}
		d := newDisk(s, NamedDir{declared.Name, place.Dir()})
		d.pool = &pooled{Pool: place, disk: d, host: host, want: pool.Want{Bytes: bytes}}
		s.disks, host.hostsPools = append(s.disks, d), true
		d.pool.promise(bytes)
	}
	return nil
}

// IsPool reports whether the disk is a filesystem that the driver has made in a file.
func (d *Disk) IsPool() bool { return d.pool != nil }

// PoolsDir returns the directory of the pools that the disk has or has had. If there are none it returns nothing,
// since a directory of that name may then be anyone's.
func (d *Disk) PoolsDir() string {
	if !d.hostsPools {
		return ""
	}
	return pool.Home(d.Dir)
}

func (s *Set) plain() []*Disk { return slices.DeleteFunc(slices.Clone(s.disks), (*Disk).IsPool) }

func (s *Set) pools() []*Disk { return s.disks[len(s.plain()):] }

// VetPools refuses pools that don't agree with the state or with what their disks hold. It changes nothing, and is
// called after Vet.
func (s *Set) VetPools(contents state.Contents) error {
	traced := map[*Disk][]pool.Pool{}
	for _, d := range s.plain() {
		traced[d], _ = watchdog.Ask(d.probes.guard, watchdog.ShortWait, func() []pool.Pool { return pool.Traced(d.Dir) })
		d.hostsPools = d.hostsPools || len(traced[d]) > 0
	}
	for _, d := range s.pools() {
		p := d.pool
		p.granted, p.denied, p.want.State = 0, errHostUnmeasured, contents.Header.ID
		p.want.Existed = slices.Contains(contents.Header.Disks, d.Name) || IsUsed(contents, d.Name)
		for _, other := range s.plain() {
			if other == p.host {
				continue
			}
			there := pool.Pool{Name: d.Name, HostDir: other.Dir}
			if has, _ := watchdog.Ask(other.probes.guard, watchdog.ShortWait, there.HasFile); has {
				return fmt.Errorf("pool %q is to lie on disk %q, but its file is %s on disk %q: end its --pool with \":%s\"; or stop its workloads, unmount it, and move the file to %s",
					d.Name, p.host.Name, there.File(), other.Name, other.Name, p.File())
			}
			p.want.Existed = p.want.Existed || slices.Contains(traced[other], there)
		}
		if err := p.vet(contents, d.probes.guard); err != nil {
			return err
		}
	}
	return nil
}

// IsUsed reports whether a record names a disk.
func IsUsed(contents state.Contents, name string) bool {
	return slices.ContainsFunc(contents.Volumes, func(v *state.Volume) bool { return v.Disk == name }) ||
		slices.ContainsFunc(contents.Snapshots, func(s *state.Snapshot) bool { return s.Disk == name })
}

func (p *pooled) vet(contents state.Contents, guard *watchdog.Guard) (err error) {
	for _, v := range contents.Volumes {
		if !v.Managed && v.RealPath != "" && fspath.Overlap(v.RealPath, pool.Home(p.HostDir)) && !p.isInPool(v) {
			return fmt.Errorf("pool %q would lie in the directory of volume %q, %s: put it on another disk", p.Name, v.Name, v.RealPath)
		}
	}
	marker, err := p.host.Marker.Read()
	if isNew := err == nil && marker == nil && !slices.Contains(contents.Header.Disks, p.host.Name); !isNew {
		if err := p.host.Usable(watchdog.ShortWait); err != nil {
			p.plan = pool.Plan{Absent: hostAbsent(err)}
			return nil
		}
	}
	if p.found, err = watchdog.Ask(guard, watchdog.LongWait, p.Look); err != nil {
		p.plan = pool.Plan{Absent: p.hung()}
		return nil // A pool that hangs does not stop the start.
	}
	p.plan, err = p.Decide(p.found, p.want)
	return err
}

// isInPool reports whether a plugin has put a volume into one of the host's pools, which need not be configured now.
func (p *pooled) isInPool(v *state.Volume) bool {
	return fspath.Within(v.RealPath, pool.Pool{Name: v.Disk, HostDir: p.HostDir}.Dir())
}

func hostAbsent(cause error) error {
	if errors.Is(cause, watchdog.ErrHung) {
		return cause
	}
	return fmt.Errorf("the disk of its file is absent, and the driver must be restarted once that is back: %w", cause)
}

func (p *pooled) hung() error {
	return fmt.Errorf("it is still being made or mounted, or %s %w: if that lasts, look for the cause in the kernel's log", p.File(), watchdog.ErrHung)
}

// GrantPools decides which pools their disks have the room to make or grow, and changes nothing on the disks. A pool
// without that room stays as it is, because nodes share their settings but not their free space. GrantPools is called
// after VetPools, at a time when the disks have been told what the records have reserved.
func (s *Set) GrantPools() {
	var growing []*pooled
	for _, d := range s.pools() {
		p := d.pool
		if p.plan.Absent == nil {
			p.promise(p.found.Length)
		}
		if p.plan.Takes > 0 {
			growing = append(growing, p)
		}
	}
	if len(growing) == 0 {
		return
	}
	for _, d := range s.plain() {
		_ = d.Usable(watchdog.ShortWait) // That shows which of them share a filesystem, and so their promises.
	}
	taken := map[filesystemID]int64{}
	for _, p := range growing {
		if err := p.grant(taken); err != nil {
			p.denied = err
		}
	}
}

// promise sets how much of the host's room counts as the pool's.
func (p *pooled) promise(bytes int64) {
	p.host.set.Account(p.host.Name, bytes-p.promised)
	p.promised = bytes
}

// grant adds to taken what the pool is about to take of its host's free space, or returns why it cannot have that.
func (p *pooled) grant(taken map[filesystemID]int64) error {
	if err := pool.CheckTools(); err != nil {
		return fmt.Errorf("%w; then restart the driver", err)
	}
	space, err := watchdog.Ask(p.host.probes.guard, watchdog.LongWait, p.measureHost)
	if err != nil || space.total == 0 {
		return errHostUnmeasured
	}
	space.free += p.plan.Holds - taken[space.filesystem]
	if room := space.Offer(true); room < p.plan.Takes {
		fix := "make room there and restart the driver, or put it on another disk"
		if _, err := pool.CheckSize(p.Name, p.found.Length+room); err == nil {
			fix = "give it a size of " + pool.Size(p.found.Length+room) + " or less, or make room there and restart the driver"
		}
		return fmt.Errorf("it needs %s more of disk %q, which has room for %s beyond its reserve and what it has promised: %s",
			pool.Size(p.plan.Takes), p.host.Name, pool.Size(room), fix)
	}
	taken[space.filesystem] += p.plan.Takes - p.plan.Holds
	p.granted = p.plan.Takes
	p.promise(p.want.Bytes)
	return nil
}

// errHostUnmeasured also covers a pool whose disk hung at the start, so that no room was asked for.
var errHostUnmeasured = errors.New("its disk could not be measured at the start: restart the driver")

// measureHost also measures a disk that the first start has yet to make. The result is empty if that fails.
func (p *pooled) measureHost() Space {
	dir := p.host.Dir
	for fspath.IsAbsent(dir) {
		dir = filepath.Dir(dir)
	}
	room, _ := filesystem.MeasureRoom(dir)
	return Space{Disk: p.host, total: room.Total, free: room.Free, filesystem: filesystemAt(dir)}
}
