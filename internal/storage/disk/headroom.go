package disk

import (
	"fmt"
	"sync"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/pool"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Headroom is the free space that a volume can still take by writing within its size. Its disk keeps that free: no
// other volume, snapshot or copy is given it.
type Headroom struct {
	// Shared is what overwriting takes, for the blocks that a thick image or a quota volume shares with snapshots,
	// clones or moments.
	Shared int64
	// Holes is the part of a thick image that has no blocks.
	Holes int64
	// Unused is the part of a quota that holds no data, or the part of a thick volume's size that a standby's copy lacks.
	Unused int64
	// Thin is what a thin image can take. It is kept free only while it could otherwise come out of other headroom.
	Thin int64
}

func (h Headroom) plus(o Headroom) Headroom {
	return Headroom{h.Shared + o.Shared, h.Holes + o.Holes, h.Unused + o.Unused, h.Thin + o.Thin}
}

func (h Headroom) minus(o Headroom) Headroom {
	return h.plus(Headroom{-o.Shared, -o.Holes, -o.Unused, -o.Thin})
}

func (h Headroom) atLeast(o Headroom) Headroom {
	return Headroom{max(h.Shared, o.Shared), max(h.Holes, o.Holes), max(h.Unused, o.Unused), max(h.Thin, o.Thin)}
}

// kept returns how much free space is kept for it. Overcommit applies to what has never had its blocks.
func (h Headroom) kept(overcommit float64) int64 {
	if h.Shared+h.Holes+h.Unused <= 0 {
		return 0
	}
	return h.total(overcommit)
}

func (h Headroom) total(overcommit float64) int64 {
	return h.Shared + h.Holes + int64(float64(h.Unused+h.Thin)/max(overcommit, 1))
}

// account is the headroom of one volume, or the sum of several. A measurement stays an upper bound while the volume is
// written, since each write takes from its headroom what it takes from the free space.
type account struct {
	measured Headroom
	// claimed is at least measured. It is more while work is under way that will make the volume share blocks.
	claimed Headroom
	claims  int
}

func (a account) plus(o account) account {
	return account{measured: a.measured.plus(o.measured), claimed: a.claimed.plus(o.claimed)}
}

func (a account) minus(o account) account {
	return account{measured: a.measured.minus(o.measured), claimed: a.claimed.minus(o.claimed)}
}

// accounts holds the headroom of a disk's volumes, by their UUIDs.
type accounts struct {
	mu    sync.Mutex
	byID  map[string]account
	total account
}

func (as *accounts) update(id string, change func(*account)) {
	as.mu.Lock()
	defer as.mu.Unlock()
	old := as.byID[id]
	a := old
	change(&a)
	if a.claims == 0 {
		a.claimed = Headroom{}
	}
	a.claimed = a.claimed.atLeast(a.measured)
	as.total = as.total.minus(old).plus(a)
	if a == (account{}) {
		delete(as.byID, id)
		return
	}
	as.byID[id] = a
}

func (as *accounts) of(id string) account {
	as.mu.Lock()
	defer as.mu.Unlock()
	return as.byID[id]
}

// SetHeadroom records what a volume's headroom has been measured to be.
func (d *Disk) SetHeadroom(id string, h Headroom) {
	d.accounts.update(id, func(a *account) { a.measured = h })
}

// Headroom returns what SetHeadroom was last told.
func (d *Disk) Headroom(id string) Headroom { return d.accounts.of(id).measured }

// ClaimHeadroom keeps at least some headroom for a volume until release is called. It checks nothing: the caller
// measures the disk afterwards, and so sees this claim together with all others.
func (d *Disk) ClaimHeadroom(id string, h Headroom) (release func()) {
	d.accounts.update(id, func(a *account) { a.claimed, a.claims = a.claimed.atLeast(h), a.claims+1 })
	return sync.OnceFunc(func() { d.accounts.update(id, func(a *account) { a.claims-- }) })
}

// headroomOn adds up the accounts of the disks that draw on the same room as d.
func (d *Disk) headroomOn(filesystem filesystemID) (sum account) {
	for _, other := range d.set.disks {
		if other == d || other.probes.lastFilesystem() == filesystem {
			other.accounts.mu.Lock()
			sum = sum.plus(other.accounts.total)
			other.accounts.mu.Unlock()
		}
	}
	return sum
}

// Kept returns the free space that is kept as the headroom of volumes.
func (s Space) Kept() int64 { return s.headroom.claimed.kept(s.Disk.set.policy.Overcommit) }

// Thin returns what would be kept for thin volumes, once any headroom is.
func (s Space) Thin() int64 { return s.headroom.claimed.Thin }

// Unclaimed returns the room without regard to work that is under way.
func (s Space) Unclaimed() Space {
	s.headroom.claimed = s.headroom.measured
	return s
}

// For returns the room that one volume of the disk may use, which includes its own headroom.
func (s Space) For(id string) Space {
	s.headroom = s.headroom.minus(s.Disk.accounts.of(id))
	return s
}

// With returns the room that there would be with more headroom.
func (s Space) With(h Headroom) Space {
	s.headroom = s.headroom.plus(account{measured: h, claimed: h})
	return s
}

// Firm returns the headroom for shared blocks and for the holes of thick images. It takes priority over all other
// headroom.
func (s Space) Firm() int64 { return s.headroom.measured.Shared + s.headroom.measured.Holes }

// Lack returns how much more free space it would take for every write within a volume's size to succeed.
func (s Space) Lack() int64 { return max(s.Unclaimed().Kept()-s.free, 0) }

// HasShared reports whether any headroom is for shared blocks.
func (s Space) HasShared() bool { return s.headroom.measured.Shared > 0 }

// CanUnshare reports whether all shared blocks could be copied now.
func (s Space) CanUnshare() bool {
	h := s.headroom.measured
	return h.Shared > 0 && h.Shared < s.free
}

// IsTight reports whether headroom has half of the reserve or less to spare. The other half is for the errors of
// measurements, and for the metadata of writes.
func (s Space) IsTight() bool { return s.Kept() > 0 && s.free-s.Kept() <= s.Reserve()/2 }

// Remedy says how the disk can get more bytes of room.
func (s Space) Remedy(bytes int64) string {
	d := s.Disk
	if !d.IsPool() {
		return fmt.Sprintf("free %s there", pool.Size(bytes))
	}
	// The reserve grows with the pool, and XFS keeps a few percent for its own structures.
	const forXFS = 0.04
	more := int64(float64(bytes)/max(1-d.set.policy.Reserve.Fraction-forXFS, 0.1)) + 16*volume.MiB
	return fmt.Sprintf("give pool %q a size of %s", d.Name, pool.Size(d.pool.length.Load()+more))
}

// CheckHeadroom returns ErrNoRoom unless the disk has room above its reserve and its volumes' headroom.
func (s Space) CheckHeadroom() error {
	if s.AboveReserve() > 0 {
		return nil
	}
	remedy := s.Remedy(s.Reserve() + s.Kept() - s.free + volume.MiB)
	if s.Kept() == 0 {
		return volume.ErrNoRoom.Errorf("%s has no room above its reserve: %s, or delete a volume or snapshot", s, remedy)
	}
	return volume.ErrNoRoom.Errorf("%s would have to keep %s free for its volumes to overwrite their data, and has %s above its reserve: %s, or delete a volume or snapshot",
		s, volume.Human(s.Kept()), volume.Human(s.free-s.Reserve()), remedy)
}

// ShortProblem returns the problem RoomShort for a disk that lacks some bytes of headroom.
func (s Space) ShortProblem(lack int64) *volume.Problem {
	return volume.NewImpairment(volume.RoomShort, "%s lacks %s for its volumes to overwrite their data, so their writes can fail: %s, or delete a volume or snapshot",
		s, volume.Human(lack), s.Remedy(lack+s.Reserve()))
}

// Floor returns what stops a copy at the disk's reserve and its volumes' headroom. The copy may use the headroom of the
// volume with the UUID into, which can be empty. The result is nil if d is.
func (d *Disk) Floor(into string) *tree.Floor {
	if d == nil {
		return nil
	}
	kept := func() int64 {
		return d.headroomOn(d.probes.lastFilesystem()).minus(d.accounts.of(into)).claimed.kept(d.set.policy.Overcommit)
	}
	if d.set.policy.Reserve == (Reserve{}) && kept() == 0 {
		return nil
	}
	return &tree.Floor{Dir: d.Dir, Bytes: func(total int64) int64 { return d.set.policy.Reserve.of(total) + kept() }}
}

// ReserveFloor is Floor without the headroom, for a reader whose snapshot takes room only as a workload writes.
func (d *Disk) ReserveFloor() *tree.Floor {
	return &tree.Floor{Dir: d.Dir, Bytes: func(total int64) int64 { return d.set.policy.Reserve.of(total) / 2 }}
}

// PassingFloor is Floor for what is removed again within one sync or one merge. That may take half of the reserve, so
// that a disk which is filled to its reserve still gets syncs, and can still free the room of deleted snapshots.
func (d *Disk) PassingFloor(into string) *tree.Floor {
	return &tree.Floor{Dir: d.Dir, Bytes: func(total int64) int64 {
		return d.set.policy.Reserve.of(total)/2 + d.headroomOn(d.probes.lastFilesystem()).minus(d.accounts.of(into)).claimed.kept(d.set.policy.Overcommit)
	}}
}

// RoomAt returns the free space of a path's filesystem beyond the reserve and the headroom of volumes, or 0 if that is
// not known. The path need not be on a disk.
func (s *Set) RoomAt(path string) int64 {
	room, err := filesystem.MeasureRoom(path)
	if err != nil {
		return 0
	}
	kept := s.disks[0].headroomOn(filesystemAt(path)).claimed.kept(s.policy.Overcommit)
	return max(room.Free-s.policy.Reserve.of(room.Total)-kept, 0)
}

// ScratchFloor is Floor for a copy whose size nobody has promised, such as a trial restore or a layer. It also leaves
// what thin volumes and quotas can still take.
func (d *Disk) ScratchFloor() *tree.Floor {
	return &tree.Floor{Dir: d.Dir, Bytes: func(total int64) int64 {
		return d.set.policy.Reserve.of(total) + d.headroomOn(d.probes.lastFilesystem()).claimed.total(d.set.policy.Overcommit)
	}}
}

// ScratchRoom returns how much can be written above ScratchFloor.
func (s Space) ScratchRoom() int64 { return max(s.free-s.Disk.ScratchFloor().Bytes(s.total), 0) }
