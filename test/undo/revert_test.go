package undo

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestRevertPutsTheContentBackAndKeepsWhatItReplaces(t *testing.T) {
	each(t, allKinds(), func(t *testing.T, k kind) {
		d := k.start(t, roomy)
		v := store(t, d.Create(k.named("db")), "monday")
		monday := snapshot(t, v, "monday")
		_, err := v.Expand(2 * v.Bytes)
		rig.Check(t, err)
		v.Mount()
		rig.Check(t, put(v, "tuesday"))
		writeLate(t, v)
		_, err = v.Revert(monday)
		rig.WantError(t, err, codes.FailedPrecondition, "still mounted", "stop the workload")
		v.Unmount()

		tuesday, err := v.Revert(monday)
		rig.Check(t, err)
		wantText(t, v, "monday")
		if v.Size() != 2*v.Bytes || v.Problems() != "" {
			t.Errorf("it has %d bytes and the problems %q, want %d and none", v.Size(), v.Problems(), 2*v.Bytes)
		}
		v.Mount()
		wantNothingLate(t, v)
		rig.Check(t, put(v, "wednesday"))
		v.Unmount()
		if got := loadSnapshot(t, v, monday); got != "monday" {
			t.Errorf("a write to the volume has changed its snapshot to %q", got)
		}

		d.Reboot()
		wantText(t, v, "wednesday")
		_, err = v.Revert(tuesday)
		rig.Check(t, err)
		wantText(t, v, "tuesday")
		rig.Check(t, v.Delete())
		for _, id := range v.Snapshots() {
			rig.Check(t, d.DeleteSnapshot(id))
		}
		for _, dir := range []string{"volumes", "snapshots", "trash"} {
			sandbox.Await(t, dir+" is empty", func() bool { return len(d.Entries(dir)) == 0 })
		}
	})
}

// writeLate writes where a snapshot from before the expansion has nothing.
func writeLate(t *testing.T, v rig.Volume) {
	if !v.Block {
		rig.Write(t, v.Target()+"/late", "late")
		return
	}
	file, err := os.OpenFile(v.Target(), os.O_WRONLY, 0)
	rig.Check(t, err)
	_, err = file.WriteAt([]byte("late"), 2*v.Bytes-4096)
	rig.Check(t, errors.Join(err, file.Sync(), file.Close()))
}

// wantNothingLate also wants all of the expanded size, and no more where that is a limit.
func wantNothingLate(t *testing.T, v rig.Volume) {
	if v.Block {
		all, err := os.ReadFile(v.Target())
		if rig.Check(t, err); int64(len(all)) != 2*v.Bytes || bytes.Contains(all, []byte("late")) {
			t.Errorf("it has %d bytes, or still the later data", len(all))
		}
		return
	}
	if _, err := os.Lstat(v.Target() + "/late"); err == nil {
		t.Error("a later file is still there")
	}
	file, err := os.Create(v.Target() + "/fill")
	rig.Check(t, err)
	defer func() { rig.Check(t, errors.Join(file.Close(), os.Remove(file.Name()))) }()
	rig.Check(t, sandbox.Append(file, v.Bytes+mib))
	if v.Params["plugin"] == "quota" && !sandbox.Full(sandbox.Append(file, 2*v.Bytes)) {
		t.Error("its size is no longer a limit")
	}
}

func TestRevertRefusesWithTheFix(t *testing.T) {
	t.Parallel()
	lent := sandbox.Dir(t)
	rig.Check(t, errors.Join(os.Mkdir(lent+"/registered", 0o700), os.Mkdir(lent+"/static", 0o700)))
	d := directory.start(t, roomy, "--allow-path", lent, "--static", "fixed="+lent+"/static")
	v, other := store(t, d.Create(directory.named("db")), "mine"), store(t, d.Create(copied.named("other")), "theirs")
	snapshot(t, v, "own")
	snapshot(t, other, "of-other")
	rig.WantRefusal(t, d, "volume revert db of-other", 2, "another volume", "volume create --from")
	rig.WantRefusal(t, d, "volume revert db nothing", 3, `no snapshot "nothing"`)

	elsewhere := sandbox.Dir(t)
	sandbox.Run(t, "mount", "--bind", v.Path(), elsewhere)
	rig.WantRefusal(t, d, "volume revert db own", 4, elsewhere, "stop the workload")
	sandbox.Release(elsewhere)

	d.Run("volume", "create", "registered", "--param", "path="+lent+"/registered")
	for _, name := range []string{"registered", "fixed"} {
		d.Run("snapshot", "create", name, "of-"+name)
		rig.WantRefusal(t, d, "volume revert "+name+" of-"+name, 4)
	}
	wantText(t, v, "mine")
	if len(v.Snapshots()) != 1 {
		t.Errorf("refused reverts have left the snapshots %q", v.Snapshots())
	}
	if out := d.Run("volume", "revert", "db", "own"); !strings.Contains(out, "db-before-revert-") {
		t.Errorf("it does not name the snapshot of what was replaced: %s", out)
	}
}

func TestRevertBringsBackAVolumeWhoseDataIsGone(t *testing.T) {
	each(t, []kind{directory, shared}, func(t *testing.T, k kind) {
		d := k.start(t, roomy)
		v := store(t, d.Create(k.named("db")), "saved")
		saved := snapshot(t, v, "saved")
		rig.Check(t, os.RemoveAll(v.Path()))
		rig.WantError(t, v.Stage(), codes.FailedPrecondition, "gone")
		if replaced, err := v.Revert(saved); err != nil || replaced != "" || v.Problems() != "" {
			t.Fatalf("got %v, the snapshot %q and the problems %q", err, replaced, v.Problems())
		}
		wantText(t, v, "saved")
	})
}

func TestRevertWithoutRoomLeavesTheVolumeAsItWas(t *testing.T) {
	t.Parallel()
	d := directory.start(t, 256*mib, "--reserve", "20Mi")
	v := store(t, d.Create(directory.named("db")), "large")
	take(t, v.Path()+"/bulk", 80*mib)
	large := snapshot(t, v, "large")
	rig.Check(t, os.Remove(v.Path()+"/bulk"))
	store(t, v, "small")
	take(t, d.DataDir+"/../other", 80*mib)
	_, err := v.Revert(large)
	rig.WantError(t, err, codes.ResourceExhausted, "not reverted", "--discard-current")
	wantText(t, v, "small")
	wantEqual(t, "entries", d.Entries("volumes"), v.UUID())
	wantEqual(t, "snapshots", v.Snapshots(), large)
}

func TestAPluginsVolumeThatCannotTakeTheSnapshotGetsItsOldContentBack(t *testing.T) {
	t.Parallel()
	d := directory.start(t, roomy)
	d.Example("tmpfs")
	v := store(t, d.Create(rig.Spec{Name: "db", Bytes: 16 * mib, Params: rig.Params{"plugin": "tmpfs"}}), "old")
	id := snapshot(t, v, "old")
	store(t, v, "new")
	local, _, _ := strings.Cut(id, "@")
	take(t, filepath.Join(d.DataDir, "snapshots", local, "too-large"), 32*mib)
	_, err := v.Revert(id)
	rig.WantError(t, err, codes.ResourceExhausted, "not reverted")
	wantText(t, v, "new")
}

func TestAnOldCopyOfTheStateDoesNotRevertAgain(t *testing.T) {
	t.Parallel()
	d := executable.start(t, roomy)
	v := store(t, d.Create(executable.named("db")), "monday")
	monday := snapshot(t, v, "monday")
	finish := d.Hold("revert.overwrite.before", func() error {
		_, err := v.Revert(monday)
		return err
	})
	d.Run("state", "backup", d.Dir+"/backup")
	rig.Check(t, finish())
	store(t, v, "friday")
	for _, putBack := range waysToPutBack(t, d) {
		d.Stop()
		putBack()
		d.Start().AwaitReplay()
		wantText(t, v, "friday")
	}
}

func waysToPutBack(t *testing.T, d *rig.Driver) []func() {
	return []func(){
		func() { sandbox.Run(t, "cp", d.Dir+"/backup", d.DataDir+"/state.db") },
		func() { d.Run("state", "restore", d.Dir+"/backup") },
	}
}

// interruptRevert kills the driver when it has emptied a plugin's directory.
func interruptRevert(t *testing.T, v rig.Volume, snapshotID string) {
	t.Helper()
	v.Driver.Arm("revert.overwrite.cleared", "kill")
	_, err := v.Revert(snapshotID)
	rig.WantError(t, err, codes.Unavailable)
	v.Driver.Wait()
}

func TestAnOldCopyOfTheStateLearnsOfAnInterruptedRevert(t *testing.T) {
	t.Parallel()
	d := executable.start(t, roomy)
	v := store(t, d.Create(executable.named("db")), "monday")
	monday := snapshot(t, v, "monday")
	d.Run("state", "backup", d.Dir+"/backup")
	interruptRevert(t, v, monday)
	sandbox.Run(t, "cp", d.Dir+"/backup", d.DataDir+"/state.db")
	d.Start()
	wantText(t, v, "monday")
}

func TestAcceptedDataIsNotWrittenOverByAnInterruptedRevert(t *testing.T) {
	t.Parallel()
	d := executable.start(t, roomy)
	v := store(t, d.Create(executable.named("db")), "monday")
	interruptRevert(t, v, snapshot(t, v, "monday"))
	dir := d.Dir + "/store/db"
	rig.Check(t, errors.Join(os.Mkdir(dir+".new", 0o700), os.Remove(dir), os.Rename(dir+".new", dir)))
	rig.Write(t, dir+"/file", fmt.Sprintf("%-*s", textBytes, "from a backup"))
	d.Start().Run("volume", "accept", "db")
	wantText(t, v, "from a backup")
}

func TestAPluginsDirectoryWithAMountInsideIsNotReverted(t *testing.T) {
	t.Parallel()
	d := executable.start(t, roomy)
	v := store(t, d.Create(executable.named("db")), "monday")
	monday, inner := snapshot(t, v, "monday"), d.Dir+"/store/db/inner"
	store(t, v, "tuesday")
	rig.Check(t, errors.Join(os.Mkdir(inner, 0o700), unix.Mount("tmpfs", inner, "tmpfs", 0, "")))
	_, err := v.Revert(monday)
	rig.WantError(t, err, codes.FailedPrecondition, inner)
	wantText(t, v, "tuesday")
}
