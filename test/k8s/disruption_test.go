//go:build e2e

package k8s

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

const nodePods = "app.kubernetes.io/component=node"

func driverPods(t *testing.T, c *cluster) []podState {
	pods, err := list[podState](c, "/api/v1/namespaces/"+driverNamespace+"/pods?labelSelector="+nodePods)
	rig.Check(t, err)
	return pods
}

// awaitDrivers waits until each node has a ready driver, in a pod that has had this many restarts.
func awaitDrivers(t *testing.T, c *cluster, restarts int) {
	t.Helper()
	eventually(t, func() error {
		pods := driverPods(t, c)
		if len(pods) != len(c.nodes) {
			return fmt.Errorf("there are %d driver pods", len(pods))
		}
		for _, p := range pods {
			if !p.ready() || p.Status.ContainerStatuses[0].RestartCount != restarts {
				return fmt.Errorf("pod %s has the status %+v", p.Metadata.Name, p.Status)
			}
		}
		return nil
	})
}

func driverRestarts(t *testing.T, c *cluster) {
	before := map[*node]int{}
	for _, n := range c.nodes {
		before[n] = len(n.mounts(t, "/"))
		t.Logf("%s has %d mounts and %d loop devices", n.name, before[n], len(n.loops(t)))
	}
	for range 4 {
		c.driver(t).kubectl("delete", "pods", "--selector", nodePods)
		awaitDrivers(t, c, 0)
	}
	// The fifth is a crash, which leaves both sockets behind.
	for _, p := range driverPods(t, c) {
		container := strings.TrimPrefix(p.Status.ContainerStatuses[0].ContainerID, "containerd://")
		for _, n := range c.nodes {
			if n.name == p.Spec.NodeName {
				run(t, n.command("ctr", "--namespace", "k8s.io", "tasks", "kill", "--signal", "KILL", container)...)
			}
		}
	}
	awaitDrivers(t, c, 1)

	for _, n := range c.nodes {
		eventually(t, func() error {
			if after := n.mounts(t, "/"); len(after) != before[n] {
				return fmt.Errorf("%s had %d mounts and has %d:\n%s", n.name, before[n], len(after), strings.Join(after, "\n"))
			}
			return nil
		})
	}
	c.guide(t).expect("writer", "cat /data/greeting", "hello")
	c.guide(t).expect("db", readDatabase, databaseContent)
}

func kubeletRestart(t *testing.T, c *cluster) {
	c.nodes[0].restartKubelet(t)
	s := c.space(t, "kubelet")
	s.start(claim{Name: "new", Class: "hostpath-ext4"}, pod{Name: "new", Node: "n1"})
	s.sh("new", fill)
}

func statefulSet(t *testing.T, c *cluster) {
	s := c.guide(t)
	follow(t, "statefulset")
	if s.awaitReady("store-0") == s.awaitReady("store-1") {
		t.Fatal("both replicas are on one node")
	}
	sums := map[string]string{"store-0": s.sh("store-0", fill), "store-1": s.sh("store-1", fill)}
	verify := func() {
		t.Helper()
		for name, sum := range sums {
			s.awaitReady(name)
			s.expect(name, checksum, sum)
		}
	}
	s.replacePods("app=store")
	verify()

	follow(t, "upgrade")
	awaitRollout(t, c)
	if images := c.driver(t).kubectl("get", "pods", "--selector", nodePods, "--output=jsonpath={..spec.containers[0].image}"); images != guideImages[1]+" "+guideImages[1] {
		t.Errorf("after the upgrade the nodes run %s", images)
	}
	verify()
	// The new driver takes down what the old one mounted.
	s.replacePods("app=store")
	verify()
}

func rebootedNode(t *testing.T, c *cluster) {
	n, guide, s := c.nodes[1], c.guide(t), c.space(t, "reboot")
	s.start(claim{Name: "pooled", Class: "hostpath-pool"}, pod{Name: "pooled", Node: n.name},
		pod{Name: "stays", Node: n.name, Inline: "size: 16Mi"}, pod{Name: "goes", Node: n.name, Inline: "size: 16Mi"})
	replicas := map[string]string{"store-0": guide.sh("store-0", checksum), "store-1": guide.sh("store-1", checksum)}
	pooled := s.sh("pooled", fill)
	s.sh("stays", fill)
	inline := []string{s.imageOf("stays", n), s.imageOf("goes", n)}

	// No kubelet is there to unpublish this pod's volume.
	reboot(t, c, n, func() { s.kubectl("delete", "pod/goes", "--force") })
	for name, sum := range replicas {
		guide.expect(name, checksum, sum)
	}
	s.expect("pooled", checksum, pooled)
	guide.expect("db", readDatabase, databaseContent)
	s.expect("stays", "touch /data/new; ls /data", "new")
	n.awaitRemoved(t, inline...)
}

// reboot power-cycles a node, and waits until each of its pods runs again.
func reboot(t *testing.T, c *cluster, n *node, whileOff func()) {
	path := "/api/v1/pods?fieldSelector=spec.nodeName=" + n.name
	pods, err := list[podState](c, path)
	rig.Check(t, err)
	old := map[string]bool{}
	for _, p := range pods {
		for _, container := range p.Status.ContainerStatuses {
			old[container.ContainerID] = true
		}
	}
	n.powerOff(t)
	whileOff()
	n.boot(t)
	eventually(t, func() error {
		pods, err := list[podState](c, path)
		var down []string
		for _, p := range pods {
			if !p.ready() || old[p.Status.ContainerStatuses[0].ContainerID] {
				down = append(down, p.Metadata.Namespace+"/"+p.Metadata.Name)
			}
		}
		return errors.Join(err, none("pods are not back", down))
	})
	t.Logf("%d pods are back on %s", len(pods), n.name)
}

// awaitRefusedStart waits until the last line of some node's driver says the words.
func awaitRefusedStart(t *testing.T, words string) {
	t.Helper()
	eventually(t, func() error {
		log, err := try(nil, "kubectl", "logs", "--namespace", driverNamespace, "--selector", nodePods, "--tail=1")
		if !strings.Contains(log, words) {
			return errors.Join(fmt.Errorf("no driver has refused to start: %s", log), err)
		}
		return nil
	})
}

func lostState(t *testing.T, c *cluster) {
	n, driver := c.nodes[0], c.driver(t)
	onNode := []string{"--selector", nodePods, "--field-selector", "spec.nodeName=" + n.name}
	volumes := func() string {
		return driver.sh(driver.kubectl(append([]string{"get", "pods", "--output=name"}, onNode...)...), "hostpath-csi volume list --node "+n.name+" --json | jq -r '.[].id' | sort")
	}
	before := volumes()
	n.sh(t, "rm "+dataDir+"/state.db")
	driver.kubectl(append([]string{"delete", "pods"}, onNode...)...)
	awaitRefusedStart(t, "identity file")
	followWith(t, "rescue", "node="+n.name)
	awaitRollout(t, c)
	if after := volumes(); before == "" || after != before {
		t.Errorf("the volumes were\n%s\nand are\n%s", before, after)
	}
	c.guide(t).expect("writer", "cat /data/greeting", "hello")
}

// deleteWorkloads does not wait for the volumes to go.
func deleteWorkloads(t *testing.T, c *cluster) {
	for _, n := range c.nodes {
		if len(n.stored(t)) == 0 || len(n.loops(t)) <= len(pools) || len(n.mounts(t, "kubernetes.io~csi")) == 0 {
			t.Fatalf("the test does not see the volumes of %s", n.name)
		}
	}
	kubectl(t, "delete", "namespaces", "--selector", spaceLabel, "--wait=false")
	follow(t, "clean-up")
}

func nothingIsLeft(t *testing.T, c *cluster) {
	eventually(t, func() error {
		volumes, err := list[struct{ Metadata struct{ Name string } }](c, "/api/v1/persistentvolumes")
		if len(volumes) > 0 {
			return fmt.Errorf("persistent volumes are left: %v", volumes)
		}
		return err
	})
	purgeDeleted(t)
	eventually(t, func() error {
		var errs []error
		for _, n := range c.nodes {
			if loops := n.loops(t); len(loops) != len(pools) {
				errs = append(errs, fmt.Errorf("%s has %d pools, and the loop devices %q", n.name, len(pools), loops))
			}
			if mounts := n.mounts(t, dataDir+"/"); !slices.Equal(mounts, pools[:1]) {
				errs = append(errs, fmt.Errorf("%s has mounted %q in its data directory", n.name, mounts))
			}
			errs = append(errs,
				none(n.name+" stores", n.stored(t)),
				none(n.name+" has published", n.mounts(t, "kubernetes.io~csi")),
				none(n.name+" has staged", n.mounts(t, "kubernetes.io/csi")),
				none(n.name+" has subpaths", n.mounts(t, "volume-subpaths")))
		}
		return errors.Join(errs...)
	})
	for _, p := range driverPods(t, c) {
		if out := c.driver(t).sh(p.Metadata.Name, "hostpath-csi volume list"); strings.Contains(out, "pvc-") {
			t.Errorf("the driver still lists:\n%s", out)
		}
	}
}
