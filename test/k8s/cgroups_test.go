//go:build e2e

package k8s

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

const cgroupRoot = "/sys/fs/cgroup"

// cgroups are a node's own groups, which it sees as the roots: one in v2, and one for each hierarchy in v1.
type cgroups []string

func newCgroups(t *testing.T) cgroups {
	name := "hostpath-csi-" + rand.Text()[:8]
	if _, err := os.Stat(filepath.Join(cgroupRoot, "cgroup.controllers")); err == nil {
		// Not under our own group: having processes, it cannot hand controllers down.
		for _, controller := range []string{"+cpu", "+cpuset", "+memory", "+pids"} {
			rig.Check(t, os.WriteFile(filepath.Join(cgroupRoot, "cgroup.subtree_control"), []byte(controller), 0))
		}
		return cgroups{filepath.Join(cgroupRoot, name)}
	}
	own, err := os.ReadFile("/proc/self/cgroup")
	rig.Check(t, err)
	var groups cgroups
	for _, line := range strings.Split(strings.TrimSpace(string(own)), "\n") {
		fields := strings.SplitN(line, ":", 3)
		if hierarchy := fields[1]; hierarchy != "" && !strings.HasPrefix(hierarchy, "name=") {
			groups = append(groups, filepath.Join(cgroupRoot, hierarchy, fields[2], name))
		}
	}
	return groups
}

func (groups cgroups) create(t *testing.T) {
	for _, dir := range groups {
		rig.Check(t, os.Mkdir(dir, 0o755))
		// A new v1 cpuset admits no process until it has these.
		for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
			if inherited, err := os.ReadFile(filepath.Join(dir, "..", file)); err == nil && len(groups) > 1 {
				rig.Check(t, os.WriteFile(filepath.Join(dir, file), inherited, 0))
			}
		}
	}
}

func (groups cgroups) remove() error {
	var dirs []string
	for _, top := range groups {
		_ = filepath.WalkDir(top, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				dirs = append(dirs, path)
			}
			return nil
		})
	}
	var errs []error
	for _, dir := range slices.Backward(dirs) {
		errs = append(errs, os.Remove(dir))
	}
	return errors.Join(errs...)
}
