package storage

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// deviceFile is what devicePlugin puts behind a volume's device.
func deviceFile(d *rig.Driver, name string) string { return filepath.Join(d.Dir, name+".disk") }

func TestPluginsDeviceKeepsItsDataThroughAReboot(t *testing.T) {
	each(t, []kind{deviceExt4, deviceXFS, deviceRaw}, func(t *testing.T, k kind) {
		v := k.create(t)
		d := v.Driver
		other := d.Create(k.named("other"))
		for _, v := range []rig.Volume{v, other} {
			v.Mount()
			put(t, v, v.Name)
		}
		d.Reboot() // the two may now swap their devices' names
		for _, v := range []rig.Volume{other, v} {
			v.Mount()
			wantText(t, v, v.Name)
			v.Unmount()
			rig.Check(t, v.Delete())
		}
		awaitNoLoops(t, d)
	})
}

func TestDeviceThatComesBackBlankIsNotFormattedAgain(t *testing.T) {
	v := deviceExt4.create(t)
	d, file := v.Driver, deviceFile(v.Driver, v.Name)
	d.Kill()
	sandbox.Release(d.Dir)
	rig.Check(t, os.Remove(file))
	d.Start()
	if err := v.Stage(); err == nil || v.Problems() != "MountFailed" {
		t.Errorf("staging gave %v, and the problems %q", err, v.Problems())
	}
	d.Restart()
	if d.AwaitReplay(); v.Problems() != "MountFailed" {
		t.Errorf("after a restart, its problems are %q", v.Problems())
	}
	if got := allocated(t, file); got != 0 {
		t.Errorf("%d bytes were written to it", got)
	}
}

func TestDeviceWithDataIsNeverFormatted(t *testing.T) {
	d := deviceXFS.prepare(t, roomy).Start()
	donor := d.Create(deviceXFS.named("donor"))
	for name, prepare := range map[string]string{
		"raw-data":         `echo precious | dd of="$0" conv=notrunc`,
		"data-at-its-end":  `echo precious | dd of="$0" bs=1M seek=299 conv=notrunc`,
		"other-filesystem": `mkfs.ext4 -q "$0"`,
		"btrfs":            `mkfs.btrfs -q "$0"`,
	} {
		file := deviceFile(d, name)
		sandbox.Run(t, "sh", "-c", `truncate --size 300M "$0" && `+prepare, file)
		before := sandbox.Run(t, "cksum", file)
		spec := deviceXFS.named(name)
		for _, spec.FromVolume = range []string{"", donor.ID} {
			_, err := d.TryCreate(spec)
			rig.WantError(t, err, codes.FailedPrecondition, "already holds data")
		}
		if sandbox.Run(t, "cksum", file) != before {
			t.Errorf("%s was changed", name)
		}
	}
}

func TestDeviceWithTheRightFilesystemIsUsedAsItIs(t *testing.T) {
	d := deviceExt4.prepare(t, roomy).Start()
	content := sandbox.Dir(t)
	rig.Write(t, content+"/file", "from before")
	sandbox.Run(t, "mkfs.ext4", "-q", "-d", content, deviceFile(d, "old"), "32M")
	v := d.Create(deviceExt4.named("old"))
	v.Mount()
	wantText(t, v, "from before")
}

func TestDeviceWithDataSurvivesACreateThatFailsLater(t *testing.T) {
	for _, k := range []kind{deviceExt4, deviceRaw} {
		d := k.prepare(t, roomy).Start()
		file := deviceFile(d, "old")
		sandbox.Run(t, "mkfs.ext4", "-q", file, "32M")
		d.Arm("create.ready.before", "error")
		if _, err := d.TryCreate(k.named("old")); err == nil {
			t.Fatal("the fault was not reached")
		}
		if !exists(file) {
			t.Errorf("%s: the rollback deleted data that was there before", k.name)
		}
	}
}

func TestUnreadableDeviceIsNotTakenForBlank(t *testing.T) {
	d := deviceExt4.prepare(t, roomy)
	// A filesystem that has been shut down fails every read of its files.
	broken := sandbox.Disk(t, "xfs", leastXFS)
	rig.Write(t, broken+"/disk", "precious")
	rig.Check(t, os.Truncate(broken+"/disk", 32*mib))
	device := sandbox.Run(t, "losetup", "--find", "--show", broken+"/disk")
	sandbox.Run(t, "xfs_io", "-x", "-c", "shutdown -f", broken)
	d.Plugin("device", rig.Script(`echo '{"path":"`+device+`"}'; exit`, "exit"))
	_, err := d.Start().TryCreate(deviceExt4.named("volume"))
	if err == nil || !strings.Contains(err.Error(), "cannot be read") || len(d.Calls()) != 1 {
		t.Errorf("got %v after the calls %q", err, d.Calls())
	}
	sandbox.Run(t, "losetup", "--detach", device)
	sandbox.Await(t, "the device is detached", func() bool { return len(sandbox.Loops(broken)) == 0 })
}

func TestFormatThatWasInterruptedIsRedone(t *testing.T) {
	each(t, []kind{deviceExt4, imageExt4}, func(t *testing.T, k kind) {
		d := k.prepare(t, roomy).Start()
		d.Arm("create.format.after", "kill")
		if _, err := d.TryCreate(k.named("volume")); err == nil {
			t.Fatal("the driver was not killed")
		}
		d.Restart()
		v := d.Create(k.named("volume"))
		v.Mount()
		put(t, v, "data")
		if len(d.List()) != 1 {
			t.Errorf("the volumes are %q", d.List())
		}
	})
}

func TestOneDeviceIsNotGivenToTwoVolumes(t *testing.T) {
	d := deviceRaw.prepare(t, roomy).Start()
	v := d.Create(deviceRaw.named("first"))
	rig.Check(t, os.Link(deviceFile(d, "first"), deviceFile(d, "second")))
	_, err := d.TryCreate(deviceRaw.named("second"))
	rig.WantError(t, err, codes.AlreadyExists)
	v.Mount()
	put(t, v, "still attached")
}
