package attach

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/holders"
	"github.com/hostpath-csi/hostpath-csi/internal/support/keylock"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Attacher implements volume.Attacher.
type Attacher struct {
	log     hclog.Logger
	table   *mountTable
	private privateMounts
	spares  spares
	freezer *Freezer
	watcher volume.DeviceWatcher // nil for none

	// atStart holds the mounts that were there at the start and were not in the mount table.
	atStart *holders.Scan

	unaccounted unaccounted
	cleanups    failedCleanups

	volumeLocks, targetLocks keylock.Set
}

var _ volume.Attacher = (*Attacher)(nil)

// New returns an Attacher that keeps its files under runDir. It touches nothing before Recover.
func New(runDir string, log hclog.Logger) *Attacher {
	a := &Attacher{
		log: log, table: newMountTable(filepath.Join(runDir, "targets")),
		unaccounted: unaccounted{dir: filepath.Join(runDir, "unaccounted")},
		spares:      spares{dir: filepath.Join(runDir, "spare")},
	}
	a.private = privateMounts{log: log, dir: filepath.Join(runDir, "mounts"), spares: &a.spares}
	a.freezer = &Freezer{
		log: log, dir: filepath.Join(runDir, "frozen"), spares: &a.spares,
		holds: holds{dir: filepath.Join(runDir, "held"), held: map[string]*hold{}}, cleanups: &a.cleanups, mounts: a,
	}
	return a
}

// Freezer implements volume.Attacher.
func (a *Attacher) Freezer() volume.Freezer { return a.freezer }

// Watch implements volume.Attacher.
func (a *Attacher) Watch(w volume.DeviceWatcher) { a.watcher = w }

// noteUnmounted follows the end of any mount of a volume's filesystem. It gives up on storage that hangs.
func (a *Attacher) noteUnmounted(s volume.Storage) {
	if a.watcher != nil && s.Image && !s.Raw() && len(a.table.live(s.ID)) == 0 {
		finishesInTime(func() { a.watcher.Unmounted(s.ID) })
	}
}

// Recover loads the mount table, thaws what was left frozen and takes off the driver's own mounts.
func (a *Attacher) Recover(_ context.Context, known func(id string) bool) error {
	for _, dir := range []string{a.table.dir, a.unaccounted.dir, a.private.dir, a.freezer.dir, a.freezer.holds.dir} {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return fmt.Errorf("make the run directory: %w", err)
		}
	}
	stale, err := a.table.load(known)
	if err != nil {
		return err
	}
	for _, path := range stale {
		_ = os.Remove(path)
	}
	a.unaccounted.load(known)
	a.freezer.thawLeftovers()
	a.dropShown()
	if err := a.private.dropLeftovers(); err != nil {
		return err
	}
	a.spares.prepare()
	a.atStart, err = holders.Own(a.table.covers)
	return err
}

// Mounts returns the targets that hold a volume now.
func (a *Attacher) Mounts(id string) []string {
	var targets []string
	for _, n := range a.table.live(id) {
		targets = append(targets, n.Target)
	}
	return targets
}

// Stages returns the staging paths that hold a volume now.
func (a *Attacher) Stages(id string) (targets []string) {
	for _, n := range a.table.live(id) {
		if n.Staging {
			targets = append(targets, n.Target)
		}
	}
	return targets
}

// Usage returns the figures of a volume's filesystem, if it is mounted.
func (a *Attacher) Usage(s volume.Storage) (volume.Usage, bool) {
	if s.Raw() {
		return volume.Usage{}, false
	}
	for _, n := range a.table.live(s.ID) {
		// Check again afterwards: if the mount has just gone, the figures are those of the directory under it.
		if u, err := volume.StatFilesystem(n.mountPoint()); err == nil && n.onTop() {
			return u, true
		}
	}
	return volume.Usage{}, false
}
