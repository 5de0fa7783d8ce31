package transfer

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Member is one of the volumes that are copied together.
type Member struct {
	Source *Source
	// Path is the new file for an image, which stops at the Floor.
	Path  string
	Floor *tree.Floor
	// Plan, if set, takes the place of that file.
	Plan Plan
	// Clone and Copy copy a directory: in an instant, or else with errors.ErrUnsupported; and file by file.
	Clone, Copy func(context.Context) error
}

// part is a Member during its copy.
type part struct {
	Member
	from, to *os.File // of an image
	// instant, if set, copies it in one step. It may still turn out to be unsupported.
	instant func(context.Context) error
	frozen  bool
	verify  func(context.Context) error // nil unless it is being watched
	cloned  bool

	// These are set for an image that is copied by a consistent read.
	read        *Read
	destination Destination
}

// CopyTogether copies volumes on this node as they all were at one instant, and syncs the images.
//
// That instant lies in the window in which all the filesystems in use are frozen. Every other member is watched from
// before the window until after its copy, and must not change. Just one of them may, if it was cloned within the
// window: then that clone is the instant.
func (c *Copier) CopyTogether(ctx context.Context, members []Member) error {
	parts := make([]*part, len(members))
	for i, m := range members {
		parts[i] = &part{Member: m, instant: m.Clone}
		defer parts[i].close()
	}
	if err := c.prepareAll(ctx, parts); err != nil {
		return err
	}
	still := slices.DeleteFunc(slices.Clone(parts), func(p *part) bool { return p.frozen })
	if err := watchAll(ctx, still); err != nil {
		return err
	}
	if err := c.inWindow(ctx, parts); err != nil {
		return err
	}
	var busy *part
	for _, p := range still {
		if !p.cloned {
			if err := p.copy(ctx); err != nil {
				return p.explain(err)
			}
		}
		switch err := p.endWatch(ctx); {
		case errors.Is(err, tree.ErrChanged) && p.cloned && busy == nil:
			busy = p
		case err != nil:
			return p.explain(err)
		}
	}
	for _, p := range parts {
		if err := p.commit(); err != nil {
			return p.explain(err)
		}
	}
	return nil
}

func (p *part) commit() error {
	if p.read != nil {
		if err := p.read.relay.Close(); err != nil {
			return err
		}
		if err := p.destination.Commit(p.read); err != nil {
			return err
		}
	}
	if p.to == nil {
		return nil
	}
	return p.to.Sync()
}

// prepareAll does what can be done before the window.
func (c *Copier) prepareAll(ctx context.Context, parts []*part) error {
	// A plan may take a lock of its volume. Groups may overlap, so all take those in one order.
	slices.SortFunc(parts, func(a, b *part) int { return strings.Compare(a.Source.Storage.ID, b.Source.Storage.ID) })
	first := map[*part]*blocks.Set{}
	for _, p := range parts {
		if p.Plan != nil {
			var err error
			if first[p], err = c.beginRead(ctx, p, p.Plan); err != nil {
				return p.explain(err)
			}
		}
	}
	// What is written after a part has been prepared lengthens the freeze, so none waits for another.
	err := inParallel(parts, func(p *part) error {
		if p.Plan != nil {
			return p.read.approach(ctx, first[p], p.destination)
		}
		return c.prepare(ctx, p)
	})
	if err != nil {
		return err
	}
	// Those that were ready first have fallen behind again.
	return inParallel(parts, func(p *part) error {
		if p.read == nil {
			return nil
		}
		if err := p.read.calm(ctx); err != nil {
			return err
		}
		return p.read.approach(ctx, new(blocks.Set), p.destination)
	})
}

func inParallel(parts []*part, fn func(*part) error) error {
	var all errgroup.Group
	for _, p := range parts {
		all.Go(func() error { return p.explain(fn(p)) })
	}
	return all.Wait()
}

// beginRead makes a part one that is copied by a consistent read, and returns the blocks to begin with.
func (c *Copier) beginRead(ctx context.Context, p *part, plan Plan) (first *blocks.Set, err error) {
	if p.read, err = c.BeginRead(ctx, p.Source); err != nil {
		return nil, err
	}
	p.frozen, p.instant = true, p.read.finishFrozen
	first, p.destination, err = plan(ctx, p.read)
	return first, err
}

// prepare does what can be done for an image before the window, and decides whether it is frozen.
func (c *Copier) prepare(ctx context.Context, p *part) (err error) {
	src := p.Source
	if !src.Content.Image {
		return nil
	}
	if p.from, err = os.Open(src.Storage.Path); err != nil {
		return err
	}
	if p.to, err = os.OpenFile(p.Path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600); err != nil {
		return err
	}
	if err := filesystem.WriteLike(p.to, p.from, !src.Storage.Thin); err != nil {
		return err
	}
	if p.instant, err = c.prepareClone(ctx, src, p.from, p.to); err != nil && !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	switch canClone := err == nil; {
	case src.Storage.Raw():
		return c.Flush(ctx, src)
	case !c.IsInUse(src):
		p.instant = nil // It would be one step only under a freeze, and must not change anyway.
		return p.to.Truncate(0)
	case canClone:
		p.frozen = true
		return nil
	case c.CanTrack(src):
		first, err := c.beginRead(ctx, p, intoFile(p.to, p.Floor))
		if err != nil {
			return err
		}
		return p.read.approach(ctx, first, p.destination)
	}
	p.frozen, err = c.isWorthFreezing(ctx, src, p.from, p.to, tree.Options{Floor: p.Floor})
	return err
}

// inWindow freezes the parts that can be frozen, and meanwhile copies them and clones those that can be cloned.
func (c *Copier) inWindow(ctx context.Context, parts []*part) error {
	frozen := slices.DeleteFunc(slices.Clone(parts), func(p *part) bool { return !p.frozen })
	// Groups may overlap, so all take the locks in one order, and before anything is frozen.
	for _, p := range frozen {
		unlock, err := c.ExcludeFreeze(ctx, p.Source.Storage.ID)
		if err != nil {
			return err
		}
		defer unlock()
	}
	err := c.freezeAll(ctx, frozen, func(ctx context.Context) error { return c.copyFrozen(ctx, parts, frozen) })
	if !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil {
		return err
	}
	for _, p := range frozen {
		c.histories.freezeOverran(p.Source.Storage.ID)
	}
	return volume.ErrPrecondition.Errorf("its volumes could not all be copied within the %s that a workload may be frozen for: pause the workload, or use images in a pool", volume.MostFrozen)
}

func (c *Copier) freezeAll(ctx context.Context, parts []*part, run func(context.Context) error) error {
	if len(parts) == 0 {
		return run(ctx)
	}
	return c.attacher.Freezer().Freeze(ctx, parts[0].Source.Storage, func(ctx context.Context) error { return c.freezeAll(ctx, parts[1:], run) })
}

// copyFrozen watches even the frozen parts, since a freeze ends by itself when its time is up.
func (c *Copier) copyFrozen(ctx context.Context, parts, frozen []*part) error {
	wasInUse := map[*part]bool{}
	for _, p := range frozen {
		wasInUse[p] = c.IsInUse(p.Source)
	}
	if err := watchAll(ctx, frozen); err != nil {
		return err
	}
	var copies errgroup.Group
	for _, p := range parts {
		copies.Go(func() error {
			err := errors.ErrUnsupported
			if p.instant != nil {
				err = p.instant(ctx)
			}
			if p.cloned = err == nil; !errors.Is(err, errors.ErrUnsupported) {
				return p.explain(err)
			}
			if p.frozen {
				return p.explain(p.copy(ctx))
			}
			return nil
		})
	}
	if err := copies.Wait(); err != nil {
		return err
	}
	for _, p := range frozen {
		if err := p.endWatch(ctx); err != nil {
			return p.explain(err)
		}
		p.Source.WasFrozen = ctx.Err() == nil && wasInUse[p] && c.IsInUse(p.Source)
	}
	return nil
}

func watchAll(ctx context.Context, parts []*part) error {
	return inParallel(parts, func(p *part) (err error) {
		p.verify, err = tree.Watch(ctx, p.Source.Storage.Path)
		return err
	})
}

func (p *part) endWatch(ctx context.Context) error {
	verify := p.verify
	p.verify = nil
	return verify(ctx)
}

func (p *part) copy(ctx context.Context) error {
	if p.to == nil {
		return p.Copy(ctx)
	}
	return tree.CopyImage(ctx, p.from, p.to, tree.Options{Floor: p.Floor})
}

func (p *part) explain(err error) error {
	if errors.Is(err, tree.ErrChanged) {
		return volume.ErrPrecondition.Errorf("volume %q changed while the group was being copied, and cannot be held still: pause the workload, or use images with a filesystem in a pool", p.Source.Storage.Name)
	}
	return volume.About("volume", p.Source.Storage.Name, Explain(err))
}

func (p *part) close() {
	if p.verify != nil {
		ended, cancel := context.WithCancel(context.Background())
		cancel()
		_ = p.endWatch(ended)
	}
	if p.destination != nil {
		_ = p.read.relay.Close() // Its error counts only for a commit.
		p.destination.Close()
	}
	if p.read != nil {
		p.read.Close()
	}
	// Both may be nil. What counts has been synced.
	_, _ = p.from.Close(), p.to.Close()
}
