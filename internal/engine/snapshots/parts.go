package snapshots

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/snapshotter"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/trash"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// A node that leaves a volume's homes and returns copies each snapshot for a second time, under the same ID. An older
// state, or an older line of the record log, would vouch for whatever lies under that ID. So a copy is made under
// another name, as a part, and is renamed when it is whole.

const partSuffix = ".part"

// clash says which stays if a copy is whole, and something lies under its name already.
type clash int

const (
	replaceOld clash = iota
	keepOld
)

// makeCopy has fill make a copy, and gives that the snapshot's name.
func (ss *Snapshots) makeCopy(d *disk.Disk, rec *state.Snapshot, fill Fill, onClash clash) error {
	path := d.PathOf(rec)
	if rec.Layered {
		return fill(rec, d, path) // A layer is always written as a part, and replaces the old.
	}
	part := path + "." + rand.Text()[:8] + partSuffix
	ss.parts.Store(part, struct{}{})
	defer ss.parts.Delete(part)
	defer func() {
		if !fspath.IsAbsent(part) {
			_ = ss.snapshotters.For(snapshotter.OfSnapshot(rec), d).Delete(d, part) // DropParts tries again.
			d.WakePurge()
		}
	}()
	if err := fill(rec, d, part); err != nil {
		return err
	}
	err := tree.Rename(part, path, unix.RENAME_NOREPLACE)
	if errors.Is(err, fs.ErrExist) {
		if onClash == keepOld {
			return nil
		}
		err = tree.Rename(part, path, unix.RENAME_EXCHANGE)
	}
	if err != nil {
		return err
	}
	return durable.Sync(d.SnapshotsDir())
}

// DropParts removes the unfinished copies of snapshots that a crash has left on a disk.
func (ss *Snapshots) DropParts(d *disk.Disk) {
	entries, _ := os.ReadDir(d.SnapshotsDir()) // What is not listed stays for the next round.
	for _, entry := range entries {
		if !strings.HasSuffix(entry.Name(), partSuffix) || !ident.IsUUID(ident.LeadingUUID(entry.Name())) {
			continue
		}
		part := d.SnapshotPath(entry.Name())
		if _, isBeingFilled := ss.parts.Load(part); isBeingFilled {
			continue
		}
		if err := trash.Move(part, d.TrashDir()); err != nil {
			ss.log.Warn("the unfinished copy of a snapshot could not be removed, which will be retried", "path", part, "error", err)
		}
		d.WakePurge()
	}
}
