package engine

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/watchdog"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// A primary's moments, and all of a standby's but its last, are only the bases of deltas. They are no history, so
// they go when their room is needed. The next sync is then a copy of the whole.

// basesKept says which moment stays when the others are given up.
type basesKept int

const (
	keepLastMoment basesKept = iota
	// keepLastMomentIfIdle lets a primary's last moment go while the volume is mounted. An idle one needs it for a handover.
	keepLastMomentIfIdle
)

// giveUpBases frees the room of a volume's bases at once, even if a sync has them open. It reports whether there were any.
func (k *roomKeeper) giveUpBases(v *liveVolume, kept basesKept) (gaveUp bool) {
	rec := v.Record()
	if !rec.IsHome() || !slices.ContainsFunc(k.momentsOf(rec).Whole(), func(m ownership.Moment) bool { return !slices.Contains(k.momentsToKeep(rec, kept), m) }) {
		return false
	}
	unlock, err := promptly(func(ctx context.Context) (func(), error) { return k.momentLocks.Lock(ctx, v.WholeID()) })(k.work.ctx)
	if err != nil {
		return false
	}
	defer unlock()
	_ = k.work.do(context.Background(), promptly(v.Lock), func(context.Context) error { // The next look tries again.
		gaveUp = k.giveUpBasesLocked(v, k.momentsToKeep(v.Record(), kept))
		return nil
	})
	return gaveUp
}

func (k *roomKeeper) momentsToKeep(rec *state.Volume, kept basesKept) []ownership.Moment {
	if kept == keepLastMomentIfIdle && rec.Replica.Role == ownership.Primary && k.isMounted(rec) {
		return nil
	}
	return []ownership.Moment{rec.Replica.History.Last()}
}

// giveUpBasesLocked is for a caller who holds the locks of the volume and of its moments.
func (k *roomKeeper) giveUpBasesLocked(v *liveVolume, keep []ownership.Moment) bool {
	rec := v.Record()
	if rec.Phase != state.Ready || k.store.EnsureVerified(rec) != nil || v.RewriteIfUncertain() != nil {
		return false
	}
	removed, _ := k.momentsOf(rec).GiveUp(keep) // What stays is found again at the next look.
	if removed > 0 {
		k.byDisk[rec.Disk].hasShrunk.Store(true)
		k.log.Warn("gave up what the next sync would have built on, because its disk is short of room", "name", rec.Name, "id", v.WholeID(), "disk", rec.Disk)
	}
	return removed > 0
}

// afterMount gives up the bases of a volume that has just been mounted, if its disk lacks the headroom for them. They
// were taken while it was idle, which needs no room. No lock is held.
func (k *roomKeeper) afterMount(ctx context.Context, v *liveVolume) {
	rec := v.Record()
	d := k.disks.Named(rec.Disk)
	if d == nil || !rec.IsHome() || v.loan.Load() != nil {
		return
	}
	_, err := k.find(ctx, d, func(space disk.Space) error {
		if space.Unclaimed().IsTight() {
			return volume.ErrNoRoom
		}
		return nil
	})
	if errors.Is(err, volume.ErrNoRoom) {
		k.giveUpBases(v, keepLastMomentIfIdle)
	}
}

// findRoomForMoment returns ErrNoRoom unless a disk can keep the headroom that has been claimed for a volume's next
// moment. Its earlier moments go if that is what it takes. The lock of its moments is held.
func (k *roomKeeper) findRoomForMoment(ctx context.Context, v *liveVolume) error {
	rec := v.Record()
	d, dir := k.disks.Named(rec.Disk), k.momentsOf(rec)
	space, err := k.find(ctx, d, disk.Space.CheckHeadroom)
	if !errors.Is(err, volume.ErrNoRoom) || rec.Replica.Role != ownership.Primary {
		return err
	}
	// Each block that only the bases have is the old content of one that the volume has to itself.
	var freed int64
	for _, m := range dir.Whole() {
		blocks, _ := k.sharingOf(ctx, d, dir.Path(m), rec.Kind) // What cannot be read is not counted on.
		freed += blocks.Own()
	}
	if space.Freeing(0, freed).CheckHeadroom() != nil {
		return err
	}
	for _, keep := range [][]ownership.Moment{{rec.Replica.History.Last()}, nil} {
		if lockErr := underLock(ctx, v, func() error { k.giveUpBasesLocked(v, keep); return nil }); lockErr != nil {
			return lockErr
		}
		if _, err = k.find(ctx, d, disk.Space.CheckHeadroom); !errors.Is(err, volume.ErrNoRoom) {
			break
		}
	}
	return err
}

const (
	// loanPatience is how long a loan waits for its moment to be sent.
	loanPatience = 10 * time.Second
	// soonestLoanLook bounds how often a loan looks at its disk.
	soonestLoanLook = 2 * time.Millisecond
)

// loan lets one sync that a user is waiting for go ahead without the headroom for its moment. The moment is given up
// when it has been sent, or as soon as the workload has taken half of the room that was to spare.
type loan struct {
	busy  atomic.Int32 // counts the capture and the sends that are under way
	sent  atomic.Bool
	ended chan struct{}
}

// lend begins a loan, unless the disk has no room to spare at all. The caller ends its capture by calling captured.
func (k *roomKeeper) lend(ctx context.Context, v *liveVolume, refusal error) (captured func(), _ error) {
	rec := v.Record()
	d := k.disks.Named(rec.Disk)
	space, err := k.space(ctx, d, watchdog.LongWait)
	if err != nil {
		return nil, err
	}
	spare := space.For(rec.ID).AboveReserve()
	if spare == 0 || rec.Replica.Role != ownership.Primary {
		return nil, refusal
	}
	l := &loan{ended: make(chan struct{})}
	l.busy.Add(1)
	if !v.loan.CompareAndSwap(nil, l) {
		return nil, volume.ErrPending.Errorf("its disk has room for only one sync at a time: try again")
	}
	if !k.work.spawn(&k.work.background, func() { k.guard(v, l, d, space.Free()-spare/2) }) {
		v.loan.Store(nil)
		return nil, errClosing
	}
	return func() { l.busy.Add(-1) }, nil
}

// guard ends a loan when it is over, or when the disk is down to some free bytes.
func (k *roomKeeper) guard(v *liveVolume, l *loan, d *disk.Disk, leastFree int64) {
	defer close(l.ended)
	defer v.loan.Store(nil)
	for wasBusy := time.Now(); k.work.accepting.Err() == nil; {
		if l.busy.Load() > 0 {
			wasBusy = time.Now()
		} else if l.sent.Load() || time.Since(wasBusy) > loanPatience {
			break
		}
		space, err := d.Measure(watchdog.ShortWait)
		if err != nil || space.Free() < leastFree {
			break
		}
		time.Sleep(min(max(untilTaken(space.Free()-leastFree), soonestLoanLook), soonestLook))
	}
	// This must also work while the engine closes, and so takes the locks by itself.
	lazily(&v.replica).running.Load().giveWay(k.work.ctx)
	unlock, err := k.momentLocks.Lock(k.work.ctx, v.WholeID())
	if err != nil {
		return
	}
	defer unlock()
	_ = underLock(k.work.ctx, v, func() error { // A volume that has gone has no moments.
		k.giveUpBasesLocked(v, k.momentsToKeep(v.Record(), keepLastMomentIfIdle))
		return nil
	})
	k.measure(k.work.ctx, v)
}

// whileSending keeps the loan of a volume, if it has one, until done is called. done waits for the loan's end.
func (k *roomKeeper) whileSending(ctx context.Context, rec *state.Volume) (done func()) {
	var l *loan
	if v := k.volumes.ByID(rec.ID); v != nil {
		l = v.loan.Load()
	}
	if l == nil {
		return func() {}
	}
	l.busy.Add(1)
	return func() {
		l.sent.Store(true)
		if l.busy.Add(-1) == 0 {
			select {
			case <-l.ended:
			case <-ctx.Done():
			}
		}
	}
}

// baseWriter passes on what is read from moments only while they are still there. One that is given up loses its name
// first and its data afterwards, so nothing that was read too late gets through.
type baseWriter struct {
	io.Writer
	check func() error
}

func (w baseWriter) Write(data []byte) (int, error) {
	if err := w.check(); err != nil {
		return 0, err
	}
	return w.Writer.Write(data)
}
