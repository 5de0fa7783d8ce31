package hostvol

import (
	"errors"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/trash"
)

const (
	// purgePause lets one look at the trash serve a burst of deletes.
	purgePause = 20 * time.Millisecond
	// purgeRest is how many times as long as its search for holders the purge pauses, which bounds the load.
	purgeRest = 20
	// heldRetry is how soon the purge looks again at a tree that was still held.
	heldRetry = 3 * time.Second
)

func (m *Manager) wakePurge() {
	select {
	case m.purge <- struct{}{}:
	default:
	}
}

func (m *Manager) purgeLoop() {
	reported := map[*disk]string{}
	for {
		pause := purgePause
		var retry <-chan time.Time
		for _, d := range m.disks {
			if d.present() != nil {
				continue
			}
			searched, err := trash.Purge(m.ctx, d.path(trashDir))
			if pause += purgeRest * searched; errors.Is(err, trash.ErrHeld) {
				retry = time.After(heldRetry)
			}
			if err != nil && m.ctx.Err() == nil && reported[d] != err.Error() {
				reported[d] = err.Error()
				m.log.Warn("the trash could not be emptied, which will be retried", "disk", d.name, "error", err)
			}
		}
		m.ballast.refill()
		select {
		case <-time.After(pause):
		case <-m.closing:
			return
		}
		select {
		case <-m.purge:
		case <-retry:
		case <-m.closing:
			return
		}
	}
}
