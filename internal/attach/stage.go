package attach

import (
	"context"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
)

// A directory is staged by a note alone. The kubelet never unstages while another mount shows what the staging path
// shows, and a directory is often a mount itself: a tmpfs, a plugin's filesystem, or a disk that was registered.

func isDirectory(s hostvol.Storage) bool { return !s.Image && !s.Device }

// stageDirectory notes a stage. The volume's lock is held.
func (a *Attacher) stageDirectory(ctx context.Context, n *note) error {
	unlock, err := a.targetLocks.Lock(ctx, n.Target)
	if err != nil {
		return err
	}
	defer unlock()
	if err := makeTarget(n.Target, true); err != nil {
		return err
	}
	seen, err := look(unix.AT_FDCWD, n.Target)
	if err != nil {
		return err
	}
	n.Unmounted, n.Root = true, seen.identity
	switch old := a.notes.at(n.Target); {
	case seen.mounted:
		return errTaken(n.Target)
	case old == nil:
	case !old.holds():
		a.notes.unaccounted.add(old)
	case old.Volume != n.Volume:
		return errTaken(n.Target)
	case !n.repeats(*old):
		return errOtherFlags(n.Target)
	}
	return a.notes.put(n)
}

// Tidy takes off the staging mounts that the first release made for a directory, and keeps it staged.
func (a *Attacher) Tidy(ctx context.Context, s hostvol.Storage) error {
	if !isDirectory(s) {
		return nil
	}
	for _, n := range a.notes.of(s.ID) {
		if n.Staging && !n.Unmounted {
			if err := a.unmountStage(ctx, n); err != nil {
				return err
			}
		}
	}
	return nil
}

func (a *Attacher) unmountStage(ctx context.Context, old *note) error {
	unlock, err := a.targetLocks.Lock(ctx, old.Target)
	if err != nil {
		return err
	}
	defer unlock()
	if a.notes.at(old.Target) != old || !old.onTop() {
		return nil
	}
	if err := unmountAll(old.Target); err != nil {
		return err
	}
	seen, err := look(unix.AT_FDCWD, old.Target)
	if err != nil {
		return err
	}
	n := *old
	n.Unmounted, n.Root, n.Boot = true, seen.identity, bootID()
	return a.notes.put(&n)
}
