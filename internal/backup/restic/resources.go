package restic

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// A run uses the cache only while the cache's disk has cacheRoom to spare, and a backup stops using it at half of that.
const cacheRoom = 128 * volume.MiB

var errCacheFull = errors.New("restic's cache has no more room")

// Cache is where restic keeps copies of the repository's metadata. It only saves time, so it is removed when its disk is
// short of room. A nil Cache means no cache.
type Cache struct {
	Dir string
	// Room returns how much of the disk is neither in use nor promised.
	Room func() int64

	users sync.RWMutex
}

// use reports whether a run may use the cache. The run calls release when it has ended.
func (c *Cache) use() (mayUse bool, release func()) {
	if c == nil {
		return false, func() {}
	}
	if c.Room() < cacheRoom {
		return false, c.trim
	}
	c.users.RLock()
	return true, func() {
		c.users.RUnlock()
		c.trim()
	}
}

// trim removes the cache if its disk is short of room and no run uses it.
func (c *Cache) trim() {
	if c.Room() < cacheRoom && c.users.TryLock() {
		defer c.users.Unlock()
		_ = os.RemoveAll(c.Dir) // The next run tries again.
	}
}

var errMemory = volume.ErrUnavailable.Errorf("restic was killed, or ended near the driver's limit on memory: if memory ran out, give the driver more")

// volunteerForOOM has the kernel kill a process first when memory runs out. Otherwise restic would inherit the protection
// that an orchestrator gives the driver, and workloads would be killed in its place.
func volunteerForOOM(pid int) {
	_ = os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", pid), []byte("1000"), 0) // It may have ended already.
}

// ownCgroup returns the directory of the driver's control group, or nothing without cgroup v2.
var ownCgroup = sync.OnceValue(func() string {
	text, _ := os.ReadFile("/proc/self/cgroup")
	for line := range strings.Lines(string(text)) {
		if path, found := strings.CutPrefix(line, "0::"); found {
			return filepath.Join("/sys/fs/cgroup", strings.TrimSpace(path))
		}
	}
	return ""
})

// isNearMemoryLimit reports whether a control group is about to run out of memory. Kubernetes has the kernel kill all
// processes of a container then, so restic has to end before that.
func isNearMemoryLimit(cgroup string) bool {
	limit, _ := os.ReadFile(filepath.Join(cgroup, "memory.max"))
	most, err := strconv.ParseInt(strings.TrimSpace(string(limit)), 10, 64)
	if cgroup == "" || err != nil || most == 0 {
		return false
	}
	usage, _ := os.ReadFile(filepath.Join(cgroup, "memory.stat"))
	for line := range strings.Lines(string(usage)) {
		var used int64
		if _, err := fmt.Sscanf(line, "anon %d", &used); err == nil {
			return used > most/10*9
		}
	}
	return false
}
