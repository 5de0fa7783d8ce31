package holders

import (
	"os"
	"strconv"
	"strings"
)

// WorkerIn returns a process that has a file in a directory open or mapped, or its working directory there, or 0. It
// leaves out this process and its children. A container may reach the directory by another path, so there it is known
// only by uniqueEnd, the end of its path that no other directory has. That may be empty.
func WorkerIn(dir, uniqueEnd string) int {
	entries, _ := os.ReadDir("/proc") // A scan for mounts reports that failure.
	ownView := mountViewOf(0)
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil || pid == os.Getpid() {
			continue
		}
		// Each path is on a line of its own, after a space.
		wanted := uniqueEnd
		if wanted == "" {
			if wanted = " " + dir; mountViewOf(pid) != ownView {
				continue
			}
		}
		paths, _ := os.ReadFile(procDir(pid) + "/maps")
		for _, link := range linksOf(pid) {
			path, _ := os.Readlink(link)
			paths = append(paths, " "+path+"/\n"...)
		}
		if strings.Contains(string(paths), wanted+"/") && !isChild(pid) {
			return pid
		}
	}
	return 0
}

func isChild(pid int) bool {
	status, _ := os.ReadFile(procDir(pid) + "/status")
	return strings.Contains(string(status), "\nPPid:\t"+strconv.Itoa(os.Getpid())+"\n")
}
