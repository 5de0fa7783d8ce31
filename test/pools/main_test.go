// Package pools_test tests pools with the real binary, on real disks.
package pools_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestMain(m *testing.M) { rig.MainWithoutRace(m) }

// node is a driver whose data directory is on a disk of its own, with the pool "fast" on it.
type node struct {
	*rig.Driver
	t    *testing.T
	disk string // the mount point of the host disk
	pool string // and of the pool
}

func newNode(t *testing.T) *node {
	t.Helper()
	return newNodeOn(t, "ext4")
}

func newNodeOn(t *testing.T, filesystem string) *node {
	t.Helper()
	n := &node{t: t, disk: sandbox.Disk(t, filesystem, 2*rig.GiB)}
	n.Driver = rig.New(t)
	n.DataDir = n.disk + "/data"
	n.pool = n.DataDir + "/pools/fast"
	n.CleanUpPools(n.DataDir)
	return n.with("fast=320Mi")
}

// with sets the pools for the next start, and for offline commands.
func (n *node) with(pools ...string) *node {
	n.Env = append(slices.DeleteFunc(n.Env, func(v string) bool { return strings.HasPrefix(v, "HOSTPATH_CSI_POOL=") }),
		"HOSTPATH_CSI_POOL="+strings.Join(pools, ","))
	return n
}

func (n *node) start() *node {
	n.t.Helper()
	n.Start()
	return n
}

func (n *node) file() string { return n.pool + ".img" }

// halt takes away what a reboot would.
func (n *node) halt() { n.ReleasePools(n.DataDir) }

// unmount waits, since the device of an image that was mounted takes a moment to let go of its file.
func unmount(t *testing.T, dir string) {
	t.Helper()
	sandbox.Await(t, dir+" is unmounted", func() bool { return unix.Unmount(dir, 0) == nil })
}

func inPool(name string) rig.Spec {
	return rig.Spec{Name: name, Bytes: 32 * rig.MiB, Params: rig.Params{"plugin": "image", "disk": "fast"}}
}

// volumeInUse returns a mounted image in the pool that holds a synced file.
func (n *node) volumeInUse(name string) rig.Volume {
	n.t.Helper()
	v := n.Create(inPool(name))
	rig.Write(n.t, v.Mount()+"/file", name)
	return v
}

func wantData(t *testing.T, v rig.Volume) {
	t.Helper()
	rig.WantFile(t, v.Mount()+"/file", v.Name)
}

func wantWords(t *testing.T, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Fatalf("want %q in:\n%s", word, text)
		}
	}
}

func stat(t *testing.T, path string) (st unix.Stat_t) {
	t.Helper()
	rig.Check(t, unix.Stat(path, &st))
	return st
}

func names(dir string) (list []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		list = append(list, entry.Name())
	}
	return list
}

// devices returns the loop devices on the pool's file. They are found by its inode, as the path may be another namespace's.
func (n *node) devices() []string {
	n.t.Helper()
	return strings.Fields(sandbox.Run(n.t, "losetup", "--noheadings", "--output", "NAME", "--associated", n.file()))
}

// wantWhole checks all that holds for a pool in working order.
func (n *node) wantWhole(bytes int64) {
	n.t.Helper()
	if st := stat(n.t, n.file()); st.Size != bytes || st.Blocks*512 < bytes || st.Blocks*512 > bytes+2*rig.MiB {
		n.t.Fatalf("the file has %d bytes, of which %d are allocated; want %d", st.Size, st.Blocks*512, bytes)
	}
	if mounts, devices := sandbox.Mounts(n.pool), n.devices(); len(mounts) != 1 || len(devices) != 1 {
		n.t.Fatalf("the pool has the mounts %q and the devices %q; want one of each", mounts, devices)
	}
	const logBytes = 64 * rig.MiB
	var fs unix.Statfs_t
	rig.Check(n.t, unix.Statfs(n.pool, &fs))
	if total := int64(fs.Blocks) * fs.Bsize; total != bytes-logBytes {
		n.t.Fatalf("the filesystem has %d bytes in a file of %d", total, bytes)
	}
	if got := names(filepath.Dir(n.pool)); !slices.Equal(got, []string{"fast", "fast.img"}) {
		n.t.Fatalf("pools/ holds %q", got)
	}
	rig.Check(n.t, n.Create(inPool("trial")).Delete())
}

type diskStatus struct {
	Name           string `json:"name"`
	ReservedBytes  int64  `json:"reserved_bytes"`
	AvailableBytes int64  `json:"available_bytes"`
}

func (n *node) disks() []diskStatus {
	n.t.Helper()
	var nodes []struct {
		Disks []diskStatus `json:"disks"`
	}
	rig.Check(n.t, json.Unmarshal([]byte(n.Run("node", "list", "--json")), &nodes))
	return nodes[0].Disks
}

// wantAbsent checks a running driver whose pool cannot be used, for a reason with these words.
func (n *node) wantAbsent(words ...string) {
	n.t.Helper()
	_, err := n.TryCreate(inPool("refused"))
	wantWords(n.t, fmt.Sprint(err), words...)
	out, err := n.TryRun("doctor")
	if wantWords(n.t, out, words...); err == nil {
		n.t.Fatalf("doctor passes:\n%s", out)
	}
	if len(sandbox.Mounts(n.pool)) == 0 && len(names(n.pool)) > 0 {
		n.t.Fatalf("the bare mount point holds %q", names(n.pool))
	}
	rig.Check(n.t, n.Create(rig.Spec{Name: "elsewhere"}).Delete())
}

// refusal returns the one line with which a start is refused.
func (n *node) refusal() string {
	n.t.Helper()
	before := len(n.Log())
	if n.TryStart() {
		n.t.Fatal("the driver has started")
	}
	line := strings.TrimSpace(n.Log()[before:])
	if strings.Contains(line, "\n") {
		n.t.Fatalf("the refusal is not one line:\n%s", line)
	}
	return line
}

// listing describes all that a directory holds, mounts included, so that any change shows.
func listing(t *testing.T, dir string) string {
	t.Helper()
	args := []string{dir, "-mindepth", "1"}
	if len(sandbox.Mounts(dir)) > 1 {
		// A mounted pool writes to its file unasked.
		args = append(args, "-name", "*.img", "-printf", `%p %i %s\n`, "-o")
	}
	return sandbox.Run(t, "find", append(args, "-printf", `%p %D %i %s %T@\n`)...)
}
