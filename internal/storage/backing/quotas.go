package backing

import (
	"context"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fsquota"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// A quota counts what data takes on its disk, and a copy of the data can take far more: it loses shared blocks and
// compression. So a source tells its charge, which is how much of its size its data uses. What the copy takes beyond
// that is the new volume's excess, and is added to its limit. The volume then has as much free room as its source had.

// HasQuota reports whether a volume is a built-in directory that its filesystem limits.
func HasQuota(rec *state.Volume) bool {
	return rec != nil && rec.Managed && rec.Enforced && rec.Kind == state.Directory
}

// Charge returns a source's charge, or 0 if it has no quota. btrfs counts a volume's writes only when it commits them,
// so this makes it commit, unless the caller has just cloned the source.
func (n *Node) Charge(src *transfer.Source, justCloned bool) int64 {
	if src.Content == nil {
		return 0
	}
	path, excess := src.Storage.Path, int64(0)
	if rec := n.cfg.Record(src.Storage.ID); HasQuota(rec) && path == n.Path(rec) {
		if excess = rec.ExcessBytes; !justCloned {
			_ = durable.SyncFilesystem(path) // After a failure, the last commit's figure is the best there is.
		}
	} else if src.Content.ChargedBytes > 0 || !fsquota.IsSubvolume(path) {
		return src.Content.ChargedBytes // A snapshot of an earlier release has only its qgroup to tell.
	}
	usage, err := fsquota.Measure(path)
	if err != nil {
		return 0
	}
	return max(usage.UsedBytes-excess, 1)
}

// FillQuota runs fill, which copies a source into the new directory of a request, and then gives the directory its limit
// and rec its excess. For a directory that is a clone of the source, fill is nil.
func (n *Node) FillQuota(ctx context.Context, b Backing, rec *state.Volume, req volume.Request, src *transfer.Source, fill func() error) error {
	charged := n.Charge(src, fill == nil)
	if src.Content != nil {
		src.Content.ChargedBytes = charged
	}
	setExcess := func(bytes int64) error {
		if req.ExcessBytes == bytes {
			return nil
		}
		req.ExcessBytes = bytes
		_, err := b.Create(ctx, n.cfg.Plugins.Builtin(rec.Plugin), rec, req)
		return err
	}
	switch {
	case fill == nil && (charged == 0 || !HasQuota(rec)):
		return nil
	case charged == 0 || !HasQuota(rec):
		return fill()
	case fill != nil:
		// Only the disk's reserve stops this copy.
		if err := setExcess(volume.MaxBytes); err != nil {
			return err
		}
		if err := fill(); err != nil {
			return err
		}
		if err := durable.SyncFilesystem(req.Path); err != nil {
			return err
		}
	}
	used, err := usedBytes(ctx, req.Path)
	if err != nil {
		return err
	}
	rec.ExcessBytes = volume.Excess(rec.Bytes, charged, used)
	return setExcess(rec.ExcessBytes)
}

// usedBytes returns what a quota counts for a directory, or will at most once btrfs has counted anew.
func usedBytes(ctx context.Context, dir string) (int64, error) {
	if fsquota.IsRecounting(dir) {
		usage, err := tree.Measure(ctx, dir)
		return usage.Bytes, err
	}
	usage, err := fsquota.Measure(dir)
	return usage.UsedBytes, err
}

// QuotaProblem tells whether a volume has lost its limit, or holds so much more that it takes no writes.
func (n *Node) QuotaProblem(rec *state.Volume) *volume.Problem {
	if !HasQuota(rec) || rec.Phase != state.Ready || rec.HasOnlyMoments() || n.Missing(rec) != nil {
		return nil
	}
	switch usage, err := fsquota.Measure(n.Path(rec)); {
	case err != nil || usage.LimitBytes == 0:
		return volume.NewImpairment(volume.LimitMissing, "it has lost its limit of %s, so it can fill its disk: turn quotas on if they are off, and mount it anew, which sets the limit again", volume.Human(rec.Bytes))
	case usage.UsedBytes > usage.LimitBytes+volume.MiB:
		return volume.NewImpairment(volume.OverSize, "it holds %s, more than its limit of %s, so it takes no writes: expand it", volume.Human(usage.UsedBytes), volume.Human(usage.LimitBytes))
	}
	return nil
}

// LacksLimit reports whether a volume has lost its quota.
func (n *Node) LacksLimit(rec *state.Volume) bool {
	problem := n.QuotaProblem(rec)
	return problem != nil && problem.Reason == volume.LimitMissing
}
