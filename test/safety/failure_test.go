package safety

import (
	"io"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func shutDown(t *testing.T, mountPoint string) {
	sandbox.Run(t, "xfs_io", "-x", "-c", "shutdown", mountPoint)
}

// ext4Error has an ext4 meet an error, after which it takes no more writes.
func ext4Error(t *testing.T, mountPoint string) {
	sandbox.Run(t, "sh", "-c", `mount -o remount,errors=remount-ro "$0" && echo test >"/sys/fs/ext4/$(basename "$(findmnt -nfo SOURCE "$0")")/trigger_fs_error"`, mountPoint)
}

// wantWorksOrFails publishes a volume anew and again, and wants each either to fail with the fix or to be writable.
func wantWorksOrFails(t *testing.T, v rig.Volume) {
	t.Helper()
	for _, target := range []string{v.Driver.Dir + "/new", v.Target()} {
		if err := v.Publish(target, false); err != nil {
			rig.WantError(t, err, codes.FailedPrecondition, "kernel's log")
		} else {
			put(t, fileIn(v, target), "written")
		}
	}
	rig.Check(t, v.Unpublish(v.Driver.Dir+"/new"))
}

func TestADeadFilesystemIsAProblemUntilItIsMountedAnew(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		kind kind
		fail func(*testing.T, string)
	}{
		"ext4 shut down":            {ext4Image, shutDown},
		"xfs shut down":             {xfsImage, shutDown},
		"ext4 with an error":        {ext4Image, ext4Error},
		"plugin's device shut down": {ext4Device, shutDown},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := newDriver(t).Start()
			v := d.Create(c.kind.named("volume"))
			put(t, v.Mount()+"/kept", "synced")
			sandbox.Run(t, "sync", "--file-system", v.Target())
			c.fail(t, v.Target())
			wantProblems(t, v, "FilesystemFailed")
			d.Restart()
			wantProblems(t, v, "FilesystemFailed")
			wantWorksOrFails(t, v)

			v.Unmount()
			sandbox.Await(t, "it mounts anew", func() bool { return v.Stage() == nil && v.Problems() == "" })
			put(t, v.Mount()+"/file", "written")
			rig.WantFile(t, v.Target()+"/kept", "synced")
		})
	}
}

func TestADeadDiskIsAProblemAndItsVolumesCanBeTornDown(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		filesystem string
		fail       func(*testing.T, string)
		readable   bool
	}{
		"ext4 shut down":     {"ext4", shutDown, false},
		"xfs shut down":      {"xfs", shutDown, false},
		"ext4 with an error": {"ext4", ext4Error, true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			disk := sandbox.Disk(t, c.filesystem, 512*rig.MiB)
			d := newDriver(t, "--disk", "default="+disk+"/data").Start()
			var volumes []rig.Volume
			for _, k := range []kind{plainDir, byID, ext4Image, rawImage} {
				v := d.Create(k.named(k.name))
				put(t, fileIn(v, v.Mount()), "data")
				volumes = append(volumes, v)
			}
			c.fail(t, disk)
			sandbox.Await(t, "doctor reports the disk", func() bool { return strings.Contains(doctor(d), "kernel's log") })
			for _, v := range volumes {
				wantProblems(t, v, map[bool]string{true: "FilesystemFailed", false: "DiskFailed"}[v.Name == byID.name])
				wantWorksOrFails(t, v)
				if c.readable && v.Name == plainDir.name {
					rig.Check(t, v.Publish(d.Dir+"/rescue", true))
					wantText(t, d.Dir+"/rescue/file", "data")
				}
				v.Unmount()
			}
			_, err := d.TryCreate(plainDir.named("new"))
			rig.WantError(t, err, codes.FailedPrecondition, "kernel's log")
		})
	}
}

func TestTeardownGetsThroughOnStorageThatHangsOrFails(t *testing.T) {
	for name, fail := range map[string]func(*testing.T, fuseDisk){
		"hangs": func(t *testing.T, disk fuseDisk) { disk.hang(t) },
		"fails": func(t *testing.T, disk fuseDisk) { rig.Check(t, disk.server.Signal(syscall.SIGKILL)) },
	} {
		for _, k := range []kind{plainDir, byID, ext4Image, rawImage} {
			// A loop device on a disk that hangs stalls each driver that looks at it, so these run one at a time.
			t.Run(k.name+" "+name, func(t *testing.T) { tearDownOnBadDisk(t, k, fail) })
		}
	}
}

func tearDownOnBadDisk(t *testing.T, k kind, fail func(*testing.T, fuseDisk)) {
	disk := newFuseDisk(t)
	d := newDriver(t, "--disk", "default="+disk.dir).Start()
	v := d.Create(k.named("volume"))
	put(t, fileIn(v, v.Mount()), "data")
	d.Run("volume", "mount", "volume", d.Dir+"/by-hand")
	fail(t, disk)
	// The orchestrator goes on asking, and those calls may hang.
	passed := d.Trace()
	go func() {
		_, _ = d.Node.NodeGetVolumeStats(d.Context(), &csi.NodeGetVolumeStatsRequest{VolumeId: v.ID, VolumePath: v.Target()})
	}()
	go func() { _ = v.Publish(d.Dir+"/another", false) }()
	sandbox.Await(t, "the calls have arrived", func() bool { return len(passed()) >= 2 })

	rig.Check(t, soon(t, "the command", d.Command("volume", "unmount", "volume", d.Dir+"/by-hand").Run))
	rig.Check(t, soon(t, "the unpublish", func() error { return v.Unpublish(v.Target()) }))
	rig.Check(t, soon(t, "the unstage", v.Unstage))
	if left := append(sandbox.Mounts(v.Target()), sandbox.Mounts(v.Staging())...); len(left) > 0 {
		t.Errorf("these are still mounted: %q", left)
	}
}

func isReady(t *testing.T, d *rig.Driver) bool {
	t.Helper()
	answer, err := d.Identity.Probe(d.Context(), &csi.ProbeRequest{})
	rig.Check(t, err)
	return answer.GetReady().GetValue()
}

func get(t *testing.T, url string) string {
	t.Helper()
	answer, err := http.Get(url)
	rig.Check(t, err)
	defer func() { _ = answer.Body.Close() }()
	text, err := io.ReadAll(answer.Body)
	if rig.Check(t, err); answer.StatusCode != http.StatusOK {
		t.Fatalf("%s gave %s", url, answer.Status)
	}
	return string(text)
}

func TestAStateThatCannotBeWrittenIsReportedAndStopsNoTeardown(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		address string
		fail    func(t *testing.T, disk string)
	}{
		"shut down":     {"127.0.0.1:9101", shutDown},
		"with an error": {"127.0.0.1:9102", ext4Error},
		"removed":       {"127.0.0.1:9103", func(t *testing.T, disk string) { rig.Check(t, os.Remove(disk+"/data/state.db")) }},
		"immutable":     {"127.0.0.1:9104", func(t *testing.T, disk string) { sandbox.Run(t, "chattr", "+i", disk+"/data/state.db") }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			disk := sandbox.Disk(t, "ext4", 64*rig.MiB)
			d := newDriver(t, "--disk", "default="+sandbox.Dir(t), "--http-listen", c.address)
			d.DataDir = disk + "/data"
			v := d.Start().Create(plainDir.named("volume"))
			if v.Mount(); !isReady(t, d) {
				t.Fatal("it is not ready to begin with")
			}
			c.fail(t, disk)
			_, _ = d.TryCreate(plainDir.named("another")) // Some failures show only in a write.

			if isReady(t, d) || !strings.Contains(doctor(d), "no change can be recorded") {
				t.Fatalf("it is ready, or doctor says only:\n%s", doctor(d))
			}
			if !strings.Contains(get(t, "http://"+c.address+"/metrics"), "hostpath_csi_state_healthy 0") {
				t.Error("the metrics do not tell")
			}
			get(t, "http://"+c.address+"/healthz") // A restart would be refused, and so stop teardown.
			v.Unmount()

			if name == "immutable" {
				sandbox.Run(t, "chattr", "-i", d.DataDir+"/state.db")
				if !isReady(t, d) {
					t.Error("it is still not ready after the repair")
				}
			}
		})
	}
}

func TestAVolumeThatAWorkloadHasProtectedCanBeDeleted(t *testing.T) {
	t.Parallel()
	for _, flag := range []string{"+i", "+a"} {
		t.Run(flag, func(t *testing.T) {
			t.Parallel()
			eachKind(t, []kind{plainDir, quotaDir, byName}, func(t *testing.T, k kind) {
				d := k.start(t)
				t.Cleanup(func() { _ = exec.Command("chattr", "-R", "-ia", d.Dir).Run() })
				for _, name := range []string{"empty", "filled"} {
					v := d.Create(k.named(name))
					if v.Mount(); name == "filled" {
						rig.Check(t, os.Mkdir(v.Target()+"/dir", 0o755))
						put(t, v.Target()+"/dir/file", "data")
					}
					sandbox.Run(t, "chattr", "-R", flag, v.Target())
					v.Unmount()
					snapshot, err := v.Snapshot("snapshot", nil)
					rig.Check(t, err)
					rig.Check(t, d.DeleteSnapshot(snapshot))
					rig.Check(t, v.Delete())
				}
				sandbox.Await(t, "nothing is left", func() bool {
					return len(d.Entries("volumes"))+len(d.Entries("snapshots"))+len(d.Entries("trash")) == 0 && !exists(d.Dir+"/store/filled")
				})
			})
		})
	}
}

func TestAFailedReplayDoesNotLockUpADirectoryThatIsInPlace(t *testing.T) {
	t.Parallel()
	for name, onSecondRun := range map[string]string{"refuses": "echo it exists >&2; exit 1", "crashes": "kill -9 $$", "babbles": "echo hello; exit"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := newDriver(t)
			d.Plugin("once", rig.Script(`[ ! -e "$dir" ] || { `+onSecondRun+`; }`, ""))
			d.Start()
			v, replaced := withData(t, d, rig.Spec{Name: "volume", Params: of("once")}), withData(t, d, rig.Spec{Name: "replaced", Params: of("once")})
			d.Kill()
			rig.Check(t, os.Rename(replaced.Path(), d.Dir+"/away"))
			rig.Check(t, os.Mkdir(replaced.Path(), 0o755))
			d.Start().AwaitReplay()

			d.Run("volume", "export", "volume", d.Dir+"/archive.tar")
			wantText(t, v.Mount()+"/file", "volume")
			wantProblems(t, v, "ReplayFailed")
			rig.WantError(t, replaced.Stage(), codes.FailedPrecondition, "could not be restored")
			v.Unmount()
			rig.Check(t, v.Delete())
		})
	}
}
