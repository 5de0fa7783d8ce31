package sandbox

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// Dir returns a fresh directory whose path is short enough for Unix sockets. When the test ends, mounts
// and loop devices under it are released and it is removed.
func Dir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "t")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		Release(dir)
		removeAll(dir)
	})
	return dir
}

// removeAll also removes what is immutable, as the bare mount point of a persistent mount is.
func removeAll(dir string) {
	if os.RemoveAll(dir) != nil {
		_ = exec.Command("chattr", "-R", "-f", "-i", dir).Run()
		_ = os.RemoveAll(dir)
	}
}

// Disk makes a filesystem of the given type and size on a loop device, and returns where it is mounted.
// Its backing file is that path plus ".img".
func Disk(t testing.TB, filesystem string, bytes int64, mkfsArgs ...string) string {
	t.Helper()
	NeedRoot(t)
	NeedTools(t, "mkfs."+filesystem)
	dir := filepath.Join(Dir(t), "disk")
	image := dir + ".img"
	for _, err := range []error{os.Mkdir(dir, 0o755), os.WriteFile(image, nil, 0o600), os.Truncate(image, bytes)} {
		if err != nil {
			t.Fatal(err)
		}
	}
	Format(t, filesystem, image, mkfsArgs...)
	Run(t, "mount", "-o", "loop", image, dir)
	return dir
}

// Format makes a filesystem in a file.
func Format(t testing.TB, filesystem, image string, mkfsArgs ...string) {
	t.Helper()
	var out []byte
	var err error
	// mkfs.btrfs looks at each mounted loop device, and gives up while another test has made one's disk fail.
	Poller{Limit: time.Minute}.Holds(func() bool {
		out, err = exec.Command("mkfs."+filesystem, append(mkfsArgs, "-q", image)...).CombinedOutput()
		return !strings.Contains(string(out), "cannot check mount status")
	})
	if err != nil {
		t.Fatalf("mkfs.%s: %v\n%s", filesystem, err, out)
	}
}

// Run runs a program that must succeed, and returns its output without surrounding space.
func Run(t testing.TB, name string, args ...string) string {
	t.Helper()
	out, err := exec.Command(name, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", name, args, err, out)
	}
	return strings.TrimSpace(string(out))
}
