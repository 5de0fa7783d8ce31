package tracked_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// The kernel renames no directory that is immutable or append-only, and a snapshot of a subvolume has its flags.
func TestAVolumeWhoseRootIsLockedIsProtectedAllTheSame(t *testing.T) {
	t.Parallel()
	for _, flag := range []string{"+i", "+a"} {
		t.Run(flag, func(t *testing.T) {
			n := start(t, 2, rig.OnBtrfs)
			v := create(t, kinds["quota"].spec(1), n...)
			v.write()
			rig.Check(t, os.Chmod(v.Target(), 0o555))
			sandbox.Run(t, "chattr", flag, v.Target())
			id := v.snapshot()
			v.sync()
			v.wantSnapshots(n...)
			copies, _ := filepath.Glob(filepath.Join(n[1].DiskDir, "snapshots", "*"))
			if info, err := os.Stat(copies[0]); err != nil || info.Mode().Perm() != 0o555 {
				t.Errorf("the root of the standby's copy is %v, %v, want the mode 0555", info, err)
			}

			v.revert(id)
			for _, to := range []*rig.Node{n[1], n[0]} {
				v.Unmount()
				v.use(to)
				v.mountAndCheck()
				sandbox.Run(t, "chattr", flag, v.Target())
				v.snapshot()
				v.sync()
			}
			v.wantSnapshots(n...)
			v.wantNoFindings()
		})
	}
}
