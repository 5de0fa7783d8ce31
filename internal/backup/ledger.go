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

// pending is the work that is still due in a repository, and the trouble that is not over. The repository cannot tell
// either, and both must outlast a restart.
type pending struct {
	Location string `json:"location"`
	// HasUnused says that the repository may hold data that no backup has.
	HasUnused bool `json:"has_unused,omitempty"`
	// Unfinished has, by the ID of its volume or snapshot, when each backup was last under way whose data the next try can use.
	Unfinished map[string]time.Time `json:"unfinished,omitempty"`
	// Tidying is the first of the failures to tidy the repository since the last success, with the latest cause.
	Tidying failure `json:"tidying,omitzero"`
	// Damage is what the last check has found.
	Damage string `json:"damage,omitempty"`

	// These are by the ID of a volume.
	ToExpire map[string]bool    `json:"to_expire,omitempty"` // it has a new scheduled backup, so that older ones may go
	Failures map[string]failure `json:"failures,omitempty"`  // its last backup has failed
	Trials   map[string]trial   `json:"trials,omitempty"`
	// Lost has the last record of each volume whose restore has removed that, and has not succeeded yet.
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
	if exists = p.Location == location; !exists {
		p = decodePending(nil)
		p.Location = location
	}
	l.text, _ = json.Marshal(p) // It always encodes.
	l.current.Store(p)
	return l, exists
}

// decodePending takes a text that it cannot read for nothing pending. Every failure shows again at its next try.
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
	err := durable.Replace(l.path, func(temporary string) error { return os.WriteFile(temporary, text, 0o600) })
	if l.isSaved = err == nil; err != nil {
		l.log.Warn("what is due for backups could not be recorded, which will be retried", "error", err)
	}
}
