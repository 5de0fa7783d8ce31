package driver

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// wantRefusal starts a driver that must end with one line that names the state file, and change nothing.
func wantRefusal(t *testing.T, d *rig.Driver, says string) {
	t.Helper()
	fingerprint := func() string {
		return sandbox.Run(t, "sh", "-c", `find "$1" -type d -print -o -exec cksum {} + | sort`, "sh", d.DataDir)
	}
	before, logged := fingerprint(), len(d.Log())
	if d.TryStart() {
		t.Fatal("the driver started")
	}
	said := strings.TrimSpace(d.Log()[logged:])
	if d.Wait() == 0 || strings.Contains(said, "\n") || !strings.Contains(said, d.DataDir+"/state.db") || !strings.Contains(said, says) {
		t.Errorf("it said %q, want one line with the file and %q", said, says)
	}
	if after := fingerprint(); after != before {
		t.Errorf("the data directory changed from\n%s\nto\n%s", before, after)
	}
}

func TestStateThatCannotBeTrustedStopsTheStart(t *testing.T) {
	page := os.Getpagesize()
	for name, c := range map[string]struct {
		damage func([]byte) []byte
		says   string
	}{
		"missing":       {func([]byte) []byte { return nil }, "state rebuild"},
		"empty":         {func(b []byte) []byte { return b[:0] }, "state rebuild"},
		"a few bytes":   {func(b []byte) []byte { return b[:100] }, "damaged"},
		"cut off":       {func(b []byte) []byte { return b[:3*page] }, "damaged"},
		"one meta page": {func(b []byte) []byte { clear(b[page : 2*page]); return b }, "damaged"},
		"zeroed pages":  {func(b []byte) []byte { clear(b[2*page:]); return b }, "damaged"},
		"garbage":       {func(b []byte) []byte { return bytes.Repeat([]byte("garbage!"), len(b)/8) }, "damaged"},
		"a flipped bit": {func(b []byte) []byte { return bytes.ReplaceAll(b, []byte("volume-7"), []byte("volume-G")) }, "checksum"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := rig.Start(t)
			for i := range 20 {
				rig.Write(t, d.Create(rig.Spec{Name: fmt.Sprint("volume-", i)}).Path()+"/f", "data")
			}
			d.Stop()
			path := d.DataDir + "/state.db"
			good, err := os.ReadFile(path)
			rig.Check(t, err)
			rig.Check(t, os.Remove(path))
			if bad := c.damage(good); bad != nil {
				rig.Check(t, os.WriteFile(path, bad, 0o600))
			}
			wantRefusal(t, d, c.says)
		})
	}
}

func TestAnotherNodesOrProcessesStateStopsTheStart(t *testing.T) {
	first := rig.Start(t)
	first.AwaitReplay()
	second := rig.New(t)
	second.DataDir = first.DataDir
	wantRefusal(t, second, "in use by another process")
	first.Create(rig.Spec{Name: "the first still serves"})

	first.Stop()
	second.NodeID = "n2"
	wantRefusal(t, second, `belongs to node "n1"`)

	other := rig.Start(t)
	other.Stop()
	first.Args = []string{"--disk", "extra=" + other.DataDir}
	wantRefusal(t, first, "does not belong")
}

func TestASecondDriverLeavesALiveSocketAlone(t *testing.T) {
	first, second := rig.Start(t), rig.New(t)
	out, err := first.Command("serve", "--data-dir", second.DataDir).CombinedOutput()
	if err == nil || !strings.Contains(string(out), "another process is listening") {
		t.Errorf("the second driver gave %v: %s", err, out)
	}
	if out, err := first.Command("volume", "list").CombinedOutput(); err != nil {
		t.Errorf("the first cannot be reached: %v: %s", err, out)
	}
}

func TestDataWithoutARecordIsReportedAndKept(t *testing.T) {
	d := rig.Start(t)
	d.Stop()
	stray := d.DataDir + "/volumes/11111111-2222-4333-8444-555555555555"
	rig.Check(t, os.Mkdir(stray, 0o700))
	rig.Write(t, stray+"/f", "data")
	d.Start()
	sandbox.Await(t, "the stray is reported", func() bool { return strings.Contains(d.Log(), stray) })
	rig.Check(t, rig.Volume{ID: "11111111-2222-4333-8444-555555555555@n1", Driver: d}.Delete())
	d.Stop()
	rig.WantFile(t, stray+"/f", "data")
}

func TestAnUnmountedDiskIsAnErrorAndNotAnEmptyDirectory(t *testing.T) {
	sandbox.NeedMounts(t)
	d := rig.New(t)
	disk := d.Dir + "/fast"
	d.Args = []string{"--disk", "fast=" + disk}
	d.Start()
	v := d.Create(rig.Spec{Name: "v", Params: rig.Params{"disk": "fast"}})
	rig.Write(t, v.Mount()+"/f", "data")
	v.Unmount()
	sandbox.Run(t, "mount", "-t", "tmpfs", "bare", disk) // Hides the disk, as if it had not been mounted.
	d.Restart()
	_, err := d.TryCreate(rig.Spec{Name: "w", Params: rig.Params{"disk": "fast"}})
	for _, err := range []error{err, v.Stage(), v.Delete()} {
		rig.WantError(t, err, codes.FailedPrecondition, `disk "fast" is not at`)
	}
	if entries, _ := os.ReadDir(disk); len(entries) > 0 || v.Problems() != "DiskAbsent" {
		t.Errorf("the bare directory holds %v, and health is %q", entries, v.Problems())
	}
	sandbox.Run(t, "umount", disk)
	rig.WantFile(t, v.Mount()+"/f", "data")
}

func TestAnOldStatePutBackByHandWipesNothingAndKeepsNewerLinesOfTheLog(t *testing.T) {
	d := rig.Start(t)
	path := d.DataDir + "/state.db"
	release := d.Hold("create.filled", func() error { _, err := d.TryCreate(rig.Spec{Name: "begun"}); return err })
	old, err := os.ReadFile(path)
	rig.Check(t, errors.Join(err, release()))
	rig.Check(t, d.Create(rig.Spec{Name: "deleted"}).Delete())
	begun, newer := d.Create(rig.Spec{Name: "begun"}), d.Create(rig.Spec{Name: "newer"})
	rig.Write(t, begun.Path()+"/f", "data")
	d.Stop()
	rig.Check(t, os.WriteFile(path, old, 0o600))
	sandbox.Run(t, "sh", "-c", `printf '\0\0\n%s volume 0000' "$1" >>"$2"`, "sh", begun.UUID(), d.DataDir+"/labels") // As after a power cut.

	d.Start()
	d.AwaitReplay()
	rig.WantFile(t, begun.Path()+"/f", "data")
	d.Stop()
	sandbox.Run(t, rig.Binary(), "state", "rebuild", "--data-dir", d.DataDir, "--node-id", d.NodeID)
	d.Start()
	if again := d.Create(newer.Spec); again.ID != newer.ID || len(d.List()) != 2 {
		t.Errorf("after a rebuild, newer is %s and the volumes are %q; want %s and two", again.ID, d.List(), newer.ID)
	}
}
