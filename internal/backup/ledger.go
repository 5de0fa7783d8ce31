package backup

import (
	"bytes"
	"encoding/json"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// pending is the work that is still due in a repository, and the failures that are unresolved. Neither can be derived from
// the repository, and both must outlast a restart.
type pending struct {
	Location string `json:"location"`
	// HasUnused says that the repository may hold data that no backup has.
	HasUnused bool `json:"has_unused,omitempty"`
	// Unfinished has the time at which each resumable backup last ran, by the ID of its volume or snapshot.
	Unfinished map[string]time.Time `json:"unfinished,omitempty"`
	// Maintenance has the time of the first failed maintenance since the last success, and the latest cause.
	Maintenance failure `json:"tidying,omitzero"`
	// Damage is what the last check has found.
	Damage string `json:"damage,omitempty"`

	// These are by the ID of a volume.
	ToExpire map[string]bool    `json:"to_expire,omitempty"` // it has a new scheduled backup, so that older ones may go
	Failures map[string]failure `json:"failures,omitempty"`  // its last backup has failed
	Trials   map[string]trial   `json:"trials,omitempty"`
	// Lost keeps the record of a lost volume from the start of its restore, which removes the record, until that succeeds.
	Lost map[string]*state.Volume `json:"lost,omitempty"`
}

type failure struct {
	Cause string    `json:"cause,omitempty"`
	At    time.Time `json:"at"`
}

// ledger keeps what is pending in a file.
type ledger struct {
	path string
	log  hclog.Logger

	current atomic.Pointer[pending] // is replaced, and never changed
	mu      sync.Mutex              // is held for a change
	text    []byte                  // current, encoded
	isSaved bool
}

// openLedger reports false if there is none for this repository.
func openLedger(path, location string, log hclog.Logger) (_ *ledger, exists bool) {
	l := &ledger{path: path, log: log, isSaved: true}
	text, _ := os.ReadFile(path)
	p := decodePending(text)
	exists = p.Location == location
	if !exists {
		p = decodePending(nil)
		p.Location = location
	}
	l.text, _ = json.Marshal(p) // It always encodes.
	l.current.Store(p)
	return l, exists
}

// decodePending treats an unreadable text as empty. Each failure is recorded again at its next attempt.
func decodePending(text []byte) *pending {
	p := &pending{Unfinished: map[string]time.Time{}, ToExpire: map[string]bool{}, Failures: map[string]failure{}, Trials: map[string]trial{}, Lost: map[string]*state.Volume{}}
	_ = json.Unmarshal(text, p)
	return p
}

// read never blocks. Its result must not be changed.
func (l *ledger) read() *pending { return l.current.Load() }

// update changes what is pending. If the file cannot be written, as on a full disk, backups go on, and the next update
// tries again.
func (l *ledger) update(change func(*pending)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	p := decodePending(l.text)
	change(p)
	text, _ := json.Marshal(p)
	if l.isSaved && bytes.Equal(text, l.text) {
		return
	}
	l.text = text
	l.current.Store(p)
	err := durable.WriteFile(l.path, text)
	l.isSaved = err == nil
	if err != nil {
		l.log.Warn("what is due for backups could not be recorded, which will be retried", "error", err)
	}
}

// recordOutcome records how a volume's backup has ended. Being preempted is neither a success nor a failure.
func (l *ledger) recordOutcome(volumeID string, err error) {
	l.update(func(p *pending) {
		switch {
		case err == nil:
			delete(p.Failures, volumeID)
		case !isPreempted(err):
			p.Failures[volumeID] = failure{err.Error(), time.Now()}
		}
	})
}
