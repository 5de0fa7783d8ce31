//go:build e2e

// Package compat runs the released driver and this one on the same data, and side by side.
package compat

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/sandbox"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// released returns the path of a file of the release, which "make e2e-compat" unpacks and builds.
func released(t *testing.T, relative string) string {
	t.Helper()
	dir := os.Getenv("RELEASED_DIR")
	if dir == "" {
		sandbox.Skip(t, "needs the released driver: run make e2e-compat")
	}
	return filepath.Join(dir, relative)
}

func releasedBinary(t *testing.T) string { return released(t, "bin/hostpath-csi") }

func of(plugin string) rig.Params { return rig.Params{"plugin": plugin} }

// kinds holds every kind of volume that can be made on any node.
var kinds = []rig.Spec{
	{Name: "mkdir", Bytes: 16 * rig.MiB},
	{Name: "quota", Bytes: 16 * rig.MiB, Params: of("quota")},
	{Name: "ext4", Bytes: 16 * rig.MiB, Params: of("image"), Filesystem: "ext4"},
	{Name: "xfs", Bytes: 300 * rig.MiB, Params: rig.Params{"plugin": "image", "thin": "true"}, Filesystem: "xfs"},
	{Name: "raw", Bytes: 16 * rig.MiB, Params: of("image"), Block: true},
	{Name: "by-id", Bytes: 16 * rig.MiB, Params: of("by-id")},
	{Name: "by-name", Bytes: 16 * rig.MiB, Params: of("by-name")},
	{Name: "tmpfs", Bytes: 16 * rig.MiB, Params: of("tmpfs")},
	{Name: "loopfs", Bytes: 16 * rig.MiB, Params: of("loopfs")},
	{Name: "device-ext4", Bytes: 16 * rig.MiB, Params: of("device"), Filesystem: "ext4"},
	{Name: "device-raw", Bytes: 16 * rig.MiB, Params: of("device"), Block: true},
}

// newNode prepares a driver that can make every kind of volume.
func newNode(t *testing.T, binary string) *rig.Driver {
	t.Helper()
	disk := sandbox.QuotaDisk(t, "btrfs", 8*rig.GiB)
	d := rig.New(t)
	d.Binary, d.DataDir = binary, filepath.Join(disk, "data")
	d.Plugin("by-id", rig.Script("", ""))
	d.Plugin("by-name", rig.ByName(""))
	d.Plugin("device", rig.DevicePlugin)
	d.Example("tmpfs")
	d.Example("loopfs")
	return d
}

// dataFile returns a mounted volume's device, or a file in it.
func dataFile(v rig.Volume) string {
	if v.Block {
		return v.Target()
	}
	return filepath.Join(v.Target(), "file")
}

// fill mounts a volume, and writes its name to it.
func fill(t *testing.T, v rig.Volume) rig.Volume {
	t.Helper()
	v.Mount()
	file, err := os.OpenFile(dataFile(v), os.O_WRONLY|os.O_CREATE, 0o600)
	rig.Check(t, err)
	_, err = file.WriteString(v.Name)
	rig.Check(t, errors.Join(err, file.Sync(), file.Close()))
	return v
}

// wantData mounts a volume, which may be mounted already, and checks its text and its health.
func wantData(t *testing.T, v rig.Volume, text string) {
	t.Helper()
	v.Mount()
	if data, err := os.ReadFile(dataFile(v)); err != nil || string(bytes.TrimRight(data, "\x00")) != text {
		t.Fatalf("volume %s holds %.20q (%v), want %q", v.Name, data, err, text)
	}
	if problems := v.Problems(); problems != "" {
		t.Errorf("volume %s has the problems %s", v.Name, problems)
	}
}

func snapshot(t *testing.T, v rig.Volume) string {
	t.Helper()
	id, err := v.Snapshot("of-"+v.Name, nil)
	rig.Check(t, err)
	return id
}

func remove(t *testing.T, v rig.Volume) {
	t.Helper()
	v.Unmount()
	rig.Check(t, v.Delete())
}
