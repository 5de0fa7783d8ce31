package state

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"io/fs"
	"os"
	"runtime/debug"
	"time"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

// Why a state file is refused. A missing or empty one gives fs.ErrNotExist.
var (
	ErrDamaged = errors.New("is damaged")
	ErrNewer   = errors.New("has a newer format")
	ErrLocked  = errors.New("is in use by another process")
)

// lockWait covers the moment for which a killed driver's lock outlives it.
const lockWait = time.Second

// loaded is a file's contents with the indexes that a Store needs.
type loaded struct {
	Contents
	volumes, snapshots *table
}

// Read checks a state file and returns what it holds, without changing it.
func Read(path string) (Contents, error) {
	l, err := load(path)
	return l.Contents, err
}

func load(path string) (loaded, error) {
	var l loaded
	// bolt.Open would turn an empty file into a new database.
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && info.Size() == 0 {
		return l, fmt.Errorf("state file %s is missing or empty: %w", path, fs.ErrNotExist)
	}
	if err == nil {
		err = l.read(path)
	}
	var pathErr *fs.PathError
	switch {
	case err == nil:
		return l, nil
	case errors.Is(err, bolterrors.ErrTimeout):
		return l, fmt.Errorf("state file %s %w: stop that driver, or give this one another --data-dir", path, ErrLocked)
	case errors.Is(err, ErrNewer):
		return l, fmt.Errorf("state file %s %w (%d, and this release reads up to %d): run the release that wrote it",
			path, ErrNewer, l.Header.Format, Format())
	case errors.As(err, &pathErr):
		return l, fmt.Errorf("state file %s cannot be read: %w", path, pathErr.Err)
	}
	return l, fmt.Errorf("state file %s %w (%w): the volumes are untouched; run \"hostpath-csi state restore\" or \"hostpath-csi state rebuild\"",
		path, ErrDamaged, err)
}

func (l *loaded) read(path string) (err error) {
	// bbolt trusts its pages: on bad ones it panics, or reads outside its mapping.
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("%v", r)
		}
	}()
	db, err := bolt.Open(path, 0, &bolt.Options{ReadOnly: true, Timeout: lockWait})
	if err != nil {
		return err
	}
	defer func() { _ = db.Close() }()
	if err := checkMetaPages(path, int64(db.Info().PageSize)); err != nil {
		return err
	}
	return db.View(func(tx *bolt.Tx) error {
		if err := l.readRecords(tx); err != nil {
			return err
		}
		// Last, because it runs in a goroutine where a fault could not be caught.
		var first error
		for err := range tx.Check() {
			if first == nil {
				first = err
			}
		}
		return first
	})
}

// checkMetaPages refuses a file that is cut short or has a bad meta page. bbolt would quietly use the
// other meta page, and so lose the last commit. A power cut cannot tear one: it lies within a sector.
func checkMetaPages(path string, pageSize int64) error {
	const pageHeader, pageCountAt, checksumAt = 16, 40, 56
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	for page := range int64(2) {
		var meta [checksumAt + 8]byte
		if _, err := file.ReadAt(meta[:], page*pageSize+pageHeader); err != nil {
			return err
		}
		sum := fnv.New64a()
		_, _ = sum.Write(meta[:checksumAt])
		if sum.Sum64() != binary.NativeEndian.Uint64(meta[checksumAt:]) {
			return fmt.Errorf("meta page %d fails its checksum", page)
		}
		if pages := binary.NativeEndian.Uint64(meta[pageCountAt:]); pages > uint64(info.Size()/pageSize) {
			return fmt.Errorf("it is cut off at %d bytes", info.Size())
		}
	}
	return nil
}

func (l *loaded) readRecords(tx *bolt.Tx) error {
	bucket := tx.Bucket(headerBucket)
	if bucket == nil {
		return errors.New("it has no header")
	}
	header, err := Decode[Header](bucket.Get(headerKey))
	if err != nil {
		return err
	}
	l.Header = *header
	if header.Format > Format() {
		return ErrNewer
	}
	if header.Format < 1 {
		return errors.New("it has no format version")
	}
	l.Volumes, l.volumes, err = readBucket(tx, volumeBucket, func(v *Volume) (string, string) { return v.ID, v.Name })
	if err != nil {
		return err
	}
	l.Snapshots, l.snapshots, err = readBucket(tx, snapshotBucket, func(s *Snapshot) (string, string) { return s.ID, s.Name })
	return err
}

func readBucket[R Record](tx *bolt.Tx, name []byte, identify func(*R) (id, name string)) ([]*R, *table, error) {
	bucket := tx.Bucket(name)
	if bucket == nil {
		return nil, nil, fmt.Errorf("it has no %s bucket", name)
	}
	var records []*R
	index := newTable(name)
	err := bucket.ForEach(func(key, value []byte) error {
		record, err := Decode[R](value)
		if err != nil {
			return err
		}
		records = append(records, record)
		id, name := identify(record)
		index.next = binary.BigEndian.Uint64(key)
		_, fresh, err := index.claim(id, name)
		if err == nil && !fresh {
			err = fmt.Errorf("it holds %s twice", id)
		}
		return err
	})
	return records, index, err
}
