package safety

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func threadsOf(t *testing.T, d *rig.Driver) int {
	tasks, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", d.PID()))
	rig.Check(t, err)
	return len(tasks)
}

// scrape asks for the metrics.
func scrape(t *testing.T, address string) string {
	answer, err := http.Get("http://" + address + "/metrics")
	rig.Check(t, err)
	defer func() { _ = answer.Body.Close() }()
	text, err := io.ReadAll(answer.Body)
	rig.Check(t, err)
	return string(text)
}

func onDisk(k kind, name, disk string) rig.Spec {
	spec := k.named(name)
	spec.Params = maps.Clone(spec.Params)
	spec.Params["disk"] = disk
	return spec
}

// wantOthersWork takes a new volume through its life, and asks for all that covers the whole node.
func wantOthersWork(t *testing.T, d *rig.Driver, address, reported string) {
	t.Helper()
	rig.Check(t, soon(t, "a volume's life", func() error {
		v, err := d.TryCreate(plainDir.named("elsewhere"))
		if err != nil {
			return err
		}
		id, err := v.Snapshot("s", nil)
		_, growErr := v.Expand(32 * rig.MiB)
		return errors.Join(err, growErr, v.Publish(v.Target(), false), v.Unpublish(v.Target()), d.DeleteSnapshot(id), v.Delete())
	}))
	rig.Check(t, soon(t, "the capacity", func() error {
		_, err := d.Controller.GetCapacity(d.Context(), &csi.GetCapacityRequest{})
		return err
	}))
	for _, command := range [][]string{{"volume", "list", "--json"}, {"doctor"}} {
		var out string
		rig.Check(t, soon(t, command[0], func() error { out, _ = d.TryRun(command...); return nil }))
		if !strings.Contains(out, reported) || !strings.Contains(out, "does not answer") {
			t.Errorf("%s does not report it:\n%s", command[0], out)
		}
	}
	rig.Check(t, soon(t, "the backup", d.Command("state", "backup", sandbox.Dir(t)+"/backup").Run))
	sandbox.Await(t, "the metrics report it", func() bool { return strings.Contains(scrape(t, address), `reason="`+reported+`"`) })
}

func TestADiskThatHangsHarmsOnlyItsOwnVolumes(t *testing.T) {
	const address = "127.0.0.1:9105"
	disk := newFuseDisk(t)
	d := newDriver(t, "--disk", "slow="+disk.dir+"/below", "--http-listen", address).Start()
	var suffering []rig.Volume
	for _, k := range []kind{plainDir, byID} {
		v := d.Create(onDisk(k, k.name, "slow"))
		put(t, v.Mount()+"/file", "data")
		v.Unmount()
		suffering = append(suffering, v)
	}
	disk.hang(t)

	before := threadsOf(t, d)
	var calls sync.WaitGroup
	for i := range 100 {
		calls.Go(func() {
			v := suffering[i%len(suffering)]
			_, err := d.TryCreate(onDisk(plainDir, fmt.Sprint("new-", i), "slow"))
			for _, err := range []error{err, v.Publish(v.Target(), false), v.Delete()} {
				if err == nil || !strings.Contains(err.Error(), "does not answer") {
					t.Errorf("a call for the disk gave %v", err)
				}
			}
		})
	}
	wantOthersWork(t, d, address, "DiskHung")
	if calls.Wait(); threadsOf(t, d) > before+20 {
		t.Errorf("the threads have gone from %d to %d", before, threadsOf(t, d))
	}

	rig.Check(t, soon(t, "the stop", func() error { d.Stop(); return nil }))
	rig.Check(t, soon(t, "the check", func() error { _, _ = d.TryRun("state", "check"); return nil }))
	rig.Check(t, soon(t, "the start", func() error { d.Start(); return nil }))
	wantOthersWork(t, d, address, "DiskHung")

	rig.Check(t, disk.server.Signal(syscall.SIGCONT))
	for _, v := range suffering {
		sandbox.Await(t, "the volume is well again", func() bool { return v.Problems() == "" })
		wantText(t, v.Mount()+"/file", "data")
		v.Unmount()
	}
}

func TestABorrowedDirectoryThatHangsHarmsOnlyItsOwnVolume(t *testing.T) {
	const address = "127.0.0.1:9106"
	disk := newFuseDisk(t)
	for _, name := range []string{"/static", "/registered"} {
		rig.Check(t, os.Mkdir(disk.dir+name, 0o700))
	}
	d := newDriver(t, "--static", "shared="+disk.dir+"/static", "--allow-path", disk.dir, "--http-listen", address).Start()
	v := d.Create(rig.Spec{Name: "registered", Params: rig.Params{"path": disk.dir + "/registered"}})
	disk.hang(t)
	wantOthersWork(t, d, address, "FilesystemFailed")
	rig.WantError(t, soon(t, "the publish", func() error { return v.Publish(v.Target(), false) }), codes.FailedPrecondition, "does not answer")
	rig.WantError(t, soon(t, "the delete", v.Delete), codes.FailedPrecondition, "does not answer")
	rig.Check(t, soon(t, "the stop", func() error { d.Stop(); return nil }))
	rig.Check(t, soon(t, "the start", func() error { d.Start(); return nil }))
	wantOthersWork(t, d, address, "FilesystemFailed")
	rig.Check(t, disk.server.Signal(syscall.SIGCONT))
}
