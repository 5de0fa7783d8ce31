package safety

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func wantListed(t *testing.T, d *rig.Driver, volumes ...rig.Volume) {
	t.Helper()
	var want []string
	for _, v := range volumes {
		want = append(want, v.ID)
	}
	if slices.Sort(want); !slices.Equal(d.List(), want) {
		t.Fatalf("the volumes are %q, want %q", d.List(), want)
	}
}

// dropTombstones does to the record log what the first release did at each start.
func dropTombstones(t *testing.T, d *rig.Driver, id string) {
	sandbox.Run(t, "sed", "-i", "/^"+id+"/d", d.DataDir+"/labels")
}

func TestADeletedVolumeStaysDeletedWhenAnOldStateComesBack(t *testing.T) {
	t.Parallel()
	restore := func(_ *testing.T, d *rig.Driver, _ rig.Volume) { d.Run("state", "restore", d.Dir+"/backup") }
	for name, c := range map[string]struct {
		bringBack   func(*testing.T, *rig.Driver, rig.Volume)
		createAgain bool
	}{
		"restored":                    {restore, false},
		"restored, name in use again": {restore, true},
		"restored without its tombstone, name in use again": {func(t *testing.T, d *rig.Driver, v rig.Volume) {
			dropTombstones(t, d, v.UUID())
			restore(t, d, v)
		}, true},
		"copied back by hand and rebuilt": {func(t *testing.T, d *rig.Driver, _ rig.Volume) {
			rig.Check(t, os.Rename(d.Dir+"/backup", d.DataDir+"/state.db"))
			d.Run("state", "rebuild")
		}, true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			registered := kind{name: "registered"}
			eachKind(t, []kind{plainDir, byID, byName, tmpfsDir, ext4Device, registered}, func(t *testing.T, k kind) {
				d := newDriver(t)
				if d.Args = []string{"--allow-path", d.Dir}; k.name == registered.name {
					k.spec.Params = rig.Params{"path": d.Dir + "/lent"}
					rig.Check(t, os.Mkdir(d.Dir+"/lent", 0o755))
				}
				deleted := withData(t, d.Start(), k.named("pg"))
				d.Run("state", "backup", d.Dir+"/backup")
				rig.Check(t, deleted.Delete())
				var live []rig.Volume
				if c.createAgain {
					live = append(live, withData(t, d, k.named("pg")))
				}
				d.Restart() // This compacts the record log.
				d.AwaitReplay()
				d.Stop()
				c.bringBack(t, d, deleted)
				d.Start()
				wantListed(t, d, live...)
				rig.Check(t, deleted.Delete())
				for _, v := range live {
					wantText(t, v.Mount()+"/file", "pg")
				}
			})
		})
	}
}

func TestAnOldStateThatIsCopiedBackDeletesNothingNewer(t *testing.T) {
	t.Parallel()
	for _, tombstone := range []bool{true, false} {
		d := newDriver(t).Start()
		deleted := withData(t, d, byName.named("pg"))
		d.Run("state", "backup", d.Dir+"/backup")
		rig.Check(t, deleted.Delete())
		withData(t, d, byName.named("pg"))
		d.Stop()
		rig.Check(t, os.Rename(d.Dir+"/backup", d.DataDir+"/state.db"))
		if !tombstone {
			dropTombstones(t, d, deleted.UUID())
		}
		d.Start()
		if err := deleted.Delete(); (err == nil) != tombstone {
			t.Errorf("with a tombstone: %t, the delete gave %v", tombstone, err)
		}
		rig.WantFile(t, d.Dir+"/store/pg/file", "pg")
	}
}

func TestDeleteRefusesADirectoryThatIsNotTheRecordedOne(t *testing.T) {
	t.Parallel()
	d := newDriver(t).Start()
	replaced, emptied := withData(t, d, byName.named("replaced")), withData(t, d, byName.named("emptied"))
	rig.Check(t, os.RemoveAll(d.Dir+"/store"))
	rig.Check(t, os.MkdirAll(d.Dir+"/store/replaced", 0o755))
	rig.Write(t, d.Dir+"/store/replaced/file", "another's")

	rig.Check(t, emptied.Delete())
	rig.WantError(t, replaced.Delete(), codes.FailedPrecondition, "volume accept", "volume forget")
	d.Run("volume", "forget", "replaced")
	wantListed(t, d)
	rig.WantFile(t, d.Dir+"/store/replaced/file", "another's")
}

func TestAPluginsDeleteIsNotRunWhereItsNameNowLeadsToAnotherVolume(t *testing.T) {
	t.Parallel()
	d := newDriver(t).Start()
	victim, v := d.Create(plainDir.named("victim")), d.Create(byName.named("db"))
	rig.Check(t, os.Mkdir(victim.Path()+"/db", 0o755))
	rig.Write(t, victim.Path()+"/db/file", "precious")
	rig.Check(t, os.RemoveAll(d.Dir+"/store"))
	rig.Check(t, os.Symlink(victim.Path(), d.Dir+"/store"))
	rig.Check(t, v.Delete())
	rig.WantFile(t, victim.Path()+"/db/file", "precious")
}

func TestADeleteAfterTheDataDirectoryHasMovedDeletesOrFails(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		move          string
		begun, copied bool
	}{
		"renamed":                    {move: `mv "$0" "$1"`},
		"renamed during the delete":  {move: `mv "$0" "$1"`, begun: true},
		"copied":                     {move: `cp -a "$0" "$1"`, copied: true},
		"copied and the old removed": {move: `cp -a "$0" "$1" && rm -r "$0"`, copied: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := newDriver(t).Start()
			var volumes []rig.Volume
			for i := range 6 {
				volumes = append(volumes, withData(t, d, byID.named(fmt.Sprint("v", i))))
			}
			if c.begun {
				d.Arm("delete.plugin.before", "kill")
				rig.WantError(t, volumes[0].Delete(), codes.Unavailable)
			}
			d.Kill()
			sandbox.Run(t, "sh", "-c", c.move, d.DataDir, d.Dir+"/moved")
			d.DataDir = d.Dir + "/moved"
			// Four replays are held, so the deletes of the others come before theirs.
			d.Plugin("by-id", rig.Script(`while [ -e "$DHV_PLUGIN_DIR/../gate-$DHV_VOLUME_NAME" ]; do sleep 0.02; done`, ""))
			for _, v := range volumes {
				rig.Write(t, d.Dir+"/gate-"+v.Name, "")
			}
			before := len(d.Calls())
			d.Start()
			sandbox.Await(t, "replay fills its workers", func() bool { return len(d.Calls()) >= before+4 })
			begun := d.Calls()[before:]
			slices.SortStableFunc(volumes, func(a, b rig.Volume) int {
				return slices.Index(begun, "create "+a.Name) - slices.Index(begun, "create "+b.Name)
			})
			for _, v := range volumes {
				rig.Check(t, os.Remove(d.Dir+"/gate-"+v.Name))
				if c.copied {
					rig.WantError(t, v.Delete(), codes.FailedPrecondition, "volume accept")
					d.Run("volume", "accept", v.Name)
				}
				if rig.Check(t, v.Delete()); exists(v.Path()) {
					t.Errorf("the delete of %s succeeded, and its data stays", v.Name)
				}
			}
		})
	}
}

func TestRecoveryVouchesForNoVolumeThatMayBeHalfMade(t *testing.T) {
	t.Parallel()
	for _, command := range []string{"rebuild", "restore"} {
		t.Run(command, func(t *testing.T) {
			t.Parallel()
			eachKind(t, []kind{plainDir, quotaDir, byID, ext4Image, rawImage}, func(t *testing.T, k kind) {
				d := k.start(t)
				source, spec := withData(t, d, k.named("source")), k.named("half")
				d.Run("state", "backup", d.Dir+"/backup")
				spec.FromVolume = source.ID
				d.Arm("create.plugin.after", "kill")
				if _, err := d.TryCreate(spec); err == nil {
					t.Fatal("the driver was not killed")
				}
				d.Kill()
				// What is unconfirmed stays so through a second recovery.
				for range 2 {
					rig.Check(t, os.Remove(d.DataDir+"/state.db"))
					args := map[string][]string{"rebuild": {"state", "rebuild"}, "restore": {"state", "restore", d.Dir + "/backup"}}[command]
					d.Run(args...)
					d.Start().AwaitReplay()
					d.Stop()
				}
				d.Start()
				ids := slices.DeleteFunc(d.List(), func(id string) bool { return id == source.ID })
				half := rig.Volume{ID: ids[0], Driver: d, Spec: rig.Spec{Block: strings.HasPrefix(k.name, "image")}}
				wantProblems(t, half, "Unconfirmed")
				wantProblems(t, source, "")
				rig.WantError(t, half.Stage(), codes.FailedPrecondition, "volume accept")
				_, err := half.Snapshot("snapshot", nil)
				rig.WantError(t, err, codes.FailedPrecondition, "volume accept")
				d.Run("volume", "accept", half.ID)
				d.Restart()
				half.Mount()
			})
		})
	}
}

func TestRawBlockThatHoldsAFilesystemCanBeAcceptedAsWhatItIs(t *testing.T) {
	t.Parallel()
	d := newDriver(t).Start()
	v := d.Create(rawImage.named("volume"))
	sandbox.Run(t, "mkfs.ext4", "-q", v.Path())
	d.Stop()
	sandbox.Run(t, "rm", d.DataDir+"/state.db", d.DataDir+"/labels")
	d.Run("state", "rebuild")
	d.Start().Run("volume", "accept", v.ID, "--block")
	v.Mount()
}

func TestAVolumeThatOnlyABackupKnowsNeedsEvidence(t *testing.T) {
	t.Parallel()
	d := newDriver(t).Start()
	same, gone := withData(t, d, byName.named("same")), withData(t, d, byName.named("gone"))
	d.Run("state", "backup", d.Dir+"/backup")
	rig.Check(t, gone.Delete())
	d.Stop()
	rig.Check(t, os.RemoveAll(d.DataDir))
	d.Run("state", "restore", d.Dir+"/backup")
	d.Start().AwaitReplay()
	wantText(t, same.Mount()+"/file", "same")
	wantProblems(t, gone, "Unconfirmed")
	if exists(filepath.Join(d.Dir, "store", "gone")) {
		t.Error("the plugin was asked to make it again")
	}
	rig.WantError(t, gone.Delete(), codes.FailedPrecondition, "volume forget")
}
