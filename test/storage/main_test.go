// Package storage tests the real binary on real disks: sizes, growth, devices, capacity and snapshots.
package storage

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/sanity"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

const (
	mib = rig.MiB
	// roomy disks are sparse, so their size costs nothing.
	roomy    = 8 * rig.GiB
	leastXFS = 300 * mib
)

func TestMain(m *testing.M) { sanity.Main(m) }

// kind is a sort of volume, on a disk that can hold it.
type kind struct {
	name   string
	disk   string // its filesystem
	spec   rig.Spec
	plugin string
}

var (
	imageExt4  = kind{"image-ext4", "ext4", rig.Spec{Bytes: 32 * mib, Filesystem: "ext4"}, "image"}
	imageXFS   = kind{"image-xfs", "ext4", rig.Spec{Bytes: leastXFS, Filesystem: "xfs"}, "image"}
	imageRaw   = kind{"image-raw", "ext4", rig.Spec{Bytes: 16 * mib, Block: true}, "image"}
	deviceExt4 = kind{"device-ext4", "ext4", imageExt4.spec, "device"}
	deviceXFS  = kind{"device-xfs", "ext4", imageXFS.spec, "device"}
	deviceRaw  = kind{"device-raw", "ext4", imageRaw.spec, "device"}
	directory  = kind{"mkdir", "ext4", rig.Spec{Bytes: 16 * mib}, "mkdir"}
	executable = kind{"executable", "ext4", directory.spec, "script"}
)

func quotaOn(filesystem string) kind {
	return kind{"quota-" + filesystem, filesystem, directory.spec, "quota"}
}

func (k kind) on(disk string) kind {
	k.name, k.disk = k.name+"-on-"+disk, disk
	return k
}

func withQuotas(kinds ...kind) []kind {
	for _, filesystem := range sandbox.QuotaKinds() {
		kinds = append(kinds, quotaOn(filesystem))
	}
	return kinds
}

func each(t *testing.T, kinds []kind, test func(t *testing.T, k kind)) {
	for _, k := range kinds {
		t.Run(k.name, func(t *testing.T) {
			t.Parallel()
			test(t, k)
		})
	}
}

func (k kind) named(name string) rig.Spec {
	spec := k.spec
	spec.Name, spec.Params = name, rig.Params{"plugin": k.plugin}
	return spec
}

// prepare returns a driver, not yet started, whose data directory is on a new disk.
func (k kind) prepare(t *testing.T, diskBytes int64, args ...string) *rig.Driver {
	t.Helper()
	var disk string
	if k.plugin == "quota" {
		disk = sandbox.QuotaDisk(t, k.disk, diskBytes)
	} else {
		disk = sandbox.Disk(t, k.disk, diskBytes)
	}
	d := rig.New(t, args...)
	d.DataDir = filepath.Join(disk, "data")
	switch k.plugin {
	case "device":
		d.Plugin("device", devicePlugin)
	case "lvm":
		d.Example("lvm")
	case "script":
		d.Plugin("script", rig.Script("", ""))
	}
	return d
}

func (k kind) create(t *testing.T) rig.Volume {
	t.Helper()
	return k.prepare(t, roomy).Start().Create(k.named("volume"))
}

// devicePlugin stands for LVM and its like. Its parameters are ignored; a test may put the volume's file there first.
const devicePlugin = `#!/bin/sh -e
file=$DHV_PLUGIN_DIR/../$DHV_VOLUME_NAME.disk
[ "$1" != fingerprint ] || exec echo '{"version":"1.0.0"}'
device=$(losetup --noheadings --output NAME --associated "$file")
case $1 in
create)
	truncate --size ">$DHV_CAPACITY_MIN_BYTES" "$file"
	[ -n "$device" ] || device=$(losetup --find --show "$file")
	losetup --set-capacity "$device"
	echo "{\"path\":\"$device\"}" ;;
delete)
	[ "$device" != "$DHV_CREATED_PATH" ] || losetup --detach "$device"
	rm -f "$file" ;;
esac
`

func growsExt4Online() bool {
	var caps [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0])
	return sandbox.InVM() || err == nil && caps[0].Effective&(1<<unix.CAP_SYS_RESOURCE) != 0
}

// open opens a mounted volume's device, or a file in it.
func open(t *testing.T, v rig.Volume) *os.File {
	t.Helper()
	path := v.Target()
	if !v.Block {
		path = filepath.Join(path, "file")
	}
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	rig.Check(t, err)
	t.Cleanup(func() { _ = file.Close() })
	return file
}

// put writes a text to a mounted volume and syncs it.
func put(t *testing.T, v rig.Volume, text string) {
	t.Helper()
	file := open(t, v)
	_, err := file.WriteString(text)
	rig.Check(t, errors.Join(err, file.Sync(), file.Close()))
}

func wantText(t *testing.T, v rig.Volume, text string) {
	t.Helper()
	file, got := open(t, v), make([]byte, len(text))
	if _, err := io.ReadFull(file, got); err != nil || string(got) != text {
		t.Errorf("%s holds %q (%v), want %q", v.Name, got, err, text)
	}
	rig.Check(t, file.Close())
}

// fill adds a file of this size to a directory.
func fill(t *testing.T, dir string, bytes int64) error {
	t.Helper()
	file, err := os.CreateTemp(dir, "fill")
	rig.Check(t, err)
	return errors.Join(sandbox.Append(file, bytes), file.Close())
}

// exhaust takes all but about spare bytes of a directory's disk, and returns the file that holds them.
func exhaust(t *testing.T, dir string, spare int64) string {
	t.Helper()
	file, err := os.CreateTemp(dir, "hog")
	rig.Check(t, err)
	var size int64
	for step := int64(rig.GiB); step >= 4096; step /= 4 {
		for unix.Fallocate(int(file.Fd()), 0, size, step) == nil {
			size += step
		}
	}
	if spare > 0 {
		rig.Check(t, file.Truncate(size-spare))
	}
	rig.Check(t, errors.Join(unix.Syncfs(int(file.Fd())), file.Close()))
	return file.Name()
}

func allocated(t *testing.T, path string) int64 {
	t.Helper()
	var stat unix.Stat_t
	rig.Check(t, unix.Stat(path, &stat))
	return stat.Blocks * 512
}

// seenBytes is the size that a workload sees of a mounted image or device.
func seenBytes(t *testing.T, v rig.Volume) int64 {
	t.Helper()
	if v.Block {
		file := open(t, v)
		end, err := file.Seek(0, io.SeekEnd)
		rig.Check(t, errors.Join(err, file.Close()))
		return end
	}
	var stat unix.Statfs_t
	rig.Check(t, unix.Statfs(v.Target(), &stat))
	return int64(stat.Blocks) * stat.Frsize
}

func awaitEmpty(t *testing.T, d *rig.Driver, dirs ...string) {
	t.Helper()
	for _, dir := range dirs {
		sandbox.Await(t, dir+" is empty", func() bool { return len(d.Entries(dir)) == 0 })
	}
}

func awaitNoLoops(t *testing.T, d *rig.Driver) {
	t.Helper()
	sandbox.Await(t, "no loop device is left", func() bool { return len(sandbox.Loops(d.DataDir))+len(sandbox.Loops(d.Dir)) == 0 })
}

func snapshot(t *testing.T, v rig.Volume, name string) string {
	t.Helper()
	id, err := v.Snapshot(name, nil)
	rig.Check(t, err)
	return id
}
