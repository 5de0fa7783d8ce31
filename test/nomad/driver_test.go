//go:build e2e

package nomad

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

const secretVariable = "nomad/jobs/hostpath-csi"

func newSecret(t testing.TB) string {
	t.Helper()
	return sandbox.Run(t, inRepo(t, "bin/hostpath-csi"), "secret")
}

// runDriver submits the shipped job, with variables given as name=value.
func (c *cluster) runDriver(t testing.TB, variables ...string) {
	t.Helper()
	c.submit(t, readFile(t, driverFile), variables...)
}

func (c *cluster) submit(t testing.TB, job string, variables ...string) {
	t.Helper()
	args := []string{"job", "run", "-detach"}
	for _, variable := range variables {
		args = append(args, "-var", variable)
	}
	_, err := c.try(job, append(args, "-")...)
	rig.Check(t, err)
}

// awaitPlugin waits until Nomad counts that many instances, all healthy and all of the latest job.
func (c *cluster) awaitPlugin(t testing.TB, count int) {
	t.Helper()
	allocations := c.awaitAllocations(t, driverJob, count)
	await(t, func() error {
		var plugin struct {
			ControllersHealthy, NodesHealthy int
			Nodes, Controllers               map[string]struct{ AllocID string }
		}
		if err := c.get("plugin/csi/hostpath", &plugin); err != nil {
			return err
		}
		current := 0
		for id, node := range plugin.Nodes {
			for _, a := range allocations {
				if node.AllocID == a.ID && plugin.Controllers[id].AllocID == a.ID {
					current++
				}
			}
		}
		if plugin.ControllersHealthy != count || plugin.NodesHealthy != count || current != count {
			return fmt.Errorf("the plugin is not healthy on %d clients: %+v", count, plugin)
		}
		return nil
	})
}

// awaitPeers waits until the instance that Nomad sends its calls to can reach every machine's.
func (c *cluster) awaitPeers(t testing.TB) {
	t.Helper()
	c.awaitPlugin(t, len(c.machines))
	await(t, func() error {
		// The binary on the PATH may be of another version than the driver.
		out, err := c.execIn(c.awaitAllocations(t, driverJob, len(c.machines))[0], "/bin/sh", "-c", `exec "$HOSTPATH_CSI_BINARY" node list --json`)
		if err != nil {
			return err
		}
		type node struct{ Node, Error string }
		var got, want []node
		if err := json.Unmarshal([]byte(out), &got); err != nil {
			return err // Under Docker, "alloc exec" now and then loses the output.
		}
		for _, m := range c.machines {
			want = append(want, node{Node: m.name})
		}
		if !slices.Equal(got, want) {
			return fmt.Errorf("the peers are %+v", got)
		}
		return nil
	})
}

// restartDriver restarts the task on every machine, and waits until each answers again.
func (c *cluster) restartDriver(t testing.TB) {
	t.Helper()
	for _, a := range c.awaitAllocations(t, driverJob, len(c.machines)) {
		c.nomad(t, "alloc", "restart", a.ID)
		await(t, func() error {
			var now allocation
			if err := c.get("allocation/"+a.ID, &now); err != nil {
				return err
			}
			if !now.running() || now.TaskStates["driver"].Restarts == a.TaskStates["driver"].Restarts {
				return fmt.Errorf("the driver has not restarted: %+v", now)
			}
			_, err := c.execIn(a, "hostpath-csi", "volume", "list")
			return err
		})
	}
}

// purgeDriver removes the job, and waits until the plugin and its tasks are gone.
func (c *cluster) purgeDriver(t testing.TB) {
	t.Helper()
	c.nomad(t, "job", "stop", "-purge", "-detach", driverJob)
	await(t, func() error {
		var plugins []struct{ ID string }
		if err := c.get("plugins?type=csi", &plugins); err != nil {
			return err
		}
		if len(plugins) > 0 {
			return fmt.Errorf("Nomad still lists the plugins %v", plugins)
		}
		return nil
	})
}

// expectRefusal waits until the first machine's driver has exited with all of the words, and purges it.
func (c *cluster) expectRefusal(t testing.TB, words ...string) {
	t.Helper()
	m := c.machines[0]
	await(t, func() error {
		var all []allocation
		if err := c.get("job/"+driverJob+"/allocations", &all); err != nil {
			return err
		}
		for _, a := range all {
			if a.NodeName != m.name || a.TaskStates["driver"].Restarts == 0 {
				continue
			}
			log := readFile(t, filepath.Join(m.disk, "opt/nomad/data/alloc", a.ID, "alloc/logs/driver.stderr.0"))
			for _, word := range words {
				if !strings.Contains(log, word) {
					t.Fatalf("the driver exited without saying %q:\n%s\n%+v", word, log, a)
				}
			}
			return nil
		}
		return fmt.Errorf("the driver has not exited: %+v", all)
	})
	c.purgeDriver(t)
}
