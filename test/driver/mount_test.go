package driver

import (
	"errors"
	"os"
	"syscall"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// withData starts a driver in a mount namespace of its own, as in a container, and gives it a volume that
// holds the file f. So all that the tests see of a mount has reached them by propagation.
func withData(t *testing.T) (*rig.Driver, rig.Volume) {
	t.Helper()
	sandbox.NeedMounts(t)
	sandbox.NeedTools(t, "unshare")
	d := rig.New(t)
	d.Wrapper = []string{"unshare", "--mount", "--propagation", "unchanged"}
	v := d.Start().Create(rig.Spec{Name: "v"})
	rig.Write(t, v.Path()+"/f", "data")
	return d, v
}

func wantMounts(t *testing.T, under string, want int) {
	t.Helper()
	if got := sandbox.Mounts(under); len(got) != want {
		t.Fatalf("mounts under %s: %q, want %d", under, got, want)
	}
}

func wantAbsent(t *testing.T, path string) {
	t.Helper()
	if _, err := os.Lstat(path); !errors.Is(err, os.ErrNotExist) {
		t.Fatalf("%s is still there (%v)", path, err)
	}
}

func mountFlags(t *testing.T, path string) int64 {
	t.Helper()
	var st unix.Statfs_t
	rig.Check(t, unix.Statfs(path, &st))
	return st.Flags
}

func TestReadOnlyHoldsOutsideTheDriversNamespace(t *testing.T) {
	d, v := withData(t)
	writable := v.Mount()
	byMode, byFlag := v, v
	byMode.Mode, byFlag.Flags = csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY, []string{"ro"}
	rig.Check(t, errors.Join(v.Publish(d.Dir+"/field", true), byMode.Publish(d.Dir+"/mode", false), byFlag.Publish(d.Dir+"/flag", false)))
	for _, target := range []string{"/field", "/mode", "/flag"} {
		rig.WantFile(t, d.Dir+target+"/f", "data")
		if err := os.WriteFile(d.Dir+target+"/f", nil, 0o600); !errors.Is(err, syscall.EROFS) {
			t.Errorf("a write through %s gave %v, want EROFS", target, err)
		}
	}
	rig.Write(t, writable+"/f", "the writer still writes")
	rig.WantError(t, v.Publish(d.Dir+"/field", false), codes.AlreadyExists, "other flags")
}

func TestMountFlagsApplyAndUnknownOnesAreRefused(t *testing.T) {
	d, v := withData(t)
	if mountFlags(t, v.Mount())&unix.ST_NODEV == 0 {
		t.Error("a publish is not nodev by default")
	}
	v.Flags = []string{"noexec,nosuid"}
	rig.Check(t, v.Publish(d.Dir+"/strict", false))
	if want := int64(unix.ST_NOEXEC | unix.ST_NOSUID | unix.ST_NODEV); mountFlags(t, d.Dir+"/strict")&want != want {
		t.Errorf("flags are %#x, want %#x among them", mountFlags(t, d.Dir+"/strict"), want)
	}
	for _, flag := range []string{"remount", "rbind", "x-mount.mkdir", "noatime,loop=/dev/loop0", "$(reboot)"} {
		v.Flags = []string{flag}
		rig.WantError(t, v.Publish(d.Dir+"/bad", false), codes.InvalidArgument, "not supported")
	}
	wantAbsent(t, d.Dir+"/bad")
}

func TestMountsNeverStackAndEveryLayerComesOff(t *testing.T) {
	d, v := withData(t)
	done := make(chan error)
	for range 8 {
		go func() { done <- v.Publish(v.Target(), false) }()
	}
	for range 8 {
		rig.Check(t, <-done)
	}
	v.Mount()
	d.Restart()
	v.Mount()
	wantMounts(t, d.Dir, 2)

	sandbox.Run(t, "mount", "--bind", v.Path(), v.Target())
	sandbox.Run(t, "mount", "-t", "tmpfs", "above", v.Target())
	rig.Check(t, v.Unstage())
	rig.WantError(t, v.Delete(), codes.FailedPrecondition, v.Target())
	v.Unmount()
	if left := sandbox.Mounts(v.Target()); len(left) > 0 {
		t.Errorf("layers left: %q", left)
	}
	wantAbsent(t, v.Target())
	rig.WantFile(t, v.Path()+"/f", "data")
}

func TestPublishThroughALinkIsIdempotent(t *testing.T) {
	d, v := withData(t)
	rig.Check(t, os.Mkdir(d.Dir+"/real kubelet", 0o755))
	rig.Check(t, os.Symlink("real kubelet", d.Dir+"/kubelet"))
	for _, target := range []string{"/kubelet/pod", "/kubelet/pod/", "/real kubelet/pod"} {
		rig.Check(t, v.Publish(d.Dir+target, false))
	}
	wantMounts(t, d.Dir, 1)
	rig.Check(t, v.Unpublish(d.Dir+"/kubelet/pod"))
	wantMounts(t, d.Dir, 0)
}

func TestPublishIsRightWhileTheMountTableChanges(t *testing.T) {
	d, v := withData(t)
	v.Mount()
	other := d.Create(rig.Spec{Name: "churn"})
	churned := make(chan error)
	go func() {
		var err error
		for i := 0; i < 100 && err == nil; i++ {
			err = errors.Join(other.Publish(other.Target(), false), other.Unpublish(other.Target()))
		}
		churned <- err
	}()
	for range 100 {
		rig.Check(t, v.Publish(v.Target(), false))
		rig.WantError(t, v.Delete(), codes.FailedPrecondition)
	}
	rig.Check(t, <-churned)
	wantMounts(t, v.Target(), 1)
}

func TestATargetThatIsNotFreeIsRefusedAndLeftAlone(t *testing.T) {
	d, v := withData(t)
	other := d.Create(rig.Spec{Name: "other"})
	foreign := d.Dir + "/foreign"
	rig.Check(t, os.Mkdir(foreign, 0o755))
	sandbox.Run(t, "mount", "-t", "tmpfs", "foreign", foreign)
	for _, target := range []string{v.Mount(), foreign} {
		rig.WantError(t, other.Publish(target, false), codes.AlreadyExists, "something else")
		rig.Check(t, other.Unpublish(target))
		wantMounts(t, target, 1)
	}
	for _, target := range []string{"relative", "/", d.DataDir, other.Path(), v.Path() + "/sub"} {
		rig.WantError(t, v.Publish(target, false), codes.InvalidArgument)
		rig.Check(t, v.Unpublish(target))
	}
	if other.Problems() != "" {
		t.Error("an unpublish removed an empty volume")
	}
}

func TestTeardownGetsThroughForAVolumeThatIsUnknown(t *testing.T) {
	d, v := withData(t)
	v.Mount()
	d.Kill()
	d.DataDir = d.Dir + "/a new start"
	d.Start()
	v.Unmount()
	v.Unmount()
	wantMounts(t, d.Dir, 0)
	wantAbsent(t, v.Target())
	rig.WantFile(t, d.Dir+"/data/volumes/"+v.UUID()+"/f", "data")
}

func TestTeardownRemovesOnlyAnEmptyTarget(t *testing.T) {
	_, v := withData(t)
	rig.Check(t, os.Mkdir(v.Target(), 0o755))
	rig.Write(t, v.Target()+"/written-while-bare", "kept")
	v.Mount()
	v.Unmount()
	rig.WantFile(t, v.Target()+"/written-while-bare", "kept")
}

func TestTeardownDoesNotWaitForAPlugin(t *testing.T) {
	sandbox.NeedMounts(t)
	d := scripted(t, gate, "")
	v := d.Create(script("v"))
	v.Mount()
	open := closeGate(t, d, "v")
	expanded := make(chan error)
	go func() { expanded <- v.NodeExpand(20 * rig.MiB) }()
	awaitCall(t, d, "create v", 2)
	v.Unmount()
	open()
	rig.Check(t, <-expanded)
}

func TestAnEarlyUnstageLeavesPublishesWorking(t *testing.T) {
	d, v := withData(t)
	v.Mount()
	rig.Check(t, v.Unstage())
	rig.Write(t, v.Target()+"/f", "after the unstage")
	rig.WantError(t, v.Delete(), codes.FailedPrecondition)
	rig.Check(t, v.Stage())
	rig.Check(t, v.Publish(d.Dir+"/second", false))
	rig.WantFile(t, d.Dir+"/second/f", "after the unstage")
}
