package reliability_test

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestHalfFilledDeviceIsRemovedThoughItsNameHasChanged(t *testing.T) {
	t.Parallel()
	need(t, pluginDevice)
	m := newMachine(t, layout{})
	c := m.newClient()
	source := c.make(c.create(pluginDevice))
	clone := c.clone(source)
	m.Arm("create.copy.after", "kill")
	rig.WantError(t, c.try(clone), codes.Unavailable)
	m.Wait()

	ids := slices.DeleteFunc(entries(filepath.Join(m.diskDir, "volumes")), func(id string) bool { return id == source.UUID() })
	image := filepath.Join(m.diskDir, "volumes", ids[0]+".img")
	old := sandbox.Run(t, "losetup", "--noheadings", "--output", "NAME", "--associated", image)
	sandbox.Run(t, "losetup", "--find", image)
	sandbox.Run(t, "losetup", "--detach", old)
	sandbox.Await(t, "the old name is free", func() bool { return len(sandbox.Loops(m.diskDir)) == 2 })

	m.Start()
	m.audit()
	// The plugin is trusted with neither name.
	rig.WantFile(t, filepath.Join(m.Dir, "deleted"), filepath.Join(m.diskDir, "volumes", ids[0])+"\n")
	c.do(clone)
	m.finish()
}

// namedDevices starts a driver whose plugin answers with the device that is named in the file NAME.device.
func namedDevices(t *testing.T) *rig.Driver {
	need(t, pluginDevice)
	d := rig.New(t)
	d.Plugin("named", rig.Script(`printf '{"path":"%s"}' "$(cat "$DHV_PLUGIN_DIR/../$DHV_VOLUME_NAME.device")"; exit`, "exit"))
	return d.Start()
}

func namedSpec(name string) rig.Spec {
	return rig.Spec{Name: name, Bytes: 16 * rig.MiB, Params: rig.Params{"plugin": "named"}}
}

func createOnNewDevice(t *testing.T, d *rig.Driver, name string) rig.Volume {
	image := filepath.Join(d.Dir, name+".img")
	sandbox.Run(t, "truncate", "-s", "16M", image)
	rig.Write(t, filepath.Join(d.Dir, name+".device"), sandbox.Run(t, "losetup", "--find", "--show", image))
	return d.Create(namedSpec(name))
}

func TestCreateTakesADeviceNameThatADeleteHasJustFreed(t *testing.T) {
	t.Parallel()
	d := namedDevices(t)
	finishDelete := d.Hold("delete.plugin.after", createOnNewDevice(t, d, "old").Delete)
	rig.Check(t, os.Rename(filepath.Join(d.Dir, "old.device"), filepath.Join(d.Dir, "new.device")))
	d.Create(namedSpec("new"))
	rig.Check(t, finishDelete())

	rig.Check(t, os.Link(filepath.Join(d.Dir, "new.device"), filepath.Join(d.Dir, "twin.device")))
	_, err := d.TryCreate(namedSpec("twin"))
	rig.WantError(t, err, codes.AlreadyExists, `"new"`)
}

func TestDeleteIgnoresADeviceNameThatHasGoneToAnotherVolume(t *testing.T) {
	t.Parallel()
	d := namedDevices(t)
	lost, kept := createOnNewDevice(t, d, "lost"), createOnNewDevice(t, d, "kept")
	d.Kill()
	rig.Check(t, os.Rename(filepath.Join(d.Dir, "lost.device"), filepath.Join(d.Dir, "kept.device")))
	d.Start()
	kept.Mount()

	rig.Check(t, lost.Delete())
	if want := "delete lost " + lost.Path(); !slices.Contains(d.Calls(), want) {
		t.Fatalf("the plugin ran as %q, want %q", d.Calls(), want)
	}
}

// A frozen filesystem outlives its last mount.
func TestFilesystemUnpublishedWhileFrozenIsThawedAfterAKill(t *testing.T) {
	t.Parallel()
	need(t, ext4Image)
	m := newMachine(t, layout{})
	c := m.newClient()
	v := ensurePublished(c, c.make(c.create(ext4Image)))
	c.do(c.write(v, 0))
	snapshot := m.Hold("freeze.frozen", func() error {
		_, err := v.Snapshot("s", nil)
		return err
	})
	c.do(v.unpublish())
	m.Kill()
	if snapshot() == nil {
		t.Error("the snapshot was acknowledged by a driver that was killed")
	}
	m.Start()
	m.audit()
	m.finish()
}
