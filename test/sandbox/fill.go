package sandbox

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

// LeaveFree fills the filesystem of a directory but for some bytes, and returns the file that does so. It takes half of
// the rest at a time, since the free space of a nearly full XFS can fall by twice what is allocated.
func LeaveFree(t testing.TB, dir string, bytes int64) (filler string) {
	t.Helper()
	file, err := os.CreateTemp(dir, "filler")
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = file.Close() }()
	for size := int64(0); ; {
		var fs unix.Statfs_t
		if err := unix.Statfs(dir, &fs); err != nil {
			t.Fatal(err)
		}
		step := (int64(fs.Bavail) - bytes/fs.Frsize + 1) / 2 * fs.Frsize
		if step <= 0 {
			return file.Name()
		}
		if err := unix.Fallocate(int(file.Fd()), 0, size, step); err != nil {
			t.Fatalf("fill %s: %v", dir, err)
		}
		size += step
	}
}
