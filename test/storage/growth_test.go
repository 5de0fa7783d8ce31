package storage

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func expand(t *testing.T, v rig.Volume, bytes int64) (nodeRequired bool) {
	t.Helper()
	resp, err := v.Expand(bytes)
	rig.Check(t, err)
	if resp.GetCapacityBytes() != bytes {
		t.Fatalf("expanded to %d bytes, want %d", resp.GetCapacityBytes(), bytes)
	}
	return resp.GetNodeExpansionRequired()
}

func TestWritesPastTheSizeFailUntilAnOnlineExpansion(t *testing.T) {
	each(t, withLVM(withQuotas(imageExt4, imageXFS, imageRaw, deviceExt4, deviceXFS, deviceRaw), lvmExt4, lvmXFS, lvmRaw), func(t *testing.T, k kind) {
		if k.spec.Filesystem == "ext4" && !growsExt4Online() {
			t.Skip("needs CAP_SYS_RESOURCE to grow ext4 online: make e2e-vm runs it")
		}
		v := k.create(t)
		v.Mount()
		if k.spec.Filesystem == "xfs" {
			exhaust(t, v.Target(), 8*mib) // quicker than writing it all
		}
		file := open(t, v)
		if err := sandbox.Append(file, v.Capacity+mib); !sandbox.Full(err) {
			t.Fatalf("writing past the size gave %v", err)
		}
		larger := v.Capacity + 64*mib
		for range 2 {
			if required := expand(t, v, larger); required != (k.plugin != "quota") {
				t.Errorf("node_expansion_required is %v", required)
			}
		}
		for range 2 {
			rig.Check(t, v.NodeExpand(larger))
		}
		if expand(t, v, larger) {
			t.Error("a grown volume still asks for node expansion")
		}
		rig.Check(t, sandbox.Append(file, 16*mib))
		if err := sandbox.Append(file, 64*mib); !sandbox.Full(err) {
			t.Errorf("writing past the new size gave %v", err)
		}
	})
}

func TestOfflineExpansionTakesEffectAtTheNextMount(t *testing.T) {
	each(t, withLVM(withQuotas(imageExt4, imageXFS, imageRaw, deviceExt4, deviceXFS, deviceRaw), lvmExt4), func(t *testing.T, k kind) {
		v := k.create(t)
		v.Mount()
		put(t, v, "kept")
		v.Unmount()
		expand(t, v, 3*v.Capacity)
		v.Driver.Restart()
		v.Mount()
		wantText(t, v, "kept")
		if k.plugin == "quota" {
			rig.Check(t, fill(t, v.Target(), 2*v.Capacity))
		} else if got := seenBytes(t, v); got < 2*v.Capacity {
			t.Errorf("the workload sees %d bytes", got)
		}
		if expand(t, v, 3*v.Capacity) || v.Problems() != "" {
			t.Errorf("it has not settled: %s", v.Problems())
		}
	})
}

func TestNodeExpansionAloneGrowsEveryDeviceAfterARestart(t *testing.T) {
	each(t, []kind{imageRaw, deviceRaw}, func(t *testing.T, k kind) {
		v := k.create(t)
		v.Mount()
		readOnly := filepath.Join(v.Driver.Dir, "read-only")
		rig.Check(t, v.Publish(readOnly, true))
		v.Driver.Restart()
		rig.Check(t, v.NodeExpand(32*mib))
		for _, path := range []string{v.Target(), readOnly} {
			if got := sandbox.Run(t, "blockdev", "--getsize64", path); got != "33554432" {
				t.Errorf("%s has %s bytes", path, got)
			}
		}
	})
}

// shadow puts a directory at the front of the driver's PATH, and returns it.
func shadow(t *testing.T, d *rig.Driver) string {
	t.Helper()
	dir := filepath.Join(d.Dir, "bin")
	rig.Check(t, os.Mkdir(dir, 0o755))
	d.Env = append(d.Env, "PATH="+dir+":"+os.Getenv("PATH"))
	return dir
}

func TestFailedResizeIsReportedAndDoesNotBlockMounting(t *testing.T) {
	each(t, []kind{imageExt4, imageXFS}, func(t *testing.T, k kind) {
		d := k.prepare(t, roomy)
		bin := shadow(t, d)
		failing, err := exec.LookPath("false")
		rig.Check(t, err)
		for _, tool := range []string{"resize2fs", "xfs_growfs"} {
			rig.Check(t, os.Symlink(failing, filepath.Join(bin, tool)))
		}
		v := d.Start().Create(k.named("volume"))
		expand(t, v, 2*v.Capacity)
		v.Mount()
		put(t, v, "usable")
		for _, when := range []string{"before", "after"} {
			if got := v.Problems(); got != "GrowthFailed" {
				t.Errorf("%s a restart, its problems are %q", when, got)
			}
			d.Restart()
			d.AwaitReplay()
		}
		if v.NodeExpand(2*v.Capacity) == nil || !expand(t, v, 2*v.Capacity) {
			t.Error("the failure was kept from the orchestrator")
		}

		rig.Check(t, os.RemoveAll(bin))
		v.Unmount()
		v.Mount()
		wantText(t, v, "usable")
		if got := seenBytes(t, v); got <= v.Capacity || v.Problems() != "" {
			t.Errorf("with its tools back it has %d bytes and the problems %q", got, v.Problems())
		}
	})
}

func TestExpansionPastTheDiskIsRefusedAndChangesNothing(t *testing.T) {
	each(t, withQuotas(imageExt4), func(t *testing.T, k kind) {
		v := k.create(t)
		before := capacity(t, v.Driver, v.Params).GetAvailableCapacity()
		_, err := v.Expand(2 * roomy)
		rig.WantError(t, err, codes.OutOfRange, "room")
		if v.Size() != v.Capacity || capacity(t, v.Driver, v.Params).GetAvailableCapacity() < before-mib {
			t.Errorf("it now has %d bytes, or holds more room", v.Size())
		}
		v.Mount()
		put(t, v, "usable")
	})
}

func TestSnapshotNeverCatchesAnOfflineResizeHalfway(t *testing.T) {
	k := imageExt4.on("xfs")
	d := k.prepare(t, roomy)
	// Refuses online growth, and while offline leaves the image unusable until it is told to go on.
	script := `#!/bin/sh -e
grep -q "^$1 " /proc/mounts && exit 1
cd "${0%/*}"
dd if="$1" of=head bs=4096 count=1 && dd if=/dev/zero of="$1" bs=4096 count=1 conv=fsync
touch begun
until [ -e go-on ]; do sleep 0.01; done
dd if=head of="$1" conv=fsync
PATH=${PATH#*:} resize2fs "$1"
`
	bin := shadow(t, d)
	rig.Check(t, os.WriteFile(bin+"/resize2fs", []byte(script), 0o755))
	v := d.Start().Create(k.named("volume"))
	expand(t, v, 2*v.Capacity)
	var id string
	release := d.Hold("snapshot.copy.before", func() (err error) {
		id, err = v.Snapshot("snapshot", nil)
		return err
	})
	staged := make(chan error, 1)
	go func() { staged <- v.Stage() }()
	sandbox.Await(t, "the resize begins", func() bool { return exists(bin + "/begun") })
	d.Disarm("snapshot.copy.before")
	sandbox.Await(t, "the snapshot begins", func() bool { return len(d.Entries("snapshots")) > 0 })
	rig.Write(t, bin+"/go-on", "")
	rig.Check(t, release())
	rig.Check(t, <-staged)
	sandbox.Run(t, "e2fsck", "-fn", filepath.Join(d.DataDir, "snapshots", rig.Volume{ID: id}.UUID()))
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
