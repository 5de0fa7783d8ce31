//go:build e2e

package nomad

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

const cgroupRoot = "/sys/fs/cgroup"

// cgroup is a machine's directory in one hierarchy.
type cgroup struct{ hierarchy, dir string }

func makeCgroups(t testing.TB) []cgroup {
	t.Helper()
	if controllers, err := os.ReadFile(cgroupRoot + "/cgroup.controllers"); err == nil {
		// Version 2. The tests' own group holds processes, so it can't hand controllers down.
		for _, name := range []string{"cpuset", "cpu", "io", "memory", "pids"} {
			if !slices.Contains(strings.Fields(string(controllers)), name) {
				t.Fatalf("Nomad needs the cgroup controller %s, which this machine lacks", name)
			}
			writeFile(t, cgroupRoot+"/cgroup.subtree_control", "+"+name)
		}
		return []cgroup{makeCgroup(t, cgroupRoot, cgroupRoot)}
	}

	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup"))
	rig.Check(t, err)
	var groups []cgroup
	for line := range strings.Lines(readFile(t, "/proc/self/cgroup")) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		controller, _, _ := strings.Cut(fields[1], ",")
		for _, mount := range mounts {
			if slices.Contains(strings.Split(mount.VFSOptions, ","), controller) {
				own := filepath.Join(mount.Mountpoint, strings.TrimPrefix(fields[2], mount.Root))
				groups = append(groups, makeCgroup(t, mount.Mountpoint, own))
			}
		}
	}
	return groups
}

func makeCgroup(t testing.TB, hierarchy, parent string) cgroup {
	t.Helper()
	dir, err := os.MkdirTemp(parent, "hostpath-csi-test-")
	rig.Check(t, err)
	rig.Check(t, os.Chmod(dir, 0o755))
	// A version 1 cpuset starts empty, and then admits no process.
	for _, name := range []string{"cpuset.cpus", "cpuset.mems"} {
		if value, err := os.ReadFile(filepath.Join(parent, name)); err == nil && hierarchy != cgroupRoot {
			writeFile(t, filepath.Join(dir, name), string(value))
		}
	}
	return cgroup{hierarchy, dir}
}

// remove fails while any process is left in the group or below it.
func (c cgroup) remove() error {
	var dirs []string
	err := filepath.WalkDir(c.dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			dirs = append(dirs, path)
		}
		return err
	})
	for _, dir := range slices.Backward(dirs) {
		err = errors.Join(err, os.Remove(dir))
	}
	return err
}
