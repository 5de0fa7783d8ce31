//go:build e2e

package k8s

import (
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig/manual"
)

const (
	movingInPage  = "docs/moving-in.md"
	localPathRoot = "/var/lib/rancher/k3s/storage"
)

func allowLocalPaths(t *testing.T) {
	run(t, "env", "root="+localPathRoot, "bash", "-euo", "pipefail", "-c", manual.Block(t, movingInPage, "k8s-allow"))
}

// moveIn begins with the objects and the directory that local-path-provisioner makes for a StatefulSet.
func moveIn(t *testing.T, c *cluster) {
	s, home := c.space(t, "shop"), c.nodes[1]
	const dir = localPathRoot + "/pvc-old_shop_data-cart-0"
	home.sh(t, "mkdir -m 777 "+dir)
	s.kubectl("create", "--filename", "test/k8s/testdata/local-path.yaml")
	s.kubectl("rollout", "status", "statefulset/cart", timeoutFlag)
	sum := s.sh("cart-0", fill)
	s.sh("cart-0", "chown 999:998 /data/random")
	s.kubectl("scale", "statefulset/cart", "--replicas=0")
	s.kubectl("wait", "--for=delete", "pod/cart-0", timeoutFlag)

	if _, err := try(nil, "kubectl", "hostpath", "volume", "import", "hidden", "--from-dir", "/var/log/pods", "--node", home.name); err == nil || !strings.Contains(err.Error(), "allowPaths") {
		t.Errorf("a directory that the driver cannot see gave %v", err)
	}
	run(t, "env", "namespace=shop", "claim=data-cart-0", "bash", "-euo", "pipefail", "-c", manual.Block(t, movingInPage, "k8s-import"))
	s.kubectl("scale", "statefulset/cart", "--replicas=1")
	s.kubectl("rollout", "status", "statefulset/cart", timeoutFlag)
	s.expect("cart-0", "sha256sum </data/random", sum)
	s.expect("cart-0", "stat -c %u:%g /data/random; stat -f -c %T /data", "999:998\next2/ext3")

	if old := kubectl(t, "get", "pv/pvc-old", "--output=jsonpath={.status.phase} {.spec.persistentVolumeReclaimPolicy}"); old != "Released Retain" {
		t.Errorf("the old volume is %s", old)
	}
	if kept := home.sh(t, "sha256sum <"+dir+"/random"); kept != sum {
		t.Errorf("the old directory has the checksum %s", kept)
	}
	run(t, "env", "old=pvc-old", "bash", "-euo", "pipefail", "-c", manual.Block(t, movingInPage, "k8s-remove"))
	kubectl(t, "delete", "pv/pvc-old") // The provisioner would now do this.
}
