// Package roster remembers which nodes hold volumes or snapshots, so that one which drops out of discovery is
// reported as missing. Instances show each other their rosters, and of two entries for a node the later counts.
package roster

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"sync"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// Standing is what is known of a node's storage. Of two entries with one revision the greater counts, so that
// in doubt a node is taken to hold something.
type Standing int32

// The standings.
const (
	Empty     Standing = iota // it holds nothing
	Forgotten                 // an operator has said that it is gone for good
	Holding
)

// Entry describes one node.
type Entry struct {
	Key      string   `json:"key"`
	Standing Standing `json:"standing"`
	// Revision grows with each change of the standing. No clock is involved.
	Revision uint64 `json:"revision"`
	Address  string `json:"address,omitempty"` // where it was last seen
}

func (e Entry) supersedes(old Entry) bool {
	return cmp.Or(cmp.Compare(e.Revision, old.Revision), cmp.Compare(e.Standing, old.Standing)) > 0
}

// Roster is one instance's entries. Its zero value is empty, and is kept only in memory.
type Roster struct {
	mu      sync.Mutex
	entries map[string]Entry

	saving sync.Mutex // taken before mu
	path   string
	saved  []Entry
}

// Load takes the entries of a file, which may be absent, and has Save write to it.
func (r *Roster) Load(path string) error {
	r.saving.Lock()
	defer r.saving.Unlock()
	r.path = path
	data, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(data, &r.saved)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("read %s: %w", path, err)
	}
	r.Merge(r.saved)
	return nil
}

// Save makes the changes so far durable, if there is a file.
func (r *Roster) Save() error {
	r.saving.Lock()
	defer r.saving.Unlock()
	entries := r.All()
	if r.path == "" || slices.Equal(entries, r.saved) {
		return nil
	}
	data, err := json.Marshal(entries)
	if err == nil {
		err = durable.WriteFile(r.path, append(data, '\n'))
	}
	if err != nil {
		return fmt.Errorf("write %s: %w", r.path, err)
	}
	r.saved = entries
	return nil
}

// All returns the entries in the order of their keys.
func (r *Roster) All() []Entry {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.SortedFunc(maps.Values(r.entries), func(a, b Entry) int { return cmp.Compare(a.Key, b.Key) })
}

// Get returns a node's entry, which for an unknown node says Empty.
func (r *Roster) Get(key string) Entry {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.entries[key]
}

// Merge takes those of another instance's entries that are later than its own.
func (r *Roster) Merge(entries []Entry) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, e := range entries {
		if ident.NodeKey(e.Key) != e.Key {
			continue
		}
		kept, other := r.entries[e.Key], e
		if e.supersedes(kept) {
			kept, other = e, kept
		}
		kept.Key, kept.Address = e.Key, cmp.Or(kept.Address, other.Address)
		r.put(kept)
	}
}

// Set gives a node a standing, in a new revision unless it has that one already.
func (r *Roster) Set(key string, standing Standing) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if e := r.entries[key]; e.Standing != standing {
		r.put(Entry{key, standing, e.Revision + 1, e.Address})
	}
}

// SeenAt notes the address of a node that has an entry.
func (r *Roster) SeenAt(key, address string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if e, known := r.entries[key]; known && address != "" {
		e.Address = address
		r.put(e)
	}
}

func (r *Roster) put(e Entry) {
	if r.entries == nil {
		r.entries = map[string]Entry{}
	}
	r.entries[e.Key] = e
}
