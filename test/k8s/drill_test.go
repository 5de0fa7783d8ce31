//go:build e2e && drill

package k8s

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"
)

// TestDrills has what takes too long for every change. It begins with the release, whose volume it moves, and has no operator.
// Run it by `make drill-k8s`.
func TestDrills(t *testing.T) {
	t.Chdir("../..")
	c := startCluster(t)
	upgradeFromRelease(t, c)
	startPostgres(t, c)
	for _, s := range []step{
		{"an upgrade that drops the pool stops at the first node, and is rolled back", droppedPool},
		{"a pool size that does not fit is reported, and rolled back", oversizedPool},
		{"a standby is removed and added under a running database", changeStandbys},
		{"a move that is interrupted at any point is finished by the next", interruptedMoves},
		{"a claim that is deleted while its PersistentVolume is gone keeps its data", claimDeletedMeanwhile},
		{"a move that waits ends with its command", abandonedMove},
		{"a volume of the release is moved, and outlives its old node", moveReleasedVolume},
		{"a standby is promoted", promotion},
		{"a standby takes over by itself", automaticFailover},
		{"a node is evacuated", evacuation},
	} {
		if !t.Run(s.name, func(t *testing.T) { s.run(t, c) }) {
			return
		}
	}
}

// upgradeFromRelease leaves the claim released/data, which the release has made on n1.
func upgradeFromRelease(t *testing.T, c *cluster) {
	released := os.Getenv("RELEASED_DIR")
	if released == "" {
		t.Fatal("the released driver is missing: run this test by `make drill-k8s`")
	}
	image := shellImage(t, "localhost/hostpath-csi:released", `"Entrypoint": ["hostpath-csi"]`, filepath.Join(released, "bin/hostpath-csi"))
	c.load(t, [][]byte{image}, nil)
	follow(t, "namespace")
	run(t, "helm", "install", "hostpath-csi", filepath.Join(released, "deploy/k8s/chart"), "--namespace", driverNamespace, "--set", "image.tag=released", "--wait")
	s := c.space(t, "released")
	s.start(claim{Name: "data", Class: "hostpath-dir"}, pod{Name: "data", Node: "n1"})
	s.sh("data", fill+" >/data/sum")
	s.kubectl("delete", "pod/data")

	c.addSnapshotAPI(t)
	follow(t, "upgrade")
	helm(t, "upgrade", "hostpath-csi", "deploy/k8s/chart", "--reset-then-reuse-values", "--set", "operator.enabled=false", "--wait")
	follow(t, "pool")
	awaitRollout(t, c)
}

// verify is a script that fails unless the data of fill matches the checksum that was stored beside it.
const verify = `[ "$(` + checksum + `)" = "$(cat /data/sum)" ]`

type home struct {
	Node, Role string
	AsOf       time.Time `json:"as_of"`
}

// homes returns those of a claim's volume, with the primary first.
func (s space) homes(claim string) ([]home, error) {
	// The PersistentVolume is missing for a moment while it is replaced.
	id, err := try(nil, "kubectl", "get", "pv", s.volumeOf(claim), "--output=jsonpath={.spec.csi.volumeHandle}")
	if err != nil {
		return nil, err
	}
	out, err := try(nil, "kubectl", "hostpath", "volume", "inspect", id, "--json")
	if err != nil {
		return nil, err
	}
	var volume struct{ Homes []home }
	err = json.Unmarshal([]byte(out), &volume)
	return volume.Homes, err
}

// awaitStandby waits until a claim's standby has every write up to a time, and returns up to when it has them.
func (s space) awaitStandby(claim string, standby *node, since time.Time) (asOf time.Time) {
	s.Helper()
	eventually(s.T, func() error {
		homes, err := s.homes(claim)
		if err != nil {
			return err
		}
		if len(homes) != 2 || homes[1].Node != standby.name || homes[1].Role != "standby" || homes[1].AsOf.Before(since) {
			return fmt.Errorf("the homes are %+v, want a standby on %s as of %s", homes, standby.name, since)
		}
		asOf = homes[1].AsOf
		return nil
	})
	return asOf
}

// awaitDead waits until Kubernetes has noticed that a node is off.
func awaitDead(t *testing.T, n *node) {
	kubectl(t, "wait", "--for=condition=Ready=Unknown", "node/"+n.name, timeoutFlag)
}

// switchOn boots a node, and waits until its driver runs again.
func switchOn(t *testing.T, c *cluster, n *node) {
	n.boot(t)
	kubectl(t, "wait", "--for=condition=Ready", "node/"+n.name, timeoutFlag)
	eventually(t, func() error {
		_, err := try(nil, "kubectl", "hostpath", "plugin", "list", "--node", n.name)
		return err
	})
	awaitRollout(t, c)
}

// startPostgres starts the guide's database.
func startPostgres(t *testing.T, c *cluster) server {
	c.loadPostgres(t)
	follow(t, "standby-class")
	follow(t, "postgres")
	return prepareLoad(t, c)
}
