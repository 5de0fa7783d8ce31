package loop_test

import (
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/loop"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

const size = 8 << 20

func TestMain(m *testing.M) { sandbox.Main(m) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func imageIn(t testing.TB, dir string) string {
	t.Helper()
	path := filepath.Join(dir, "image")
	must(t, os.WriteFile(path, make([]byte, size), 0o600))
	return path
}

func image(t testing.TB) string {
	t.Helper()
	sandbox.NeedRoot(t)
	return imageIn(t, sandbox.Dir(t))
}

func attach(t testing.TB, path string, options loop.Options) *loop.Device {
	t.Helper()
	d, err := loop.Attach(path, options)
	must(t, err)
	t.Cleanup(func() { _ = d.Close() })
	return d
}

func count(t testing.TB, path string) int {
	t.Helper()
	devices, err := loop.Find(path)
	must(t, err)
	for _, d := range devices {
		must(t, d.Close())
	}
	return len(devices)
}

func awaitDetached(t *testing.T, path string) {
	t.Helper()
	sandbox.Await(t, "the device is detached", func() bool { return count(t, path) == 0 })
}

func attribute(t *testing.T, d *loop.Device, name string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("/sys/block", filepath.Base(d.Path), name))
	must(t, err)
	return strings.TrimSpace(string(text))
}

func deviceBytes(t *testing.T, d *loop.Device) int64 {
	t.Helper()
	file, err := os.Open(d.Path)
	must(t, err)
	defer func() { _ = file.Close() }()
	end, err := file.Seek(0, io.SeekEnd)
	must(t, err)
	return end
}

func TestDeviceIsFoundByInodeNotByPath(t *testing.T) {
	path := image(t)
	must(t, loop.Available())
	d := attach(t, path, loop.Options{})
	moved := path + ".moved"
	must(t, os.Rename(path, moved))
	if n := count(t, path); n != 0 {
		t.Errorf("an absent file has %d devices", n)
	}
	if n := count(t, imageIn(t, filepath.Dir(path))); n != 0 {
		t.Errorf("another file at the old path has %d devices", n)
	}
	if again := attach(t, moved, loop.Options{}); again.Number != d.Number {
		t.Errorf("the moved file got %s beside %s", again.Path, d.Path)
	}
}

func TestNumberThatChangesHandsIsLookedAtAgain(t *testing.T) {
	first, second := image(t), image(t)
	for range 5 {
		d := attach(t, first, loop.Options{Discard: true})
		if n := count(t, second); n != 0 {
			t.Fatalf("an unattached file has %d devices", n)
		}
		must(t, d.Detach())
		awaitDetached(t, first)
		other := sandbox.Run(t, "losetup", "--find", "--show", second)
		if n := count(t, second); n != 1 {
			t.Fatalf("found %d devices, want losetup's %s", n, other)
		}
		sandbox.Run(t, "losetup", "--detach", other)
		awaitDetached(t, second)
	}
}

func TestRacingAttachesGiveEachFileOneDevice(t *testing.T) {
	paths := []string{image(t), image(t), image(t), image(t)}
	var wg sync.WaitGroup
	for i := range 24 {
		wg.Go(func() {
			d, err := loop.Attach(paths[i%len(paths)], loop.Options{Discard: true})
			if err != nil {
				t.Error(err)
				return
			}
			_ = d.Close()
		})
	}
	wg.Wait()
	for _, path := range paths {
		if n := count(t, path); n != 1 {
			t.Errorf("%s has %d devices", path, n)
		}
	}
}

func TestReadOnlyDeviceIsSeparateAndRefusesWrites(t *testing.T) {
	path := image(t)
	writable := attach(t, path, loop.Options{})
	must(t, os.WriteFile(writable.Path, []byte("data"), 0))
	must(t, writable.Sync())
	for _, backing := range []string{path, writable.Path} {
		d := attach(t, backing, loop.Options{ReadOnly: true, AutoClear: true})
		if !d.ReadOnly || d.Number == writable.Number {
			t.Fatalf("got %+v beside %+v", d, writable)
		}
		if os.WriteFile(d.Path, []byte("oops"), 0) == nil {
			t.Error("wrote to a read-only device")
		}
		if got := sandbox.Run(t, "head", "-c4", d.Path); got != "data" {
			t.Errorf("read %q", got)
		}
	}
	if onFile, onDevice := count(t, path), count(t, writable.Path); onFile != 2 || onDevice != 1 {
		t.Errorf("found %d devices on the file and %d on its device", onFile, onDevice)
	}
}

func TestAutoClearFollowsTheLatestAttach(t *testing.T) {
	path := image(t)
	first := attach(t, path, loop.Options{AutoClear: true})
	must(t, attach(t, path, loop.Options{}).Close())
	must(t, first.Close())
	if count(t, path) != 1 {
		t.Fatal("the device went although autoclear was taken off")
	}
	must(t, attach(t, path, loop.Options{AutoClear: true}).Close())
	awaitDetached(t, path)
}

func TestDetachWaitsForOtherHolders(t *testing.T) {
	path := image(t)
	d := attach(t, path, loop.Options{})
	holder, err := os.Open(d.Path)
	must(t, err)
	must(t, d.Detach())
	if count(t, path) != 1 || attribute(t, d, "queue/discard_max_bytes") != "0" {
		t.Error("the device changed under its holder")
	}
	must(t, holder.Close())
	awaitDetached(t, path)
}

func TestDeviceFollowsItsFileSize(t *testing.T) {
	path := image(t)
	d := attach(t, path, loop.Options{})
	must(t, os.Truncate(path, 2*size))
	must(t, d.Refresh())
	if got := deviceBytes(t, d); got != 2*size {
		t.Errorf("%d bytes after a refresh", got)
	}
	must(t, os.Truncate(path, 3*size))
	if got := deviceBytes(t, attach(t, path, loop.Options{})); got != 3*size {
		t.Errorf("%d bytes after another attach", got)
	}
}

// checkDiscards alternates thick and thin, so that each could get the device that the other has left.
func checkDiscards(t *testing.T) {
	t.Helper()
	sandbox.NeedTools(t, "blkdiscard")
	for _, discard := range []bool{false, true, false, true} {
		path := image(t)
		must(t, attach(t, path, loop.Options{Discard: discard}).Close())
		d := attach(t, path, loop.Options{Discard: discard, AutoClear: true})
		_ = exec.Command("blkdiscard", d.Path).Run()
		var stat unix.Stat_t
		must(t, unix.Stat(path, &stat))
		if thin := stat.Blocks*512 < size; thin != discard {
			t.Errorf("with Discard %v, %d bytes are left allocated", discard, stat.Blocks*512)
		}
		must(t, d.Close())
		awaitDetached(t, path)
	}
}

func TestDiscardsReachOnlyThinImages(t *testing.T) { checkDiscards(t) }

func TestWorksWithAContainersDevAndSys(t *testing.T) {
	sandbox.NeedRoot(t)
	for _, mount := range []struct {
		kind, point string
		flags       uintptr
	}{{"tmpfs", "/dev", 0}, {"sysfs", "/sys", unix.MS_RDONLY}} {
		must(t, unix.Mount(mount.kind, mount.point, mount.kind, mount.flags, ""))
		t.Cleanup(func() { must(t, unix.Unmount(mount.point, unix.MNT_DETACH)) })
	}
	must(t, unix.Mknod("/dev/null", unix.S_IFCHR|0o666, int(unix.Mkdev(1, 3))))
	must(t, loop.Available())
	checkDiscards(t)
}

func TestSectorsAreTheSameOnEveryDisk(t *testing.T) {
	sandbox.NeedRoot(t)
	memory := sandbox.Dir(t)
	must(t, unix.Mount("ramfs", memory, "ramfs", 0, ""))
	large := sandbox.Run(t, "losetup", "--find", "--show", "--sector-size", "4096", image(t))
	for backing, direct := range map[string]string{
		imageIn(t, sandbox.Disk(t, "ext4", 32<<20)): "1",
		imageIn(t, memory):                          "0",
		large:                                       "0",
	} {
		d := attach(t, backing, loop.Options{AutoClear: true})
		sector, dio, scan := attribute(t, d, "queue/logical_block_size"), attribute(t, d, "loop/dio"), attribute(t, d, "loop/partscan")
		if sector != "512" || dio != direct || scan != "0" {
			t.Errorf("on %s: sectors of %s, direct I/O %s, partition scan %s", backing, sector, dio, scan)
		}
		must(t, d.Close())
	}
}

func TestOnlyFilesAndBlockDevicesAttach(t *testing.T) {
	dir := t.TempDir()
	for _, path := range []string{dir, filepath.Join(dir, "absent")} {
		if _, err := loop.Attach(path, loop.Options{}); err == nil || !strings.Contains(err.Error(), path) {
			t.Errorf("attaching %s gave %v", path, err)
		}
	}
}
