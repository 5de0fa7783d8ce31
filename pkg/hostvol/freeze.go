package hostvol

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/tree"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// longestForecast is the longest copy that a workload is frozen for. The rest of MostFrozen is for a forecast's error.
const longestForecast = MostFrozen * 3 / 4

// excludingFreeze runs fn while the driver does not freeze the volume. A tool that writes to a frozen filesystem
// cannot be killed, so it would outlive the driver and keep its container from ending.
func (m *Manager) excludingFreeze(ctx context.Context, id string, fn func() error) error {
	unlock, err := m.excludeFreeze(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	return fn()
}

// excludeFreezeFor is excludingFreeze around a run of a volume's plugin, which may grow the filesystem on its own device.
func (m *Manager) excludeFreezeFor(ctx context.Context, rec *state.Volume) (unlock func(), err error) {
	if rec.Kind != state.Device || rec.Block {
		return func() {}, nil
	}
	return m.excludeFreeze(ctx, rec.ID)
}

func (m *Manager) excludeFreeze(ctx context.Context, id string) (unlock func(), err error) {
	fault.Point("freeze.exclude")
	return m.freezeLocks.Lock(ctx, id)
}

// copyImage copies a local image or device as it was at one instant.
func (m *Manager) copyImage(ctx context.Context, src *source, to *os.File, floor *tree.Floor) error {
	return explainCopy(withFile(src.storage.Path, os.O_RDONLY, func(from *os.File) error {
		opts := tree.Options{Fuzzy: src.fuzzy, Floor: floor}
		run := func(ctx context.Context) error { return tree.CopyImage(ctx, from, to, opts) }
		if src.live == nil {
			return run(ctx)
		}
		began := time.Now()
		quick, err := m.isWorthFreezing(ctx, src, from, to, opts)
		if err != nil {
			return err
		}
		if quick {
			err = m.excludingFreeze(ctx, src.storage.ID, func() error { return m.cfg.Attacher.Freeze(ctx, src.storage, run) })
			if !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil {
				src.copyEnded(explainCopy(err), time.Since(began) >= costlyCopy)
				return err
			}
			src.live.copies.freezeOverran()
		}
		// Without a freeze, the copy still succeeds if nothing writes meanwhile, and ends early if anything does.
		if err = run(ctx); errors.Is(err, tree.ErrChanged) {
			err = explainCopy(fmt.Errorf("it is too large to copy within the %s that its workload may be frozen for, and %w", MostFrozen, tree.ErrChanged))
		}
		src.copyEnded(explainCopy(err), true)
		return err
	}))
}

// isWorthFreezing reports whether a copy is expected to end before its freeze must.
func (m *Manager) isWorthFreezing(ctx context.Context, src *source, from, to *os.File, opts tree.Options) (bool, error) {
	if src.storage.Raw() || len(m.cfg.Attacher.Mounts(src.storage.ID)) == 0 {
		return true, nil // No workload is frozen.
	}
	if d := m.disk(src.disk); d != nil && d.canShare(src.storage.Path) && sameFilesystem(to.Name(), d.dir) {
		return true, nil
	}
	// What is still in memory counts for the forecast, and is better written out before the freeze than during it.
	if err := m.cfg.Attacher.Visit(ctx, src.storage, durable.SyncFilesystem); err != nil || !src.live.copies.mayFreeze() {
		return false, err
	}
	forecast, err := tree.Forecast(ctx, from, to, opts)
	return forecast <= longestForecast, err
}
