package safety

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// A mistake makes the driver's notes wrong about a volume that is published at pods/one/mount. It returns where
// the volume can still be read, and what ends that.
type mistake func(t *testing.T, v rig.Volume, pods string) (at string, end func())

func unmounting(t *testing.T, path string) (string, func()) {
	return path, func() { sandbox.Run(t, "umount", path) }
}

func renameParent(t *testing.T, _ rig.Volume, pods string) (string, func()) {
	rig.Check(t, os.Rename(pods+"/one", pods+"/two"))
	return unmounting(t, pods+"/two/mount")
}

func whileStopped(change func(runDir string) error) mistake {
	return func(t *testing.T, v rig.Volume, pods string) (string, func()) {
		v.Driver.Kill()
		rig.Check(t, change(v.Driver.DataDir+"/run"))
		v.Driver.Start()
		return unmounting(t, pods+"/one/mount")
	}
}

var mistakes = map[string]mistake{
	"parent renamed": renameParent,
	"renamed, unpublished and restarted": func(t *testing.T, v rig.Volume, pods string) (string, func()) {
		at, end := renameParent(t, v, pods)
		rig.Check(t, v.Unpublish(pods+"/one/mount"))
		v.Driver.Restart()
		return at, end
	},
	"renamed, and the target used again": func(t *testing.T, v rig.Volume, pods string) (string, func()) {
		at, end := renameParent(t, v, pods)
		rig.Check(t, v.Publish(pods+"/one/mount", false))
		rig.Check(t, v.Unpublish(pods+"/one/mount"))
		return at, end
	},
	"bound elsewhere and unmounted by hand": func(t *testing.T, v rig.Volume, pods string) (string, func()) {
		if v.Block {
			rig.Write(t, pods+"/other", "")
		}
		sandbox.Run(t, "mount", "--bind", "-o", "X-mount.mkdir", pods+"/one/mount", pods+"/other")
		sandbox.Run(t, "umount", pods+"/one/mount")
		return unmounting(t, pods+"/other")
	},
	"hidden by a mount on its parent": func(t *testing.T, _ rig.Volume, pods string) (string, func()) {
		parent, err := os.Open(pods + "/one")
		rig.Check(t, err)
		sandbox.Run(t, "mount", "-t", "tmpfs", "cover", pods+"/one")
		return fmt.Sprintf("/proc/self/fd/%d/mount", parent.Fd()), func() {
			rig.Check(t, parent.Close())
			sandbox.Run(t, "umount", pods+"/one", pods+"/one/mount")
		}
	},
	"detached lazily while open": func(t *testing.T, _ rig.Volume, pods string) (string, func()) {
		open, err := os.Open(pods + "/one/mount")
		rig.Check(t, err)
		rig.Check(t, unix.Unmount(pods+"/one/mount", unix.MNT_DETACH))
		return fmt.Sprint("/proc/self/fd/", open.Fd()), func() { rig.Check(t, open.Close()) }
	},
	"notes removed": whileStopped(os.RemoveAll),
	"notes damaged": whileStopped(func(runDir string) error {
		notes, err := filepath.Glob(runDir + "/targets/*")
		for _, path := range notes {
			err = os.WriteFile(path, []byte("noise\n"), 0o600)
		}
		return err
	}),
}

func TestDeleteIsRefusedHoweverTheNotesOfMountsCameToBeWrong(t *testing.T) {
	t.Parallel()
	for name, goWrong := range mistakes {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			kinds := []kind{plainDir, byName, tmpfsDir, rawImage, rawDevice}
			if name == "parent renamed" || name == "notes removed" {
				kinds = append(kinds, quotaDir, ext4Image)
			}
			eachKind(t, kinds, func(t *testing.T, k kind) {
				d := k.start(t)
				v, pods := d.Create(k.named("volume")), d.Dir+"/pods"
				rig.Check(t, v.Publish(pods+"/one/mount", false))
				put(t, fileIn(v, pods+"/one/mount"), "precious")
				at, end := goWrong(t, v, pods)
				rig.WantError(t, v.Delete(), codes.FailedPrecondition, "still")
				wantText(t, fileIn(v, at), "precious")
				end()
				// A child that another test is starting may have a copy of a descriptor for a moment.
				sandbox.Await(t, "the delete succeeds", func() bool { return v.Delete() == nil })
			})
		})
	}
}

// container starts a process in a mount namespace of its own, with a private bind of source at inside. It returns
// a path to that bind. Such a namespace has copies of all other mounts too, so these tests run one at a time.
func container(t *testing.T, source, inside string) (path string, kill func()) {
	t.Helper()
	sandbox.NeedTools(t, "unshare")
	cmd := exec.Command("unshare", "--mount", "sh", "-c", `mount --bind -o X-mount.mkdir "$0" "$1" && touch "$1.ready" && exec sleep 1000`, source, inside)
	kill = background(t, cmd)
	sandbox.Await(t, "the container has its mount", func() bool { return exists(inside + ".ready") })
	return fmt.Sprintf("/proc/%d/root%s", cmd.Process.Pid, inside), kill
}

// takeDown removes a volume's mounts and their directories, as an orchestrator does.
func takeDown(t *testing.T, v rig.Volume) {
	t.Helper()
	v.Unmount()
	rig.Check(t, os.Remove(v.Staging()))
}

// deleteUnderHolder deletes a volume that something still holds, whose file must stay until kill has ended that.
func deleteUnderHolder(t *testing.T, v rig.Volume, file string, kill func()) {
	t.Helper()
	d := v.Driver
	if err := v.Delete(); err != nil {
		rig.WantError(t, err, codes.FailedPrecondition, "still")
	} else {
		sandbox.Await(t, "the purge has looked at it", func() bool {
			return strings.Contains(d.Log(), "files are kept") || len(d.Entries("trash")) == 0
		})
	}
	wantText(t, file, "precious")
	kill()
	sandbox.Await(t, "it is deleted and purged", func() bool { return v.Delete() == nil && len(d.Entries("trash")) == 0 })
}

func TestDataStaysWhileAnotherNamespaceHoldsIt(t *testing.T) {
	for _, k := range []kind{plainDir, quotaDir, byName, tmpfsDir, ext4Image} {
		for _, part := range []string{"", "/sub"} {
			t.Run(k.name+part, func(t *testing.T) {
				d := k.start(t)
				v := d.Create(k.named("volume"))
				rig.Check(t, os.MkdirAll(v.Mount()+part, 0o755))
				put(t, v.Target()+part+"/file", "precious")
				inside, kill := container(t, v.Target()+part, d.Dir+"/inside")
				takeDown(t, v)
				deleteUnderHolder(t, v, inside+"/file", kill)
			})
		}
	}
}

// The removal of a target takes its copies out of other namespaces, but not from under their processes.
func TestDataStaysWhileAProcessWorksInACopyOfItsTarget(t *testing.T) {
	for _, k := range []kind{plainDir, byName} {
		t.Run(k.name, func(t *testing.T) {
			d := k.start(t)
			v := d.Create(k.named("volume"))
			put(t, v.Mount()+"/file", "precious")
			cmd := exec.Command("unshare", "--mount", "sh", "-c", `cd "$0" && touch ready && exec sleep 1000`, v.Target())
			kill := background(t, cmd)
			sandbox.Await(t, "the process is in the volume", func() bool { return exists(v.Target() + "/ready") })
			takeDown(t, v)
			deleteUnderHolder(t, v, fmt.Sprintf("/proc/%d/cwd/file", cmd.Process.Pid), kill)
		})
	}
}

func TestCopiesOfAPluginsOwnMountsAreNoUse(t *testing.T) {
	d := newDriver(t)
	d.Plugin("binds", rig.Script(`pool=$DHV_PLUGIN_DIR/../pool; mkdir -p "$pool" "$dir"; mountpoint -q "$dir" || { mount -t tmpfs pool "$pool"; mount --bind "$pool" "$dir"; }`,
		`umount "$dir" "$DHV_PLUGIN_DIR/../pool"`))
	d.Start()
	volumes := []rig.Volume{withData(t, d, tmpfsDir.named("tmpfs")), withData(t, d, rig.Spec{Name: "binds", Params: of("binds")})}
	container(t, d.PluginDir, d.Dir+"/inside")
	for _, v := range volumes {
		rig.Check(t, v.Delete())
	}
}

func TestAnOrdinaryDeleteReadsNoMountTable(t *testing.T) {
	t.Parallel()
	eachKind(t, []kind{plainDir, quotaDir, ext4Image, rawImage}, func(t *testing.T, k kind) {
		d := k.start(t)
		v := withData(t, d, k.named("volume"))
		d.Arm("trash.purge", "hold")
		passed := d.Trace()
		rig.Check(t, v.Delete())
		if slices.Contains(passed(), "holders.scan") {
			t.Error("the delete made a scan")
		}
	})
}

// pinNumber makes a device node of its own for a raw target, as a container's runtime does.
func pinNumber(t *testing.T, target string) string {
	t.Helper()
	var stat unix.Stat_t
	rig.Check(t, unix.Stat(target, &stat))
	dev := sandbox.Dir(t)
	sandbox.Run(t, "mount", "-t", "tmpfs", "dev", dev)
	rig.Check(t, unix.Mknod(dev+"/device", unix.S_IFBLK|0o600, int(stat.Rdev)))
	return dev + "/device"
}

func TestARawDevicesNumberIsNotGivenOutAgain(t *testing.T) {
	for _, thin := range []string{"true", "false"} {
		d := newDriver(t).Start()
		spec := rig.Spec{Name: "old", Bytes: 16 * rig.MiB, Block: true, Params: rig.Params{"thin": thin}}
		old := d.Create(spec)
		node := pinNumber(t, old.Mount())
		old.Unmount()
		rig.Check(t, old.Delete())
		d.Restart()

		spec.Name = "raw"
		for _, next := range []rig.Spec{spec, {Name: "ext4", Bytes: 16 * rig.MiB, Params: rig.Params{"plugin": "image", "thin": thin}}, rawDevice.named("plugin's")} {
			v := d.Create(next)
			put(t, fileIn(v, v.Mount()), "the next tenant's")
			if data, _ := os.ReadFile(node); len(data) > 0 {
				t.Fatalf("the old container can read volume %q", v.Name)
			}
		}
	}
}

func TestAPluginsRawDeviceIsNotDeletedWhileAContainerNamesIt(t *testing.T) {
	d := newDriver(t).Start()
	v := d.Create(rawDevice.named("volume"))
	put(t, v.Mount(), "precious")
	rig.Write(t, d.Dir+"/inside", "")
	inside, kill := container(t, v.Target(), d.Dir+"/inside")
	takeDown(t, v)
	deleteUnderHolder(t, v, inside, kill)
}

func TestATargetWhoseDeviceHasChangedIsAProblem(t *testing.T) {
	for _, k := range []kind{rawImage, rawDevice} {
		for _, restart := range []bool{false, true} {
			t.Run(fmt.Sprint(k.name, ", restart ", restart), func(t *testing.T) {
				d := k.start(t)
				v := d.Create(k.named("volume"))
				put(t, v.Mount(), "mine")
				device := sandbox.Loops(d.DataDir)[0]
				sandbox.Run(t, "losetup", "--detach", device)
				sandbox.Await(t, "the device is detached", func() bool { return len(sandbox.Loops(d.DataDir)) == 0 })
				rig.Write(t, d.Dir+"/other", "another tenant's"+strings.Repeat(" ", 4096))
				// This fails only if a test of another package has just taken the number, which is a change too.
				_ = exec.Command("losetup", device, d.Dir+"/other").Run()
				if restart {
					d.Restart()
				}

				wantProblems(t, v, "DeviceChanged")
				rig.WantError(t, v.Publish(v.Target(), false), codes.FailedPrecondition, "no longer this volume's")
				rig.Check(t, v.Publish(d.Dir+"/second", false))
				wantText(t, d.Dir+"/second", "mine")
				v.Unmount()
				wantText(t, v.Mount(), "mine")
				wantProblems(t, v, "")
			})
		}
	}
}
