//go:build e2e

package k8s

import (
	"fmt"
	"strings"
	"testing"
)

func badClaims(t *testing.T, c *cluster) {
	const kind = "PersistentVolumeClaim"
	s := c.space(t, "bad")
	s.create(
		class{Name: "misspelt", Parameters: `plugin: mkdir, mdoe: "0777"`},
		class{Name: "bad-mode", Parameters: "plugin: mkdir, mode: rwx"},
		class{Name: "no-plugin", Parameters: "plugin: imgae"},
		class{Name: "at-once", Parameters: "plugin: image", Immediate: true},
		class{Name: "shared", Parameters: `plugin: mkdir, shared: "true"`},
		claim{Name: "misspelt", Class: "misspelt"}, pod{Name: "misspelt"},
		claim{Name: "bad-mode", Class: "bad-mode"}, pod{Name: "bad-mode"},
		claim{Name: "no-plugin", Class: "no-plugin"}, pod{Name: "no-plugin"},
		claim{Name: "unshared", Class: "hostpath-dir", Access: "ReadWriteMany"}, pod{Name: "unshared"},
		claim{Name: "huge-at-once", Class: "at-once", Size: "1Ti"},
		claim{Name: "huge", Class: "hostpath-ext4", Size: "1Ti"}, pod{Name: "huge"},
	)
	s.awaitEvent(kind, "misspelt", "mdoe", "mode")
	s.awaitEvent(kind, "bad-mode", "rwx", "octal")
	s.awaitEvent(kind, "no-plugin", "imgae")
	s.awaitEvent(kind, "unshared", "shared=true")
	s.awaitEvent(kind, "huge-at-once", "ResourceExhausted", "1.0 TiB")
	// The scheduler refuses this one, so the driver never hears of it. The claim points to the pod.
	s.awaitEvent(kind, "huge", "waiting for pod huge")
	s.awaitEvent("Pod", "huge", "did not have enough free storage")
	s.kubectl("delete", "pods,pvc", "--all")

	s.start(claim{Name: "one", Class: "shared", Access: "ReadWriteMany"}, pod{Name: "one"})
	s.start(pod{Name: "two", Claim: "one"})
	s.expect("two", checksum, s.sh("one", fill))
}

// No other scenario uses the disk "fast" of this node.
func refusedSnapshot(t *testing.T, c *cluster) {
	s, n := c.space(t, "refused-snapshot"), c.nodes[1]
	s.start(class{Name: "tight", Parameters: "plugin: mkdir, disk: fast"}, claim{Name: "data", Class: "tight"}, pod{Name: "data", Node: n.name})
	n.sh(t, `fallocate --length "$(($(df --output=avail /srv/fast | tail -n 1) - 20000))K" /srv/fast/hog; sync -f /srv/fast`)
	defer n.sh(t, "rm /srv/fast/hog")
	s.create(snapshot{Name: "refused", Claim: "data"})
	eventually(t, func() error {
		if message := s.kubectl("get", "volumesnapshot/refused", "--output=jsonpath={.status.error.message}"); !strings.Contains(message, "no room") {
			return fmt.Errorf("the snapshot's error is %q", message)
		}
		return nil
	})
	followWith(t, "refused-snapshot", "namespace="+s.namespace, "snapshot=refused")
	s.kubectl("delete", "pod/data", "pvc/data", timeoutFlag)
}
