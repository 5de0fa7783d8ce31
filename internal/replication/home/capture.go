package home

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Captured is the result of Capture: the volume's last moment, which is new only if the volume had changed. The caller closes it.
type Captured struct {
	Record *state.Volume // whose history ends in the moment
	// AsOf is a time up to which the moment has every write.
	AsOf time.Time
	// Content is what the moment holds.
	Content volume.Content

	// One of these is set unless the moment has a clone.
	live    *liveMoment
	tracked *trackedMoment
}

// Moment returns the moment.
func (t Captured) Moment() ownership.Moment { return t.Record.Replica.History.Last() }

// CaptureOptions say how Capture is to work.
type CaptureOptions struct {
	// Anew asks for a new moment even if nothing has changed.
	Anew bool
	// Idle makes Capture fail with volume.ErrInUse unless the volume is idle, so that HandOver can follow.
	Idle bool
	// Thorough is for a sync that a user waits for. Capture then compares a subvolume with its last moment even if it has
	// not been mounted since, as with Idle, because someone may have written to it by hand. An image whose disk lacks the
	// headroom for a clone is sent directly, if nothing writes to it; see liveMoment.
	Thorough bool
	// Base is the standby's moment, for a volume that is tracked. The result can send only the delta from there.
	Base ownership.Moment
	// Synced is to be recorded with a new moment; see state.Replica.
	Synced map[string]int64
}

// captureState is what this run has learnt of a volume's moments.
type captureState struct {
	unchanged atomic.Pointer[unchangedSince]
	// branch is that of the moments taken in this run and term. The volume's lock guards it.
	branch     string
	branchTerm ownership.Term
	// pins has a pointer to each moment that is being read without a lock.
	pins sync.Map
}

func (s *captureState) pin(m ownership.Moment) (unpin func()) {
	s.pins.Store(&m, nil)
	return func() { s.pins.Delete(&m) }
}

func (s *captureState) pinned() (all []ownership.Moment) {
	for m := range s.pins.Range {
		all = append(all, *m.(*ownership.Moment))
	}
	return all
}

// unchangedSince names a moment that has all of an idle volume's content, for as long as the volume has had no more uses.
type unchangedSince struct {
	uses   uint64
	moment ownership.Moment
}

func stateOf(v *live.Volume) *captureState { return live.Attached[captureState](v) }

// matchesLastMoment reports whether a volume is known to hold just what its last moment does.
func matchesLastMoment(v *live.Volume) bool {
	since := stateOf(v).unchanged.Load()
	return since != nil && since.uses == v.Uses() && since.moment == v.Record().Replica.History.Last()
}

// momentCapture is one run of Capture.
type momentCapture struct {
	source *transfer.Source
	taken  Captured
	next   ownership.Home // if the content has changed
	uses   uint64
	idle   bool
	// unused says that a directory has had no use since its last moment, and so counts as unchanged without a walk.
	unused bool
}

func (m *Moments) capture(ctx context.Context, v *live.Volume, dir moments.Dir, role ownership.Role, o CaptureOptions) (_ Captured, failure error) {
	var c momentCapture
	defer func() {
		if failure != nil {
			c.taken.Close()
		}
	}()
	if err := underLock(ctx, v, func() error { return m.beginCapture(ctx, v, role, o, &c) }); err != nil {
		return Captured{}, err
	}
	defer c.source.Close()
	changed := true
	if !c.taken.Record.Replica.OneStream {
		// The moments of an earlier release lack the charge, without which a standby could not keep the volume's room.
		if rec := c.taken.Record; role == ownership.Primary && backing.HasQuota(rec) && rec.ChargedBytes == 0 && !m.backings.LacksLimit(rec) {
			o.Anew = true
		}
		var err error
		if m.IsTracked(c.taken.Record) {
			changed, err = m.readIfChanged(ctx, dir, &c, o)
		} else {
			changed, err = m.cloneIfChanged(ctx, v, dir, &c, o)
		}
		if err != nil {
			return Captured{}, errors.Join(err, dir.DropParts())
		}
	}
	c.taken.Content.ChargedBytes = c.taken.Record.ChargedBytes
	if changed {
		c.taken.Content.ChargedBytes = m.backings.Charge(c.source, !c.taken.Record.Replica.OneStream)
	}
	err := underLock(ctx, v, func() error {
		rec := *v.Record()
		if rec.Replica.Role != role || rec.Replica.View.Term != c.next.View.Term {
			return cmp.Or(volume.RefuseStandby(&rec), volume.ErrPending.Errorf("its primary has changed meanwhile: try again"))
		}
		if changed {
			home, err := rec.Replica.Capture(c.next.History.Last().Branch)
			if err != nil {
				return err
			}
			rec.SetHome(home)
			rec.ChargedBytes = c.taken.Content.ChargedBytes
			rec.Replica.AsOf, rec.Replica.Length = c.taken.AsOf.UnixNano(), 0
			if role == ownership.Primary {
				rec.Replica.Length = c.taken.Content.Bytes
			}
			if o.Synced != nil {
				rec.Replica.Synced = o.Synced
			}
			if err := m.records.saveHome("replica.capture", v, rec, home); err != nil {
				return err
			}
		}
		c.taken.Record = v.Record()
		if c.idle {
			stateOf(v).unchanged.Store(&unchangedSince{c.uses, c.taken.Moment()})
		}
		return nil
	})
	return c.taken, err
}

// beginCapture pins the volume as the source of a moment. Its lock is held.
func (m *Moments) beginCapture(ctx context.Context, v *live.Volume, role ownership.Role, o CaptureOptions, c *momentCapture) (err error) {
	rs := stateOf(v)
	if rec := v.Record(); rec.Replica.Role != role {
		return cmp.Or(volume.RefuseStandby(rec), volume.ErrPending.Errorf("its primary has changed meanwhile: try again"))
	}
	if rec := v.Record(); role == ownership.Deposed && rec.Managed && rec.Kind == state.Image {
		// The image is kept as it is. A replay would refuse one that is shorter than the volume is by now.
		if err = m.replayer.CheckResponsive(v); err == nil {
			err = m.volumes.EnsureDurable(v)
		}
	} else {
		err = m.replayer.EnsureReplayed(ctx, v)
	}
	if err != nil {
		return err
	}
	if err := m.sources.FinishIntent(ctx, v); err != nil {
		return err
	}
	rec := v.Record()
	if problem := m.backings.CutShort(rec); problem != nil {
		return volume.AsError(problem)
	}
	c.uses, c.taken.AsOf, c.taken.Record = v.Uses(), time.Now(), rec
	c.unused = rec.Kind == state.Directory && !o.Idle && !o.Thorough && matchesLastMoment(v) && !m.volumes.IsMounted(rec)
	c.idle = c.unused
	if !c.idle {
		if err = m.storage.CheckIdle(ctx, v); err != nil && (o.Idle || rec.Replica.OneStream || !errors.Is(err, volume.ErrInUse)) {
			return err
		}
		c.idle = err == nil
	}
	if term := rec.Replica.View.Term; rs.branch == "" || rs.branchTerm != term {
		rs.branch, rs.branchTerm = ownership.NewToken(), term
	}
	if c.next, err = rec.Replica.Capture(rs.branch); err != nil {
		return err
	}
	if c.source, err = m.storage.Pin(v); err == nil {
		c.taken.Content = *c.source.Content
		c.source.FreezeOnlyIfBusy = true
	}
	return err
}

// cloneIfChanged makes the next moment durable, unless the last one has the same content.
func (m *Moments) cloneIfChanged(ctx context.Context, v *live.Volume, dir moments.Dir, c *momentCapture, o CaptureOptions) (changed bool, _ error) {
	rec := c.taken.Record
	last, next := rec.Replica.History.Last(), c.next.History.Last()
	mayBeSame := !o.Anew && dir.Has(last)
	if mayBeSame {
		if same, err := m.isUnchanged(ctx, c, dir.Path(last)); err != nil || same {
			return false, err
		}
	}
	claim := m.room.Claim(ctx, c.source, m.disks.Named(rec.Disk))
	defer claim.End()
	// Nothing writes to an idle volume, and the next mount gives the moment up if the headroom is lacking then.
	if !c.idle {
		err := m.room.FindForMoment(ctx, v)
		if errors.Is(err, volume.ErrNoRoom) && o.Thorough && rec.Kind == state.Image {
			if err := m.watchLive(ctx, v, c, err); err != nil {
				return false, err
			}
			return true, dir.LeaveTrace(next, last)
		} else if err != nil {
			return false, err
		}
		mayBeSame = mayBeSame && dir.Has(last)
	}
	// An earlier try may have got as far as the moment, and not recorded it.
	if err := dir.Make(); err != nil {
		return false, err
	}
	if err := dir.DropParts(); err != nil {
		return false, err
	}
	if err := dir.Drop(next); err != nil {
		return false, err
	}
	if err := m.clone(ctx, rec, c.source, dir.PartPath(next)); err != nil {
		return false, err
	}
	if !c.idle {
		if err := claim.Confirm(ctx); err != nil {
			return false, err
		}
	}
	if mayBeSame && !c.idle {
		if same, err := m.differ(rec).Equal(ctx, dir.Path(last), dir.PartPath(next)); err != nil {
			return false, err
		} else if same {
			return false, dir.DropParts()
		}
	}
	defer fault.Point("replica.captured")
	m.snapshotOps.Moments().Add(rec, next, nil) // A standby holds it only once it is to be sent there.
	return true, dir.Finish(next)
}

// isUnchanged reports whether a volume is known, without a clone, to be as in its last moment.
func (m *Moments) isUnchanged(ctx context.Context, c *momentCapture, lastPath string) (bool, error) {
	switch {
	case c.unused:
		return true, nil
	case c.idle:
		return m.differ(c.taken.Record).Equal(ctx, lastPath, c.source.Storage.Path)
	case c.source.Storage.Image:
		return m.copier.IsUnchanged(ctx, c.source, lastPath)
	}
	return false, nil
}

// liveMoment stands for a moment that has no clone, since its disk lacks the headroom for one. The mounted image itself is
// sent, which succeeds only if nothing writes to it meanwhile. That is a copy of the whole each time, so it is done
// only for a user who waits.
type liveMoment struct {
	path string
	// verify returns an error unless the image is still as it was at the moment.
	verify func() error
}

// watchLive begins a liveMoment. refusal is why there is no clone.
func (m *Moments) watchLive(ctx context.Context, v *live.Volume, c *momentCapture, refusal error) error {
	errBusy := fmt.Errorf("%w; until then, it can be synced only while nothing writes to it", refusal)
	isUnchanged, err := m.copier.AwaitStill(ctx, c.source)
	if errors.Is(err, tree.ErrChanged) {
		return errBusy
	} else if err != nil {
		return err
	}
	uses := c.uses
	c.taken.live = &liveMoment{c.source.Storage.Path, func() error {
		if !isUnchanged() || v.Uses() != uses {
			return errBusy
		}
		return nil
	}}
	return nil
}
