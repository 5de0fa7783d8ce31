package records

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/tidwall/btree"

	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/support/keylock"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Row is what a Table holds for each record: a pointer to its user's own type, which embeds an Entry.
type Row[R Record] interface {
	comparable
	entry() *Entry[R]
}

// Table finds the records of one kind by ID and by name, and lists them in order. No two have the same name.
type Table[R Record, T Row[R]] struct {
	shared[R]
	nameLocks keylock.Set

	mu       sync.RWMutex
	byID     map[string]T // by the UUID or static name alone
	byName   map[string]T
	byKey    map[Key]map[T]struct{}
	ordered  *btree.Map[string, T] // by whole ID; nil until the first list
	sortOnce sync.Once
}

// shared is what the entries of a table need of it.
type shared[R Record] struct {
	kind    *Kind[R]
	store   *Store
	idLocks keylock.Set
	unlist  func(id string)
	// replace makes rec an entry's record, and has the table find it by its new name and keys.
	replace func(e *Entry[R], rec *R)
}

// NewTable returns a table of the records that a store was opened with. newRow returns the row for one, with a zero Entry.
func NewTable[R Record, T Row[R]](store *Store, kind *Kind[R], stored []*R, newRow func(*R) T) *Table[R, T] {
	t := &Table[R, T]{byID: make(map[string]T, len(stored)), byName: make(map[string]T, len(stored)), byKey: map[Key]map[T]struct{}{}}
	t.kind, t.store, t.unlist, t.replace = kind, store, t.remove, t.reindex
	for _, rec := range stored {
		t.Add(newRow(rec), rec)
	}
	store.tables = append(store.tables, t)
	return t
}

// Add lists a record without writing it: one that is stored already, a new moment's, or a static volume's, which never is.
func (t *Table[R, T]) Add(row T, rec *R) {
	s := t.kind.summarise(rec)
	t.attach(row, rec).account(s.disk, s.reserves)
	t.list(row)
}

// Insert lists a new record, only in memory so far, if its disk can promise it the room. The caller holds the lock of
// its name, and is given that of the entry.
func (t *Table[R, T]) Insert(row T, rec R, space disk.Space, thick bool) (unlock func(), err error) {
	e := t.attach(row, &rec)
	if err := e.Reserve(rec, space, thick); err != nil {
		return nil, err
	}
	// Only a call that still waits for an earlier holder of a leftover's ID can have the lock, and only for an instant.
	if unlock, err = e.Lock(context.Background()); err == nil {
		t.list(row)
	}
	return unlock, err
}

func (t *Table[R, T]) attach(row T, rec *R) *Entry[R] {
	e, s := row.entry(), t.kind.summarise(rec)
	e.table, e.wholeID = &t.shared, ident.Join(s.id, s.meta.BornOn)
	e.record.Store(rec)
	return e
}

func (t *Table[R, T]) list(row T) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.byID[row.entry().summary().id] = row
	t.index(row)
	if t.ordered != nil {
		t.ordered.Set(row.entry().wholeID, row)
	}
}

// index and unindex go by the row's record as it is now. mu is held.
func (t *Table[R, T]) index(row T) {
	if name := row.entry().summary().name; name != "" {
		t.byName[name] = row
	}
	for _, key := range t.kind.keys(row.entry().Record()) {
		if t.byKey[key] == nil {
			t.byKey[key] = map[T]struct{}{}
		}
		t.byKey[key][row] = struct{}{}
	}
}

func (t *Table[R, T]) unindex(row T) {
	delete(t.byName, row.entry().summary().name)
	for _, key := range t.kind.keys(row.entry().Record()) {
		delete(t.byKey[key], row)
		if len(t.byKey[key]) == 0 {
			delete(t.byKey, key)
		}
	}
}

func (t *Table[R, T]) reindex(e *Entry[R], rec *R) {
	old, s := e.summary(), t.kind.summarise(rec)
	if old.name == s.name && slices.Equal(t.kind.keys(e.Record()), t.kind.keys(rec)) {
		e.record.Store(rec)
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	row := t.byID[s.id]
	t.unindex(row)
	e.record.Store(rec)
	t.index(row)
}

func (t *Table[R, T]) remove(id string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.byID[id].entry()
	t.unindex(t.byID[id])
	delete(t.byID, id)
	if t.ordered != nil {
		t.ordered.Delete(e.wholeID)
	}
}

// NameLock returns a function that waits for the lock of a name. It lets one creation of that name run at a time.
func (t *Table[R, T]) NameLock(name string) func(context.Context) (unlock func(), err error) {
	return func(ctx context.Context) (func(), error) { return t.nameLocks.Lock(ctx, name) }
}

// Find returns the record that a caller names by its whole ID, if it is listed.
func (t *Table[R, T]) Find(wholeID string) (none T, err error) {
	id, bornOn, ok := ident.Split(wholeID)
	if row := t.ByID(id); row != none && row.entry().wholeID == wholeID {
		if s := row.entry().summary(); s.isListed() {
			return row, nil
		} else if s.deleted && s.phase == state.Ready {
			return none, fmt.Errorf("%s %s: %w", t.kind.noun, wholeID, t.kind.errKept)
		}
	}
	if here := t.store.nodeKey; ok && bornOn != here {
		return none, volume.ErrUnavailable.Errorf("%s %s is on node %q, and this is node %q: call that node, or connect the two with --peers", t.kind.noun, wholeID, bornOn, here)
	}
	return none, volume.NotFound(t.kind.noun, wholeID)
}

// ByID returns the record with a UUID or a static name, in whatever phase, or nil.
func (t *Table[R, T]) ByID(id string) T {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.byID[id]
}

// ByName returns the record with a name, in whatever phase, or nil.
func (t *Table[R, T]) ByName(name string) T {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.byName[name]
}

// Under returns the records that a key selects, in whatever phase, and in no order.
func (t *Table[R, T]) Under(key Key) []T {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return slices.Collect(maps.Keys(t.byKey[key]))
}

// HasAny reports whether a key selects any record.
func (t *Table[R, T]) HasAny(key Key) bool {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return len(t.byKey[key]) > 0
}

// Len returns the number of records, in whatever phase.
func (t *Table[R, T]) Len() int {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return len(t.byID)
}

// All returns the records in whatever phase, and in no order.
func (t *Table[R, T]) All() []T {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return slices.AppendSeq(make([]T, 0, len(t.byID)), maps.Values(t.byID))
}

// Page returns the listed records after a whole ID that wanted accepts, in order. A limit of 0 means all.
func (t *Table[R, T]) Page(afterID string, limit int, wanted func(*R) bool) (page []*R) {
	t.sortOnce.Do(t.sort)
	t.mu.RLock()
	defer t.mu.RUnlock()
	t.ordered.Ascend(afterID, func(id string, row T) bool {
		if rec := row.entry().Record(); id != afterID && t.kind.summarise(rec).isListed() && wanted(rec) {
			page = append(page, rec)
		}
		return limit <= 0 || len(page) < limit
	})
	return page
}

// sort is put off until the first list, which keeps it out of the time that a start takes.
func (t *Table[R, T]) sort() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.ordered = new(btree.Map[string, T])
	for _, row := range t.byID {
		t.ordered.Set(row.entry().wholeID, row)
	}
}

// readyOn returns the log lines of a disk's ready records by ID. Each is encoded only when it is asked for.
func (t *Table[R, T]) readyOn(diskName string) map[string]func() disk.Line {
	lines := map[string]func() disk.Line{}
	for _, row := range t.All() {
		rec := row.entry().Record()
		if s := t.kind.summarise(rec); s.disk == diskName && s.isLogged() {
			lines[s.id] = func() disk.Line { return t.kind.logLine(rec) }
		}
	}
	return lines
}

func (t *Table[R, T]) summaryOf(id string) (summary, bool) {
	var none T
	if row := t.ByID(id); row != none {
		return row.entry().summary(), true
	}
	return summary{}, false
}
