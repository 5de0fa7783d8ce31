//go:build e2e

package backup

import (
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/restic"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// startWithOwnDisk runs a driver whose repository has a filesystem to itself.
func startWithOwnDisk(t *testing.T, args ...string) (*rig.Driver, *restic.Repository) {
	t.Helper()
	t.Parallel()
	r := restic.InDirectory(t, sandbox.Disk(t, "ext4", 64*mib)).Prepare()
	return newNode(t, r, sandbox.Dir(t), args...).Start(), r
}

func TestARestoreOnlyReadsTheRepository(t *testing.T) {
	d, r := startWithOwnDisk(t)
	raw := image("raw")
	raw.Block = true
	v := d.Create(spec("db")).Store("data")
	b := backUp(t, d, v.ID)
	backUp(t, d, d.Create(raw).ID)
	wipe(t, d, d.DataDir)
	sandbox.Run(t, "mount", "-o", "remount,ro", filepath.Dir(r.Dir))
	d.Start().Run("backup", "restore", "--all")
	v.WantStored("data")
	d.Run("backup", "verify")
	rig.WantRefusal(t, d, "backup create db", conflict, "read-only")

	sandbox.Run(t, "mount", "-o", "remount,rw", filepath.Dir(r.Dir))
	rig.Write(t, filepath.Join(r.Dir, "locks", strings.Repeat("5c", 32)), "torn by the disaster")
	restoreAs(t, d, b, v.Spec, "again").WantStored("data")
}

func TestAWrongRepositoryOrNodeIDDoesNotLookLikeNoLoss(t *testing.T) {
	d, r := start(t)
	backUp(t, d, d.Create(spec("db")).ID)
	renamed := newNode(t, r, sandbox.Dir(t))
	renamed.NodeID = "renamed"
	rig.WantRefusal(t, renamed.Start(), "backup restore --all", notFound, "has those of "+d.NodeID, "--node-id")
	unmounted := newNode(t, restic.InDirectory(t, sandbox.Dir(t)), sandbox.Dir(t)).Start()
	rig.WantRefusal(t, unmounted, "backup restore --all", conflict, "there is no repository", "mount")
}

func TestARepositoryOnAVolumesOwnDiskIsNoProtection(t *testing.T) {
	t.Parallel()
	disk := sandbox.Disk(t, "xfs", rig.GiB)
	d := newNode(t, restic.InDirectory(t, disk).Prepare(), disk, "--disk", "other="+sandbox.Dir(t)).Start()
	backUp(t, d, d.Create(spec("beside")).ID)
	backUp(t, d, d.Create(spec("apart", "disk", "other")).ID)
	if out, _ := d.TryRun("doctor"); !strings.Contains(out, "lost together with the volumes on disk default,") {
		t.Errorf("doctor says:\n%s", out)
	}
	if out := d.Run("status"); !strings.Contains(out, "1 without a recent backup") || strings.Count(out, "same-disk") != 1 {
		t.Errorf("status says:\n%s", out)
	}
}

func TestADeleteThatTheStoreRefusesFails(t *testing.T) {
	sandbox.NeedTools(t, "chattr")
	d, r := startWithOwnDisk(t)
	b := backUp(t, d, d.Create(spec("db")).ID)
	sandbox.Run(t, "chattr", append([]string{"+i"}, r.Files("snapshots")...)...)
	rig.WantRefusal(t, d, "backup delete "+b.ID, conflict, "refuses to remove")
}

func TestTroubleAndUnfreedRoomOutlastARestart(t *testing.T) {
	address := rig.FreeAddress(t)
	d, r := startWithOwnDisk(t, "--http-listen", address)
	b := backUp(t, d, d.Create(spec("db")).Store("data").ID)
	torn := filepath.Join(r.Dir, "snapshots", strings.Repeat("5c", 32))
	rig.Write(t, torn, strings.Repeat("\x00", 200))
	d.Run("backup", "delete", b.ID)
	sandbox.Await(t, "status shows it", func() bool { _, err := d.TryRun("status"); return err != nil })
	d.Restart()
	rig.WantRefusal(t, d, "status", failed, "RepositoryFailing", "5c5c5c5c")
	rig.AwaitMetric(t, address, "backup_repository_healthy 0")

	d.Stop()
	rig.Check(t, os.Remove(torn))
	d.Start()
	sandbox.Await(t, "the room is freed, and the problem is over", func() bool {
		_, err := d.TryRun("status")
		return err == nil && len(r.Files("data")) == 0
	})
}

func TestResticsCacheLeavesTheReserve(t *testing.T) {
	t.Parallel()
	small := sandbox.Disk(t, "ext4", 32*mib)
	free := func() int64 {
		var st unix.Statfs_t
		rig.Check(t, unix.Statfs(small, &st))
		return int64(st.Bavail) * st.Frsize
	}
	reserve := free() - 5*mib // The state and the ballast take 3 MiB.
	d := newNode(t, newRepository(t), small, "--disk", "big="+sandbox.Disk(t, "xfs", rig.GiB), "--reserve", fmt.Sprintf("%dMiB", reserve/mib)).Start()
	v, noise := d.Create(spec("db", "disk", "big")), make([]byte, 60_000)
	root := v.Mount()
	for i := range 100 {
		_, _ = rand.Read(noise)
		path := fmt.Sprint(root, "/", i)
		rig.Write(t, path, "")
		rig.Check(t, unix.Setxattr(path, "user.noise", noise, 0))
	}
	if backUp(t, d, v.ID); free() < reserve {
		t.Errorf("%d bytes are free, with a reserve of %d", free(), reserve)
	}
}

// This restic fails as the real one does where SELinux forbids the removal of a label.
func TestARestoreLeavesLabelsToAHostThatInsistsOnThem(t *testing.T) {
	t.Parallel()
	d := newNode(t, newRepository(t), sandbox.Dir(t))
	program, err := exec.LookPath("restic")
	rig.Check(t, err)
	d.Env = []string{pathWithout(t, "#!/bin/sh\n"+program+` "$@" || exit
case "$*" in
*--exclude-xattr=security.selinux*) ;;
*"restore --json"*)
	echo '{"message_type":"error","error":{"message":"xattr.LRemove /t/data/file security.selinux: permission denied"},"during":"restore","item":"/data/file"}' >&2
	exit 1
esac
`)}
	v := d.Start().Create(spec("db")).Store("data")
	restoreAs(t, d, backUp(t, d, v.ID), v.Spec, "restored").WantStored("data")
}

func TestATornSealFailsATrialAndARestoreOfAllButStopsNoOtherVolume(t *testing.T) {
	d, r := start(t)
	b := backUp(t, d, d.Create(spec("torn")).ID)
	seal := slices.DeleteFunc(r.Files("snapshots"), func(path string) bool { return strings.HasSuffix(path, b.ResticSnapshot) })[0]
	whole := d.Create(spec("whole")).Store("data")
	backUp(t, d, whole.ID)
	d.Stop()
	rig.Write(t, seal, strings.Repeat("\x00", 200))
	rig.Check(t, os.RemoveAll(filepath.Join(d.DataDir, "backup-cache")))
	rig.WantRefusal(t, d.Start(), "backup verify torn", conflict, "is damaged")
	wipe(t, d, d.DataDir)
	rig.WantRefusal(t, d.Start(), "backup restore --all", conflict, `Restored volume "whole"`, `half a backup: ["torn"]`)
	list, err := d.Admin().ListBackups(d.Context(), &adminpb.ListBackupsRequest{Whole: true})
	rig.Check(t, err)
	_, err = list.Recv()
	rig.WantError(t, err, codes.FailedPrecondition, "repaired or removed")
	whole.WantStored("data")
}
