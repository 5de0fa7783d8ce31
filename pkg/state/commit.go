package state

import (
	"errors"
	"fmt"

	bolt "go.etcd.io/bbolt"

	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
)

// Change adds, replaces or removes one record. At most one field is set.
type Change struct {
	Header         *Header
	Volume         *Volume
	Snapshot       *Snapshot
	DeleteVolume   string // an ID
	DeleteSnapshot string
}

// write puts a value, or deletes the key if the value is nil. The zero write is for a record that is gone already.
type write struct {
	bucket, key, value []byte

	table *table // nil for the header
	id    string
	name  string
	adds  bool // the record is new
}

// Commit makes all of the changes, or none.
func (s *Store) Commit(changes ...Change) (err error) {
	writes := make([]write, 0, len(changes))
	for _, c := range changes {
		var w write
		if w, err = s.prepare(c); err != nil {
			break
		}
		if w.bucket != nil {
			writes = append(writes, w)
		}
	}
	if err == nil && len(writes) > 0 {
		err = s.commits.Do(writes)
	}
	for _, w := range writes {
		switch {
		case err != nil && w.adds:
			s.mu.Lock()
			s.uncertain = append(s.uncertain, write{bucket: w.bucket, key: w.key})
			s.mu.Unlock()
			w.table.release(w.id)
		case err == nil && w.table != nil && w.value == nil:
			w.table.release(w.id)
		case err == nil && w.table != nil:
			w.table.confirm(w.id, w.name)
		}
	}
	return err
}

func (s *Store) prepare(c Change) (write, error) {
	switch {
	case c.Header != nil:
		value, err := Encode(c.Header)
		return write{bucket: headerBucket, key: headerKey, value: value}, err
	case c.Volume != nil:
		return preparePut(s.volumes, c.Volume.ID, c.Volume.HeldName(), c.Volume)
	case c.Snapshot != nil:
		return preparePut(s.snapshots, c.Snapshot.ID, c.Snapshot.HeldName(), c.Snapshot)
	case c.DeleteSnapshot != "":
		return prepareDelete(s.snapshots, c.DeleteSnapshot), nil
	}
	return prepareDelete(s.volumes, c.DeleteVolume), nil
}

func preparePut[R Record](t *table, id, name string, record *R) (write, error) {
	value, err := Encode(record)
	if err != nil {
		return write{}, err
	}
	serial, fresh, err := t.assign(id, name)
	return write{bucket: t.bucket, key: serialKey(serial), value: value, table: t, id: id, name: name, adds: fresh}, err
}

func prepareDelete(t *table, id string) write {
	serial, known := t.find(id)
	if !known {
		return write{}
	}
	return write{bucket: t.bucket, key: serialKey(serial), table: t, id: id}
}

// flush makes one transaction of the commits that have waited for it.
func (s *Store) flush(commits [][]write) error {
	s.mu.Lock()
	uncertain := s.uncertain
	s.mu.Unlock()
	err := s.db.Update(func(tx *bolt.Tx) error {
		for _, writes := range append(commits, uncertain) {
			for _, w := range writes {
				if err := w.apply(tx); err != nil {
					return err
				}
			}
		}
		return fault.Error("state.commit")
	})
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failure = nil; err != nil {
		s.failure = fmt.Errorf("write state file %s: %w", s.db.Path(), err)
		return s.failure
	}
	s.uncertain = s.uncertain[len(uncertain):]
	return nil
}

func (w write) apply(tx *bolt.Tx) error {
	bucket := tx.Bucket(w.bucket)
	bucket.FillPercent = 0.9 // Keys are appended in order.
	others := bucket.Sequence()
	if bucket.Get(w.key) != nil {
		others--
	}
	if w.value == nil {
		return errors.Join(bucket.Delete(w.key), bucket.SetSequence(others))
	}
	return errors.Join(bucket.Put(w.key, w.value), bucket.SetSequence(others+1))
}
