package records

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Leftovers are the records of failed creations whose storage was not deleted, because it may hold someone's data.
// They are few, hold no names, and are kept in the state's header.
type Leftovers struct {
	store   *Store
	writing sync.Mutex
	header  atomic.Pointer[state.Header] // replaced, never changed
}

// All returns the records, which the caller must not change.
func (l *Leftovers) All() []*state.Volume { return l.header.Load().Leftovers }

// ByID returns the leftover with a UUID, or nil.
func (l *Leftovers) ByID(id string) *state.Volume {
	all := l.All()
	if i := slices.IndexFunc(all, func(rec *state.Volume) bool { return rec.ID == id }); i >= 0 {
		return all[i]
	}
	return nil
}

// Put commits the record of a leftover, together with other changes.
func (l *Leftovers) Put(step string, rec state.Volume, with ...Change) error {
	return l.replace(step, rec.ID, &rec, with)
}

// Drop commits the removal of a leftover's record, if there is one, together with other changes. If one of those
// removes a volume with other homes, the header notes the time.
func (l *Leftovers) Drop(step, id string, with ...Change) error {
	if l.ByID(id) == nil && !slices.ContainsFunc(with, l.isDeparture) {
		return l.store.Commit(step, with...)
	}
	return l.replace(step, id, nil, with)
}

// isDeparture reports whether a change removes a volume with other homes from a disk whose log the start has read. Any
// other disk may have volumes that the state has yet to learn of.
func (l *Leftovers) isDeparture(c Change) bool {
	return c.wasHome && l.store.disks.Named(c.disk) != nil && !slices.Contains(l.store.absentAtStart, c.disk)
}

func (l *Leftovers) replace(step, id string, rec *state.Volume, with []Change) error {
	// The lock is let go as soon as the header is written. What ends the other changes may wait for a disk.
	l.writing.Lock()
	unlock := sync.OnceFunc(l.writing.Unlock)
	defer unlock()
	header := *l.header.Load()
	header.Leftovers = slices.DeleteFunc(slices.Clone(header.Leftovers), func(old *state.Volume) bool { return old.ID == id })
	if rec != nil {
		header.Leftovers = append(header.Leftovers, rec)
	}
	header.LastLeft = map[string]int64{}
	maps.Copy(header.LastLeft, l.header.Load().LastLeft)
	for _, c := range with {
		if l.isDeparture(c) {
			header.LastLeft[c.disk] = time.Now().UnixNano()
		}
	}
	own := Change{write: state.Change{Header: &header}, ended: func(failure error) {
		if failure == nil {
			l.header.Store(&header)
		}
		unlock()
	}}
	return l.store.Commit(step, append([]Change{own}, with...)...)
}
