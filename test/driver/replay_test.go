package driver

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestReplayRunsCreateForEachVolumeNotInUse(t *testing.T) {
	sandbox.NeedMounts(t)
	d := scripted(t, "", "")
	d.Create(script("busy")).Mount()
	d.Create(script("idle"))
	d.Restart()
	d.AwaitReplay()
	wantCalls(t, d, "create busy", "create idle", "create idle")
}

func TestReplayIsBoundedAndACallGoesAheadOfIt(t *testing.T) {
	sandbox.NeedMounts(t)
	d := scripted(t, gate, "")
	volumes := map[string]rig.Volume{}
	var opens []func()
	for i := range 8 {
		name := fmt.Sprint("v", i)
		volumes[name] = d.Create(script(name))
		opens = append(opens, closeGate(t, d, name))
	}
	plain := d.Create(rig.Spec{Name: "plain"})
	d.Restart() // It is ready, though no replay can end.
	sandbox.Await(t, "replay fills its workers", func() bool { return len(d.Calls()) >= 8+4 })
	plain.Mount()
	if begun := d.Calls()[8:]; len(begun) != 4 {
		t.Fatalf("replays under way: %q, want 4", begun)
	}
	for name, v := range volumes {
		if !slices.Contains(d.Calls()[8:], "create "+name) {
			rig.Check(t, os.Remove(d.Dir+"/gate-"+name))
			v.Mount()
			break
		}
	}
	for _, open := range opens {
		open()
	}
	d.AwaitReplay()
	if calls := d.Calls(); len(calls) != 16 {
		t.Errorf("runs: %q, want one replay for each volume", calls)
	}
}

func TestAFailedReplayKeepsTheVolumeAndIsRetriedOnUse(t *testing.T) {
	sandbox.NeedMounts(t)
	d := scripted(t, `[ ! -e "$DHV_PLUGIN_DIR/../broken" ] || { echo pool is offline >&2; exit 1; }`, "")
	v := d.Create(script("v"))
	rig.Write(t, v.Path()+"/f", "data")
	rig.Write(t, d.Dir+"/broken", "")
	rig.Check(t, os.Rename(v.Path(), d.Dir+"/offline"))
	d.Restart()
	d.AwaitReplay()
	rig.WantError(t, v.Stage(), codes.FailedPrecondition, "pool is offline")
	_, err := d.TryCreate(rig.Spec{Name: "v"})
	rig.WantError(t, err, codes.AlreadyExists)
	if v.Problems() != "ReplayFailed" || !strings.Contains(d.Log(), "replay failed") {
		t.Errorf("health is %q, want ReplayFailed, and that in the log", v.Problems())
	}
	rig.Check(t, os.Remove(d.Dir+"/broken"))
	rig.Check(t, os.Rename(d.Dir+"/offline", v.Path()))
	rig.WantFile(t, v.Mount()+"/f", "data")
	if v.Problems() != "" {
		t.Errorf("health is still %q", v.Problems())
	}
}

func TestAMissingPluginStopsOnlyItsVolumesUnlessStrict(t *testing.T) {
	sandbox.NeedMounts(t)
	d := scripted(t, "", "")
	orphan, plain := d.Create(script("orphan")), d.Create(rig.Spec{Name: "plain"})
	d.Kill()
	rig.Check(t, os.Remove(d.PluginDir+"/script"))
	d.Args = []string{"--strict-restore"}
	if d.TryStart() || !strings.Contains(d.Log(), `plugin "script" is missing`) {
		t.Fatal("a strict start went ahead, or did not say why not")
	}
	d.Args = nil
	d.Start()
	plain.Mount()
	rig.WantError(t, orphan.Stage(), codes.FailedPrecondition, `"script" is missing`)
	d.Plugin("script", rig.Script("", ""))
	orphan.Mount()
}

func TestABuiltInVolumeWhoseDataIsGoneIsNotRemade(t *testing.T) {
	sandbox.NeedMounts(t)
	d := rig.Start(t)
	v := d.Create(rig.Spec{Name: "v"})
	rig.Write(t, v.Path()+"/f", "data")
	rig.Check(t, os.Rename(v.Path(), d.Dir+"/away"))
	for range 2 {
		rig.WantError(t, v.Stage(), codes.FailedPrecondition, "data is gone")
		_, err := v.Expand(2 * rig.GiB)
		rig.WantError(t, err, codes.FailedPrecondition, "data is gone")
		d.Create(v.Spec)
		if entries := d.Entries("volumes"); v.Problems() != "DataGone" || len(entries) > 0 {
			t.Fatalf("health is %q and entries are %q", v.Problems(), entries)
		}
		d.Restart()
	}
	rig.Check(t, os.Rename(d.Dir+"/away", v.Path()))
	rig.WantFile(t, v.Mount()+"/f", "data")
}

func TestAPluginsEmptyStandInIsRefusedUntilAccepted(t *testing.T) {
	sandbox.NeedRoot(t)
	d := rig.New(t)
	d.DataDir = sandbox.Disk(t, "ext4", 64*rig.MiB) + "/data" // The scratch directory may be on tmpfs, which is exempt.
	d.Plugin("script", rig.Script("", ""))
	d.Start()
	v := d.Create(script("v"))
	scratch := d.Create(rig.Spec{Name: "scratch", Params: rig.Params{"plugin": "script", "volatile": "true"}})
	rig.Write(t, v.Path()+"/f", "data")
	d.Kill()
	rig.Check(t, os.Rename(v.Path(), d.DataDir+"/away"))
	rig.Check(t, os.Remove(scratch.Path()))
	d.Start()
	scratch.Mount()
	rig.WantError(t, v.Stage(), codes.FailedPrecondition, "volume accept")
	if v.Problems() != "DataReplaced" {
		t.Errorf("health is %q", v.Problems())
	}

	rig.Check(t, syscall.Rename(d.DataDir+"/away", v.Path()))
	rig.WantFile(t, v.Mount()+"/f", "data")
	v.Unmount()

	// The same holds while the driver runs.
	rig.Check(t, os.RemoveAll(v.Path()))
	rig.WantError(t, v.Stage(), codes.FailedPrecondition, "volume accept")
	if out, err := d.Command("volume", "accept", "v").CombinedOutput(); err != nil {
		t.Fatalf("volume accept: %v\n%s", err, out)
	}
	d.Restart()
	v.Mount()
}

func TestAfterARebootPublishNeedsNoStage(t *testing.T) {
	sandbox.NeedMounts(t)
	d := rig.New(t)
	d.Example("tmpfs")
	d.Start()
	v, inMemory := d.Create(rig.Spec{Name: "v"}), d.Create(rig.Spec{Name: "mem", Bytes: 8 * rig.MiB, Params: rig.Params{"plugin": "tmpfs"}})
	rig.Write(t, v.Mount()+"/f", "data")
	inMemory.Mount()
	d.Reboot()
	rig.Check(t, v.Publish(v.Target(), false))
	rig.WantFile(t, v.Target()+"/f", "data")
	rig.Check(t, inMemory.Publish(inMemory.Target(), false))
	if err := os.WriteFile(inMemory.Target()+"/f", make([]byte, 9*rig.MiB), 0o600); err == nil {
		t.Error("the tmpfs came back without its limit")
	}
}
