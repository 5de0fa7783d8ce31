package state

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	bolt "go.etcd.io/bbolt"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// migrations[i] turns the records of format i+1 into the next format, and leaves later ones alone. Append only.
var migrations = []func(*Contents) error{toFormat2, toFormat3}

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

// toFormat2 gives each record its Meta, and says in fields what format 1 left to be inferred.
func toFormat2(c *Contents) error {
	meta := Meta{Format: 2, BornOn: ident.NodeKey(c.Header.NodeID), Revision: 1}
	for _, v := range slices.Concat(c.Volumes, c.Header.Leftovers) {
		if v.Format != 0 {
			continue
		}
		// Format 1 knew a registered directory only by what stands in for its plugin's name.
		v.Meta, v.Borrowed = meta, v.Plugin == "path"
		if v.Growing != nil {
			v.Intent = Intent{Kind: Expand, Size: *v.Growing}
		}
	}
	for _, s := range c.Snapshots {
		if s.Format != 0 {
			continue
		}
		if s.Meta = meta; s.Name == "" {
			s.Maker = Driver
		}
	}
	return nil
}

// toFormat3 drops the second copy of an Expand intent, and gives snapshots their holds. Format 3 adds fields that an
// earlier release would drop, or act against: it would list a deleted snapshot, and forget an owner. The moments of
// format 2 have no records, and get them from their disks; see Snapshots.ReconcileMoments in internal/engine.
func toFormat3(c *Contents) error {
	for _, v := range slices.Concat(c.Volumes, c.Header.Leftovers) {
		v.Format, v.Growing = max(v.Format, 3), nil
	}
	for _, s := range c.Snapshots {
		s.Format = max(s.Format, 3)
		if s.Phase == Ready && len(s.Holds) == 0 {
			s.Holds = s.Maker.FirstHolds()
		}
		if s.Native { // Format 1 reserved room for a subvolume, which shares all of its blocks.
			s.Native, s.Reserved = false, 0
		}
	}
	return nil
}

// Upgrade brings each record to the current format, whatever the header says. Records that were read from a disk's
// record log, or written by a program of an earlier release, can be of any format up to this one.
func (c *Contents) Upgrade() error {
	for _, step := range migrations {
		if err := step(c); err != nil {
			return err
		}
	}
	return nil
}

// migrate rewrites an older file in the current format, and keeps the old one for going back. The old file stays in
// place until one rename replaces it, so a kill at any step leaves a whole file of the one format or the other.
func migrate(path string, contents Contents) error {
	// A copy from an earlier upgrade is outdated, since the older release has run again.
	kept := fmt.Sprintf("%s.format%d", path, contents.Header.Format)
	if err := os.Remove(kept); err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	fault.Point("migrate.keep.before")
	if err := os.Link(path, kept); err != nil {
		return err
	}
	if err := durable.Sync(filepath.Dir(path)); err != nil {
		return err
	}
	fault.Point("migrate.keep.after")
	defer fault.Point("migrate.write.after")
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
