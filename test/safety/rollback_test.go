package safety

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// failure is one way for a first create to fail after its plugin has made the storage.
type failure struct {
	script   string // runs in the plugin just before it answers
	answered bool   // the driver learns where the storage is
	prepare  func(t *testing.T, d *rig.Driver, spec *rig.Spec)
}

func fromSnapshot(t *testing.T, d *rig.Driver, spec *rig.Spec, source kind) {
	var err error
	spec.FromSnapshot, err = withData(t, d, source.named("source")).Snapshot("snapshot", nil)
	rig.Check(t, err)
}

var failures = map[string]failure{
	"wrong access":   {answered: true, prepare: func(_ *testing.T, _ *rig.Driver, spec *rig.Spec) { spec.Block = true }},
	"too small":      {answered: true, script: "bytes=1000"},
	"state write":    {answered: true, prepare: func(_ *testing.T, d *rig.Driver, _ *rig.Spec) { d.Arm("create.ready.before", "error") }},
	"wrong source":   {answered: true, prepare: func(t *testing.T, d *rig.Driver, spec *rig.Spec) { fromSnapshot(t, d, spec, ext4Image) }},
	"garbage":        {script: "echo hello; exit"},
	"relative path":  {script: `echo '{"path":"x"}'; exit`},
	"plugin killed":  {script: "kill -9 $$"},
	"plugin hangs":   {script: "sleep 1000 & wait"},
	"plugin refuses": {script: "exit 1"},
}

func TestAFailedCreateDeletesOnlyWhatIsKnownToBeNewOrEmpty(t *testing.T) {
	t.Parallel()
	const seed = `echo seed >"$dir/seed"; `
	for failureName, f := range failures {
		for storageName, storage := range map[string]struct {
			plugin      string
			hadData     bool
			wantDeleted bool
		}{
			"old data by name":      {rig.ByName(f.script), true, false},
			"new and empty by name": {rig.ByName(f.script), false, f.answered},
			"new and filled":        {rig.ByName(seed + f.script), false, f.answered},
			"old data behind a link": {rig.ByName(`ln -s "$dir" "$DHV_VOLUMES_DIR/$DHV_VOLUME_ID"; dir=$DHV_VOLUMES_DIR/$DHV_VOLUME_ID; ` + f.script),
				true, false},
			"new under its ID": {rig.Script(`mkdir "$dir"; `+seed+f.script, ""), false, failureName != "plugin refuses"},
		} {
			t.Run(failureName+", "+storageName, func(t *testing.T) {
				t.Parallel()
				d := newDriver(t)
				if failureName == "plugin hangs" {
					d.Args = []string{"--plugin-timeout", "1s"}
				}
				d.Plugin("tested", storage.plugin)
				d.Start()
				if storage.hadData {
					rig.Check(t, os.MkdirAll(d.Dir+"/store/pg", 0o755))
					rig.Write(t, d.Dir+"/store/pg/file", "precious")
				}
				spec := rig.Spec{Name: "pg", Bytes: 16 * rig.MiB, Params: of("tested")}
				if f.prepare != nil {
					f.prepare(t, d, &spec)
				}
				if _, err := d.TryCreate(spec); err == nil {
					t.Fatal("the create did not fail")
				}
				d.Restart()
				d.AwaitReplay()
				if storage.hadData {
					rig.WantFile(t, d.Dir+"/store/pg/file", "precious")
				}
				if deleted := strings.Contains(strings.Join(d.Calls(), "\n"), "delete pg"); deleted != storage.wantDeleted {
					t.Errorf("the plugin's delete ran: %t, want %t", deleted, storage.wantDeleted)
				}
				if failureName == "plugin refuses" {
					return // The plugin is trusted to have cleaned up.
				}
				if reported := strings.Contains(doctor(d), `"pg"`); reported == storage.wantDeleted {
					t.Errorf("doctor reports it: %t, though it was deleted: %t", reported, storage.wantDeleted)
				}
				d.Create(rig.Spec{Name: "pg"}) // The name is free.
			})
		}
	}
}

func TestACreateThatCannotBeResumedKeepsOldData(t *testing.T) {
	t.Parallel()
	for _, point := range []string{"create.intent.after", "create.plugin.after"} {
		d := newDriver(t).Start()
		rig.Check(t, os.MkdirAll(d.Dir+"/store/pg", 0o755))
		rig.Write(t, d.Dir+"/store/pg/file", "precious")
		sandbox.Run(t, "tar", "-C", d.PluginDir, "-cf", d.Dir+"/archive.tar", ".")
		d.Arm(point, "kill")
		if _, err := d.TryRun("volume", "import", "pg", d.Dir+"/archive.tar", "--plugin", "by-name"); err == nil {
			t.Fatal("the driver was not killed")
		}
		d.Restart()
		d.AwaitReplay()
		rig.WantFile(t, d.Dir+"/store/pg/file", "precious")
	}
}

func TestARollbackThatIsResumedLooksAgain(t *testing.T) {
	t.Parallel()
	d := newDriver(t).Start()
	spec := byName.named("pg")
	spec.Block = true
	d.Arm("rollback.plugin.before", "kill")
	if _, err := d.TryCreate(spec); err == nil {
		t.Fatal("the driver was not killed")
	}
	d.Kill()
	rig.Check(t, os.Remove(d.Dir+"/store/pg"))
	rig.Check(t, os.Mkdir(d.Dir+"/store/pg", 0o755))
	rig.Write(t, d.Dir+"/store/pg/file", "precious")
	d.Start().AwaitReplay()
	rig.WantFile(t, d.Dir+"/store/pg/file", "precious")
}

func TestRetriesOfAFailedCreateMeetTheSameStorage(t *testing.T) {
	t.Parallel()
	d := newDriver(t)
	d.Plugin("formats", strings.Replace(rig.DevicePlugin, "	device=$(attached)", `	[ -n "$(attached)" ] || mkfs.ext4 -q "$image" >&2`+"\n	device=$(attached)", 1))
	d.Start()
	spec := rig.Spec{Name: "clone", Bytes: 16 * rig.MiB, Params: of("formats"), FromVolume: withData(t, d, ext4Image.named("source")).ID}
	images := func() []string {
		found, _ := filepath.Glob(d.DataDir + "/volumes/*.img")
		return found
	}
	for try := range 5 {
		if _, err := d.TryCreate(spec); err == nil {
			t.Fatal("a device with a filesystem was written over")
		}
		if try == 2 {
			d.Restart()
		}
	}
	if len(images()) != 1 || !strings.Contains(doctor(d), "/dev/loop") {
		t.Fatalf("the plugin has made %q, and doctor says:\n%s", images(), doctor(d))
	}

	// A request that can use the device takes it over.
	spec.FromVolume = ""
	v := d.Create(spec)
	if len(images()) != 1 || doctor(d) != "" {
		t.Errorf("the plugin has made %q, and doctor says:\n%s", images(), doctor(d))
	}
	rig.Check(t, v.Delete())
}

func TestALeftoverIsReportedUntilItIsRemovedOrForgotten(t *testing.T) {
	t.Parallel()
	d := newDriver(t).Start()
	for _, name := range []string{"removed", "forgotten"} {
		rig.Check(t, os.MkdirAll(d.Dir+"/store/"+name+"/data", 0o755))
		spec := byName.named(name)
		spec.Block = true
		if _, err := d.TryCreate(spec); err == nil || !strings.Contains(doctor(d), d.Dir+"/store/"+name) {
			t.Fatalf("the create gave %v, and doctor says:\n%s", err, doctor(d))
		}
	}
	rig.Check(t, os.RemoveAll(d.Dir+"/store/removed"))
	d.Run(strings.Fields(regexp.MustCompile("volume forget [^`]+").FindString(doctor(d)))...)
	d.Restart()
	if doctor(d) != "" || !exists(d.Dir+"/store/forgotten/data") {
		t.Errorf("its data is gone, or doctor still says:\n%s", doctor(d))
	}
}
