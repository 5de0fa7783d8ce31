//go:build e2e

package backup

import (
	"slices"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/restic"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// awaitNewBackups waits until a volume's schedule has made some backups that were not listed before.
func awaitNewBackups(t *testing.T, v rig.Volume, count int) {
	t.Helper()
	before, seen := scheduled(t, v), map[string]bool{}
	sandbox.Await(t, "the schedule has made backups", func() bool {
		for _, b := range scheduled(t, v) {
			if !slices.ContainsFunc(before, func(old listed) bool { return old.ID == b.ID }) {
				seen[b.ID] = true
			}
		}
		return len(seen) >= count
	})
}

func wantListed(t *testing.T, d *rig.Driver, want []listed) {
	t.Helper()
	got := list(t, d)
	for _, b := range want {
		if !slices.ContainsFunc(got, func(other listed) bool { return other.ID == b.ID }) {
			t.Errorf("%s has been pruned", b.ID)
		}
	}
}

func TestARehearsalNeitherPrunesNorReplacesProductionsBackups(t *testing.T) {
	production, r := start(t)
	v := production.Create(image("db", "backup-schedule", "2s=1")).Store("old")
	awaitNewBackups(t, v, 1)
	rig.Check(t, v.Modify(rig.Params{"backup-schedule": "none"}))
	backUp(t, production, v.ID) // It waits for the schedule's.

	spare := newNode(t, r, sandbox.Disk(t, "xfs", rig.GiB)).Start()
	spare.Run("backup", "restore", "--all")
	backUp(t, production, v.Store("new").ID)
	kept := list(t, production)
	production.Stop()
	rehearsed := rig.Volume{Spec: v.Spec, ID: v.ID, Driver: spare}
	rig.Check(t, rehearsed.Modify(rig.Params{"backup-schedule": "2s=1"}))
	awaitNewBackups(t, rehearsed, 3)
	wantListed(t, spare, kept[len(kept)-3:])
	spare.Stop()

	wipe(t, production.Start(), production.DataDir)
	production.Start().Run("backup", "restore", "--all")
	v.WantStored("new")
}

func TestADeleteInARehearsalHidesNothingFromProduction(t *testing.T) {
	production, r := start(t)
	v := production.Create(spec("db")).Store("data")
	b := backUp(t, production, v.ID)
	wipe(t, production, production.DataDir)
	for _, node := range []string{"laptop", production.NodeID} {
		spare, snapshots := newNode(t, r, sandbox.Dir(t)), savedIn(r)
		spare.NodeID = node
		spare.Start().Run("backup", "restore", b.ID, "--same-id")
		sandbox.Await(t, "the repository knows of the restore", func() bool { return savedIn(r) > snapshots })
		spare.Run("volume", "delete", "db")
		awaitNotedAsDeleted(t, rig.Volume{ID: v.ID, Driver: spare})
		spare.Stop()
	}
	production.Start().Run("backup", "restore", "--all")
	v.WantStored("data")
}

func TestADeleteInProductionEndsOnlyTheRestoresThatAreSwitchedOff(t *testing.T) {
	production, r := start(t)
	v := production.Create(spec("db")).Store("data")
	backUp(t, production, v.ID)
	spare, snapshots := newNode(t, r, sandbox.Dir(t)), savedIn(r)
	spare.Start().Run("backup", "restore", "--all")
	sandbox.Await(t, "the repository knows of the restore", func() bool { return savedIn(r) > snapshots })
	spare.Stop()
	rig.Check(t, v.Delete())
	awaitNotedAsDeleted(t, v)
	wipe(t, production, production.DataDir)
	wantLost(t, production.Start())

	// The restore was no rehearsal after all, and its machine is lost later.
	production.Stop()
	snapshots = savedIn(r)
	spare.Start()
	sandbox.Await(t, "the repository knows that it lives on", func() bool { return savedIn(r) > snapshots })
	wipe(t, spare, spare.DataDir)
	wantLost(t, spare.Start(), "db")
}

func TestARestoreOfAnOlderBackupDeletesNoneAndKeepsTheLastSchedule(t *testing.T) {
	d, _ := start(t)
	v := d.Create(image("db", "backup-schedule", "2s=1"))
	first := backUp(t, d, v.ID)
	rig.Check(t, v.Modify(rig.Params{"backup-schedule": "2s=100"}))
	awaitNewBackups(t, v, 3)
	rig.Check(t, v.Delete())
	awaitNotedAsDeleted(t, v)
	kept := list(t, d)

	d.Run("backup", "restore", first.ID, "--same-id")
	if out := d.Run("volume", "inspect", "db"); !strings.Contains(out, "2s=100") {
		t.Errorf("it has its old schedule:\n%s", out)
	}
	rig.Check(t, v.Modify(rig.Params{"backup-schedule": "2s=1"}))
	awaitNewBackups(t, v, 3)
	wantListed(t, d, kept)

	restoreAs(t, d, first, v.Spec, "drill")
	if out := d.Run("volume", "inspect", "drill"); strings.Contains(out, "backup-schedule") {
		t.Errorf("a drill has the schedule:\n%s", out)
	}
}

func TestGoingBackToAnOlderBackupOutlastsTheNextLoss(t *testing.T) {
	d, _ := start(t)
	v := d.Create(spec("db")).Store("good")
	good := backUp(t, d, v.ID)
	backUp(t, d, v.Store("corrupt").ID)
	rig.Check(t, v.Delete())
	awaitNotedAsDeleted(t, v)
	d.Run("backup", "restore", good.ID, "--same-id")
	sandbox.Await(t, "the repository knows that it is back", func() bool { return !list(t, d)[0].VolumeDeleted })
	wipe(t, d, d.DataDir)
	d.Start().Run("backup", "restore", "--all")
	v.WantStored("good")
}

// savedIn counts a repository's restic snapshots. A file that restic is still writing would be lost in a kill.
func savedIn(r *restic.Repository) int {
	return len(slices.DeleteFunc(r.Files("snapshots"), func(path string) bool { return strings.Contains(path, "-tmp-") }))
}
