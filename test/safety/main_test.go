// Package safety puts the real binary into the situations in which a driver could lose data, leave a workload
// frozen, or call a dead volume healthy. Each test is a table of one kind of situation.
package safety

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestMain(m *testing.M) { rig.Main(m) }

// kind is a sort of volume.
type kind struct {
	name string
	spec rig.Spec
}

func of(plugin string) rig.Params { return rig.Params{"plugin": plugin} }

var (
	plainDir   = kind{"mkdir", rig.Spec{Bytes: 16 * rig.MiB, Params: of("mkdir")}}
	quotaDir   = kind{"quota", rig.Spec{Bytes: 16 * rig.MiB, Params: of("quota")}}
	byID       = kind{"by-id", rig.Spec{Bytes: 16 * rig.MiB, Params: of("by-id")}}
	byName     = kind{"by-name", rig.Spec{Bytes: 16 * rig.MiB, Params: of("by-name")}}
	tmpfsDir   = kind{"tmpfs", rig.Spec{Bytes: 16 * rig.MiB, Params: of("tmpfs")}}
	ext4Image  = kind{"image-ext4", rig.Spec{Bytes: 16 * rig.MiB, Params: rig.Params{"plugin": "image", "thin": "true"}, Filesystem: "ext4"}}
	xfsImage   = kind{"image-xfs", rig.Spec{Bytes: 300 * rig.MiB, Params: rig.Params{"plugin": "image", "thin": "true"}, Filesystem: "xfs"}}
	rawImage   = kind{"image-raw", rig.Spec{Bytes: 16 * rig.MiB, Params: rig.Params{"plugin": "image", "thin": "true"}, Block: true}}
	ext4Device = kind{"device-ext4", rig.Spec{Bytes: 16 * rig.MiB, Params: of("device"), Filesystem: "ext4"}}
	rawDevice  = kind{"device-raw", rig.Spec{Bytes: 16 * rig.MiB, Params: of("device"), Block: true}}
)

func (k kind) named(name string) rig.Spec {
	spec := k.spec
	spec.Name = name
	return spec
}

// newDriver prepares a driver that has the plugins of all kinds.
func newDriver(t *testing.T, args ...string) *rig.Driver {
	t.Helper()
	sandbox.NeedRoot(t)
	d := rig.New(t, args...)
	d.Plugin("by-id", rig.Script("", ""))
	d.Plugin("by-name", rig.ByName(""))
	d.Plugin("device", rig.DevicePlugin)
	d.Example("tmpfs")
	return d
}

// start starts a driver on a disk that suits the kind.
func (k kind) start(t *testing.T) *rig.Driver {
	t.Helper()
	if k.name != quotaDir.name {
		return newDriver(t).Start()
	}
	disk := sandbox.QuotaDisk(t, "btrfs", rig.GiB)
	d := newDriver(t)
	d.DataDir = filepath.Join(disk, "data")
	return d.Start()
}

// eachKind runs a test side by side for each kind.
func eachKind(t *testing.T, kinds []kind, test func(t *testing.T, k kind)) {
	for _, k := range kinds {
		t.Run(k.name, func(t *testing.T) {
			t.Parallel()
			test(t, k)
		})
	}
}

// fileIn returns where a test keeps its data: in a raw volume's device, or in a file of any other volume.
func fileIn(v rig.Volume, mountPoint string) string {
	if v.Block {
		return mountPoint
	}
	return filepath.Join(mountPoint, "file")
}

func put(t *testing.T, path, text string) {
	t.Helper()
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	rig.Check(t, err)
	_, err = file.WriteString(text)
	rig.Check(t, errors.Join(err, file.Sync(), file.Close()))
}

func startsWith(path, text string) bool {
	data, _ := os.ReadFile(path)
	return strings.HasPrefix(string(data), text)
}

func wantText(t *testing.T, path, text string) {
	t.Helper()
	if !startsWith(path, text) {
		t.Fatalf("%s does not hold %q", path, text)
	}
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

// withData returns an unmounted volume that holds its own name.
func withData(t *testing.T, d *rig.Driver, spec rig.Spec) rig.Volume {
	t.Helper()
	v := d.Create(spec)
	put(t, fileIn(v, v.Mount()), v.Name)
	v.Unmount()
	return v
}

func wantProblems(t *testing.T, v rig.Volume, want string) {
	t.Helper()
	if got := v.Problems(); got != want {
		t.Errorf("the problems of %s are %q, want %q", v.Name, got, want)
	}
}

// doctor returns the failures that the command prints.
func doctor(d *rig.Driver) string {
	out, _ := d.TryRun("doctor")
	_, failures, _ := strings.Cut(out, "FAIL")
	return failures
}

// background starts a process that is killed by the returned function, or else when the test ends.
func background(t *testing.T, cmd *exec.Cmd) (kill func()) {
	t.Helper()
	rig.Check(t, cmd.Start())
	kill = func() {
		_ = cmd.Process.Signal(syscall.SIGKILL)
		_ = cmd.Wait()
	}
	t.Cleanup(kill)
	return kill
}

// soon returns the result of a call that must not hang.
func soon(t *testing.T, what string, call func() error) error {
	t.Helper()
	result := make(chan error, 1)
	go func() { result <- call() }()
	select {
	case err := <-result:
		return err
	case <-time.After(30 * time.Second):
		t.Fatalf("%s hangs", what)
		return nil
	}
}

// fuseDisk is a directory behind a FUSE server, which a test can stop or kill.
type fuseDisk struct {
	dir    string
	server *os.Process
}

func newFuseDisk(t *testing.T, options ...string) fuseDisk {
	t.Helper()
	sandbox.NeedRoot(t)
	sandbox.NeedTools(t, "bindfs")
	base := sandbox.Dir(t)
	for _, name := range []string{"backing", "disk"} {
		rig.Check(t, os.Mkdir(filepath.Join(base, name), 0o755))
	}
	// Without caching, every look at the disk reaches the server.
	cmd := exec.Command("bindfs", append(options, "-f", "-o", "attr_timeout=0,entry_timeout=0", base+"/backing", base+"/disk")...)
	background(t, cmd)
	sandbox.Await(t, "the FUSE server has mounted", func() bool { return len(sandbox.Mounts(base)) == 1 })
	t.Cleanup(func() { sandbox.Release(base + "/disk") })
	return fuseDisk{base + "/disk", cmd.Process}
}

// hang stops the server until the test ends.
func (f fuseDisk) hang(t *testing.T) {
	rig.Check(t, f.server.Signal(syscall.SIGSTOP))
	t.Cleanup(func() { _ = f.server.Signal(syscall.SIGCONT) })
	// A request that one of its threads had read meanwhile would keep the kernel from ever ending the caller.
	sandbox.Await(t, "the FUSE server has stopped", func() bool {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stat", f.server.Pid))
		return !slices.ContainsFunc(threads, func(stat string) bool {
			text, _ := os.ReadFile(stat)
			return !strings.Contains(string(text), ") T ")
		})
	})
}
