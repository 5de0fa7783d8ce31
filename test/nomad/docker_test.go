//go:build e2e

package nomad

import (
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/sandbox"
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
	must(t, err)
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
}
