package pools_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestAPoolIsADiskWithInstantSnapshots(t *testing.T) {
	n := newNode(t).start()
	n.wantWhole(320 * rig.MiB)
	if disks := n.disks(); len(disks) != 2 || disks[1].Name != "fast" || disks[0].ReservedBytes != 320*rig.MiB {
		t.Fatalf("the disks are %+v; want the pool last, and promised on its host", disks)
	}
	wantWords(t, n.Run("doctor"), "disk fast", "320MiB, fully allocated", "snapshots of images are instant")

	v := n.volumeInUse("db")
	snapshot, err := v.Snapshot("s", nil)
	rig.Check(t, err)
	spec := inPool("copy")
	spec.FromSnapshot = snapshot
	rig.WantFile(t, n.Create(spec).Mount()+"/file", "db")

	device := filepath.Base(n.devices()[0])
	for attribute, want := range map[string]string{"loop/dio": "1", "loop/autoclear": "1", "queue/discard_max_bytes": "0", "queue/write_cache": "write back"} {
		rig.WantFile(t, filepath.Join("/sys/block", device, attribute), want+"\n")
	}
	if out, err := exec.Command("fstrim", n.pool).CombinedOutput(); err == nil || !strings.Contains(string(out), "not supported") {
		t.Errorf("fstrim gave %v: %s", err, out)
	}
	n.wantWhole(320 * rig.MiB)
}

func TestAPoolOutlivesTheDriverAndGrowsInUse(t *testing.T) {
	n := rigWithPool(t)
	v := n.volumeInUse("db")
	before := n.devices()
	for _, step := range []struct {
		size  string
		bytes int64
	}{{"320Mi", 320 * rig.MiB}, {"500M", 477 * rig.MiB}, {"640Mi", 640 * rig.MiB}} {
		n.Stop()
		rig.Write(t, v.Target()+"/"+step.size, "written without a driver")
		n.Args = []string{"--pool", "fast=" + step.size + ":default"}
		n.start().wantWhole(step.bytes)
		if now := n.devices(); !slices.Equal(now, before) {
			t.Fatalf("the device has gone from %s to %s", before, now)
		}
	}
	big := inPool("larger than the pool was")
	big.Bytes = 400 * rig.MiB
	rig.Check(t, n.Create(big).Delete())
	v.Unmount()
	n.Stop()
	unmount(t, n.pool)
	sandbox.Await(t, "the device goes with the mount", func() bool { return len(n.devices()) == 0 })
	n.start().wantWhole(640 * rig.MiB)
	wantData(t, v)
}

// rigWithPool is a node as other packages' tests make one.
func rigWithPool(t *testing.T) *node {
	n := &node{Driver: rig.New(t), t: t}
	n.pool = n.AddPool("fast", "320Mi")
	return n.start()
}

func TestANewContainerFindsThePoolThatIsInUse(t *testing.T) {
	// In these scripts $0 is the data directory, and $VIEW an empty directory.
	for name, prepare := range map[string]string{
		"it is given the mount": `true`,
		"the mount is gone":     `umount --lazy "$0/pools/fast"`,
		// A bind that is not recursive shares events with the host, but lacks the mounts that the host has already.
		"it is not given the mount": `mount --make-private "$(findmnt -no TARGET -T "$VIEW")"; mount --bind "$0" "$VIEW"
			mount --make-rprivate "${0%/data}"; umount --lazy "$0/pools/fast"; mount --bind "$VIEW" "$0"; test ! -e "$0/pools/fast/volumes"`,
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			n.Env = append(n.Env, "VIEW="+sandbox.Dir(t))
			v := n.start().volumeInUse("db")
			before := n.devices()
			n.Wrapper = []string{"unshare", "--mount", "--propagation", "unchanged", "sh", "-ec", prepare + `; exec "$@"`, n.DataDir}
			for range 2 {
				n.Restart()
				n.wantWhole(320 * rig.MiB)
				if now := n.devices(); !slices.Equal(now, before) || v.Problems() != "" {
					t.Fatalf("the device has gone from %s to %s, and the volume has the problems %q", before, now, v.Problems())
				}
				rig.Write(t, v.Target()+"/more", "data")
				rig.WantError(t, v.Delete(), codes.FailedPrecondition, "mounted")
			}
		})
	}
}

func TestNothingOverlapsThePools(t *testing.T) {
	n := newNode(t)
	n.Args = []string{"--allow-path", n.disk}
	v := n.start().Create(rig.Spec{Name: "elsewhere"})
	wantRefused := func(paths ...string) {
		t.Helper()
		for _, path := range paths {
			rig.Check(t, os.MkdirAll(path, 0o700))
			_, err := n.TryCreate(rig.Spec{Name: "registered", Params: rig.Params{"path": path}})
			rig.WantError(t, err, codes.InvalidArgument, "overlaps the driver's directory")
			rig.WantError(t, v.Publish(path, false), codes.InvalidArgument, "overlaps the driver's directory")
		}
	}
	wantRefused(n.DataDir+"/pools", n.DataDir+"/pools/other", n.pool, n.pool+"/inside", n.pool+"/volumes")
	n.with().Restart()
	wantRefused(n.DataDir+"/pools", n.pool, n.pool+"/volumes")
}

func TestDirectoriesAndPluginsWorkInAPool(t *testing.T) {
	n := newNode(t)
	n.Plugin("dir", rig.Script("", ""))
	n.start()
	for _, plugin := range []string{"mkdir", "dir"} {
		v := n.Create(rig.Spec{Name: plugin, Bytes: rig.MiB, Params: rig.Params{"plugin": plugin, "disk": "fast"}})
		rig.Write(t, v.Mount()+"/file", plugin)
		rig.WantFile(t, n.pool+"/volumes/"+v.UUID()+"/file", plugin)
		n.halt()
		wantData(t, v.Driver.Start().Create(v.Spec))
		rig.WantError(t, v.Delete(), codes.FailedPrecondition, "mounted")
		v.Unmount()
		rig.Check(t, v.Delete())
	}
	sandbox.Await(t, "the trash is emptied", func() bool { return len(names(n.pool+"/trash"))+len(names(n.pool+"/volumes")) == 0 })
}

func TestAPoolOnBtrfsIsWrittenInPlace(t *testing.T) {
	n := newNodeOn(t, "btrfs").start()
	v := n.volumeInUse("db")
	if flags := strings.Fields(sandbox.Run(t, "lsattr", n.file()))[0]; !strings.Contains(flags, "C") {
		t.Errorf("the file has the flags %s, so its blocks are not its own for good", flags)
	}
	n.with("fast=400Mi").Restart()
	n.wantWhole(400 * rig.MiB)
	wantData(t, v)
}

func TestADeviceThatWasLeftWithoutFlushesGetsThemBack(t *testing.T) {
	n := newNode(t).start()
	mode := filepath.Join("/sys/block", filepath.Base(n.devices()[0]), "queue/write_cache")
	// Holding the device keeps it the pool's, so no other test meets it like this.
	device, err := os.Open(n.devices()[0])
	rig.Check(t, err)
	defer func() { _ = device.Close() }()
	n.Stop()
	unmount(t, n.pool)
	rig.Check(t, os.WriteFile(mode, []byte("write through"), 0))
	defer func() { _ = os.WriteFile(mode, []byte("write back"), 0) }()
	n.start()
	rig.WantFile(t, mode, "write back\n")
}

func TestHolesInThePoolsFileAreFilled(t *testing.T) {
	n := newNode(t).start()
	v := n.volumeInUse("db")
	n.halt()
	sandbox.Run(t, "cp", "--sparse=always", n.file(), n.disk+"/copy")
	rig.Check(t, os.Rename(n.disk+"/copy", n.file()))
	if allocated := stat(t, n.file()).Blocks * 512; allocated > 200*rig.MiB {
		t.Fatalf("the file still has %d bytes allocated", allocated)
	}
	n.start().wantWhole(320 * rig.MiB)
	wantData(t, v)
}
