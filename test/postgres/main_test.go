//go:build e2e

// Package postgres tests undoing as a user would: through the command line, with a real database under load, in a pool
// on an ext4 disk.
package postgres

import (
	"path/filepath"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestMain(m *testing.M) { rig.Main(m) }

// Little WAL brings checkpoints and the reuse of segments within a test's time. With few buffers a changed page is
// written at once, so that snapshots of data and WAL from different moments do not fit together.
var settings = []string{"min_wal_size=32MB", "max_wal_size=48MB", "shared_buffers=1MB"}

type node struct {
	*rig.Driver
	t *testing.T
}

func startNode(t *testing.T) node {
	d := rig.New(t)
	d.DataDir = filepath.Join(sandbox.Disk(t, "ext4", 6*rig.GiB), "data")
	d.AddPool("fast", "4GiB")
	return node{d.Start(), t}
}

// create makes an image in the pool, and mounts it.
func (n node) create(name string, flags ...string) (dir string) {
	n.t.Helper()
	n.Run(append([]string{"volume", "create", name, "--plugin", "image", "--param", "disk=fast"}, flags...)...)
	return n.mount(name)
}

func (n node) mount(name string) (dir string) {
	n.t.Helper()
	dir = filepath.Join(n.Dir, "mnt-"+name)
	n.Run("volume", "mount", name, dir)
	return dir
}

func (n node) unmount(name string) {
	n.t.Helper()
	n.Run("volume", "unmount", name, filepath.Join(n.Dir, "mnt-"+name))
}

type snapshot struct {
	ID     string `json:"id"`
	Name   string `json:"name"`
	Volume string `json:"volume_name"`
	MadeBy string `json:"made_by"`
}
