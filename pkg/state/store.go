package state

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"sync"

	bolt "go.etcd.io/bbolt"

	"github.com/hostpath-csi/hostpath-csi/internal/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/group"
)

// Store is an open state file. Each change is durable when its method returns, and concurrent changes
// share a commit. Callers make one change at a time for a record.
type Store struct {
	db                 *bolt.DB
	commits            *group.Group[change]
	volumes, snapshots *table

	// A failed commit may still have reached the disk. The keys that it would have added are deleted by
	// the next commit, so that their names can be given out again.
	mu      sync.Mutex
	doubted []change
	failure error // of the last commit
}

// change puts a value, or deletes the key if the value is nil. The zero change does nothing.
type change struct {
	bucket, key, value []byte
}

// Open checks a state file read-only, lets vet refuse it, migrates it if it is older, and opens it.
func Open(path string, vet func(Header) error) (*Store, Contents, error) {
	l, err := load(path)
	if err == nil {
		err = vet(l.Header)
	}
	if err == nil && l.Header.Format < Format() {
		if err = migrate(path, l.Contents); err == nil {
			l, err = load(path)
		}
	}
	if err != nil {
		return nil, Contents{}, err
	}
	db, err := bolt.Open(path, 0o600, &bolt.Options{Timeout: lockWait, NoStatistics: true})
	if err != nil {
		return nil, Contents{}, fmt.Errorf("open state file %s: %w", path, err)
	}
	// A driver that was killed within a commit leaves it readable but not durable, and it is about to be acted on.
	if err := errors.Join(db.Sync(), durable.Sync(filepath.Dir(path))); err != nil {
		return nil, Contents{}, errors.Join(fmt.Errorf("sync state file %s: %w", path, err), db.Close())
	}
	s := &Store{db: db, volumes: l.volumes, snapshots: l.snapshots}
	s.commits = group.New(s.commit)
	return s, l.Contents, nil
}

// Close releases the file.
func (s *Store) Close() error { return s.db.Close() }

// PutHeader replaces the header.
func (s *Store) PutHeader(header Header) error {
	value, err := Encode(&header)
	if err != nil {
		return err
	}
	return s.commits.Do(change{headerBucket, headerKey, value})
}

// PutVolume adds or replaces a volume's record.
func (s *Store) PutVolume(v *Volume) error { return put(s, s.volumes, v.ID, v.Name, v) }

// DeleteVolume removes a volume's record, if there is one, and frees its name.
func (s *Store) DeleteVolume(id string) error { return s.remove(s.volumes, id) }

// PutSnapshot adds or replaces a snapshot's record.
func (s *Store) PutSnapshot(r *Snapshot) error { return put(s, s.snapshots, r.ID, r.Name, r) }

// DeleteSnapshot removes a snapshot's record, if there is one, and frees its name.
func (s *Store) DeleteSnapshot(id string) error { return s.remove(s.snapshots, id) }

// LastFailure returns the error of the latest commit, or nil if that succeeded.
func (s *Store) LastFailure() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.failure
}

// TryWriting makes a commit that changes nothing, and so brings LastFailure up to date.
func (s *Store) TryWriting() error { return s.commits.Do(change{}) }

func put[R Record](s *Store, t *table, id, name string, record *R) error {
	value, err := Encode(record)
	if err != nil {
		return err
	}
	serial, fresh, err := t.claim(id, name)
	if err != nil {
		return err
	}
	err = s.commits.Do(change{t.bucket, serialKey(serial), value})
	if err != nil && fresh {
		s.mu.Lock()
		s.doubted = append(s.doubted, change{bucket: t.bucket, key: serialKey(serial)})
		s.mu.Unlock()
		t.release(id)
	}
	return err
}

func (s *Store) remove(t *table, id string) error {
	serial, known := t.find(id)
	if !known {
		return nil
	}
	if err := s.commits.Do(change{bucket: t.bucket, key: serialKey(serial)}); err != nil {
		return err
	}
	t.release(id)
	return nil
}

func (s *Store) commit(changes []change) error {
	s.mu.Lock()
	doubted := s.doubted
	s.mu.Unlock()
	err := s.db.Update(func(tx *bolt.Tx) error {
		for _, c := range append(changes, doubted...) {
			if err := c.apply(tx); err != nil {
				return err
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
	s.doubted = s.doubted[len(doubted):]
	return nil
}

func (c change) apply(tx *bolt.Tx) error {
	if c.bucket == nil {
		return nil
	}
	bucket := tx.Bucket(c.bucket)
	bucket.FillPercent = 0.9 // Keys are appended in order.
	others := bucket.Sequence()
	if bucket.Get(c.key) != nil {
		others--
	}
	if c.value == nil {
		return errors.Join(bucket.Delete(c.key), bucket.SetSequence(others))
	}
	return errors.Join(bucket.Put(c.key, c.value), bucket.SetSequence(others+1))
}

// Backup writes a consistent copy of the file.
func (s *Store) Backup(w io.Writer) error {
	// A read transaction blocks commits that grow the file, so it must not wait for a slow reader.
	var copied bytes.Buffer
	err := s.db.View(func(tx *bolt.Tx) error {
		_, err := tx.WriteTo(&copied)
		return err
	})
	if err != nil {
		return fmt.Errorf("copy state file %s: %w", s.db.Path(), err)
	}
	_, err = copied.WriteTo(w)
	return err
}
