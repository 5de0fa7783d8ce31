package attach

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/loop"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/thaw"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// ioctlFreeze is FIFREEZE in linux/fs.h.
const ioctlFreeze = 0xc0045877

// Freezer stops the writes to mounted filesystems: briefly for a copy, or for as long as a hold lasts.
type Freezer struct {
	log      hclog.Logger
	dir      string // holds a freeze marker for each filesystem that may be frozen
	spares   *spares
	holds    holds
	cleanups *failedCleanups
	mounts   interface {
		rootIfMounted(context.Context, volume.Storage) (*os.File, error)
		noteUnmounted(volume.Storage)
	}
}

// Freeze runs fn while the volume's filesystem is frozen. A raw volume is only flushed. The caller must run no Grow
// and no other Freeze of the volume meanwhile.
func (fz *Freezer) Freeze(ctx context.Context, s volume.Storage, fn func(context.Context) error) error {
	if s.Raw() {
		if err := errors.Join(eachLoop(s, (*loop.Device).Sync), durable.Sync(s.Path)); err != nil {
			return err
		}
		return fn(ctx)
	}
	defer fz.mounts.noteUnmounted(s)
	// A mount of its own leaves the targets free to be unmounted meanwhile.
	tree, err := fz.mounts.rootIfMounted(ctx, s)
	if err != nil {
		return err
	}
	if tree == nil {
		return fn(ctx)
	}
	defer func() { _ = tree.Close() }()
	// A freeze that is left from earlier would be taken for someone else's.
	if problem := fz.cleanups.retry(s.ID); problem != nil {
		return volume.AsError(problem)
	}
	f := &freeze{tree: tree, hold: fz.holds.of(s.ID)}
	f.hold.countFreeze(1)
	defer f.hold.countFreeze(-1)
	defer func() {
		if f.thaw() != nil {
			fz.thawLater(s.ID)
		}
	}()
	if err := f.begin(filepath.Join(fz.dir, s.ID), s, fz.spares); err != nil {
		return fmt.Errorf("freeze its filesystem: %w", err)
	}
	fault.Point("freeze.frozen")

	frozen, cancel := context.WithTimeout(ctx, volume.MostFrozen)
	defer cancel()
	defer context.AfterFunc(frozen, func() { _ = f.thaw() })()
	err = fn(frozen)
	overran := err != nil && frozen.Err() != nil
	if thawErr := f.thaw(); thawErr != nil {
		return thawErr
	}
	// A driver that was stopped can finish fn before it notices that its time is up and the helper has thawed.
	if !overran && !f.endedEarly {
		return err
	}
	// Thawing writes, and a copy that follows must not take that for the workload's doing.
	if err := onRoot(tree, unix.Syncfs); err != nil {
		return err
	}
	return cmp.Or(ctx.Err(), context.DeadlineExceeded)
}

// freeze is one freeze of a filesystem, which any goroutine may end.
type freeze struct {
	tree *os.File
	hold *hold

	mu         sync.Mutex
	marker     *os.File // set and locked while the filesystem is frozen
	endedEarly bool     // another process has thawed the filesystem
	err        error    // of the thaw
}

// underWay holds the freezes of the whole process, since it is the process's exit that must end them.
var underWay = struct {
	sync.Mutex
	freezes map[*freeze]bool
	exiting bool
}{freezes: map[*freeze]bool{}}

// ThawAll ends every freeze and refuses new ones, for a process that is about to exit. It gives up on a
// filesystem whose disk hangs, which the next start tries again.
func ThawAll() {
	underWay.Lock()
	underWay.exiting = true
	freezes := slices.Collect(maps.Keys(underWay.freezes))
	underWay.Unlock()
	var thaws sync.WaitGroup
	for _, f := range freezes {
		thaws.Go(func() { _ = f.thaw() })
	}
	// The kernel may still be writing a filesystem out, and can thaw it only after that.
	const rounds = 5
	for range rounds {
		if finishesInTime(thaws.Wait) {
			return
		}
	}
}

func (f *freeze) begin(markerPath string, s volume.Storage, spares *spares) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	underWay.Lock()
	underWay.freezes[f] = true
	exiting := underWay.exiting
	underWay.Unlock()
	if exiting {
		return volume.ErrUnavailable.Errorf("the driver is stopping: try again when it is back")
	}
	content, _ := json.Marshal(freezeMarker{s, attachment(s)}) // It always encodes.
	marker, err := spares.writeMarker(markerPath, content)
	if err != nil {
		return err
	}
	err = onRoot(f.tree, f.freezeGuarded)
	if err == nil {
		f.marker = marker
		return nil
	}
	_, _ = os.Remove(markerPath), marker.Close()
	if errors.Is(err, unix.EBUSY) {
		return nil // Someone else has frozen it, and it is theirs to thaw.
	}
	return err
}

// freezeGuarded freezes a filesystem only once the helper process is ready to thaw it.
func (f *freeze) freezeGuarded(root int) error {
	guard, err := f.hold.newGuard(root)
	if err != nil {
		return err
	}
	if err = unix.IoctlSetInt(root, ioctlFreeze, 0); err != nil {
		f.hold.mu.Lock()
		defer f.hold.mu.Unlock()
		f.hold.releaseGuard()
	} else if guard != nil {
		guard.Frozen()
	}
	return err
}

// thaw may be called many times.
func (f *freeze) thaw() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.marker != nil {
		f.hold.mu.Lock()
		wasFrozen := true
		if f.hold.isOn {
			f.err = os.Remove(f.marker.Name()) // The freeze is the hold's now.
		} else {
			wasFrozen, f.err = thawMarked(f.tree, f.marker.Name())
		}
		f.hold.releaseGuard()
		f.hold.mu.Unlock()
		f.endedEarly = !wasFrozen
		_ = f.marker.Close()
		f.marker = nil
	}
	underWay.Lock()
	defer underWay.Unlock()
	delete(underWay.freezes, f)
	return f.err
}

func thawMarked(tree *os.File, markerPath string) (wasFrozen bool, err error) {
	err = onRoot(tree, func(root int) (err error) {
		wasFrozen, err = thaw.Filesystem(root)
		return err
	})
	if err != nil {
		return false, fmt.Errorf("thaw its filesystem (run \"fsfreeze -u\" on its mount): %w", err)
	}
	return wasFrozen, os.Remove(markerPath)
}

func thawRoot(root int) error {
	_, err := thaw.Filesystem(root)
	return err
}

func onRoot(tree *os.File, fn func(fd int) error) error {
	fd, err := unix.Openat(int(tree.Fd()), ".", unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	return fn(fd)
}
