package safety

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// killHelper kills the process that would thaw for a driver.
func killHelper(t *testing.T, d *rig.Driver) {
	t.Helper()
	files, _ := filepath.Glob("/proc/[0-9]*/status")
	for _, file := range files {
		status, _ := os.ReadFile(file)
		if strings.HasPrefix(string(status), "Name:\tthaw-helper\n") && strings.Contains(string(status), fmt.Sprintf("\nPPid:\t%d\n", d.PID())) {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(file)))
			rig.Check(t, syscall.Kill(pid, syscall.SIGKILL))
			sandbox.Await(t, "the helper has ended", func() bool { return !exists(file) })
			return
		}
	}
	t.Fatal("the driver has no helper")
}

// killWithHelper does what a kill of the driver's control group or container does.
func killWithHelper(t *testing.T, d *rig.Driver) {
	t.Helper()
	killHelper(t, d)
	d.Kill()
}

func wantWritesGoOn(t *testing.T, v rig.Volume) {
	t.Helper()
	rig.Check(t, soon(t, "a write to "+v.Name, func() error { return os.WriteFile(v.Target()+"/after", []byte("data"), 0o600) }))
}

func TestAGroupIsThawedWithoutItsDriver(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(*rig.Driver){
		"killed":                        (*rig.Driver).Kill,
		"killed with its process group": func(d *rig.Driver) { _ = syscall.Kill(-d.PID(), syscall.SIGKILL) },
		"stopped with its group":        func(d *rig.Driver) { _ = syscall.Kill(-d.PID(), syscall.SIGSTOP) },
		"stuck":                         func(*rig.Driver) {},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := newDriver(t)
			d.Wrapper = []string{"setsid"}
			d.Start()
			volumes := []rig.Volume{d.Create(ext4Image.named("data")), d.Create(ext4Image.named("log"))}
			for _, v := range volumes {
				put(t, v.Mount()+"/file", "data")
				t.Cleanup(func() { sandbox.Thaw(v.Target()) })
			}
			passed := d.Trace()
			d.Arm("freeze.frozen", "hold 1")
			go func() { _, _ = d.Group("both", volumes...) }()
			sandbox.Await(t, "both are frozen", func() bool { return strings.Count(strings.Join(passed(), " "), "freeze.frozen") == 2 })
			end(d)
			for _, v := range volumes {
				wantWritesGoOn(t, v)
			}
		})
	}
}

func TestACloneIsNotKeptIfItsFreezeHasEndedEarly(t *testing.T) {
	t.Parallel()
	d := newDriver(t, "--disk", "default="+sandbox.Disk(t, "xfs", rig.GiB)+"/data").Start()
	v, release := frozen(t, d, ext4Image.named("volume"))
	wantWritesGoOn(t, v)
	rig.WantError(t, release(), codes.FailedPrecondition, "may be frozen for")
}

func TestAHelperThatHasDiedIsReplaced(t *testing.T) {
	t.Parallel()
	d := newDriver(t).Start()
	v, release := frozen(t, d, ext4Image.named("volume"))
	killHelper(t, d)
	rig.Check(t, release())
	d.Arm("freeze.frozen", "kill")
	if _, err := v.Snapshot("second", nil); err == nil {
		t.Fatal("the driver was not killed")
	}
	wantWritesGoOn(t, v)
}

func TestTheThawCommandThawsAfterAKillOfAllProcesses(t *testing.T) {
	t.Parallel()
	d := newDriver(t).Start()
	v, _ := frozen(t, d, ext4Image.named("volume"))
	killWithHelper(t, d)
	d.Run("thaw")
	if sandbox.Thaw(v.Target()) {
		t.Error("the filesystem was left frozen")
	}
}

func TestAThawThatFailsIsAProblemUntilItSucceeds(t *testing.T) {
	t.Parallel()
	d := newDriver(t).Start()
	v, _ := frozen(t, d, ext4Image.named("volume"))
	killWithHelper(t, d)
	// A link to itself makes the freeze's marker unreadable.
	marker := filepath.Join(d.DataDir, "run/frozen", v.UUID())
	rig.Check(t, os.Rename(marker, d.Dir+"/marker"))
	rig.Check(t, os.Symlink(marker, marker))
	d.Start()
	wantProblems(t, v, "StillFrozen")
	rig.Check(t, os.Rename(d.Dir+"/marker", marker))
	wantProblems(t, v, "")
	wantWritesGoOn(t, v)
}
