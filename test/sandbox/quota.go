package sandbox

import (
	"errors"
	"os"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"
)

// InVM reports that "make e2e-vm" is running the tests, on a kernel that is sure to have project quotas
// and to grow ext4 online.
func InVM() bool { return os.Getenv("HOSTPATH_CSI_VM") != "" }

// QuotaKinds lists the filesystems whose quotas are to be tested here.
func QuotaKinds() []string {
	if InVM() {
		return []string{"xfs", "ext4"}
	}
	return []string{"btrfs"}
}

// QuotaDisk is a Disk with quotas turned on.
func QuotaDisk(t testing.TB, filesystem string, bytes int64) string {
	t.Helper()
	dir := Disk(t, filesystem, bytes)
	if filesystem == "btrfs" {
		Run(t, "btrfs", "quota", "enable", dir)
		Run(t, "btrfs", "quota", "rescan", "-W", dir)
		return dir
	}
	Run(t, "umount", dir)
	if filesystem == "ext4" {
		Run(t, "tune2fs", "-O", "project,quota", dir+".img")
	}
	Run(t, "mount", "-o", "loop,prjquota", dir+".img", dir)
	return dir
}

// Append adds bytes to a file and syncs it, as a workload would: without CAP_SYS_RESOURCE, whose holders
// ext4 lets past any quota.
func Append(file *os.File, bytes int64) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
		var held [2]unix.CapUserData
		if err := unix.Capget(&header, &held[0]); err != nil {
			done <- err
			return
		}
		lesser := held
		lesser[0].Effective &^= 1 << unix.CAP_SYS_RESOURCE
		err := unix.Capset(&header, &lesser[0])
		chunk := make([]byte, 1<<20)
		for i := range 4096 {
			chunk[i*256] = 1 // so that no copy takes it for a hole
		}
		for ; err == nil && bytes > 0; bytes -= int64(len(chunk)) {
			_, err = file.Write(chunk[:min(bytes, int64(len(chunk)))])
		}
		done <- errors.Join(err, file.Sync(), unix.Capset(&header, &held[0]))
	}()
	return <-done
}

// Full reports an error that means that there is no more room.
func Full(err error) bool { return errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) }
