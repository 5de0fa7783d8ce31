package reliability_test

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// layout names the filesystems that are made for the state and for the volumes. With none for the volumes
// they lie beside the state, and with neither all is in a temporary directory.
type layout struct{ state, volumes string }

// inPool, in place of a filesystem for the volumes, puts them in a pool on the state's disk.
const inPool = "pool"

func (l layout) String() string {
	switch {
	case l.state == "":
		return "tmp"
	case l.volumes == "":
		return l.state
	}
	return "state-on-" + l.state + "-volumes-on-" + l.volumes
}

// machine is a driver with its disks and its clients.
type machine struct {
	*rig.Driver
	t       testing.TB
	disks   []string // mount points, the state's first
	btrfs   string   // the mount point of a btrfs that lies in a file on the last disk
	diskDir string   // holds volumes/ and snapshots/
	clients []*client

	// neverFrozen is a kind that random calls don't copy while it is mounted.
	neverFrozen *kind
	pooled      bool
	keeps       bool // deleted volumes are kept, so each delete is followed by a purge
}

func newMachine(t testing.TB, l layout) *machine {
	t.Helper()
	m := &machine{t: t}
	var dirs []string
	for _, filesystem := range []string{l.state, l.volumes} {
		if filesystem != "" && filesystem != inPool {
			dirs = append(dirs, m.addDisk(filesystem))
		}
	}
	m.Driver = rig.New(t, "--overcommit", "100", "--reserve", "0")
	if l.state != "" {
		m.DataDir = filepath.Join(dirs[0], "data")
	}
	if m.diskDir, m.pooled = m.DataDir, l.volumes == inPool; m.pooled {
		m.CleanUpPools(m.DataDir)
		m.diskDir, m.Env = filepath.Join(m.DataDir, "pools", inPool), []string{"HOSTPATH_CSI_POOL=" + inPool + "=2Gi"}
	} else if l.volumes != "" {
		m.diskDir = filepath.Join(dirs[1], "data")
		m.Env = []string{"HOSTPATH_CSI_DISK=default=" + m.diskDir}
	}
	m.Plugin("dir", rig.Script("", ""))
	m.Plugin("device", rig.DevicePlugin)
	t.Cleanup(m.halt)
	m.Start()
	return m
}

// keepDeleted restarts the driver so that it keeps deleted volumes.
func (m *machine) keepDeleted() {
	m.keeps, m.Args = true, append(m.Args, "--keep-deleted", "24h")
	m.Restart()
}

// addDisk returns where a new filesystem is mounted. Few kernels can shut a btrfs down, so that one lies in a file
// on an XFS, whose shutdown drops all that the btrfs has not flushed.
func (m *machine) addDisk(filesystem string) string {
	m.t.Helper()
	if filesystem != "btrfs" {
		m.disks = append(m.disks, sandbox.Disk(m.t, filesystem, 4*rig.GiB))
		return m.disks[len(m.disks)-1]
	}
	sandbox.NeedTools(m.t, "mkfs.btrfs", "btrfs")
	outer := sandbox.Disk(m.t, "xfs", 16*rig.GiB)
	m.disks, m.btrfs = append(m.disks, outer), sandbox.Dir(m.t)
	m.t.Cleanup(m.unmountBtrfs)
	image := outer + "/btrfs.img"
	sandbox.Run(m.t, "truncate", "--size", "8G", image)
	sandbox.Format(m.t, "btrfs", image)
	sandbox.Run(m.t, "sh", "-ec", `mount -o loop "$1" "$0"; btrfs quota enable "$0"; btrfs quota rescan -W "$0"; sync --file-system "$0" "$1"`, m.btrfs, image)
	return m.btrfs
}

func (m *machine) unmountBtrfs() { sandbox.Detach(m.t, m.btrfs, m.disks[len(m.disks)-1]+"/btrfs.img") }

// cutPower makes the disks drop all that has not been synced, and take no more.
func (m *machine) cutPower() {
	m.t.Helper()
	sandbox.CutPower(m.t, m.disks...)
	sandbox.FailWrites(m.diskDir, m.DataDir)
}

// halt ends the driver, and takes away what a reboot would.
func (m *machine) halt() {
	m.t.Helper()
	m.Kill()
	sandbox.ThawBelow(m.t, m.Dir)
	m.awaitChildren()
	if m.pooled {
		m.ReleasePools(m.DataDir)
	}
	for _, dir := range []string{m.Dir, m.DataDir, m.diskDir} {
		sandbox.Release(dir)
	}
	sandbox.Await(m.t, "the loop devices are gone", func() bool { return len(sandbox.Loops(m.diskDir)) == 0 })
}

// reboot leaves the driver ready to be started, on disks that have been mounted anew.
func (m *machine) reboot() {
	m.t.Helper()
	m.halt()
	if m.btrfs != "" {
		m.unmountBtrfs()
		defer sandbox.Run(m.t, "mount", "-o", "loop", m.disks[len(m.disks)-1]+"/btrfs.img", m.btrfs)
	}
	sandbox.Remount(m.t, m.disks...)
	for _, c := range m.clients {
		for _, v := range c.volumes {
			v.staged, v.published = false, false
		}
	}
}

// awaitChildren waits until the driver is the only process that any of its runs has left. Plugins and
// tools are known by the paths in their environment.
func (m *machine) awaitChildren() {
	m.t.Helper()
	sandbox.Await(m.t, "the driver's children have ended", func() bool {
		files, _ := filepath.Glob("/proc/[0-9]*/environ")
		return !slices.ContainsFunc(files, func(file string) bool {
			environ, _ := os.ReadFile(file)
			return bytes.Contains(environ, []byte("="+m.Dir+"/")) && file != "/proc/"+strconv.Itoa(m.PID())+"/environ"
		})
	})
}
