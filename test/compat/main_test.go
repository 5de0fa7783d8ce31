//go:build e2e

// Package compat runs the released drivers and this one on the same data, and side by side.
package compat

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestMain(m *testing.M) { rig.Main(m) }

// released returns the path of a file of the release, which "make e2e-compat" unpacks and builds.
func released(t *testing.T, relative string) string { return unpacked(t, "RELEASED_DIR", relative) }

func releasedBinary(t *testing.T) string { return released(t, "bin/hostpath-csi") }

// format1Binary returns the driver of the release before that.
func format1Binary(t *testing.T) string { return unpacked(t, "FORMAT1_DIR", "bin/hostpath-csi") }

func unpacked(t *testing.T, variable, relative string) string {
	t.Helper()
	dir := os.Getenv(variable)
	if dir == "" {
		sandbox.Skip(t, "needs the released drivers: run make e2e-compat")
	}
	return filepath.Join(dir, relative)
}

// useBinary has a driver run a binary. The tests call both releases' admin service too, whose messages they can still
// read, but whose name holds the version 1.
func useBinary(d *rig.Driver, binary string) {
	rename := func(method string) string {
		if d.Binary == rig.Binary() {
			return method
		}
		return strings.Replace(method, adminpb.Admin_ServiceDesc.ServiceName, "hostpathcsi.admin.v1.Admin", 1)
	}
	d.Binary, d.DialOptions = binary, []grpc.DialOption{
		grpc.WithUnaryInterceptor(func(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			return next(ctx, rename(method), req, reply, conn, opts...)
		}),
		grpc.WithStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, next grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			return next(ctx, desc, conn, rename(method), opts...)
		}),
	}
}

// upgradeNode restarts a driver with the binary under test.
func upgradeNode(d *rig.Driver) {
	d.Stop()
	d.Binary = rig.Binary()
	d.Start()
}

// eachFormat runs a test with the release that writes each earlier format of the state.
func eachFormat(t *testing.T, test func(t *testing.T, format int, binary string)) {
	t.Parallel()
	for i, binary := range []string{format1Binary(t), releasedBinary(t)} {
		t.Run(fmt.Sprint("format ", i+1), func(t *testing.T) {
			t.Parallel()
			test(t, i+1, binary)
		})
	}
}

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
	d.DataDir = filepath.Join(disk, "data")
	useBinary(d, binary)
	addPlugins(d)
	return d
}

func addPlugins(d *rig.Driver) {
	d.Plugin("by-id", rig.Script("", ""))
	d.Plugin("by-name", rig.ByName(""))
	d.Plugin("device", rig.DevicePlugin)
	d.Example("tmpfs")
	d.Example("loopfs")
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
