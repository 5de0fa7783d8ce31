package storage

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

var (
	lvmExt4 = kind{"lvm-ext4", "ext4", imageExt4.spec, "lvm"}
	lvmXFS  = kind{"lvm-xfs", "ext4", imageXFS.spec, "lvm"}
	lvmRaw  = kind{"lvm-raw", "ext4", imageRaw.spec, "lvm"}
)

// withLVM adds kinds in the VM, which has the volume group "tests". Elsewhere LVM would be the machine's own.
func withLVM(kinds []kind, lvm ...kind) []kind {
	if sandbox.InVM() {
		return append(kinds, lvm...)
	}
	return kinds
}

func needLVM(t *testing.T) {
	t.Helper()
	if !sandbox.InVM() {
		t.Skip("needs a volume group of its own: make e2e-vm runs it")
	}
}

func logicalVolume(v rig.Volume) string { return "tests/csi-" + v.UUID() }

func TestLVMPassesPluginCheck(t *testing.T) {
	needLVM(t)
	t.Parallel()
	d := lvmRaw.prepare(t, roomy)
	if out := d.Run("plugin", "check", d.PluginDir+"/lvm", "--size", "8Mi"); strings.Contains(out, "WARN") {
		t.Error(out)
	}
}

func TestLVMVolumeOutlastsARebootAndIsNeverRemade(t *testing.T) {
	needLVM(t)
	t.Parallel()
	v := lvmExt4.create(t)
	d := v.Driver
	v.Mount()
	put(t, v, "kept")
	reboot := func(command ...string) {
		d.Kill()
		sandbox.Release(d.Dir)
		// The other tests' processes hold a copy of the mount for a moment.
		sandbox.Await(t, "LVM lets go", func() bool { return exec.Command("lvm", command...).Run() == nil })
		d.Start().AwaitReplay()
	}
	reboot("lvchange", "--activate", "n", logicalVolume(v))
	v.Mount()
	wantText(t, v, "kept")

	reboot("lvremove", "--yes", logicalVolume(v))
	if err := v.Stage(); err == nil || !strings.Contains(err.Error(), "is gone") {
		t.Errorf("staging a volume that LVM has lost gave %v", err)
	}
	if listed := sandbox.Run(t, "lvs"); strings.Contains(listed, v.UUID()) {
		t.Errorf("it was made again:\n%s", listed)
	}
	rig.Check(t, v.Delete())
}

func TestLVMRefusalsNameTheCauseAndLeaveNothing(t *testing.T) {
	needLVM(t)
	t.Parallel()
	d := lvmRaw.prepare(t, roomy).Start()
	for _, c := range []struct {
		parameter, value string
		bytes            int64
		want             string
	}{
		{"volume-group", "other", mib, "vgchange --addtag hostpath-csi other"},
		{"volume-group", "tests; true", mib, "the only parameter"},
		{"group", "tests", mib, "the only parameter"},
		{"volume-group", "tests", 100 * rig.GiB, "insufficient free space"},
	} {
		spec := lvmRaw.named("refused")
		spec.Params[c.parameter], spec.Bytes = c.value, c.bytes
		if _, err := d.TryCreate(spec); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v gave %v", c, err)
		}
	}
	awaitEmpty(t, d, "volumes")
}
