package storage

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestAThickImageWithHolesIsAllocatedAgainOrReported(t *testing.T) {
	each(t, []kind{imageExt4, imageRaw, imageExt4.on("xfs")}, func(t *testing.T, k kind) {
		d := k.prepare(t, 400*mib, "--reserve", "0").Start()
		v := d.Create(k.named("volume"))
		v.Mount()
		put(t, v, "kept")
		v.Unmount()
		d.Stop()
		awaitNoLoops(t, d)
		sandbox.Run(t, "sh", "-ec", `cp --sparse=always --reflink=never "$0" "$0.copy"; mv "$0.copy" "$0"; sync -f "$0"`, v.Path())
		hog := exhaust(t, filepath.Dir(d.DataDir), 6*mib)
		d.Start().AwaitReplay()
		if got := v.Problems(); !strings.Contains(got, "Unallocated") {
			t.Errorf("with holes that cannot be filled, its problems are %q", got)
		}
		rig.Check(t, os.Remove(hog))
		sandbox.Await(t, "the image is whole", func() bool {
			d.Restart()
			d.AwaitReplay()
			return v.Problems() == ""
		})
		if got := allocated(t, v.Path()); got < v.Bytes {
			t.Errorf("%d of %d bytes are allocated", got, v.Bytes)
		}
		v.Mount()
		wantText(t, v, "kept")
	})
}

// loopSettings returns whether a mounted image's device has direct I/O, and its sector size.
func loopSettings(t *testing.T, v rig.Volume) string {
	t.Helper()
	return strings.Join(strings.Fields(sandbox.Run(t, "losetup", "--noheadings", "--output", "DIO,LOG-SEC", "--associated", v.Path())), " ")
}

func TestDirectIOSurvivesASnapshotOnXFS(t *testing.T) {
	each(t, []kind{imageExt4.on("xfs"), imageXFS.on("xfs")}, func(t *testing.T, k kind) {
		v := k.create(t)
		v.Mount()
		spec := k.named("restored")
		spec.FromSnapshot = snapshot(t, v, "snapshot")
		v.Unmount()
		awaitNoLoops(t, v.Driver)
		for _, v := range []rig.Volume{v, v.Driver.Create(spec)} {
			if v.Mount(); loopSettings(t, v) != "1 4096" {
				t.Errorf("%s has %s", v.Name, loopSettings(t, v))
			}
		}
	})
}

func TestOnLargeSectorsFilesystemsKeepDirectIOAndDoctorNamesTheRest(t *testing.T) {
	d := imageExt4.prepare(t, roomy).Start()
	moved := d.Create(imageExt4.named("moved"))
	d.Stop()
	disk := sandbox.Dir(t)
	sandbox.Run(t, "sh", "-ec", `cd "$0"; truncate -s 2G image; mkdir mnt; device=$(losetup --find --show --sector-size 4096 image)
		mkfs.ext4 -q "$device"; mount "$device" mnt; losetup --detach "$device"; cp -a "$1" mnt/data`, disk, d.DataDir)
	d.DataDir = disk + "/mnt/data"
	d.Start()
	t.Cleanup(func() { d.Kill(); sandbox.Release(d.Dir) })
	for want, volumes := range map[string][]rig.Volume{
		"1 4096": {d.Create(imageExt4.named("ext4")), d.Create(imageXFS.named("xfs"))},
		"0 512":  {moved, d.Create(imageRaw.named("raw"))},
	} {
		for _, v := range volumes {
			v.Mount()
			named := strings.Contains(d.Run("doctor"), " "+v.Name+" has none")
			if got := loopSettings(t, v); got != want || named != (want == "0 512") {
				t.Errorf("%s has %s, and doctor names it: %v", v.Name, got, named)
			}
		}
	}
}

func TestExt4HasNoFeatureThatOnlyTheToolsSettingsAskFor(t *testing.T) {
	each(t, []kind{imageExt4}, func(t *testing.T, k kind) {
		d := k.prepare(t, roomy)
		rig.Write(t, d.Dir+"/mke2fs.conf", "[fs_types]\next4 = {\nfeatures = has_journal,extent,metadata_csum,orphan_file,fast_commit\n}\n")
		d.Env = []string{"MKE2FS_CONFIG=" + d.Dir + "/mke2fs.conf"}
		header := sandbox.Run(t, "dumpe2fs", "-h", d.Start().Create(k.named("volume")).Path())
		if strings.Contains(header, "orphan_file") || strings.Contains(header, "fast_commit") || !strings.Contains(header, "has_journal") {
			t.Error(header)
		}
	})
}
