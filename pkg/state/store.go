package state

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"sync"

	bolt "go.etcd.io/bbolt"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/support/group"
)

// Store is an open state file. Each change is durable when its method returns, and concurrent changes
// share a commit. Callers make one change at a time for a record.
type Store struct {
	db                 *bolt.DB
	commits            *group.Group[[]write]
	volumes, snapshots *table

	// A failed commit may still have reached the disk. The keys that it would have added are deleted by
	// the next commit, so that their names can be given out again.
	mu        sync.Mutex
	uncertain []write
	failure   error // of the last commit
}

// Open checks a state file read-only, lets vet refuse it, migrates it if it is older, and opens it.
func Open(path string, vet func(Header) error) (*Store, Contents, error) {
	return OpenIf(path, func(c Contents) error { return vet(c.Header) })
}

// OpenIf is Open with a vet that sees all the records, before the file is migrated.
func OpenIf(path string, vet func(Contents) error) (*Store, Contents, error) {
	l, err := load(path)
	if err == nil {
		err = vet(l.Contents)
	}
	if err == nil && l.Header.Format < Format() {
		if err := migrate(path, l.Contents); err != nil {
			return nil, Contents{}, fmt.Errorf("state file %s could not be rewritten in format %d (%w): make room for a copy of it, and start again", path, Format(), err)
		}
		l, err = load(path)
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
	s.commits = group.New(s.flush)
	return s, l.Contents, nil
}

// Close releases the file.
func (s *Store) Close() error { return s.db.Close() }

// PutHeader replaces the header.
func (s *Store) PutHeader(header Header) error { return s.Commit(Change{Header: &header}) }

// PutVolume adds or replaces a volume's record.
func (s *Store) PutVolume(v *Volume) error { return s.Commit(Change{Volume: v}) }

// DeleteVolume removes a volume's record, if there is one, and frees its name.
func (s *Store) DeleteVolume(id string) error { return s.Commit(Change{DeleteVolume: id}) }

// PutSnapshot adds or replaces a snapshot's record.
func (s *Store) PutSnapshot(r *Snapshot) error { return s.Commit(Change{Snapshot: r}) }

// DeleteSnapshot removes a snapshot's record, if there is one, and frees its name.
func (s *Store) DeleteSnapshot(id string) error { return s.Commit(Change{DeleteSnapshot: id}) }

// LastFailure returns the error of the latest commit, or nil if that succeeded.
func (s *Store) LastFailure() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.failure
}

// TryWriting makes a commit that changes nothing, and so brings LastFailure up to date.
func (s *Store) TryWriting() error { return s.commits.Do(nil) }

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
