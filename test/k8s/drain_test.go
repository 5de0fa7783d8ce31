//go:build e2e

package k8s

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/manual"
)

// drains needs a cluster without bare pods, which a plain drain refuses to evict.
func drains(t *testing.T, c *cluster, r manual.Reader) {
	db := prepareLoad(t, c)
	eventually(t, func() error {
		volumes, err := list[struct{ Metadata struct{ Name string } }](c, "/api/v1/persistentvolumes")
		if len(volumes) > 1 {
			return fmt.Errorf("other persistent volumes are left: %v", volumes)
		}
		return err
	})
	load := db.startLoad()
	from, to := c.nodeAndOther(db.awaitReady(db.pod))
	load.awaitCommits(from, 20)
	for _, drain := range []func(){func() { r.Follow("k8s-drain") }, func() { followWith(t, "drain", "node="+from.name) }} {
		before := c.mountingTime(t)
		drain()
		load.awaitCommits(to, 20)
		t.Logf("draining %s: no commit for %s; the kubelets waited %s for the driver", from.name, load.downtime(),
			(c.mountingTime(t) - before).Round(10*time.Millisecond))
		from, to = to, from
	}
	// The drains have evicted the controller. There is no need to wait for its leases to run out.
	// The new controller takes them at once, and kubectl might then wait for those to go.
	c.driver(t).kubectl("delete", "leases", "--all", "--wait=false")
	load.wantNothingLost()
}

func (c *cluster) nodeAndOther(name string) (named, other *node) {
	i := slices.IndexFunc(c.nodes, func(n *node) bool { return n.name == name })
	return c.nodes[i], c.nodes[1-i]
}

var mountingSeconds = regexp.MustCompile(`(?m)^csi_operations_seconds_sum\{.*/Node(?:Stage|Unstage|Publish|Unpublish)Volume".*\} (\S+)$`)

// mountingTime returns how long the kubelets' calls to mount and unmount have taken so far, failed ones included.
func (c *cluster) mountingTime(t *testing.T) (total time.Duration) {
	for _, n := range c.nodes {
		metrics, err := c.get("/api/v1/nodes/" + n.name + "/proxy/metrics")
		rig.Check(t, err)
		for _, sum := range mountingSeconds.FindAllSubmatch(metrics, -1) {
			seconds, err := strconv.ParseFloat(string(sum[1]), 64)
			rig.Check(t, err)
			total += time.Duration(seconds * float64(time.Second))
		}
	}
	if total == 0 {
		t.Fatal("the kubelets report no call to the driver")
	}
	return total
}
