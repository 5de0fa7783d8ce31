package attach

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/loop"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
)

// mostFrozen is the longest that a workload's writes are held up for.
const mostFrozen = 5 * time.Second

// _IOWR('X', 119, int) and _IOWR('X', 120, int), from linux/fs.h.
const (
	ioctlFreeze = 0xc0045877
	ioctlThaw   = 0xc0045878
)

// Freeze runs fn on a volume that holds still.
func (a *Attacher) Freeze(ctx context.Context, s hostvol.Storage, fn func(context.Context) error) error {
	if s.Raw() {
		if err := errors.Join(eachLoop(s, (*loop.Device).Sync), durable.Sync(s.Path)); err != nil {
			return err
		}
		return fn(ctx)
	}
	unlock, err := a.freezeLocks.Lock(ctx, s.ID)
	if err != nil {
		return err
	}
	defer unlock()
	// A mount of its own leaves the targets free to be unmounted meanwhile.
	tree := a.cloneLive(s)
	if tree == nil {
		return fn(ctx)
	}
	defer func() { _ = tree.Close() }()
	thaw, err := a.freeze(s, tree)
	if err != nil {
		return err
	}
	defer func() { _ = thaw() }()
	fault.Point("freeze.frozen")

	frozen, cancel := context.WithTimeout(ctx, mostFrozen)
	defer cancel()
	defer context.AfterFunc(frozen, func() { _ = thaw() })()
	if err = fn(frozen); err != nil && frozen.Err() != nil {
		// Thawing writes, and a copy that follows must not take that for the workload's doing.
		return cmp.Or(thaw(), onRoot(tree, unix.Syncfs), frozen.Err())
	}
	return cmp.Or(thaw(), err)
}

// frozenNote says that a filesystem was about to be frozen.
type frozenNote struct {
	Storage    hostvol.Storage `json:"storage"`
	Attachment string          `json:"attachment"`
}

// attachment tells a plugin's device from another that is given its name later, as after a reboot.
func attachment(s hostvol.Storage) string {
	seen, err := look(unix.AT_FDCWD, s.Path)
	if !s.Device || err != nil {
		return ""
	}
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	sequence, _ := os.ReadFile(fmt.Sprintf("/sys/dev/block/%d:%d/diskseq", unix.Major(seen.special), unix.Minor(seen.special)))
	return string(boot) + string(sequence)
}

// freeze returns a thaw that may be called many times.
func (a *Attacher) freeze(s hostvol.Storage, tree *os.File) (thaw func() error, err error) {
	noted := filepath.Join(a.frozenDir, s.ID)
	data, err := json.Marshal(frozenNote{s, attachment(s)})
	if err == nil {
		err = os.WriteFile(noted, data, 0o600)
	}
	if err == nil {
		err = ioctlOnRoot(tree, ioctlFreeze)
	}
	if err != nil {
		_ = os.Remove(noted)
		if errors.Is(err, unix.EBUSY) { // Someone else has frozen it, and it is theirs to thaw.
			return func() error { return nil }, nil
		}
		return nil, fmt.Errorf("freeze its filesystem: %w", err)
	}
	return sync.OnceValue(func() error { return thawNoted(tree, noted) }), nil
}

func thawNoted(tree *os.File, noted string) error {
	// EINVAL: it is not frozen.
	if err := ioctlOnRoot(tree, ioctlThaw); err != nil && !errors.Is(err, unix.EINVAL) {
		return fmt.Errorf("thaw its filesystem (run \"fsfreeze -u\" on its mount): %w", err)
	}
	return os.Remove(noted)
}

func ioctlOnRoot(tree *os.File, request uint) error {
	return onRoot(tree, func(fd int) error { return unix.IoctlSetInt(fd, request, 0) })
}

func onRoot(tree *os.File, fn func(fd int) error) error {
	fd, err := unix.Openat(int(tree.Fd()), ".", unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	return fn(fd)
}

// thawLeftovers thaws what a killed driver had frozen. A frozen filesystem outlives its last mount, so
// one that is attached but has no target is mounted again for that.
func (a *Attacher) thawLeftovers(ctx context.Context) {
	entries, _ := os.ReadDir(a.frozenDir)
	for _, entry := range entries {
		noted := filepath.Join(a.frozenDir, entry.Name())
		var n frozenNote
		data, _ := os.ReadFile(noted)
		err := json.Unmarshal(data, &n)
		s := n.Storage
		if err != nil || n.Attachment != attachment(s) || !isAttached(s) {
			_ = os.Remove(noted)
			continue
		}
		tree, err := a.lockedRoot(ctx, s)
		if err == nil {
			err = thawNoted(tree, noted)
			_ = tree.Close()
		}
		if err != nil {
			a.log.Error("a filesystem may still be frozen", "name", s.Name, "error", err)
		}
	}
}

func isAttached(s hostvol.Storage) bool {
	attached := s.Device && filesystem.IsClaimed(s.Path)
	_ = eachLoop(s, func(*loop.Device) error {
		attached = true
		return nil
	})
	return attached
}
