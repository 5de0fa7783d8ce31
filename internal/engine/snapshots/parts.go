package snapshots

import (
	"crypto/rand"
	"os"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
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

// fillAside has fill make a part, and gives that the snapshot's name. The snapshot's lock is held.
func (ss *Snapshots) fillAside(d *disk.Disk, rec *state.Snapshot, fill func(d *disk.Disk, path string) error) error {
	path, kind := d.PathOf(rec), ss.snapshotters.For(snapshotter.OfSnapshot(rec), d)
	part := path + "." + rand.Text()[:8] + partSuffix
	ss.parts.Store(part, struct{}{})
	defer ss.parts.Delete(part)
	defer func() { _ = kind.Delete(d, part) }() // DropParts tries again.
	if err := fill(d, part); err != nil {
		return err
	}
	// An earlier copy may still be there, of which an older state knows nothing.
	if err := kind.Delete(d, path); err != nil {
		return err
	}
	tree.Unlock(part) // The kernel moves no directory that a workload has made immutable.
	if err := os.Rename(part, path); err != nil {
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
