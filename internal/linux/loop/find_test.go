package loop_test

import (
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/loop"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestFailedDiskBlocksNoOtherImage(t *testing.T) {
	sandbox.NeedTools(t, "xfs_io")
	disk := sandbox.Disk(t, "xfs", 300<<20)
	// Attached by someone else, so that nothing is remembered of it.
	sandbox.Run(t, "losetup", "--find", imageIn(t, disk))
	sandbox.Run(t, "xfs_io", "-x", "-c", "shutdown", disk)

	healthy := image(t) + ".healthy"
	sandbox.Run(t, "truncate", "-s", "1M", healthy)
	attach(t, healthy, loop.Options{AutoClear: true, Discard: true})
	if n := count(t, healthy); n != 1 {
		t.Fatalf("found %d devices, want 1", n)
	}
}
