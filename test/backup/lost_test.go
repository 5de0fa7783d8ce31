//go:build e2e

package backup

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/restic"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// wipe stops a driver, and empties a directory as a new disk would.
func wipe(t *testing.T, d *rig.Driver, dir string) {
	t.Helper()
	d.KillAndThaw()
	sandbox.Release(d.Dir)
	rig.Check(t, os.RemoveAll(dir))
	rig.Check(t, os.Mkdir(dir, 0o755))
}

// wantLost checks the names of the volumes that "backup restore --all" would bring back.
func wantLost(t *testing.T, d *rig.Driver, want ...string) {
	t.Helper()
	var got []string
	for _, v := range rig.JSON[[]struct{ Name string }](d, "backup", "restore", "--all", "--dry-run") {
		got = append(got, v.Name)
	}
	if !slices.Equal(got, want) {
		t.Fatalf("%s would restore %q, want %q", d.NodeID, got, want)
	}
}

func awaitNotedAsDeleted(t *testing.T, v rig.Volume) {
	t.Helper()
	sandbox.Await(t, "the repository knows of the delete", func() bool { return list(t, v.Driver, v.ID)[0].VolumeDeleted })
}

func TestOneCommandBringsBackWhatAWipedDiskHeld(t *testing.T) {
	eachPlace(t, func(t *testing.T, r *restic.Repository) {
		d := newNode(t, r.Prepare(), sandbox.Disk(t, "xfs", 4*rig.GiB)).Start()
		kept := []rig.Volume{d.Create(spec("directory", "mode", "0751")), d.Create(spec("executable", "plugin", "by-id", "colour", "red")), d.Create(image("image"))}
		for _, v := range kept {
			backUp(t, d, v.Store("older").ID)
		}
		_, err := kept[2].Expand(96 * mib)
		rig.Check(t, err)
		rig.Check(t, kept[2].Schedule("daily=3"))
		for _, v := range kept {
			backUp(t, d, v.Store("newest of "+v.Name).ID)
			v.Store("too late")
		}
		deleted := d.Create(spec("deleted")).Store("unwanted")
		ofDeleted := backUp(t, d, deleted.ID)
		rig.Check(t, deleted.Delete())
		awaitNotedAsDeleted(t, deleted)
		wantLost(t, d)

		wipe(t, d, d.DataDir)
		d.Start()
		wantLost(t, d, "directory", "executable", "image")
		d.Run("backup", "restore", "--all")
		d.Reboot()
		for _, v := range kept {
			if again := d.Create(v.Spec); again.ID != v.ID {
				t.Errorf("%s has the ID %s, and had %s", v.Name, again.ID, v.ID)
			}
			v.WantStored("newest of " + v.Name)
		}
		if out := d.Run("volume", "inspect", "image"); kept[2].Size() != 96*mib || !strings.Contains(out, "daily=3") {
			t.Errorf("its size or its schedule has not come back:\n%s", out)
		}
		if out := d.Run("backup", "restore", "--all"); !strings.Contains(out, "lost no volume") || len(d.List()) != 3 {
			t.Errorf("a second run says: %s", out)
		}
		rig.WantRefusal(t, d, "backup restore --same-id "+list(t, d, "image")[0].ID, conflict, "never overwrites")

		d.Run("backup", "restore", "--same-id", ofDeleted.ID)
		deleted.WantStored("unwanted")
		sandbox.Await(t, "the repository knows that it is back", func() bool { return !list(t, d, deleted.ID)[0].VolumeDeleted })
	})
}

func TestAVolumeWhoseRecordHasOutlivedItsDataComesBack(t *testing.T) {
	t.Parallel()
	second := sandbox.Dir(t)
	d := newNode(t, newRepository(t), sandbox.Dir(t), "--disk", "second="+second).Start()
	gone, onSecond := d.Create(spec("gone")).Store("one"), d.Create(spec("on-second", "disk", "second")).Store("two")
	backUp(t, d, gone.ID)
	backUp(t, d, onSecond.ID)
	rig.Check(t, os.RemoveAll(gone.Path()))
	wipe(t, d, second)
	d.Start()
	wantLost(t, d, "gone") // The other's disk may only have failed to mount.

	d.Stop()
	d.Args = d.Args[:len(d.Args)-2]
	d.Start()
	wantLost(t, d, "gone", "on-second")
	d.Run("backup", "restore", "--all")
	gone.WantStored("one")
	onSecond.WantStored("two")
}

func TestOneVolumeThatCannotComeBackStopsNoOther(t *testing.T) {
	d, _ := start(t)
	first, second := d.Create(spec("first")).Store("one"), d.Create(spec("second")).Store("two")
	backUp(t, d, first.ID)
	backUp(t, d, second.ID)
	wipe(t, d, d.DataDir)
	usurper := d.Start().Create(spec("first")).Store("new")
	rig.WantRefusal(t, d, "backup restore --all --dry-run", conflict, "another volume has its name", `Would restore volume "second"`, "1 of 2")
	rig.WantRefusal(t, d, "backup restore --all", conflict, "another volume has its name", `Restored volume "second"`, "1 of 2")
	usurper.WantStored("new")
	rig.Check(t, usurper.Delete())
	d.Run("backup", "restore", "--all")
	first.WantStored("one")
	second.WantStored("two")
}

func TestAVolumeThatAnotherNodeHasIsNotRestored(t *testing.T) {
	t.Parallel()
	fleet := rig.StartFleet(t, 2, rig.OnXFS, newRepository(t).Flags()...)
	n1, n2 := fleet.Nodes[0], fleet.Nodes[1]
	moved, copied, only := n1.CreateOn(spec("moved"), "n1"), n1.CreateOn(image("copied", "standbys", "1"), "n1", "n2"), n1.CreateOn(spec("only"), "n1")
	for _, v := range []rig.Volume{moved, copied, only} {
		backUp(t, n2.Driver, v.Store("backed up").ID) // The call is passed on to the volume's node.
		v.Store("later")
	}
	_, err := moved.ChangeHomes(adminpb.ChangeHomesRequest_MOVE, "n2")
	rig.Check(t, err)
	_, err = copied.ChangeHomes(adminpb.ChangeHomesRequest_SYNC, "")
	rig.Check(t, err)

	wipe(t, n1.Driver, n1.DataDir)
	fleet.Start()
	wantLost(t, n2.Driver)
	rig.WantRefusal(t, n2.Driver, "backup restore --all --dry-run --node n1", conflict, `Would not restore volume "copied"`, "volume promote", `Would restore volume "only"`)
	rig.WantRefusal(t, n2.Driver, "backup restore --all --node n1", conflict, "volume promote", `Restored volume "only"`, "1 of 2")
	only.WantStored("backed up")
	moved.On(n2).WantStored("later")
	n2.Run("volume", "promote", copied.ID, "n2")
	copied.On(n2).WantStored("later")

	// The repository has heard where the moved volume lives, although that node has made no backup of it.
	wipe(t, n2.Driver, n2.DataDir)
	fleet.Start()
	n2.Run("backup", "restore", "--same-id", list(t, n2.Driver, "moved")[0].ID)
	moved.On(n2).WantStored("backed up")
	if _, err := moved.Expand(128 * mib); err != nil {
		t.Errorf("the node in its ID does not find it: %v", err)
	}
}

func TestANewClusterTakesABackupForASnapshot(t *testing.T) {
	old, r := start(t)
	b := backUp(t, old, old.Create(image("db")).Store("data").ID)
	old.Stop()
	fleet := rig.NewFleet(t)
	fleet.Add(rig.OnPlain, r.Flags()...).NodeID = "new1"
	fleet.Add(rig.OnPlain, r.Flags()...).NodeID = "new2"
	asked, other := fleet.Start().Nodes[0], fleet.Nodes[1]

	found, err := asked.Controller.ListSnapshots(asked.Context(), &csi.ListSnapshotsRequest{SnapshotId: b.ID})
	if rig.Check(t, err); len(found.GetEntries()) != 1 || !found.GetEntries()[0].GetSnapshot().GetReadyToUse() {
		t.Fatalf("got %v", found)
	}
	asked.CreateOn(from(b, spec("by-csi")), "new2").On(other).WantStored("data")
	rig.Volume{ID: rig.JSON[listed](asked.Driver, "volume", "create", "by-hand", "--from", b.ID, "--node", "new1").ID, Driver: asked.Driver}.WantStored("data")
	rig.Check(t, asked.DeleteSnapshot(b.ID))
	if got := list(t, other.Driver); len(got) != 1 {
		t.Fatalf("the delete of an orchestrator's snapshot has left the backups %v", got)
	}
	wantLost(t, asked.Driver)

	asked.Run("backup", "delete", b.ID)
	_, err = asked.TryCreateOn(from(b, spec("too-late")), "new2")
	rig.WantError(t, err, codes.NotFound, b.ID)
	rig.WantRefusal(t, asked.Driver, "backup restore "+b.ID, notFound, b.ID)
	rig.WantRefusal(t, asked.Driver, "backup restore latest", invalid, "backup list")
	if left, _ := filepath.Glob(filepath.Join(other.DataDir, "volumes", "*")); len(left) != 1 {
		t.Errorf("it has %q", left)
	}
}

// Until the next prune, restic can still restore a removed backup from its cache and the repository's packs.
func TestABackupThatAnotherNodeHasRemovedIsNotFound(t *testing.T) {
	d, r := start(t)
	b := backUp(t, d, d.Create(spec("db")).Store("data").ID)
	none := filepath.Join(filepath.Dir(r.Dir), "no-snapshots")
	rig.Check(t, os.Mkdir(none, 0o700))
	swapSnapshots := func() {
		rig.Check(t, unix.Renameat2(unix.AT_FDCWD, none, unix.AT_FDCWD, filepath.Join(r.Dir, "snapshots"), unix.RENAME_EXCHANGE))
	}
	// The node has seen the backup just before each question, which is the first after the removal.
	afterItsRemoval := func(ask func()) {
		t.Helper()
		if got := list(t, d); len(got) != 1 {
			t.Fatalf("got %v", got)
		}
		swapSnapshots()
		defer swapSnapshots()
		ask()
	}

	afterItsRemoval(func() {
		_, err := d.TryCreate(from(b, spec("by-csi")))
		rig.WantError(t, err, codes.NotFound, b.ID)
	})
	afterItsRemoval(func() {
		found, err := d.Controller.ListSnapshots(d.Context(), &csi.ListSnapshotsRequest{SnapshotId: b.ID})
		if rig.Check(t, err); len(found.GetEntries()) != 0 {
			t.Errorf("got %v", found)
		}
	})
	for _, command := range []string{"backup restore --as again", "backup restore --same-id", "backup restore", "volume create by-hand --from", "backup delete"} {
		afterItsRemoval(func() { rig.WantRefusal(t, d, command+" "+b.ID, notFound, b.ID) })
	}
	wantOnly(t, d, 1)
}
