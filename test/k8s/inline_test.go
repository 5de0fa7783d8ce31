//go:build e2e

package k8s

import (
	"path"
	"slices"
	"strings"
	"testing"
)

// imageOf returns the name of the file on a node that holds a pod's volume.
func (s space) imageOf(pod string, n *node) string {
	s.Helper()
	device := path.Base(s.sh(pod, "df -P /data | awk 'NR == 2 { print $1 }'"))
	name := path.Base(s.sh(pod, "cat /sys/block/"+device+"/loop/backing_file"))
	if len(n.named(s.T, name)) != 1 {
		s.Fatalf("the test does not see %s, the volume of pod %s, on %s", name, pod, n.name)
	}
	return name
}

func inlineVolumes(t *testing.T, c *cluster) {
	s, guide := c.space(t, "inline"), c.guide(t)
	s.create(pod{Name: "path", Inline: "path: /srv/scratch"}, pod{Name: "plugin", Inline: "plugin: labelled"}, pod{Name: "huge", Inline: "size: 2Gi"})

	follow(t, "inline")
	guide.sh("inline", fill)
	guide.expectFailure("inline", "dd if=/dev/zero of=/data/big bs=1M count=64 conv=fsync", noSpace)
	name := guide.awaitReady("inline")
	n := c.nodes[slices.IndexFunc(c.nodes, func(n *node) bool { return n.name == name })]
	image := guide.imageOf("inline", n)
	guide.kubectl("delete", "pod/inline")
	n.awaitRemoved(t, image)

	for pod, cause := range map[string]string{"path": `"path"`, "plugin": `"plugin"`, "huge": "1.0 GiB"} {
		s.awaitEvent("Pod", pod, "MountVolume.SetUp failed", cause)
	}
	if phases := s.kubectl("get", "pods", "--output=jsonpath={..phase}"); strings.Count(phases, "Pending") != 3 {
		t.Errorf("the pods whose volumes were refused are %s", phases)
	}
	s.kubectl("delete", "pods", "--all", timeoutFlag)
}
