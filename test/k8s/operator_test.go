//go:build e2e

package k8s

import (
	"path/filepath"
	"strings"
	"testing"
)

func operatorScript(t *testing.T, c *cluster) {
	dir := t.TempDir()
	if out := followWith(t, "operator", "--chdir="+dir); !strings.Contains(out, "default/data") || !strings.Contains(out, "running as node n2") {
		t.Errorf("the guide's commands gave:\n%s", out)
	}
	if got := run(t, "tar", "-xOf", filepath.Join(dir, "data.tar.gz"), "greeting"); got != "hello" {
		t.Errorf("the export holds %q", got)
	}

	s := c.space(t, "operator")
	s.start(claim{Name: "db", Class: "hostpath-ext4"}, pod{Name: "db", Node: "n2"})
	sum := s.sh("db", fill)
	got := run(t, "env", "--chdir="+dir, "bash", "-euo", "pipefail", "-c", `
		kubectl hostpath volume export operator/db db.tar.zst >&2
		kubectl hostpath volume import again db.tar.zst --node n1 >&2
		kubectl hostpath volume export again | tar -xO random | sha256sum
		kubectl hostpath volume delete again >&2`)
	if got != sum {
		t.Errorf("the data had the checksum %s, and came back with %s", sum, got)
	}
}

// lostNode works on the release that installElsewhere has left.
func lostNode(t *testing.T, c *cluster) {
	s, lost := c.space(t, "lost"), c.nodes[1]
	s.start(claim{Name: "data", Class: "hostpath-ext4"}, pod{Name: "data", Node: lost.name})
	s.start(snapshot{Name: "data", Claim: "data"})
	volume := s.kubectl("get", "pvc/data", "--output=jsonpath={.spec.volumeName}")
	content := s.kubectl("get", "volumesnapshot/data", "--output=jsonpath={.status.boundVolumeSnapshotContentName}")
	controllers := c.driver(t).kubectl("get", "pods", "--selector=app.kubernetes.io/component=controller", "--output=jsonpath={..nodeName}")
	if !strings.Contains(controllers, "n1") || !strings.Contains(controllers, "n2") {
		t.Errorf("the controllers are on %s", controllers)
	}

	lost.powerOff(t)
	s.kubectl("delete", "pod/data", "--force")
	s.kubectl("delete", "volumesnapshot/data", "pvc/data", "--wait=false")
	c.guide(t).awaitEvent("PersistentVolume", volume, "node forget")

	followWith(t, "forget", "node="+lost.name)
	s.kubectl("wait", "--for=delete", "pv/"+volume, "volumesnapshotcontent/"+content, "volumesnapshot/data", "pvc/data", timeoutFlag)
	if nodes := kubectl(t, "hostpath", "node", "list"); strings.Contains(nodes, lost.name) {
		t.Errorf("the nodes are:\n%s", nodes)
	}
	s.start(claim{Name: "next", Class: "hostpath-ext4"}, pod{Name: "next"})
	if len(lost.stored(t)) == 0 {
		t.Error("the lost node's data is gone")
	}
}
