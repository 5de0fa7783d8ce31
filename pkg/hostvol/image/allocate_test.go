package image

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

func TestAnImageCanTakeMostOfAnXFSDisk(t *testing.T) {
	const mib = 1 << 20
	file, err := os.Create(filepath.Join(sandbox.Disk(t, "xfs", 512*mib), "image"))
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = file.Close() }()
	var size int64
	for _, next := range []int64{300 * mib, 300 * mib, 400 * mib} {
		if err := allocate(file, size, next); err != nil {
			t.Fatalf("from %d to %d bytes: %v", size, next, err)
		}
		size = next
	}
	if err := allocate(file, size, 600*mib); !errors.Is(err, unix.ENOSPC) {
		t.Fatalf("past the disk's size: %v", err)
	}
	var stat unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &stat); err != nil {
		t.Fatal(err)
	}
	if allocated := stat.Blocks * 512; stat.Size != size || allocated < size || allocated > size+mib {
		t.Errorf("an image of %d bytes is %d long, with %d allocated", size, stat.Size, allocated)
	}
}
