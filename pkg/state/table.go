package state

import (
	"errors"
	"fmt"
	"sync"
)

// ErrNameTaken is returned for a record whose name another record of its kind holds.
var ErrNameTaken = errors.New("the name is taken")

// table indexes one bucket, and keeps its names unique.
type table struct {
	bucket []byte
	mu     sync.Mutex
	next   uint64
	rows   map[string]row
	names  map[string]struct{}
}

type row struct {
	serial uint64
	name   string
}

func newTable(bucket []byte, size int) *table {
	return &table{bucket: bucket, rows: make(map[string]row, size), names: make(map[string]struct{}, size)}
}

// assign returns a record's key, giving it one and its name if it is fresh.
func (t *table) assign(id, name string) (serial uint64, fresh bool, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if r, known := t.rows[id]; known {
		if r.name != name {
			return 0, false, fmt.Errorf("record %s is named %q and cannot become %q", id, r.name, name)
		}
		return r.serial, false, nil
	}
	if _, taken := t.names[name]; taken && name != "" {
		return 0, false, fmt.Errorf("%q: %w", name, ErrNameTaken)
	}
	t.rows[id], t.names[name] = row{t.next, name}, struct{}{}
	t.next++
	return t.next - 1, true, nil
}

func (t *table) find(id string) (serial uint64, known bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	r, known := t.rows[id]
	return r.serial, known
}

func (t *table) release(id string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.names, t.rows[id].name)
	delete(t.rows, id)
}
