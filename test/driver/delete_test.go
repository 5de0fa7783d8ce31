package driver

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestDeleteIsRefusedWhileInUseAlsoAfterAKill(t *testing.T) {
	d, v := withData(t)
	d.Arm("mount.attached", "kill")
	if v.Publish(v.Target(), false) == nil {
		t.Fatal("the driver was not killed")
	}
	d.Restart()
	rig.WantError(t, v.Delete(), codes.FailedPrecondition, v.Target(), "stop the workload")
	rig.WantFile(t, v.Target()+"/f", "data")

	// The kernel has the last word: the note alone, or another mount in its place, is no use of the volume.
	sandbox.Run(t, "umount", v.Target())
	sandbox.Run(t, "mount", "-t", "tmpfs", "other", v.Target())
	rig.Check(t, v.Delete())
	wantEmpty(t, d)
}

func TestAPluginsOwnMountIsNoUse(t *testing.T) {
	sandbox.NeedMounts(t)
	d := rig.New(t)
	d.Example("tmpfs")
	v := d.Start().Create(rig.Spec{Name: "v", Params: rig.Params{"plugin": "tmpfs"}})
	wantMounts(t, d.Dir, 1)
	rig.Check(t, v.Delete())
	wantMounts(t, d.Dir, 0)
}

func TestRemovalFollowsNoLinkAndCrossesNoMount(t *testing.T) {
	sandbox.NeedMounts(t)
	d := rig.Start(t)
	v, outside := d.Create(rig.Spec{Name: "v"}), d.Dir+"/outside"
	rig.Check(t, os.Mkdir(outside, 0o755))
	rig.Write(t, outside+"/f", "kept")
	rig.Check(t, os.Symlink(outside, v.Path()+"/link"))
	rig.Check(t, os.Mkdir(v.Path()+"/mounted", 0o755))
	sandbox.Run(t, "mount", "--bind", outside, v.Path()+"/mounted")
	rig.Check(t, v.Delete())
	sandbox.Await(t, "the purge meets the mount", func() bool { return strings.Contains(d.Log(), "trash could not be emptied") })
	sandbox.Release(d.DataDir)
	d.Restart()
	sandbox.Await(t, "the trash is empty", func() bool { return len(d.Entries("trash")) == 0 })
	rig.WantFile(t, outside+"/f", "kept")
}

func TestAPluginIsNotGivenAPathThatNowLeadsToAnotherVolume(t *testing.T) {
	d := scripted(t, `dir=$DHV_PLUGIN_DIR/../pool/$DHV_VOLUME_NAME`, "")
	victim, v := d.Create(rig.Spec{Name: "victim"}), d.Create(script("db"))
	rig.Check(t, os.Mkdir(victim.Path()+"/db", 0o755))
	rig.Write(t, victim.Path()+"/db/f", "kept")
	rig.Check(t, os.RemoveAll(d.Dir+"/pool"))
	rig.Check(t, os.Symlink(victim.Path(), d.Dir+"/pool"))
	rig.Check(t, v.Delete())
	rig.WantFile(t, victim.Path()+"/db/f", "kept")
}

func TestAFailedDeleteStaysVisibleAndCanBeRepeated(t *testing.T) {
	sandbox.NeedMounts(t)
	d := scripted(t, "", `[ -e "$DHV_PLUGIN_DIR/../mended" ] || { echo dataset is busy >&2; exit 1; }`)
	v := d.Create(script("v"))
	rig.WantError(t, v.Delete(), codes.Internal, "dataset is busy")
	rig.WantError(t, v.Stage(), codes.FailedPrecondition, "being deleted")
	if v.Problems() != "DeleteFailed" {
		t.Errorf("health is %q", v.Problems())
	}
	rig.Write(t, d.Dir+"/mended", "")
	rig.Check(t, v.Delete())
	wantEmpty(t, d)
}

func TestOnAFullDiskVolumesStillMountAndDelete(t *testing.T) {
	for filesystem, size := range map[string]int64{"ext4": 32 * rig.MiB, "xfs": 300 * rig.MiB} {
		t.Run(filesystem, func(t *testing.T) {
			disk := sandbox.Disk(t, filesystem, size)
			d := rig.New(t)
			d.DataDir, d.Args = disk+"/data", []string{"--allow-path", d.Dir}
			d.Start()
			hog := d.Create(rig.Spec{Name: "hog"})
			fill(hog.Path())
			_, err := d.TryCreate(rig.Spec{Name: "useless"})
			rig.WantError(t, err, codes.ResourceExhausted, "out of space")
			// Records alone use up the pages that bbolt has to spare.
			for i := 0; i == 0 || err == nil && i < 1000; i++ {
				dir := fmt.Sprint(d.Dir, "/", strings.Repeat("n", 200), i)
				rig.Check(t, os.Mkdir(dir, 0o755))
				_, err = d.TryCreate(register(fmt.Sprint(i), dir))
			}
			rig.WantError(t, err, codes.ResourceExhausted, "delete a volume")
			d.Restart()
			if !strings.Contains(hog.Problems(), "DiskFull") {
				t.Errorf("health is %q", hog.Problems())
			}
			hog.Mount()
			hog.Unmount()
			fill(hog.Path())

			rig.Check(t, hog.Delete())
			sandbox.Await(t, "the space returns", func() bool {
				u, err := volume.StatFilesystem(disk)
				return err == nil && u.AvailableBytes > size/3
			})
			d.Create(rig.Spec{Name: "hog"})
		})
	}
}

// fill takes all the space that there is, in ever smaller files.
func fill(dir string) {
	for size := rig.MiB; size > 0; size /= 16 {
		for {
			file, err := os.CreateTemp(dir, "")
			if err != nil {
				break
			}
			_, err = file.Write(make([]byte, size))
			if _, _ = file.Sync(), file.Close(); err != nil {
				break
			}
		}
	}
}

func TestASnapshotThatCannotFitIsRefusedBeforeItFillsTheDisk(t *testing.T) {
	d := rig.New(t)
	d.DataDir = sandbox.Disk(t, "ext4", 64*rig.MiB) + "/data"
	v := d.Start().Create(rig.Spec{Name: "v"})
	rig.Write(t, v.Path()+"/f", strings.Repeat("x", 30*rig.MiB))
	passed := d.Trace()
	_, err := v.Snapshot("s", nil)
	rig.WantError(t, err, codes.ResourceExhausted, "has room for")
	if slices.Contains(passed(), "snapshot.copy.before") {
		t.Error("the copy was begun")
	}
}
