//go:build e2e

package nomad

import (
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestDocker(t *testing.T) {
	t.Parallel()
	sandbox.NeedTools(t, "docker", "dockerd")
	c := newCluster(t, hardware{filesystem: "ext4", docker: true}, hardware{filesystem: "ext4", docker: true})
	for _, m := range c.machines {
		m.shell(t, "docker load --input .cache/image.tar")
		m.follow(t, "Prepare each client")
		m.shell(t, makeExports)
	}
	c.nomad(t, "var", "put", secretVariable, "secret="+newSecret(t))

	// Docker can't start a privileged container unless it has every capability to give.
	privileged, err := unix.PrctlRetInt(unix.PR_CAPBSET_READ, unix.CAP_SYS_RESOURCE, 0, 0, 0)
	rig.Check(t, err)
	settings := []string{"driver=docker", "image=localhost/hostpath-csi:e2e", "privileged=" + strconv.FormatBool(privileged == 1),
		`allow_paths=["/opt/exports/photos"]`, `static_volumes={media="/opt/exports/media"}`}
	plugins := []string{"mkdir", "tmpfs"}
	if privileged == 1 {
		plugins = append(plugins, "image", "loopfs")
	}
	t.Logf("testing %q with %q", plugins, settings)

	step(t, "a data directory without rshared is refused", func(t *testing.T) {
		c.submit(t, replace(t, readFile(t, driverFile), `"rshared"`, `"rprivate"`), settings...)
		c.expectRefusal(t, "/var/lib/hostpath-csi", `propagation = "rshared"`)
	})
	step(t, "data survives a restart of the container", func(t *testing.T) {
		c.runDriver(t, settings...)
		c.awaitPeers(t)
		far := c.machines[1]
		expectMetrics(t, c)
		// On the client, the command finds the driver in its container.
		if out := far.shell(t, "bin/hostpath-csi node list; deploy/operator/nomad-hostpath node list"); strings.Count(out, "client-1") != 2 {
			t.Errorf("the nodes are:\n%s", out)
		}
		held := map[string]contents{}
		for _, plugin := range plugins {
			c.create(t, shipped(t, plugin, plugin).on(t, far))
			w := c.startWriter(t, plugin)
			w.expectOn(t, far)
			held[plugin] = w.fill(t)
			w.stop(t)
		}
		c.restartDriver(t)
		for _, plugin := range plugins {
			w := c.startWriter(t, plugin)
			w.expect(t, held[plugin])
			w.stop(t)
			c.delete(t, plugin)
		}
	})
	step(t, "the host's directories are registered", func(t *testing.T) { registerDirectories(t, c) })
	step(t, "a lost state is rebuilt", func(t *testing.T) { loseState(t, c, "Recover the state in Docker") })
	c.expectNothingLeft(t)
	step(t, "a pool outlives its container", func(t *testing.T) {
		job := readFile(t, driverFile)
		if privileged != 1 {
			job = withLoopDevices(t, c, job)
		}
		undoInDocker(t, c, job, []string{"driver=docker", "image=localhost/hostpath-csi:e2e"})
	})
}

// withLoopDevices varies the job for a machine on which no container can be privileged: it gets CAP_SYS_ADMIN and the
// loop devices. Docker admits only devices that it is shown, so a directory has a node for each number that may be used.
// That includes the numbers that raw images are about to get, since the driver looks at every device that is attached.
func withLoopDevices(t *testing.T, c *cluster, job string) string {
	for _, m := range c.machines {
		m.shell(t, `mkdir /run/loops; cd /run/loops; mknod control c 10 237
			numbers=$({ ls /sys/block | sed -n 's/^loop//p'; echo 10000; } | sort -n)
			last=$(tail -n 1 <<<"$numbers")
			for n in $numbers {0..127} {1000..1127} $(seq "$last" $((last + 255))); do [ -e "$n" ] || mknod "$n" b 7 "$n"; done`)
	}
	job = replace(t, job, "privileged   = var.privileged", `devices = [{ host_path = "/run/loops", container_path = "/run/loops" }]`)
	return replace(t, job, "var.privileged ? [] :", "false ? [] :")
}
