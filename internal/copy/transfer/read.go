package transfer

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/changes"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const (
	// shortRound is how long a round may take for the next, under the freeze, to be expected to be short too.
	shortRound = 40 * time.Millisecond
	// quietPatience is how long an instant without a write in flight is waited for, before a freeze makes one.
	quietPatience = 200 * time.Millisecond
	// frozenPatience is how long a frozen filesystem's device may seem to have writes in flight.
	frozenPatience = time.Second
)

// Read is a consistent read of an image with a filesystem, which may be mounted and busy.
//
// It copies blocks while the workload runs, and then those that were written meanwhile, in rounds, until few are left.
// It freezes the filesystem for those, and reads them into a relay, so that the freeze waits for no other disk or node.
// If the rounds do not get shorter, it goes on in short freezes with less and less time between them. Only on a disk that
// cannot keep up even so do the freezes get longer. So a read always ends.
type Read struct {
	*changes.Cursor
	// Image is the image itself. Its blocks show no one instant.
	Image *blocks.File
	// Size is the image's length at the instant that has been read.
	Size int64
	// HasChanged says that the copy has met a write since the read began.
	HasChanged bool

	copier  *Copier
	src     *Source
	to      blocks.Writer
	pending *blocks.Set
	relay   *blocks.Relay // to that writer, from the first freeze on
	isDone  bool
	// isOutrun says that the last round of the approach was not short.
	isOutrun bool
}

// Destination is where a Read goes.
type Destination interface {
	blocks.Writer
	// Commit follows the last block, and makes the copy durable.
	Commit(*Read) error
	// Close removes or leaves what has not been committed, as suits the caller of the copy.
	Close()
}

// Plan opens the destination of a Read, and returns the blocks in which that may differ from the image.
type Plan func(context.Context, *Read) (*blocks.Set, Destination, error)

// Changes returns the bookmarks of the node's images.
func (c *Copier) Changes() *changes.Logs { return c.changes }

// ExtraPauses returns how often a volume has been frozen, beyond once for each read, because its writes outran the read.
func (c *Copier) ExtraPauses(id string) int64 {
	if count, has := c.extraPauses.Load(id); has {
		return count.(*atomic.Int64).Load()
	}
	return 0
}

func (c *Copier) notePause(id string) {
	count, _ := c.extraPauses.LoadOrStore(id, new(atomic.Int64))
	count.(*atomic.Int64).Add(1)
}

// CanTrack reports whether a source is an image of which a consistent read can be made while it is mounted.
func (c *Copier) CanTrack(src *Source) bool {
	return src.Live && src.Storage.Image && !src.Storage.Raw() && c.changes.Check() == nil
}

// BeginRead follows an image's changes from now on. Once it returns, the image has all that was marked before.
func (c *Copier) BeginRead(ctx context.Context, src *Source) (_ *Read, err error) {
	r := &Read{copier: c, src: src}
	if r.Image, err = blocks.Open(src.Storage.Path); err != nil {
		return nil, err
	}
	r.Size = r.Image.Size()
	if r.Cursor, err = c.changes.Of(src.Storage.ID, src.Storage.Path).Begin(); err != nil {
		return nil, errors.Join(err, r.Image.Close())
	}
	if err := r.awaitWrites(ctx); err != nil {
		r.Close()
		return nil, err
	}
	return r, nil
}

// Close ends the read.
func (r *Read) Close() {
	r.Cursor.Close()
	_ = r.Image.Close()
}

// ReadInto makes a consistent read into the destination of a plan. It begins again once if the tracking is lost.
func (c *Copier) ReadInto(ctx context.Context, src *Source, plan Plan) error {
	once := func() error {
		r, err := c.BeginRead(ctx, src)
		if err != nil {
			return err
		}
		defer r.Close()
		first, to, err := plan(ctx, r)
		if err != nil {
			return err
		}
		defer to.Close()
		if err := r.Copy(ctx, first, to); err != nil {
			return err
		}
		return to.Commit(r)
	}
	if err := once(); !errors.Is(err, changes.ErrLost) {
		return err
	}
	return once()
}

// Copy gives a writer some blocks and all that have changed since the read began, as they are at one instant.
func (r *Read) Copy(ctx context.Context, first *blocks.Set, to blocks.Writer) error {
	defer r.Unlimit()
	if err := r.approach(ctx, first, to); err != nil {
		return err
	}
	if r.isDone {
		return nil
	}
	// Two reads that took turns at freezing would each find the other's gaps among their changes. The second keeps the
	// first one's limit, since a fast writer refills the cache in the few milliseconds between them.
	r.KeepLimit()
	unlock, err := r.copier.finishing.Lock(ctx, r.src.Storage.ID)
	if err != nil {
		return err
	}
	defer unlock()
	if r.isOutrun {
		if err := r.calm(ctx); err != nil {
			return err
		}
	}
	return r.finish(ctx)
}

// approach copies in rounds, while the workload runs.
func (r *Read) approach(ctx context.Context, first *blocks.Set, to blocks.Writer) error {
	r.to, r.pending = to, first.Clone()
	const leastRounds = 3
	for round, last := 1, time.Duration(0); ; round++ {
		began := time.Now()
		isMounted := r.copier.IsInUse(r.src)
		if isMounted {
			if _, _, err := r.flush(ctx); err != nil {
				return err
			}
		}
		isExact, err := r.round(ctx, to, func() error { return r.awaitWrites(ctx) })
		if err != nil {
			return err
		}
		fault.Point("read.round")
		// Without a freeze, the copy is like a disk after a power cut, whose journal must be replayed.
		// A mount that is not the driver's has not been flushed, which only a freeze does.
		r.isDone, r.src.WasFrozen = isExact && (isMounted && r.src.FreezeOnlyIfBusy || !isMounted && !r.HasDevice()), false
		took := time.Since(began)
		if r.isOutrun = took >= shortRound; r.isDone || !r.isOutrun || round >= leastRounds && took > last*3/4 {
			return nil
		}
		last = took
	}
}

// round copies what is pending and what has been marked, and reports whether the image has been still throughout.
// awaitWrites returns once the writes of all marks so far have ended.
func (r *Read) round(ctx context.Context, to blocks.Writer, awaitWrites func() error) (isExact bool, _ error) {
	before, wasQuiet, err := r.Quiet()
	if err != nil {
		return false, err
	}
	marked, err := r.Take()
	if err != nil {
		return false, err
	}
	r.pending.Union(marked)
	r.HasChanged = r.HasChanged || !marked.IsEmpty()
	if err := awaitWrites(); err != nil {
		return false, err
	}
	r.Size = max(r.Size, r.Image.Size())
	reached, err := blocks.Copy(ctx, r.Image, r.pending, to, blocks.Fast)
	if r.pending.Remove(blocks.Run{Count: reached}); err != nil {
		return false, err
	}
	if err := r.CheckLength(); err != nil {
		return false, err
	}
	after, isQuiet, err := r.Quiet()
	return wasQuiet && isQuiet && before == after, err
}

// CheckLength fails if the image has been cut short during the read, which takes what is missing for zeros.
func (r *Read) CheckLength() error {
	if length := r.Image.Size(); length < r.Size {
		return volume.ErrPrecondition.Errorf("its image has been cut short, to %d of its %d bytes: bring back a whole copy", length, r.Size)
	}
	return nil
}

// awaitWrites returns once the writes of all marks so far have ended.
func (r *Read) awaitWrites(ctx context.Context) error {
	return r.awaitQuiet(ctx, quietPatience, func() error {
		r.copier.notePause(r.src.Storage.ID)
		defer r.Unlimit()
		if err := r.calm(ctx); err != nil {
			return err
		}
		return r.whileFrozen(ctx, func(ctx context.Context) error { return r.awaitQuiet(ctx, frozenPatience, r.Distrust) })
	})
}

// awaitQuiet waits for an instant without a write in flight. If none comes in time, it returns what otherwise does.
func (r *Read) awaitQuiet(ctx context.Context, patience time.Duration, otherwise func() error) error {
	for began := time.Now(); time.Since(began) < patience; time.Sleep(50 * time.Microsecond) {
		if _, isQuiet, err := r.Quiet(); err != nil || isQuiet {
			return err
		}
		if err := ctx.Err(); err != nil {
			return err
		}
	}
	return otherwise()
}
