package safety

import (
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// onOwnDisk returns a stopped driver that has a volume on a disk of its own, and has been upgraded to an identity file.
func onOwnDisk(t *testing.T, env ...string) (v rig.Volume, disk string) {
	disk = sandbox.Disk(t, "ext4", 64*rig.MiB)
	d := newDriver(t)
	d.DataDir, d.Env = disk+"/data", env
	v = withData(t, d.Start(), plainDir.named("volume"))
	d.Stop()
	d.Env = append(d.Env, "HOSTPATH_CSI_IDENTITY_FILE="+d.Dir+"/etc/identity")
	wantListed(t, d.Start(), v)
	d.Stop()
	return v, disk
}

func unmountDisk(t *testing.T, disk string) {
	sandbox.Await(t, "the disk unmounts", func() bool { return unix.Unmount(disk, 0) == nil })
}

func wantRefusal(t *testing.T, d *rig.Driver, says string) {
	t.Helper()
	logged := len(d.Log())
	if d.TryStart() {
		t.Fatal("the driver started")
	}
	if said := d.Log()[logged:]; !strings.Contains(said, says) {
		t.Fatalf("it said %q, want %q", said, says)
	}
}

func TestADataDiskThatFailedToMountStopsTheStart(t *testing.T) {
	t.Parallel()
	v, disk := onOwnDisk(t)
	d := v.Driver
	if out, err := d.TryRun("state", "start-over"); err == nil || !strings.Contains(out, "nothing was changed") {
		t.Errorf("with the state in place, start-over gave %v: %s", err, out)
	}
	unmountDisk(t, disk)
	wantRefusal(t, d, "state start-over")
	if !strings.Contains(doctor(d), "mount the disk") {
		t.Errorf("doctor says:\n%s", doctor(d))
	}
	if entries, err := os.ReadDir(disk); err != nil || len(entries) > 0 {
		t.Fatalf("the bare mount point holds %v (%v)", entries, err)
	}
	sandbox.Run(t, "mount", "-o", "loop", disk+".img", disk)
	d.Start()
	wantText(t, v.Mount()+"/file", "volume")
}

func TestAStateThatWasMadeOnTheBareMountPointStopsTheStart(t *testing.T) {
	t.Parallel()
	v, disk := onOwnDisk(t)
	d, env := v.Driver, v.Driver.Env
	unmountDisk(t, disk)
	d.Env = nil
	stray := d.Start().Create(plainDir.named("stray"))
	d.Stop()
	d.Env = env
	wantRefusal(t, d, "mount the right disk")
	d.Run("state", "start-over")
	wantListed(t, d.Start(), stray)
}

func TestOneCommandSaysThatTheDiskIsGone(t *testing.T) {
	t.Parallel()
	v, disk := onOwnDisk(t)
	d := v.Driver
	unmountDisk(t, disk)
	d.Run("state", "start-over")
	wantListed(t, d.Start())
	d.Create(plainDir.named("new"))
	d.Stop()

	// The old disk would hide the new volumes.
	sandbox.Run(t, "mount", "-o", "loop", disk+".img", disk)
	wantRefusal(t, d, "is not the one")
}

func TestStartingOverKeepsTheVolumesOfOtherDisks(t *testing.T) {
	t.Parallel()
	v, disk := onOwnDisk(t, "HOSTPATH_CSI_DISK=other="+sandbox.Dir(t))
	d := v.Driver.Start()
	kept := withData(t, d, rig.Spec{Name: "kept", Params: rig.Params{"disk": "other"}})
	d.Stop()
	unmountDisk(t, disk)
	d.Run("state", "start-over")
	wantListed(t, d.Start(), kept)
	wantText(t, kept.Mount()+"/file", "kept")
}

func TestAnIdentityFileThatCannotServeIsRefused(t *testing.T) {
	t.Parallel()
	d := newDriver(t)
	rig.Write(t, d.Dir+"/notes.txt", "someone's file")
	for file, says := range map[string]string{d.DataDir + "/identity": "lies in the data directory", d.Dir + "/notes.txt": "not written by the driver", d.PluginDir: "is a directory"} {
		d.Args = []string{"--identity-file", file}
		wantRefusal(t, d, says)
	}
	rig.WantFile(t, d.Dir+"/notes.txt", "someone's file")
}
