//go:build e2e

package nomad

import (
	"regexp"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	pages "github.com/hostpath-csi/hostpath-csi/test/rig/manual"
)

const hostVolume = `type      = "host"
name      = "legacy"
plugin_id = "mkdir"
node_id   = "NODE"

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}

parameters {
  uid = "65534"
}
`

// moveIn takes a job from one of Nomad's own dynamic host volumes to the driver.
func moveIn(t *testing.T, c *cluster) {
	const name = "legacy"
	block := func(name string) string { return pages.Block(t, inRepo(t, "docs/moving-in.md"), name) }
	home := c.machines[1]
	_, err := c.try(replace(t, hostVolume, "NODE", home.nodeID), "volume", "create", "-")
	rig.Check(t, err)
	withVolume := func(volume string) string {
		return regexp.MustCompile(`(?s)volume "data" \{.*?\n    \}`).ReplaceAllLiteralString(readFile(t, exampleFile), replace(t, volume, "notes", name))
	}
	c.submit(t, withVolume(replace(t, block("nomad-volume"), `"csi"`, `"host"`)), "name="+name)
	old := writer{c.awaitAllocations(t, name, 1)[0], c, name, name}
	held := old.fill(t)

	id, _, _ := strings.Cut(regexp.MustCompile(`(?m)^\S+ +`+name+` `).FindString(c.followAsOperator(t, block("nomad-find"))), " ")
	c.followAsOperator(t, "job="+name+" id="+id+"\n"+block("nomad-import"))
	c.submit(t, withVolume(block("nomad-volume")), "name="+name)
	w := c.writerOf(t, name, name)
	held = w.expect(t, held)
	if c.holder(t, name) != home {
		t.Errorf("the volume is not on %s", home.name)
	}
	c.followAsOperator(t, "id="+id+"\n"+block("nomad-remove"))
	w.expect(t, held)
	w.stop(t)
	c.delete(t, name)
}
