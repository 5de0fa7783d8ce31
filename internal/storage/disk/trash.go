package disk

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/trash"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const (
	// purgePause lets one look at the trash serve a burst of deletes.
	purgePause = 20 * time.Millisecond
	// purgePauseFactor is how many times as long as its search for holders the purge pauses, which bounds the load.
	purgePauseFactor = 20
	// heldRetry is how soon the purge looks again at a tree that was still held.
	heldRetry = 3 * time.Second
	// failedRetry is how soon it tries again after any other failure.
	failedRetry = 30 * time.Second
)

// WakePurge tells KeepPurging that there may be something new in the trash.
func (d *Disk) WakePurge() {
	select {
	case d.trashFilled <- struct{}{}:
	default:
	}
}

// KeepPurging empties the trash whenever it is woken, until ctx ends. The ballast then takes back what it had given up.
func (d *Disk) KeepPurging(ctx context.Context, ballast *Ballast, log hclog.Logger) {
	var reported string
	for {
		var searched time.Duration
		var err error
		if d.Usable(watchdog.ShortWait) == nil {
			searched, err = trash.Purge(ctx, d.TrashDir())
		}
		if err != nil && ctx.Err() == nil && reported != err.Error() {
			reported = err.Error()
			log.Warn("the trash could not be emptied, which will be retried", "disk", d.Name, "error", err)
		}
		var retry <-chan time.Time
		d.trashProblem.Store(nil)
		switch {
		case errors.Is(err, trash.ErrHeld):
			retry = time.After(heldRetry)
		case err != nil && ctx.Err() == nil && !errors.Is(err, os.ErrNotExist):
			retry = time.After(failedRetry)
			d.trashProblem.Store(volume.NewImpairment(volume.TrashStuck, "deleted data in %s cannot be removed, and keeps its room (%v): remove the cause, and the driver tries again", d.TrashDir(), err))
		}
		ballast.Refill()
		select {
		case <-time.After(purgePause + purgePauseFactor*searched):
		case <-ctx.Done():
			return
		}
		select {
		case <-d.trashFilled:
		case <-retry:
		case <-ctx.Done():
			return
		}
	}
}

// Discard moves an entry of the disk into the trash. Even a file goes that way, since to free a large one takes long.
func (d *Disk) Discard(path string) error {
	defer d.WakePurge()
	d.NoteRemoval()
	if os.Rename(path, filepath.Join(d.TrashDir(), filepath.Base(path)+"."+rand.Text()[:8])) == nil {
		return nil
	}
	return trash.Move(path, d.TrashDir())
}
