//go:build e2e

package nomad

import (
	"regexp"
	"strings"
	"testing"
)

func manageImage(t *testing.T, c *cluster) {
	home, elsewhere := c.machines[1], c.machines[2]
	s := shipped(t, "image", "far-image").on(t, home)
	c.create(t, s)
	w := c.startWriter(t, "far-image")
	w.expectOn(t, home)
	held := w.fill(t)
	w.expectSize(t, 320)

	c.create(t, s.set("capacity_min", "480MiB"))
	w.expectSize(t, 480)
	held = w.expect(t, held)
	w.stop(t)

	// Nomad sends no node expansion for a volume without claims, now or later.
	c.create(t, s.set("capacity_min", "720MiB"))
	w = c.startWriter(t, "far-image")
	w.expectSize(t, 720)
	held = w.expect(t, held)

	s = s.set("capacity_min", "720MiB")
	duplicate(t, w, held, s, s.on(t, elsewhere), elsewhere)
}

func manageQuota(t *testing.T, c *cluster) {
	home, elsewhere := c.machines[2], c.machines[1]
	// It needs no pinning: only that machine's disk has quotas.
	s := shipped(t, "quota", "far-quota").set("capacity_min", "16MiB")
	c.create(t, s)
	w := c.startWriter(t, "far-quota")
	w.expectOn(t, home)
	held := w.fill(t)
	fits := func() bool {
		return w.shell(t, "if fallocate -l 32000000 /data/filler; then echo yes; fi; rm /data/filler") != ""
	}
	if fits() {
		t.Error("32 MB fit into a volume of 16 MiB")
	}
	s = s.set("capacity_min", "64MiB")
	c.create(t, s)
	if !fits() {
		t.Error("32 MB don't fit into a volume of 64 MiB")
	}
	held = w.expect(t, held)

	duplicate(t, w, held, s, shipped(t, "mkdir", "").on(t, elsewhere), elsewhere)
}

// duplicate snapshots a volume in use, restores it elsewhere, clones it, registers it anew, and deletes it all.
func duplicate(t *testing.T, w writer, held contents, source, restored spec, elsewhere *machine) {
	c, id := w.cluster, w.volume
	home, externalID := c.holder(t, id), c.volume(t, id).ExternalID

	out := c.nomad(t, "volume", "snapshot", "create", "-verbose", id, id+"-snapshot")
	snapshot := regexp.MustCompile(`(?m)^\S+@` + home.name).FindString(out)
	if snapshot == "" {
		t.Fatalf("no snapshot on %s is shown:\n%s", home.name, out)
	}
	snapshots := func() string { return c.nomad(t, "volume", "snapshot", "list", "-verbose", "-plugin", "hostpath") }
	if list := snapshots(); !strings.Contains(list, snapshot) {
		t.Errorf("snapshot %s is not listed:\n%s", snapshot, list)
	}
	// Nomad's table cuts an ID off after its UUID.
	uuid, _, _ := strings.Cut(externalID, "@")
	if list := c.nomad(t, "volume", "status", "-type", "csi", "-verbose"); !strings.Contains(list, uuid) {
		t.Errorf("the driver does not list volume %s:\n%s", externalID, list)
	}
	w.stop(t)

	c.create(t, restored.named(id+"-restored").set("snapshot_id", snapshot))
	c.create(t, source.named(id+"-cloned").set("clone_id", externalID))
	c.nomad(t, "volume", "snapshot", "delete", "hostpath", snapshot)
	if list := snapshots(); strings.Contains(list, snapshot) {
		t.Errorf("snapshot %s is still listed:\n%s", snapshot, list)
	}
	c.followAsOperator(t, "nomad-hostpath snapshot purge "+snapshot)
	c.nomad(t, "volume", "deregister", id)
	c.register(t, shipped(t, "register", id+"-again").set("external_id", externalID).on(t, home))

	homes := map[string]*machine{id + "-restored": elsewhere, id + "-cloned": home, id + "-again": home}
	for id := range homes {
		c.runWriter(t, id)
	}
	for id, m := range homes {
		w := c.writerOf(t, id, id)
		w.expectOn(t, m)
		w.expect(t, held)
		w.stop(t)
		c.delete(t, id)
	}
}
