package rig

import (
	"os/exec"
	"path/filepath"

	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// AddPool gives a driver that is not running a pool on its default disk, and returns where that will be mounted.
// The pool is unmounted when the test ends. Set DataDir first.
func (d *Driver) AddPool(name, size string) string {
	d.t.Helper()
	d.Args = append(d.Args, "--pool", name+"="+size)
	d.CleanUpPools(d.DataDir)
	return filepath.Join(d.DataDir, "pools", name)
}

// CleanUpPools has the pools on a disk unmounted when the test ends, for a test that gives --pool itself.
func (d *Driver) CleanUpPools(diskDir string) {
	d.t.Helper()
	sandbox.NeedRoot(d.t)
	sandbox.NeedTools(d.t, "mkfs.xfs", "xfs_growfs")
	d.t.Cleanup(func() { d.ReleasePools(diskDir) })
}

// ReleasePools kills the driver, and takes away its volumes' mounts and then the pools on a disk, as a reboot would.
func (d *Driver) ReleasePools(diskDir string) {
	d.t.Helper()
	d.KillAndThaw()
	pools := filepath.Join(diskDir, "pools")
	// Loop devices are found by their images' paths. Those are lost once the pool is unmounted, so detach them first.
	for _, device := range sandbox.Loops(pools) {
		_ = exec.Command("losetup", "--detach", device).Run() // A mounted device is detached when its last mount goes.
	}
	for _, dir := range []string{d.Dir, filepath.Join(d.DataDir, "run"), pools} {
		sandbox.Release(dir)
	}
	sandbox.Await(d.t, "the pools' loop devices are gone", func() bool { return len(sandbox.Loops(pools)) == 0 })
}
