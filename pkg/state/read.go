package state

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"runtime/debug"
	"time"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
	"golang.org/x/sync/errgroup"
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
	// bbolt panics at what it does not expect, and a bad sector under its mapping is a fault.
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
	if err := checkPages(path, db.Info().PageSize); err != nil {
		return err
	}
	return db.View(func(tx *bolt.Tx) error {
		if err := l.readRecords(tx); err != nil {
			return err
		}
		var first error
		for err := range tx.Check() {
			if first == nil {
				first = err
			}
		}
		return first
	})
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
	l.Volumes, l.volumes, err = readBucket(tx, volumeBucket, func(v *Volume) (string, string) { return v.ID, v.HeldName() })
	if err != nil {
		return err
	}
	l.Snapshots, l.snapshots, err = readBucket(tx, snapshotBucket, func(s *Snapshot) (string, string) { return s.ID, s.HeldName() })
	return err
}

func readBucket[R Record](tx *bolt.Tx, name []byte, identify func(*R) (id, name string)) ([]*R, *table, error) {
	bucket := tx.Bucket(name)
	if bucket == nil {
		return nil, nil, fmt.Errorf("it has no %s bucket", name)
	}
	var keys, values [][]byte
	cursor := bucket.Cursor()
	for key, value := cursor.First(); key != nil; key, value = cursor.Next() {
		keys, values = append(keys, key), append(values, value)
	}
	if uint64(len(keys)) != bucket.Sequence() {
		return nil, nil, fmt.Errorf("it has %d of its %d %s", len(keys), bucket.Sequence(), name)
	}
	records, err := decodeAll[R](values)
	if err != nil {
		return nil, nil, err
	}
	index := newTable(name, len(records))
	for i, record := range records {
		id, name := identify(record)
		index.next = binary.BigEndian.Uint64(keys[i])
		if _, fresh, err := index.assign(id, name); err != nil || !fresh {
			return nil, nil, fmt.Errorf("it holds the ID %s or the name %q twice", id, name)
		}
	}
	return records, index, nil
}

// decodeAll uses every core, since decoding is most of the time that a start takes.
func decodeAll[R Record](values [][]byte) ([]*R, error) {
	records := make([]*R, len(values))
	var workers errgroup.Group
	count := runtime.GOMAXPROCS(0)
	for worker := range count {
		workers.Go(func() (err error) {
			for i := worker * len(values) / count; i < (worker+1)*len(values)/count && err == nil; i++ {
				records[i], err = Decode[R](values[i])
			}
			return err
		})
	}
	return records, workers.Wait()
}
