package reliability_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// growingOffline returns an unmounted ext4 image with data, on a driver that may not grow it while mounted.
func growingOffline(t *testing.T) (*client, *volume) {
	need(t, ext4Image)
	sandbox.NeedTools(t, "setpriv", "e2fsck", "resize2fs")
	m := newMachine(t, layout{})
	m.Wrapper = []string{"setpriv", "--bounding-set", "-sys_resource"}
	m.Env = append(m.Env, "PATH="+m.Dir+":"+os.Getenv("PATH"))
	m.Restart()
	thin := *ext4Image
	thin.spec.Params = rig.Params{"plugin": "image", "thin": "true"}
	c := m.newClient()
	v := ensurePublished(c, c.make(c.create(&thin)))
	c.do(c.write(v, 0))
	c.do(v.unpublish())
	return c, v
}

// interrupt has the next successful run of a tool followed by a shell command on $device, and by the
// driver's death. The superblock from before the run is in $0.old.
func interrupt(m *machine, tool, damage string) {
	genuine, err := exec.LookPath(tool)
	rig.Check(m.t, err)
	m.Plugin(tool, fmt.Sprintf(`#!/bin/sh
for device; do :; done
dd if="$device" of="$0.old" bs=1024 skip=1 count=1
%s "$@" || [ "$?${0##*/}" = 1e2fsck ] || exit # e2fsck says with 1 that it has repaired something.
rm "$0"
%s
kill -9 $PPID
`, genuine, damage))
	rig.Check(m.t, os.Rename(filepath.Join(m.PluginDir, tool), filepath.Join(m.Dir, tool)))
}

// The tools write the superblock last, and its checksum after the rest.
const (
	oldSuperblock = `dd if="$0.old" of="$device" bs=1024 seek=1 conv=fsync`
	oldChecksum   = `dd if="$0.old" of="$device" bs=4 skip=255 seek=511 conv=fsync`
)

func TestInterruptedOfflineGrowthIsRepaired(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct{ tool, damage string }{
		"check with a torn superblock":  {"e2fsck", oldChecksum},
		"resize before the superblock":  {"resize2fs", oldSuperblock},
		"resize with a torn superblock": {"resize2fs", oldChecksum},
		"resize at its end":             {"resize2fs", ""},
	} {
		t.Run(name, func(t *testing.T) {
			c, v := growingOffline(t)
			interrupt(c.m, test.tool, test.damage)
			grow := v.expandOnNode(10 * rig.GiB)
			rig.WantError(t, c.try(grow), codes.Unavailable)
			c.m.Restart()
			c.do(grow)
			c.readBack(0, 0)
			c.m.audit()
			sandbox.Run(t, "e2fsck", "-f", "-n", v.Path())
		})
	}
}

func TestInterruptedGrowthIsNotUndoneOnceSomeoneHasMountedIt(t *testing.T) {
	t.Parallel()
	c, v := growingOffline(t)
	interrupt(c.m, "resize2fs", "")
	grow := v.expandOnNode(48 * rig.MiB)
	rig.WantError(t, c.try(grow), codes.Unavailable)
	c.m.halt()
	byHand, large := filepath.Join(c.m.Dir, "by-hand"), string(fill("x"))
	for len(large) < 20*rig.MiB {
		large += large
	}
	sandbox.Run(t, "mount", "--mkdir", "-o", "loop", v.Path(), byHand)
	rig.Write(t, filepath.Join(byHand, "large"), large)
	c.m.halt()

	c.m.Start()
	c.do(grow)
	c.do(v.publish())
	if got, err := os.ReadFile(filepath.Join(v.Target(), "large")); err != nil || string(got) != large {
		t.Fatalf("a file beyond the old size is damaged: %d bytes (%v), want %d", len(got), err, len(large))
	}
}

func TestOfflineGrowthThatWouldMoveFilesIsRefused(t *testing.T) {
	t.Parallel()
	c, v := growingOffline(t)
	rig.WantError(t, v.NodeExpand(20*rig.GiB), codes.FailedPrecondition, "CAP_SYS_RESOURCE")
	c.do(v.publish())
}

func TestXFSThatGrewTwiceMountsAfterAPowerCut(t *testing.T) {
	t.Parallel()
	need(t, xfsImage)
	m := newMachine(t, layout{state: "ext4"})
	c := m.newClient()
	v := ensurePublished(c, c.make(c.create(xfsImage)))
	for range 2 {
		c.do(v.expandOnNode(v.kind.step))
		for slot := range v.data {
			c.do(c.write(v, slot))
		}
	}
	m.cutPower()
	m.reboot()
	m.Start()
	m.finish()
}
