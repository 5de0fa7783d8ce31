//go:build e2e

package nomad

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// newTenant returns the cluster as the user of a new namespace sees it, whose token is good for nothing else.
func (c *cluster) newTenant(t *testing.T, namespace string) *cluster {
	c.nomad(t, "namespace", "apply", namespace)
	_, err := c.try(fmt.Sprintf("namespace %q {\n policy = \"write\"\n}\nplugin {\n policy = \"read\"\n}\n", namespace), "acl", "policy", "apply", namespace, "-")
	rig.Check(t, err)
	tenant := *c
	tenant.namespace = namespace
	tenant.token = strings.TrimSpace(c.nomad(t, "acl", "token", "create", "-policy", namespace, "-t", "{{.SecretID}}"))
	return &tenant
}

func expectError(t *testing.T, err error, words string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) {
		t.Fatalf("want an error that says %q, got: %v", words, err)
	}
}

// expectNoMount runs the example job on a volume, and checks that the driver fails it.
func (c *cluster) expectNoMount(t *testing.T, volume string) {
	t.Helper()
	c.runWriter(t, volume)
	await(t, func() error {
		var all []allocation
		if err := c.get("job/"+volume+"/allocations", &all); err != nil {
			return err
		}
		if len(all) > 0 && all[0].running() {
			t.Fatalf("the namespace %s has mounted %s", c.namespace, volume)
		}
		if !strings.Contains(fmt.Sprint(all), "belongs to another Nomad namespace") {
			return fmt.Errorf("the mount has not been refused: %+v", all)
		}
		return nil
	})
	writer{cluster: c, job: volume, volume: volume}.stop(t)
}

// expectHolds runs the example job on a volume, and checks that it finds what was written before.
func (c *cluster) expectHolds(t *testing.T, volume string, held contents) {
	t.Helper()
	w := c.startWriter(t, volume)
	w.expect(t, held)
	w.stop(t)
}

// The volumes are on the client that Nomad sends no controller call to.
func TestTwoTenants(t *testing.T) {
	t.Parallel()
	c := newCluster(t, hardware{filesystem: "ext4"}, hardware{filesystem: "ext4"})
	for _, m := range c.machines {
		m.follow(t, "Install")
	}
	c.machines[0].follow(t, "Connect the clients")
	c.runDriver(t)
	c.awaitPeers(t)
	far := c.machines[1]
	shop, analytics := c.newTenant(t, "shop"), c.newTenant(t, "analytics")
	data := shipped(t, "mkdir", "data").on(t, far)
	shop.create(t, data)
	w := shop.startWriter(t, "data")
	held := w.fill(t)
	w.stop(t)
	id := shop.volume(t, "data").ExternalID

	step(t, "a name that is taken is refused", func(t *testing.T) {
		_, err := analytics.try(string(data), "volume", "create", "-")
		expectError(t, err, "choose another name")
	})
	step(t, "another's volume is not mounted, expanded or deleted", func(t *testing.T) {
		foreign := data.set("external_id", id)
		analytics.register(t, foreign)
		analytics.expectNoMount(t, "data")
		_, err := analytics.try(string(foreign.set("capacity_min", "2GiB")), "volume", "register", "-")
		expectError(t, err, "several Nomad namespaces")
		_, err = analytics.try("", "volume", "delete", "data")
		expectError(t, err, "several Nomad namespaces")
		_, err = c.operate(t, t.TempDir(), "nomad-hostpath status")
		expectError(t, err, "registered in analytics")
		analytics.nomad(t, "volume", "deregister", "data")
	})
	step(t, "a restore is its source's until it is given away", func(t *testing.T) {
		snapshot := strings.Fields(strings.Split(shop.nomad(t, "volume", "snapshot", "create", "-verbose", "data", "monday"), "\n")[1])[0]
		analytics.create(t, shipped(t, "mkdir", "notes-copy").set("snapshot_id", snapshot).on(t, c.machines[0]))
		analytics.expectNoMount(t, "notes-copy")
		c.followAsOperator(t, manual(t, "Give a volume away", "sh"))
		analytics.expectHolds(t, "notes-copy", held)
		analytics.delete(t, "notes-copy")

		analytics.nomad(t, "volume", "snapshot", "delete", "hostpath", snapshot)
		if out := c.followAsOperator(t, manual(t, "Undelete a snapshot", "sh")); !strings.Contains(out, "is back: "+snapshot) {
			t.Errorf("the manual's commands gave:\n%s", out)
		}
	})
	step(t, "Nomad's name for a volume is recorded", func(t *testing.T) {
		far.shell(t, "hostpath-csi volume create restored --size 16MiB")
		c.giveBack(t, "restored", "--name", "data")
		await(t, func() error {
			_, err := c.operate(t, t.TempDir(), "nomad-hostpath volume inspect default/data")
			return err
		})
		_, err := c.operate(t, t.TempDir(), "nomad-hostpath snapshot create data tuesday")
		expectError(t, err, "means more than one volume")
		var found struct{ ID, Owner string }
		if rig.Check(t, json.Unmarshal([]byte(c.followAsOperator(t, "nomad-hostpath volume inspect --json shop/data")), &found)); found.ID != id || found.Owner != "shop" {
			t.Errorf("shop/data is %+v, not %s", found, id)
		}
	})
	step(t, "without the policy, another's delete is refused or taken back", func(t *testing.T) {
		c.nomad(t, "acl", "policy", "delete", "hostpath-csi")
		_, err := c.operate(t, t.TempDir(), "nomad-hostpath doctor")
		expectError(t, err, "hostpath-csi.policy.hcl")
		analytics.create(t, data)
		analytics.expectNoMount(t, "data")
		_, err = analytics.try("", "volume", "delete", "data")
		expectError(t, err, "may have registered it too")
		c.restartDriver(t) // The driver forgets that it has seen the second namespace.
		c.awaitPeers(t)
		analytics.nomad(t, "volume", "delete", "data")
		shop.expectHolds(t, "data", held)
	})
	step(t, "the owner deletes its volume", func(t *testing.T) {
		c.followAsOperator(t, manual(t, "Apply the policy", "sh"))
		shop.delete(t, "data")
	})
}
