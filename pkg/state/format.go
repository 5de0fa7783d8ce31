package state

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"

	bolt "go.etcd.io/bbolt"

	"github.com/hostpath-csi/hostpath-csi/internal/durable"
)

// migrations[i] turns contents of format i+1 into the next format. Append only.
var migrations []func(*Contents) error

// Format returns the version of the state files that this release writes.
func Format() int { return 1 + len(migrations) }

// Volumes and snapshots are keyed by a serial number. Random keys would make each record of a grouped
// commit dirty a page of its own. A bucket's sequence is its count of records, which shows if some are lost.
var (
	headerBucket   = []byte("header")
	volumeBucket   = []byte("volumes")
	snapshotBucket = []byte("snapshots")
	headerKey      = serialKey(0)
)

func serialKey(n uint64) []byte { return binary.BigEndian.AppendUint64(nil, n) }

// migrate rewrites an older file in the current format, and keeps the old one for going back.
func migrate(path string, contents Contents) error {
	from := contents.Header.Format
	if err := os.Link(path, fmt.Sprintf("%s.format%d", path, from)); err != nil && !errors.Is(err, os.ErrExist) {
		return err
	}
	return Write(path, contents)
}

// Write replaces the file at path with one that holds contents, migrated to the current format.
// No Store may have it open.
func Write(path string, contents Contents) error {
	if contents.Header.Format != 0 {
		for _, step := range migrations[contents.Header.Format-1:] {
			if err := step(&contents); err != nil {
				return fmt.Errorf("migrate state file %s: %w", path, err)
			}
		}
	}
	contents.Header.Format = Format()
	return durable.Replace(path, func(temporary string) error {
		db, err := bolt.Open(temporary, 0o600, &bolt.Options{NoSync: true})
		if err != nil {
			return err
		}
		err = db.Update(func(tx *bolt.Tx) error {
			return errors.Join(
				writeBucket(tx, headerBucket, []*Header{&contents.Header}),
				writeBucket(tx, volumeBucket, contents.Volumes),
				writeBucket(tx, snapshotBucket, contents.Snapshots))
		})
		return errors.Join(err, db.Close())
	})
}

func writeBucket[R Record](tx *bolt.Tx, name []byte, records []*R) error {
	bucket, err := tx.CreateBucket(name)
	if err != nil {
		return err
	}
	for i, record := range records {
		value, err := Encode(record)
		if err != nil {
			return err
		}
		if err := bucket.Put(serialKey(uint64(i)), value); err != nil {
			return err
		}
	}
	return bucket.SetSequence(uint64(len(records)))
}
