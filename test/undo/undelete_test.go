package undo

import (
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/pkg/state"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestADeletedVolumeComesBackWithItsIDAndData(t *testing.T) {
	each(t, allKinds(), func(t *testing.T, k kind) {
		d := k.start(t, roomy, "--keep-deleted", "1h")
		v := store(t, d.Create(k.named("db")), "precious")
		v.Mount()
		rig.WantError(t, v.Delete(), codes.FailedPrecondition, "still mounted")
		v.Unmount()
		rig.Check(t, v.Delete())
		rig.Check(t, v.Delete())
		d.Reboot()
		wantEqual(t, "volumes", d.List())
		wantEqual(t, "deleted volumes", d.Deleted(), "db")
		_, snapshotErr := v.Snapshot("s", nil)
		_, expandErr := v.Expand(2 * v.Bytes)
		for _, err := range []error{v.Stage(), snapshotErr, expandErr, v.Schedule("none")} {
			rig.WantError(t, err, codes.NotFound, "volume undelete")
		}

		rig.Check(t, v.Undelete(""))
		rig.Check(t, v.Undelete(""))
		wantEqual(t, "volumes", d.List(), v.ID)
		wantText(t, v, "precious")
		rig.WantError(t, v.Purge(), codes.FailedPrecondition, "not deleted")
		if again := d.Create(v.Spec); again.ID != v.ID {
			t.Errorf("its name now means %s", again.ID)
		}

		rig.Check(t, v.Delete())
		rig.Check(t, v.Purge())
		rig.WantError(t, v.Undelete(""), codes.NotFound)
		for _, dir := range []string{"volumes", "trash"} {
			sandbox.Await(t, dir+" is empty", func() bool { return len(d.Entries(dir)) == 0 })
		}
	})
}

func TestTheCommandsForDeletedVolumes(t *testing.T) {
	t.Parallel()
	d := directory.start(t, roomy, "--keep-deleted", "1h")
	first := store(t, d.Create(directory.named("db")), "first")
	if out := d.Run("volume", "delete", "db"); !strings.Contains(out, "can be undeleted until") {
		t.Errorf("the delete says: %s", out)
	}
	rig.WantRefusal(t, d, "volume inspect db", 3, "volume undelete")
	second := store(t, d.Create(directory.named("db")), "second")
	rig.WantRefusal(t, d, "volume undelete db", 4, "--as")
	rig.WantError(t, first.Undelete(""), codes.AlreadyExists, "--as")
	d.Run("volume", "delete", "db")
	rig.WantRefusal(t, d, "volume purge db", 4, first.ID, second.ID)

	var listed []struct {
		Deleted   time.Time
		KeptUntil time.Time `json:"kept_until"`
	}
	rig.Check(t, json.Unmarshal([]byte(d.Run("volume", "list", "--deleted", "--json")), &listed))
	if len(listed) != 2 || listed[0].KeptUntil.Sub(listed[0].Deleted) != time.Hour {
		t.Errorf("the list is %v", listed)
	}
	d.Run("volume", "undelete", first.ID, "--as", "db-old")
	d.Run("volume", "undelete", "db")
	d.Restart()
	wantText(t, first, "first")
	wantText(t, second, "second")
	rig.WantRefusal(t, d, "volume purge db", 3, "no deleted volume")
	d.Run("volume", "delete", "db-old")
	d.Run("volume", "purge", "db-old")
	wantEqual(t, "entries", d.Entries("volumes"), second.UUID())
}

// byNameDevice is rig.DevicePlugin, but finds a volume by its name.
var byNameDevice = strings.Replace(rig.DevicePlugin, "$DHV_VOLUMES_DIR/$DHV_VOLUME_ID", "$DHV_VOLUMES_DIR/$DHV_VOLUME_NAME", 1)

func TestAPluginThatGoesByNameCannotGiveADeletedVolumesStorageAway(t *testing.T) {
	each(t, []kind{executable, device}, func(t *testing.T, k kind) {
		d := k.start(t, roomy, "--keep-deleted", "1h")
		d.Plugin("device", byNameDevice)
		v := store(t, d.Create(k.named("db")), "precious")
		rig.Check(t, v.Delete())
		for range 2 {
			_, err := d.TryCreate(v.Spec)
			rig.WantError(t, err, codes.AlreadyExists, "deleted volume", "volume purge")
			d.Reboot()
		}

		// The plugin goes on knowing it by its first name.
		rig.Check(t, v.Undelete("renamed"))
		d.Reboot()
		_, err := d.TryCreate(v.Spec)
		rig.WantError(t, err, codes.AlreadyExists, "renamed")
		wantText(t, v, "precious")

		rig.Check(t, v.Delete())
		rig.Check(t, v.Purge())
		fresh := d.Create(v.Spec)
		if entries, err := os.ReadDir(fresh.Mount()); err != nil || len(entries) > 0 {
			t.Errorf("the new volume holds %v (%v)", entries, err)
		}
	})
}

func TestADeletedVolumeIsPurgedWhenItsTimeIsUpAndNoSooner(t *testing.T) {
	t.Parallel()
	d := executable.start(t, roomy, "--keep-deleted", "1h")
	long := store(t, d.Create(executable.named("long")), "precious")
	rig.Check(t, long.Delete())
	// The time that was promised holds, whatever the flag says later.
	d.Args = []string{"--keep-deleted", "1s"}
	d.Restart()
	short := d.Create(executable.named("short"))
	began := time.Now()
	rig.Check(t, short.Delete())
	sandbox.Await(t, "it is purged", func() bool { return len(d.Deleted()) == 1 })
	if took := time.Since(began); took < time.Second {
		t.Errorf("it was purged after %s", took)
	}
	wantEqual(t, "deletes", slices.DeleteFunc(d.Calls(), func(call string) bool { return !strings.HasPrefix(call, "delete") }), "delete short "+d.Dir+"/store/short")
	rig.Check(t, long.Undelete(""))
	wantText(t, long, "precious")
}

func TestARecoveryKeepsDeletedVolumesAndPurgesNoUndeletedOne(t *testing.T) {
	t.Parallel()
	d := directory.start(t, roomy, "--keep-deleted", "1h")
	old := store(t, d.Create(directory.named("db")), "old")
	rig.Check(t, old.Delete())
	current := store(t, d.Create(directory.named("db")), "current")
	d.Stop()
	rig.Check(t, os.Remove(d.DataDir+"/state.db"))
	d.Run("state", "rebuild")
	d.Start()
	wantEqual(t, "volumes", d.List(), current.ID)
	wantEqual(t, "deleted volumes", d.Deleted(), "db")

	d.Run("state", "backup", d.Dir+"/backup")
	rig.Check(t, old.Undelete("db-old"))
	for _, putBack := range waysToPutBack(t, d) {
		d.Stop()
		putBack()
		d.Start()
		wantEqual(t, "deleted volumes", d.Deleted())
		wantText(t, old, "old")
	}

	// Without the record log nothing tells that it was undeleted, so not even a lack of room may take it.
	d.Stop()
	rig.Check(t, os.Truncate(d.DataDir+"/labels", 0))
	d.Run("state", "restore", d.Dir+"/backup")
	d.Start()
	if out := d.Run("volume", "list", "--deleted"); !strings.Contains(out, "Unconfirmed") {
		t.Errorf("it is not held back:\n%s", out)
	}
}

func TestARegisteredDirectoryIsForgottenAtOnce(t *testing.T) {
	t.Parallel()
	lent := sandbox.Dir(t)
	d := rig.Start(t, "--keep-deleted", "1h", "--allow-path", lent)
	spec := rig.Spec{Name: "lent", Params: rig.Params{"path": lent}}
	rig.Check(t, d.Create(spec).Delete())
	wantEqual(t, "deleted volumes", d.Deleted())
	d.Create(spec)
}

// A commit can fail after it has reached the disk.
func TestAFailedCommitNeitherHidesAVolumeInUseNorGivesItsNameTwice(t *testing.T) {
	t.Parallel()
	d := directory.start(t, roomy, "--keep-deleted", "1h")
	v := store(t, d.Create(directory.named("db")), "first")
	d.Arm("delete.keep.after", "error")
	rig.WantError(t, v.Delete(), codes.Internal)
	store(t, v, "written since")
	d.Restart()
	wantText(t, v, "written since")

	rig.Check(t, v.Delete())
	d.Arm("undelete.record.after", "error")
	rig.WantError(t, v.Undelete(""), codes.Internal)
	if other, err := d.TryCreate(v.Spec); err == nil {
		t.Errorf("%s has got the name that the state file gives to %s", other.ID, v.ID)
	}
	d.Restart()
	wantText(t, v, "written since")
}

func TestAnOldStateIsNotActedOnIfItsDiskWasAbsentAtTheStart(t *testing.T) {
	t.Parallel()
	second := sandbox.Dir(t) + "/second"
	d := directory.start(t, roomy, "--keep-deleted", "1h", "--disk", "second="+second)
	v := store(t, d.Create(directory.named("db", "disk", "second")), "precious")
	rig.Check(t, v.Delete())
	d.Run("state", "backup", d.Dir+"/backup")
	rig.Check(t, v.Undelete(""))
	d.Stop()
	old, err := state.Read(d.Dir + "/backup")
	rig.Check(t, err)
	old.Volumes[0].Deleted, old.Volumes[0].KeepUntil = 1, 2
	rig.Check(t, state.Write(d.DataDir+"/state.db", old))
	rig.Check(t, os.Rename(second, second+".away"))

	d.Args[1] = "1s"
	d.Start().AwaitReplay()
	rig.WantError(t, v.Undelete(""), codes.FailedPrecondition, "second")
	rig.Check(t, os.Rename(second+".away", second))
	// Its time would have been up long before this one's.
	rig.Check(t, d.Create(directory.named("later", "disk", "second")).Delete())
	sandbox.Await(t, "the later one is purged", func() bool { return !slices.Contains(d.Deleted(), "later") })
	d.Restart()
	wantText(t, v, "precious")
}

func TestAResumedCreateDoesNotTakeADeletedNamesakesDevice(t *testing.T) {
	t.Parallel()
	d := device.start(t, roomy, "--keep-deleted", "1h")
	d.Plugin("device", byNameDevice)
	v := store(t, d.Create(device.named("db")), "precious")
	rig.Check(t, v.Delete())
	d.Arm("create.intent.after", "kill")
	_, err := d.TryCreate(v.Spec)
	rig.WantError(t, err, codes.Unavailable)
	d.Wait()
	// The old volume's replay is held, so the create would get there first.
	trace := d.Trace()
	d.Arm("replay.plugin.before", "hold")
	d.Start()
	sandbox.Await(t, "the replay is held", func() bool { return slices.Contains(trace(), "replay.plugin.before") })
	d.Create(device.named("another")) // That takes as long as the resumed one would.
	d.Disarm("replay.plugin.before")
	d.AwaitReplay()
	rig.Check(t, v.Undelete(""))
	wantText(t, v, "precious")
}

func TestAFailedPurgeLeavesTheScheduledSnapshots(t *testing.T) {
	t.Parallel()
	d := directory.start(t, roomy, "--keep-deleted", "1h")
	v := d.Create(directory.named("db", "snapshot-schedule", "monthly=5"))
	awaitTaken(t, v, 1, 2)
	rig.Check(t, v.Schedule("none"))
	rig.Check(t, v.Delete())
	kept := v.Snapshots()
	d.Arm("delete.intent.after", "error")
	rig.WantError(t, v.Purge(), codes.Internal)
	rig.Check(t, v.Undelete(""))
	d.Restart()
	d.AwaitReplay()
	wantEqual(t, "snapshots", v.Snapshots(), kept...)
}
