package backing

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const restoreInstead = "restore the snapshot with \"hostpath-csi volume create --from\", and copy the files back yourself"

// registered is a directory that was there before. Its plugin neither makes nor removes anything.
type registered struct{ placed }

func (r *registered) Plugin(rec *state.Volume) (volume.Plugin, *volume.Problem) {
	return r.node.cfg.Registered, r.node.cfg.Disks.Lack(rec.Disk)
}

func (r *registered) Refusal(_ *state.Volume, op Operation) error {
	switch op {
	case Forget:
		return errCannotForget
	case Revert:
		return volume.ErrPrecondition.Errorf("its directory is only registered, and the driver never overwrites one: %s", restoreInstead)
	}
	return nil
}

func (r *registered) Create(ctx context.Context, plugin volume.Plugin, _ *state.Volume, req volume.Request) (volume.Answer, error) {
	return plugin.Create(ctx, req)
}

func (r *registered) delete(ctx context.Context, plugin volume.Plugin, _ *state.Volume, req volume.Request) error {
	return plugin.Delete(ctx, req)
}

// Salvage confirms nothing. Only the operator's own flags make the plugin refuse a directory, so that refusal stands.
func (r *registered) Salvage(*state.Volume) bool { return false }

func (r *registered) Occupancy(*state.Volume) (Occupancy, error) { return Occupancy{}, nil }

func (r *registered) JudgeFailedCreate(rec *state.Volume, _ error, _ bool) Verdict {
	return r.JudgeRollback(rec)
}

func (r *registered) JudgeRollback(rec *state.Volume) Verdict {
	return Verdict{runDelete, cmp.Or(rec.Path, r.node.entryPath(rec))}
}

func (r *registered) JudgeDelete(rec *state.Volume) (Verdict, error) {
	return r.JudgeRollback(rec), nil
}

// static is a directory that the driver's flags declare. It allows no change, so of all that a registered directory
// does, it is asked only whether it is there.
type static struct{ registered }

func (s *static) Plugin(*state.Volume) (volume.Plugin, *volume.Problem) { return nil, nil }

func (s *static) Refusal(_ *state.Volume, op Operation) error {
	verb := map[Operation]string{Delete: "deleted", Expand: "expanded", Forget: "forgotten", Modify: "modified", Revert: "reverted"}[op]
	return volume.ErrPrecondition.Errorf("it is static and cannot be %s: it is declared by the driver's --static flag", verb)
}

func (s *static) Undisturbed(rec *state.Volume) bool { return s.node.Missing(rec) == nil }

func (s *static) JudgeDelete(rec *state.Volume) (Verdict, error) {
	return Verdict{}, s.Refusal(rec, Delete)
}

// CheckStatics refuses static volumes that could never be served, whatever the state holds.
func (n *Node) CheckStatics(statics []disk.NamedDir) error {
	dirs := make([]string, len(statics))
	for i, s := range statics {
		if !ident.IsStaticName(s.Name) {
			return fmt.Errorf("static volume %q: a name is 1 to 63 of a-z, 0-9 and -, and not a UUID", s.Name)
		}
		dirs[i] = fspath.ResolvePromptly(s.Dir)
		if err := n.checkOutsideDriver(dirs[i], false); err != nil {
			return volume.About("static volume", s.Name, err)
		}
		for j, other := range statics[:i] {
			if other.Name == s.Name || fspath.Overlap(dirs[i], dirs[j]) {
				return fmt.Errorf("static volumes %s=%s and %s=%s overlap: give each its own name and directory", other.Name, other.Dir, s.Name, s.Dir)
			}
		}
	}
	return nil
}

// NewStatic returns the record and the backing of a static volume, unless another volume has its path.
func (n *Node) NewStatic(declared disk.NamedDir, meta state.Meta) (*state.Volume, Backing, error) {
	rec := &state.Volume{
		Meta: meta, ID: declared.Name, Name: declared.Name, Phase: state.Ready, Created: time.Now().UnixNano(),
		Namespace: volume.DefaultNamespace, Plugin: volume.StaticName, Shared: true, Borrowed: true,
		Kind: state.Directory, Path: declared.Dir, RealPath: fspath.ResolvePromptly(declared.Dir),
	}
	return rec, &static{registered{placed{node: n}}}, n.paths.hold(rec.ID, rec.RealPath)
}
