// Package examples_test tests the example plugins, through the real driver and by themselves.
package examples_test

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestMain(m *testing.M) { rig.MainWithoutRace(m) }

func needs(t *testing.T, plugin string) {
	t.Helper()
	sandbox.NeedMounts(t)
	if plugin == "loopfs" {
		sandbox.NeedRoot(t)
		sandbox.NeedTools(t, "mkfs.xfs", "mkfs.ext4")
	}
}

func start(t *testing.T, plugin string) *rig.Driver {
	t.Helper()
	needs(t, plugin)
	d := rig.New(t)
	d.Example(plugin)
	return d.Start()
}

func eachExample(t *testing.T, test func(t *testing.T, d *rig.Driver, spec rig.Spec)) {
	for plugin, size := range map[string]int64{"tmpfs": 8 * rig.MiB, "loopfs": 300 * rig.MiB} {
		t.Run(plugin, func(t *testing.T) {
			test(t, start(t, plugin), rig.Spec{Name: "v", Bytes: size, Params: rig.Params{"plugin": plugin}})
		})
	}
}

func wantNothingLeft(t *testing.T, d *rig.Driver) {
	t.Helper()
	if entries, mounts := d.Entries("volumes"), sandbox.Mounts(filepath.Join(d.DataDir, "volumes")); len(entries)+len(mounts) > 0 {
		t.Errorf("left over: %q, mounts %q", entries, mounts)
	}
	sandbox.Await(t, "the loop devices are gone", func() bool { return len(sandbox.Loops(d.Dir)) == 0 })
}

func TestTheSizeIsRealAndGrowsUnderAnOpenFile(t *testing.T) {
	eachExample(t, func(t *testing.T, d *rig.Driver, spec rig.Spec) {
		v := d.Create(spec)
		file, err := os.Create(v.Mount() + "/big")
		rig.Check(t, err)
		if err := unix.Fallocate(int(file.Fd()), 0, 0, spec.Bytes+rig.MiB); !errors.Is(err, unix.ENOSPC) {
			t.Errorf("past the size: got %v", err)
		}
		_, err = v.Expand(2 * spec.Bytes)
		rig.Check(t, err)
		rig.Check(t, v.NodeExpand(2*spec.Bytes))
		rig.Check(t, errors.Join(unix.Fallocate(int(file.Fd()), 0, 0, spec.Bytes+rig.MiB), file.Close()))
		v.Unmount()
		rig.Check(t, v.Delete())
		wantNothingLeft(t, d)
	})
}

func TestARestartKeepsTheDataAndTheWorkloadsMode(t *testing.T) {
	eachExample(t, func(t *testing.T, d *rig.Driver, spec rig.Spec) {
		spec.Params["mode"], spec.Params["uid"], spec.Params["gid"] = "1777", "-1", "-1"
		v := d.Create(spec)
		rig.Write(t, v.Mount()+"/f", "kept")
		asked := sandbox.Run(t, "stat", "-c%a", v.Target())
		rig.Check(t, os.Chmod(v.Target(), 0o751))
		v.Unmount()
		d.Restart()
		d.AwaitReplay()
		_, err := v.Expand(2 * spec.Bytes)
		rig.Check(t, err)
		rig.WantFile(t, v.Mount()+"/f", "kept")
		if kept := sandbox.Run(t, "stat", "-c%a", v.Target()); asked != "1777" || kept != "751" {
			t.Errorf("the mode was %s, and then %s", asked, kept)
		}
	})
}

func TestSnapshotsRestore(t *testing.T) {
	eachExample(t, func(t *testing.T, d *rig.Driver, spec rig.Spec) {
		v := d.Create(spec)
		rig.Write(t, v.Mount()+"/f", "before")
		snapshot, err := v.Snapshot("s", nil)
		rig.Check(t, err)
		rig.Write(t, v.Target()+"/f", "after")
		spec.Name, spec.FromSnapshot = "restored", snapshot
		rig.WantFile(t, d.Create(spec).Mount()+"/f", "before")
	})
}

func TestBadParametersAreNamedAndLeaveNothing(t *testing.T) {
	eachExample(t, func(t *testing.T, d *rig.Driver, spec rig.Spec) {
		for _, c := range [][3]string{
			{"colour", "red", "unknown parameter 'colour'"}, {"mode", "0700,size=0", "mode must be octal"},
			{"mode", "511", "what 0777 becomes without quotes"}, {"mode", "493", "in quotes"},
			{"uid", "$(id)", "must be numbers"}, {"gid", `0","gid":"0`, "must be numbers"}, {`a"b`, "1", "JSON object"},
		} {
			spec.Params = rig.Params{"plugin": spec.Params["plugin"], c[0]: c[1]}
			if _, err := d.TryCreate(spec); err == nil || !strings.Contains(err.Error(), c[2]) {
				t.Errorf("%s=%s: got %v", c[0], c[1], err)
			}
		}
		wantNothingLeft(t, d)
	})
}

func TestTmpfsComesBackEmptyAfterAReboot(t *testing.T) {
	d := start(t, "tmpfs")
	v := d.Create(rig.Spec{Name: "v", Params: rig.Params{"plugin": "tmpfs"}})
	rig.Write(t, v.Mount()+"/f", "lost")
	d.Reboot()
	if got := sandbox.Run(t, "stat", "-fc%T", v.Mount()) + sandbox.Run(t, "ls", "-A", v.Target()); got != "tmpfs" {
		t.Errorf("got %q", got)
	}
}

// A stage is no sign that the plugin's own mount is still in place.
func TestAStagedVolumeIsReplayedIfThePluginsMountHasGone(t *testing.T) {
	eachExample(t, func(t *testing.T, d *rig.Driver, spec rig.Spec) {
		spec.Params["volatile"] = "true" // No birth time then tells the bare directory from the volume.
		v := d.Create(spec)
		want := sandbox.Run(t, "stat", "-fc%T %b", v.Mount())
		rig.Check(t, v.Unpublish(v.Target()))
		d.Kill()
		sandbox.Release(filepath.Join(d.DataDir, "volumes"))
		d.Start()
		if got := sandbox.Run(t, "stat", "-fc%T %b", v.Mount()); got != want {
			t.Errorf("the workload got the filesystem %q, want %q", got, want)
		}
	})
}

func TestPluginCheckReportsForPeopleAndScripts(t *testing.T) {
	needs(t, "tmpfs")
	d, plugin := rig.New(t), rig.Source("examples/plugins/tmpfs")
	out, err := d.Command("plugin", "check", plugin, "--size", "8Mi", "--json").Output()
	rig.Check(t, err)
	var results []struct{ Check, Status, Detail string }
	rig.Check(t, json.Unmarshal(out, &results))
	if len(results) < 2 || results[1].Status != "pass" || !strings.Contains(results[1].Detail, "8.0 MiB") {
		t.Errorf("got %+v", results)
	}
	for _, c := range []struct {
		args []string
		code int
		says string
	}{
		{[]string{plugin, "--param", "colour=red"}, 1, "unknown parameter 'colour'"},
		{[]string{plugin + ".absent"}, 2, "no plugin to check"},
	} {
		cmd := d.Command(append([]string{"plugin", "check"}, c.args...)...)
		if out, _ := cmd.CombinedOutput(); cmd.ProcessState.ExitCode() != c.code || !strings.Contains(string(out), c.says) {
			t.Errorf("%q: %v:\n%s", c.args, cmd.ProcessState, out)
		}
	}
}
