package volumes

import (
	"context"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Accept makes whatever the plugin now answers with the volume's data, and confirms a record that a recovery had no
// evidence for. asBlock is for an image that a recovery took for a filesystem, though it is raw block in which a
// workload had made one.
func (vs *Volumes) Accept(ctx context.Context, id string, asBlock bool) error {
	v, err := vs.volumes.Find(id)
	if err != nil {
		return err
	}
	return vs.volumes.Change(ctx, v, func(ctx context.Context) error {
		rec := *v.Record()
		if err := volume.RefuseStandby(&rec); err != nil {
			return err
		}
		if asBlock && !rec.Block {
			if !rec.Unconfirmed || rec.Kind != state.Image {
				return volume.ErrPrecondition.Errorf("only an image with the problem Unconfirmed can be accepted as raw block")
			}
			rec.Block, rec.Filesystem = true, ""
		}
		if rec.Unconfirmed {
			rec.Unconfirmed = false
			if err := v.Save("accept.record", rec); err != nil {
				return err
			}
		}
		err := vs.sources.EnsureReady(ctx, v)
		if last := v.Problem(); err == nil || last == nil || last.Reason != volume.DataReplaced {
			return err
		}
		problem := vs.replayer.replay(ctx, v, true)
		v.SetProblem(problem)
		return volume.AsError(problem)
	})
}
