package transfer

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// longestForecast is the longest copy that a workload is frozen for. The rest of MostFrozen is for a forecast's error.
const longestForecast = volume.MostFrozen * 3 / 4

// A clone catches up with its source in rounds, until another would not be much shorter.
const (
	mostRounds = 4
	fewExtents = 128
	// Every round examines all extents. Cloning one extent takes about as long as examining looksPerClone of them.
	looksPerClone = 16
)

// ExcludeFreeze keeps the driver from freezing a volume until unlock is called. A tool that writes to a frozen
// filesystem cannot be killed, so it would outlive the driver and keep its container from ending.
func (c *Copier) ExcludeFreeze(ctx context.Context, id string) (unlock func(), err error) {
	fault.Point("freeze.exclude")
	return c.freezeLocks.Lock(ctx, id)
}

// copyImage copies a local image or device as it was at one instant.
func (c *Copier) copyImage(ctx context.Context, src *Source, to *os.File, floor *tree.Floor) error {
	if src.IsLayered() {
		return Explain(src.withImage(func(image blocks.Image) error { return blocks.Sparse(image).CopyTo(ctx, to, floor) }))
	}
	return Explain(withFile(src.Storage.Path, os.O_RDONLY, func(from *os.File) error {
		if err := filesystem.WriteLike(to, from, !src.Storage.Thin); err != nil {
			return err
		}
		opts := tree.Options{Fuzzy: src.Fuzzy, Floor: floor}
		run := func(ctx context.Context) error { return tree.CopyImage(ctx, from, to, opts) }
		if !src.Live {
			return run(ctx)
		}
		if err := c.cloneLive(ctx, src, from, to); !errors.Is(err, errors.ErrUnsupported) {
			return err
		}
		began := time.Now()
		if !src.Fuzzy && c.IsInUse(src) && c.CanTrack(src) {
			err := c.ReadInto(ctx, src, intoFile(to, floor))
			c.histories.copyEnded(src, Explain(err), time.Since(began) >= costlyCopy)
			return err
		}
		quick, err := c.isWorthFreezing(ctx, src, from, to, opts)
		if err != nil {
			return err
		}
		if quick {
			if err = c.whileFrozen(ctx, src, run); !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil {
				c.histories.copyEnded(src, Explain(err), time.Since(began) >= costlyCopy)
				return err
			}
			c.histories.freezeOverran(src.Storage.ID)
		}
		// Without a freeze, the copy still succeeds if nothing writes meanwhile, and ends early if anything does.
		if err = run(ctx); errors.Is(err, tree.ErrChanged) {
			err = Explain(fmt.Errorf("it is too large to copy within the %s that its workload may be frozen for, and %w", volume.MostFrozen, tree.ErrChanged))
		}
		c.histories.copyEnded(src, Explain(err), true)
		return err
	}))
}

// cloneLive copies a live image by sharing its blocks, or returns errors.ErrUnsupported.
func (c *Copier) cloneLive(ctx context.Context, src *Source, from, to *os.File) error {
	finish, err := c.prepareClone(ctx, src, from, to)
	if err != nil {
		return err
	}
	if src.FreezeOnlyIfBusy && c.IsInUse(src) && !src.Storage.Raw() && isStill(src.Storage.Path) {
		return finish(ctx) // It has just been flushed, and a clone shows one instant even if a write comes now.
	}
	began := time.Now()
	if err = c.whileFrozen(ctx, src, finish); errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		err = volume.ErrPrecondition.Errorf("its image could not be cloned within the %s that its workload may be frozen for: try again when the disk is less busy, or stop the workload", volume.MostFrozen)
	}
	c.histories.copyEnded(src, Explain(err), time.Since(began) >= costlyCopy)
	return err
}

// prepareClone does, without a freeze, all that can be done ahead for a copy of a live image that shares its blocks.
// It returns errors.ErrUnsupported, and has changed nothing, if the files cannot share blocks. The caller runs finish to
// complete the clone, while the volume is frozen or otherwise not being written.
func (c *Copier) prepareClone(ctx context.Context, src *Source, from, to *os.File) (finish func(context.Context) error, err error) {
	clone, err := tree.NewClone(from, to)
	if err != nil {
		return nil, err
	}
	// A raw volume cannot be frozen, so only a single clone of the whole file shows one instant. An unmounted volume has
	// no workload whose freeze the rounds would shorten.
	if src.Storage.Raw() || !c.IsInUse(src) {
		return clone.Finish, nil
	}
	// Each round clones only what was written during the round before. The freeze then covers only the last round's
	// writes.
	var all int
	for range mostRounds {
		if err := c.Flush(ctx, src); err != nil {
			return nil, err
		}
		extents, err := clone.CatchUp(ctx)
		if err != nil {
			return nil, err
		}
		if all = max(all, extents); extents <= max(fewExtents, all/looksPerClone) {
			break
		}
	}
	fault.Point("clone.ahead")
	return clone.Finish, c.Flush(ctx, src)
}

// Flush writes out what a mounted volume has in memory, which is better done before a freeze than during it.
func (c *Copier) Flush(ctx context.Context, src *Source) error {
	switch {
	case src.Storage.Raw():
		return c.attacher.Freezer().Freeze(ctx, src.Storage, func(context.Context) error { return nil }) // That only flushes it.
	case c.IsInUse(src):
		return c.attacher.Visit(ctx, src.Storage, durable.SyncFilesystem)
	}
	return nil
}

func (c *Copier) whileFrozen(ctx context.Context, src *Source, run func(context.Context) error) error {
	unlock, err := c.ExcludeFreeze(ctx, src.Storage.ID)
	if err != nil {
		return err
	}
	defer unlock()
	wasInUse := c.IsInUse(src)
	return c.attacher.Freezer().Freeze(ctx, src.Storage, func(ctx context.Context) error {
		err := run(ctx)
		src.WasFrozen = err == nil && ctx.Err() == nil && wasInUse && !src.Storage.Raw() && c.IsInUse(src)
		return err
	})
}

// isWorthFreezing reports whether a copy is expected to end before its freeze must.
func (c *Copier) isWorthFreezing(ctx context.Context, src *Source, from, to *os.File, opts tree.Options) (bool, error) {
	if src.Storage.Raw() || !c.IsInUse(src) {
		return true, nil // No workload is frozen.
	}
	// What is still in memory counts for the forecast, and is better written out before the freeze than during it.
	if err := c.attacher.Visit(ctx, src.Storage, durable.SyncFilesystem); err != nil || time.Now().Before(c.histories.of(src.Storage.ID).freeze.until) {
		return false, err
	}
	forecast, err := tree.Forecast(ctx, from, to, opts)
	return forecast <= longestForecast, err
}
