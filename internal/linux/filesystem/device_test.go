package filesystem_test

import (
	"os/exec"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

func TestAskingLeavesNoClaimWithAChild(t *testing.T) {
	sandbox.NeedRoot(t)
	image := filepath.Join(sandbox.Dir(t), "image")
	sandbox.Run(t, "truncate", "-s", "1M", image)
	device := sandbox.Run(t, "losetup", "--find", "--show", image)
	var done atomic.Bool
	var forks sync.WaitGroup
	defer forks.Wait()
	forks.Go(func() {
		defer done.Store(true)
		for range 100 {
			_ = exec.Command("true").Run()
		}
	})
	for !done.Load() {
		if filesystem.IsClaimed(device) {
			t.Fatal("an unused device is claimed")
		}
	}
}
