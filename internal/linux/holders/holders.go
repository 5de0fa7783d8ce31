// Package holders finds what can still reach a directory or a device, whoever mounted it. The kernel has no
// quick answer to that, so this reads the mount tables and open files of every process that /proc shows.
package holders

import (
	"fmt"
	"os"
	"strconv"

	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/support/group"
)

// Holder is a mount, or a file that is open on a mount that was detached lazily.
type Holder struct {
	MountPoint string // empty for an open file
	PID        int    // 0 for a mount in this process's own namespace
}

func (h *Holder) String() string {
	switch {
	case h.PID == 0:
		return fmt.Sprintf("mounted at %q", h.MountPoint)
	case h.MountPoint == "":
		return fmt.Sprintf("open in process %d, through a mount that has been detached", h.PID)
	}
	return fmt.Sprintf("mounted at %q in the mount namespace of process %d", h.MountPoint, h.PID)
}

// Scan is what the kernel showed at one time.
type Scan struct {
	own    *table
	mounts []*mount // sorted by source
	files  []openFile
}

// Own scans only this process's mount namespace, and leaves out the mount points that the caller knows of.
func Own(known func(mountPoint string) bool) (*Scan, error) {
	own, err := readTable(0)
	if err != nil {
		return nil, fmt.Errorf("read the mount table, which takes /proc: %w", err)
	}
	s := &Scan{own: own}
	for _, m := range own.mounts {
		if !known(m.point) {
			s.mounts = append(s.mounts, m)
		}
	}
	sortBySource(s.mounts)
	return s, nil
}

// sharedScans lets a burst of deletes pay for one scan.
var sharedScans = group.New(func(results []**Scan) error {
	s, err := scanAll()
	for _, result := range results {
		*result = s
	}
	return err
})

// All scans every process that is visible. The scan begins after the call.
func All() (s *Scan, err error) {
	err = sharedScans.Do(&s)
	return s, err
}

func scanAll() (*Scan, error) {
	fault.Point("holders.scan")
	s, err := Own(func(string) bool { return false })
	if err != nil {
		return nil, err
	}
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return nil, fmt.Errorf("list the processes: %w", err)
	}
	seen := map[string]bool{mountViewOf(0): true}
	var pids []int
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil || pid == os.Getpid() {
			continue
		}
		// A process that has ended or belongs to another user shows nothing.
		view := mountViewOf(pid)
		if view == "" {
			continue
		}
		pids = append(pids, pid)
		if seen[view] {
			continue
		}
		if t, err := readTable(pid); err == nil {
			seen[view], s.mounts = true, append(s.mounts, t.mounts...)
		}
	}
	sortBySource(s.mounts)
	s.files = filesOnDetachedMounts(pids, s.mounts)
	return s, nil
}

// mountViewOf is equal for processes that see the same mount table, which takes one namespace and one root.
func mountViewOf(pid int) string {
	namespace, err := os.Readlink(procDir(pid) + "/ns/mnt")
	if err != nil {
		return ""
	}
	root, _ := os.Readlink(procDir(pid) + "/root")
	return namespace + root
}

func procDir(pid int) string {
	if pid == 0 {
		return "/proc/self"
	}
	return "/proc/" + strconv.Itoa(pid)
}
