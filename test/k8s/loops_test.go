//go:build e2e

package k8s

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// eachLoop visits the loop devices of files on the node's disks and in its pools, and those that the kubelet stacked on them.
// They are told by device number, since their paths are those of other mount namespaces. Each is held open
// until the end, so that it cannot become somebody else's.
func (n *node) eachLoop(t *testing.T, visit func(device *os.File)) {
	own := map[uint64]bool{}
	for _, disk := range n.disks {
		var stat unix.Stat_t
		rig.Check(t, unix.Stat(disk, &stat))
		own[stat.Dev] = true
	}
	attached, err := filepath.Glob("/sys/block/loop*/loop")
	rig.Check(t, err)
	var found []*os.File
	// Each round finds the devices that rest on those of the round before.
	for before := 0; before < len(own); {
		before = len(own)
		for _, dir := range attached {
			device, err := os.Open("/dev/" + filepath.Base(filepath.Dir(dir)))
			if err != nil {
				continue
			}
			var stat unix.Stat_t
			rig.Check(t, unix.Fstat(int(device.Fd()), &stat))
			status, err := unix.IoctlLoopGetStatus64(int(device.Fd()))
			if err != nil || own[stat.Rdev] || !own[status.Device] && !own[status.Rdevice] {
				_ = device.Close()
				continue
			}
			own[stat.Rdev] = true
			found = append(found, device)
		}
	}
	for _, device := range found {
		visit(device)
		_ = device.Close()
	}
}

func (n *node) loops(t *testing.T) []string {
	var names []string
	n.eachLoop(t, func(device *os.File) { names = append(names, device.Name()) })
	return names
}
