//go:build e2e

package nomad

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
)

func upgradeAndReboot(t *testing.T, c *cluster, settings []string) {
	rebooted := c.machines[1]
	homes := map[string]*machine{
		"tmpfs": c.machines[0],
		"mkdir": rebooted, "image": rebooted, "loopfs": rebooted,
		"quota": c.machines[2],
	}
	for plugin, m := range homes {
		c.create(t, shipped(t, plugin, plugin).on(t, m))
		c.runWriter(t, plugin)
	}
	writers, held := map[string]writer{}, map[string]contents{}
	for plugin := range homes {
		writers[plugin] = c.writerOf(t, plugin, plugin)
		held[plugin] = writers[plugin].fill(t)
	}

	upgrade(t, c, settings)
	for plugin, w := range writers {
		// The first look finds lines from before, so only the second shows that the job still writes.
		held[plugin] = w.expect(t, w.expect(t, held[plugin]))
		w.expectUninterrupted(t, held[plugin])
	}

	rebooted.powerOff(t)
	_, err := c.try(string(shipped(t, "mkdir", "early").on(t, rebooted)), "volume", "create", "-")
	expectUnavailable(t, err, rebooted)
	rebooted.powerOn(t)
	for plugin, w := range writers {
		w.awaitReachable(t)
		w.expect(t, w.expect(t, held[plugin]))
		c.nomad(t, "job", "stop", "-purge", "-detach", plugin)
	}
	c.awaitPeers(t)
	for plugin := range homes {
		c.awaitUnclaimed(t, plugin)
		c.delete(t, plugin)
	}
}

func upgrade(t *testing.T, c *cluster, settings []string) {
	for _, m := range c.machines {
		m.shell(t, "install bin/hostpath-csi /usr/local/bin/hostpath-csi-next")
	}
	c.runDriver(t, append(settings, "binary=/usr/local/bin/hostpath-csi-next")...)
	c.awaitPeers(t)

	var starts []int64
	for _, a := range c.awaitAllocations(t, driverJob, len(c.machines)) {
		starts = append(starts, a.CreateTime)
	}
	slices.Sort(starts)
	for i := 1; i < len(starts); i++ {
		if gap := time.Duration(starts[i] - starts[i-1]); gap < 5*time.Second {
			t.Errorf("an instance was replaced %s after the last, which had not yet proved healthy", gap)
		}
	}
}

func expectUnavailable(t *testing.T, err error, m *machine) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), "Unavailable") || !strings.Contains(err.Error(), fmt.Sprintf("%q", m.name)) {
		t.Errorf("want an error that calls %s unavailable, got: %v", m.name, err)
	}
}

// A restarted agent has forgotten who uses a volume, and may unstage it when the first allocation stops.
func restartAgent(t *testing.T, m *machine) {
	c := m.cluster
	leaving, staying := c.startPair(t, m)
	held := staying.fill(t)
	m.shell(t, `agent=$(</run/nomad.pid); kill "$agent"; while [ "$(</run/nomad.pid)" = "$agent" ]; do sleep 0.1; done`)

	c.nomad(t, "alloc", "stop", "-detach", leaving.ID)
	var successor writer
	await(t, func() error {
		for _, a := range c.awaitAllocations(t, "pair", 2) {
			if a.ID != leaving.ID && a.ID != staying.ID {
				successor = writer{a, c, "pair", "common"}
				return nil
			}
		}
		return fmt.Errorf("allocation %s has not been replaced", leaving.ID)
	})
	held = successor.expect(t, held)
	if _, err := c.try("", "volume", "delete", "common"); err == nil {
		t.Fatal("a volume in use was deleted")
	}
	// `alloc exec` ends a task that the exec driver has taken over from an earlier agent, so look from beside it.
	await(t, func() error {
		now := successor.expect(t, held)
		staying.expectUninterrupted(t, now)
		if !strings.Contains(now.log[len(held.log):], staying.ID[:8]) {
			return fmt.Errorf("allocation %s has stopped writing", staying.ID)
		}
		return nil
	})
	staying.stop(t)
	c.delete(t, "common")
}

// drain takes out the machine that has been getting the controller calls.
func drain(t *testing.T, c *cluster) {
	drained := c.machines[0]
	var id string
	for i := 0; id == "" || c.holder(t, id) != drained; i++ {
		id = fmt.Sprintf("kept-%d", i)
		c.create(t, shipped(t, "mkdir", id))
	}
	externalID := c.volume(t, id).ExternalID

	c.nomad(t, "node", "drain", "-enable", "-yes", "-detach", drained.nodeID)
	c.awaitPlugin(t, 2)
	expectStatus(t, c, 2)

	// This works as soon as the others have seen the instance leave.
	await(t, func() error {
		_, err := c.try(string(shipped(t, "mkdir", "later")), "volume", "create", "-")
		return err
	})
	c.delete(t, "later")
	for _, command := range []string{"volume list", "doctor"} {
		if _, err := c.operate(t, t.TempDir(), "nomad-hostpath "+command); err == nil || !strings.Contains(err.Error(), drained.name+": it is missing") {
			t.Errorf("%s does not name the drained client: %v", command, err)
		}
	}

	// Applying a specification again must not swap its volume for an empty one elsewhere.
	c.create(t, shipped(t, "mkdir", id))
	_, err := c.try("", "volume", "delete", id)
	expectUnavailable(t, err, drained)
	if now := c.volume(t, id).ExternalID; now != externalID || len(drained.traces(t, externalID)) == 0 {
		t.Errorf("volume %s was %s, and is now %s or has no data", id, externalID, now)
	}
}

// loseState takes the first machine's state away, sees the driver refuse to start, and follows the manual's section.
func loseState(t *testing.T, c *cluster, heading string) {
	m := c.machines[0]
	c.create(t, shipped(t, "mkdir", "kept").on(t, m))
	w := c.startWriter(t, "kept")
	held := w.fill(t)
	a := c.awaitAllocations(t, driverJob, len(c.machines))[0]
	m.shell(t, "rm /var/lib/hostpath-csi/state.db")
	c.nomad(t, "alloc", "restart", a.ID)
	await(t, func() error {
		if log, err := c.try("", "alloc", "logs", "-stderr", a.ID); !strings.Contains(log, "identity file") {
			return errors.Join(fmt.Errorf("the driver has not refused to start:\n%s", log), err)
		}
		return nil
	})
	m.shell(t, "image=localhost/hostpath-csi:e2e\n"+manual(t, heading, "sh"))
	await(t, func() error {
		_, err := c.execIn(a, "hostpath-csi", "volume", "inspect", "kept")
		return err
	})
	c.awaitPeers(t)
	w.expect(t, held)
	w.stop(t)
	c.delete(t, "kept")
}
