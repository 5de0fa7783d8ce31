package storage

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"testing"

	bolt "go.etcd.io/bbolt"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

var bucket = []byte("commits")

// slots bounds the database's size: commit n overwrites commit n - slots.
const slots = 512

func key(commit uint64) []byte { return binary.BigEndian.AppendUint64(nil, commit%slots) }

func value(commit uint64) []byte {
	return bytes.Repeat(binary.BigEndian.AppendUint64(nil, commit), 300)
}

// writeWithoutPause commits until stop is called. acknowledged is the number of the last commit that has returned.
func writeWithoutPause(t *testing.T, dir string) (acknowledged *atomic.Uint64, stop func()) {
	t.Helper()
	db, err := bolt.Open(filepath.Join(dir, "db"), 0o600, nil)
	rig.Check(t, err)
	acknowledged = new(atomic.Uint64)
	var stopped atomic.Bool
	done := make(chan struct{})
	go func() {
		defer close(done)
		for !stopped.Load() {
			var commit uint64
			err := db.Update(func(tx *bolt.Tx) error {
				b, err := tx.CreateBucketIfNotExists(bucket)
				if err == nil {
					commit, err = b.NextSequence()
				}
				if err != nil {
					return err
				}
				return b.Put(key(commit), value(commit))
			})
			if err != nil {
				t.Errorf("the workload failed: %v", err)
				return
			}
			acknowledged.Store(commit)
		}
	}()
	return acknowledged, func() {
		stopped.Store(true)
		<-done
		rig.Check(t, db.Close())
	}
}

func checkDatabase(dir string, acknowledged uint64) error {
	db, err := bolt.Open(filepath.Join(dir, "db"), 0o600, &bolt.Options{ReadOnly: true, PreLoadFreelist: true})
	if err != nil {
		return err
	}
	defer func() { _ = db.Close() }()
	return db.View(func(tx *bolt.Tx) (err error) {
		for damage := range tx.Check() {
			err = damage
		}
		b := tx.Bucket(bucket)
		if err != nil || b == nil || b.Sequence() < acknowledged {
			return fmt.Errorf("commit %d is missing, or there is damage: %w", acknowledged, err)
		}
		for commit := b.Sequence(); commit > 0 && commit+slots > b.Sequence(); commit-- {
			if !bytes.Equal(b.Get(key(commit)), value(commit)) {
				return fmt.Errorf("commit %d of %d is wrong", commit, b.Sequence())
			}
		}
		return nil
	})
}

func TestSnapshotsOfABusyDatabaseHoldEveryAcknowledgedCommit(t *testing.T) {
	each(t, []kind{imageExt4.on("xfs"), imageXFS.on("xfs"), imageExt4, quotaOn("btrfs")}, func(t *testing.T, k kind) {
		k.spec.Bytes = max(k.spec.Bytes, 64*mib)
		v := k.create(t)
		acknowledged, stop := writeWithoutPause(t, v.Mount())
		defer stop()
		var before uint64
		for i := range 20 {
			sandbox.Await(t, "the database goes on", func() bool { return acknowledged.Load() > before })
			before = acknowledged.Load()
			spec := k.named("restore " + strconv.Itoa(i))
			spec.FromSnapshot = snapshot(t, v, spec.Name)
			restored := v.Driver.Create(spec)
			if err := checkDatabase(restored.Mount(), before); err != nil {
				t.Errorf("snapshot %d: %v", i, err)
			}
			restored.Unmount()
			rig.Check(t, restored.Delete())
			rig.Check(t, v.Driver.DeleteSnapshot(spec.FromSnapshot))
		}
		t.Logf("%d commits", acknowledged.Load())
	})
}

func TestCopyOfABusyVolumeThatCannotBeFrozenFailsUnlessFuzzy(t *testing.T) {
	each(t, []kind{directory, imageRaw, deviceRaw}, func(t *testing.T, k kind) {
		k.spec.Bytes = 64 * mib
		v := k.create(t)
		v.Mount()
		file := open(t, v)
		rig.Check(t, sandbox.Append(file, 48*mib))
		var stopped atomic.Bool
		done := make(chan struct{})
		go func() {
			defer close(done)
			for !stopped.Load() {
				if _, err := file.WriteAt([]byte("change"), 0); err != nil || file.Sync() != nil {
					return
				}
			}
		}()
		defer func() { stopped.Store(true); <-done }()
		var err error
		sandbox.Await(t, "a write falls into a copy", func() bool {
			var id string
			if id, err = v.Snapshot("strict", nil); err == nil {
				rig.Check(t, v.Driver.DeleteSnapshot(id))
			}
			return err != nil
		})
		rig.WantError(t, err, codes.FailedPrecondition, "changed", "consistency=fuzzy")
		wantNoSnapshot(t, v.Driver)
		_, err = v.Snapshot("fuzzy", rig.Params{"consistency": "fuzzy"})
		rig.Check(t, err)
	})
}
