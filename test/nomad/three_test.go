//go:build e2e

package nomad

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
)

// Nomad sends every controller call to the first machine, so the others are reached only through it.
func TestThreeClients(t *testing.T) {
	t.Parallel()
	c := newCluster(t, hardware{filesystem: "ext4"}, hardware{filesystem: "xfs"}, hardware{filesystem: "btrfs"})
	for _, m := range c.machines {
		m.follow(t, "Install")
		m.shell(t, makeExports+"; mkdir /opt/exports/disk")
	}
	settings := []string{`allow_paths=["/opt/exports/photos"]`, `static_volumes={media="/opt/exports/media"}`,
		`disks={spare="/opt/exports/disk"}`}

	step(t, "every instance is healthy", func(t *testing.T) {
		c.runDriver(t, settings...)
		c.awaitPlugin(t, 3)
		expectStatus(t, c, 3)
	})
	step(t, "a secret joins the running instances", func(t *testing.T) {
		c.machines[0].follow(t, "Connect the clients")
		c.awaitPeers(t)
	})
	step(t, "the secret is rotated", func(t *testing.T) { rotateSecret(t, c) })
	step(t, "volumes", func(t *testing.T) {
		for name, test := range map[string]func(*testing.T, *cluster){
			"a job follows its pinned volume":                   pinVolumes,
			"unpinned ones spread":                              spreadVolumes,
			"those of per_alloc spread":                         perAlloc,
			"the operator's script keeps files on its own side": operatorScript,
			"a dynamic host volume moves in":                    moveIn,
			"an image is managed from afar":                     manageImage,
			"a quota is managed from afar":                      manageQuota,
			"existing directories are registered":               registerDirectories,
			"manifests are registered as they are":              registerManifests,
			"deleting one in use loses nothing":                 deleteInUse,
			"two allocations share a shared volume":             shareVolume,
		} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				test(t, c)
			})
		}
	})
	step(t, "data survives a rolling upgrade and a reboot", func(t *testing.T) { upgradeAndReboot(t, c, settings) })
	c.expectNothingLeft(t)
	step(t, "a drained client is not counted, and keeps its volumes", func(t *testing.T) { drain(t, c) })
	step(t, "the plugin goes with its job", func(t *testing.T) { c.purgeDriver(t) })
}

func expectStatus(t *testing.T, c *cluster, count int) {
	t.Helper()
	await(t, func() error {
		status := c.nomad(t, "plugin", "status", "hostpath")
		for _, row := range []string{"Controllers Healthy", "Controllers Expected", "Nodes Healthy", "Nodes Expected"} {
			if !regexp.MustCompile(fmt.Sprintf(`%s += %d\n`, row, count)).MatchString(status) {
				return fmt.Errorf("%s is not %d:\n%s", row, count, status)
			}
		}
		return nil
	})
}

func rotateSecret(t *testing.T, c *cluster) {
	old := strings.TrimSpace(c.nomad(t, "var", "get", "-item", "secret", secretVariable))
	fresh := newSecret(t)
	for _, secrets := range []string{old + "\n" + fresh, fresh} {
		c.nomad(t, "var", "put", "-force", secretVariable, "secret="+secrets)
		for _, a := range c.awaitAllocations(t, driverJob, len(c.machines)) {
			await(t, func() error {
				file, err := c.execIn(a, "cat", "secrets/peer-secret")
				if err == nil && strings.TrimSpace(file) != secrets {
					err = fmt.Errorf("%s has not got the new secrets", a.NodeName)
				}
				return err
			})
		}
		c.awaitPeers(t)
	}
}

func pinVolumes(t *testing.T, c *cluster) {
	for _, m := range c.machines {
		id := "pinned-" + m.name
		c.create(t, shipped(t, "mkdir", id).on(t, m))
		w := c.startWriter(t, id)
		w.expectOn(t, m)
		held := w.fill(t)
		w.stop(t)
		if log := readFile(t, m.traces(t, c.volume(t, id).ExternalID)[0]+"/log"); !strings.HasPrefix(log, held.log) {
			t.Errorf("the job wrote %q, but the disk of %s has %q", held.log, m.name, log)
		}
		c.delete(t, id)
	}
}

// Placement follows a hash of the name, so these names land the same way in every run.
func spreadVolumes(t *testing.T, c *cluster) {
	counts := map[string]int{}
	for i := range 12 {
		id := fmt.Sprintf("unpinned-%02d", i)
		c.create(t, shipped(t, "mkdir", id))
		counts[c.holder(t, id).name]++
		defer c.delete(t, id)
	}
	if len(counts) != len(c.machines) {
		t.Errorf("the volumes are spread as %v", counts)
	}
}

func deleteInUse(t *testing.T, c *cluster) {
	c.create(t, shipped(t, "mkdir", "busy").on(t, c.machines[1]))
	w := c.startWriter(t, "busy")
	held := w.fill(t)
	if _, err := c.try("", "volume", "delete", "busy"); err == nil || !strings.Contains(err.Error(), "FailedPrecondition") {
		t.Fatalf("the driver did not refuse the delete: %v", err)
	}
	held = w.expect(t, held)
	w.stop(t)
	w = c.startWriter(t, "busy")
	w.expect(t, held)
	w.stop(t)
	c.delete(t, "busy")
}

func shareVolume(t *testing.T, c *cluster) {
	m := c.machines[2]
	first, second := c.startPair(t, m)
	first.expectOn(t, m)
	second.expectOn(t, m)
	first.expect(t, second.expect(t, first.fill(t)))
	first.stop(t)
	c.delete(t, "common")
}

const makeExports = "install -d -o 65534 /opt/exports/photos /opt/exports/media"

func registerDirectories(t *testing.T, c *cluster) {
	m := c.machines[1]
	c.create(t, shipped(t, "path", "photos").on(t, m))
	c.register(t, shipped(t, "register", "media").set("external_id", "media@"+m.name).on(t, m))
	for id, removal := range map[string]string{"photos": "delete", "media": "deregister"} {
		w := c.startWriter(t, id)
		w.expectOn(t, m)
		held := w.fill(t)
		w.stop(t)
		c.nomad(t, "volume", removal, id)
		if log := readFile(t, m.disk+"/opt/exports/"+id+"/log"); !strings.HasPrefix(log, held.log) {
			t.Errorf("the job wrote %q to %s, but the directory has %q", held.log, id, log)
		}
	}
}
