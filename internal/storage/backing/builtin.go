package backing

import (
	"context"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// builtIn is the entry volumes/ID on a disk. Nothing else can have that name, so it is always ours.
type builtIn struct{ node *Node }

func (b builtIn) Plugin(rec *state.Volume) (volume.Plugin, *volume.Problem) {
	return b.node.namedPlugin(rec)
}

func (b builtIn) Refusal(_ *state.Volume, op Operation) error {
	if op == Forget {
		return errCannotForget
	}
	return nil
}

func (b builtIn) Failure(rec *state.Volume) (*volume.Problem, bool) {
	if d := b.node.cfg.Disks.Named(rec.Disk); d != nil {
		return d.Failure()
	}
	return nil, true
}

func (b builtIn) Create(ctx context.Context, plugin volume.Plugin, rec *state.Volume, req volume.Request) (answer volume.Answer, err error) {
	err = b.node.cfg.Disks.Named(rec.Disk).Write(ctx, func() (err error) {
		answer, err = plugin.Create(ctx, req)
		return err
	})
	return answer, err
}

func (b builtIn) delete(ctx context.Context, plugin volume.Plugin, rec *state.Volume, req volume.Request) error {
	return b.node.cfg.Disks.Named(rec.Disk).Write(ctx, func() error { return plugin.Delete(ctx, req) })
}

// Locate ignores the answer's path, and leaves it out of the record, so that a disk can be moved.
func (b builtIn) Locate(rec *state.Volume, answer volume.Answer) (volume.Location, error) {
	kind, err := volume.KindAt(b.node.entryPath(rec))
	return volume.Location{Kind: kind, Bytes: answer.Bytes}, err
}

func (b builtIn) Confirm(volume.Location) {}

func (b builtIn) Undisturbed(rec *state.Volume) bool { return b.node.Missing(rec) == nil }

func (b builtIn) Salvage(rec *state.Volume) bool {
	return rec.Kind == state.Directory && b.Undisturbed(rec)
}

func (b builtIn) Occupancy(*state.Volume) (Occupancy, error) { return Occupancy{Ours: true}, nil }

func (b builtIn) JudgeFailedCreate(rec *state.Volume, _ error, _ bool) Verdict {
	return b.JudgeRollback(rec)
}

func (b builtIn) JudgeRollback(rec *state.Volume) Verdict {
	return Verdict{runDelete, b.node.entryPath(rec)}
}

func (b builtIn) JudgeDelete(rec *state.Volume) (Verdict, error) { return b.JudgeRollback(rec), nil }
