//go:build e2e

package k8s

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

const noSpace = "No space left on device"

func expansion(t *testing.T, c *cluster) {
	const write = "dd if=/dev/zero of=/data/big bs=1M conv=fsync count="
	s := c.space(t, "expansion")
	var objects []object
	for _, n := range c.nodes {
		objects = append(objects, claim{Name: n.name, Class: "hostpath-xfs", Size: "320Mi"}, pod{Name: n.name, Node: n.name})
	}
	s.start(objects...)
	sums := map[string]string{}
	for _, n := range c.nodes {
		sums[n.name] = s.sh(n.name, fill)
		s.expectFailure(n.name, write+"321", noSpace)
		if size := s.mebibytes(n.name); size > 320 {
			t.Errorf("on %s, a volume of 320 MiB has %d", n.name, size)
		}
		s.resize(n.name, "480Mi")
	}
	for _, n := range c.nodes {
		s.awaitSize(n.name, "480Mi")
		if size := s.mebibytes(n.name); size <= 320 || size > 480 {
			t.Errorf("on %s, a volume grown to 480 MiB has %d", n.name, size)
		}
		s.sh(n.name, write+"321")
		s.expectFailure(n.name, "dd if=/dev/zero of=/data/more bs=1M conv=fsync count=160", noSpace)
		s.expect(n.name, "rm /data/big /data/more; "+checksum, sums[n.name])
	}
}

// Growing a mounted ext4 takes CAP_SYS_RESOURCE. A node without it refuses, and that must not lock pods out.
func ext4Expansion(t *testing.T, c *cluster) {
	s := c.space(t, "ext4-expansion")
	s.start(claim{Name: "data", Class: "hostpath-ext4"}, pod{Name: "data"})
	sum := s.sh("data", fill)
	s.resize("data", "128Mi")
	eventually(t, func() error {
		size := s.kubectl("get", "pvc/data", "--output=jsonpath={.status.capacity.storage}")
		if size != "128Mi" && !strings.Contains(kubectl(t, "hostpath", "volume", "inspect", s.namespace+"/data"), "GrowthFailed") {
			return errors.New("the node has not tried to grow it")
		}
		return nil
	})
	s.start(pod{Name: "beside", Claim: "data"})
	s.expect("beside", checksum, sum)
	s.kubectl("delete", "pod/data", "pod/beside")
	s.start(pod{Name: "again", Claim: "data"})
	s.awaitSize("data", "128Mi")
	s.expect("again", checksum, sum)
	if size := s.mebibytes("again"); size <= 64 {
		t.Errorf("a volume grown to 128 MiB has %d", size)
	}
}

func refusedExpansion(t *testing.T, c *cluster) {
	s := c.space(t, "refused")
	s.start(claim{Name: "data", Class: "hostpath-xfs", Size: "320Mi"}, pod{Name: "data"})
	s.resize("data", "10Ti")
	s.awaitEvent("PersistentVolumeClaim", "data", "OutOfRange", "has room for")
	sum := s.sh("data", fill)
	s.kubectl("delete", "pod/data")
	s.start(pod{Name: "again", Claim: "data"})
	s.expect("again", checksum, sum)
	s.resize("data", "480Mi")
	s.awaitSize("data", "480Mi")
	if size := s.mebibytes("again"); size <= 320 {
		t.Errorf("a volume corrected to 480 MiB has %d", size)
	}
}

// A snapshot's size is held against the claim by the provisioner, which rounds nothing.
func decimalSize(t *testing.T, c *cluster) {
	s := c.space(t, "decimal")
	s.start(claim{Name: "source", Class: "hostpath-ext4", Size: "100M"}, pod{Name: "source"})
	sum := s.sh("source", fill)
	s.start(snapshot{Name: "taken", Claim: "source"})
	s.start(claim{Name: "restored", Class: "hostpath-ext4", Size: "100M", Snapshot: "taken"}, pod{Name: "restored"})
	s.expect("restored", checksum, sum)
}

type storageCapacity struct {
	StorageClassName  string
	NodeTopology      struct{ MatchLabels map[string]string }
	MaximumVolumeSize string
}

// room returns the largest volume of a class that the scheduler believes a node to have room for.
func (c *cluster) room(class, node string) (string, error) {
	capacities, err := list[storageCapacity](c, "/apis/storage.k8s.io/v1/csistoragecapacities")
	if err != nil {
		return "", err
	}
	for _, capacity := range capacities {
		if capacity.StorageClassName == class && capacity.NodeTopology.MatchLabels["hostpath.csi.local/node"] == node {
			return capacity.MaximumVolumeSize, nil
		}
	}
	return "", fmt.Errorf("no capacity is published for %s on %s", class, node)
}

// Each node's scratch disk has room for one of these claims.
func fullNode(t *testing.T, c *cluster) {
	s := c.space(t, "full")
	var empty string
	eventually(t, func() (err error) {
		empty, err = c.room("scratch", "n1")
		return err
	})
	s.start(claim{Name: "first", Class: "scratch", Size: "256Mi"}, pod{Name: "first", Node: "n1"})
	eventually(t, func() error {
		room, err := c.room("scratch", "n1")
		if err == nil && room == empty {
			err = fmt.Errorf("the room on n1 is still %s", room)
		}
		return err
	})

	s.create(claim{Name: "second", Class: "scratch", Size: "256Mi"}, pod{Name: "second", Prefer: "n1"})
	if node := s.awaitReady("second"); node != "n2" {
		t.Errorf("the second pod is on %s", node)
	}
	if events := s.events("PersistentVolumeClaim", "second"); strings.Contains(events, "ResourceExhausted") {
		t.Errorf("the full node was tried first: %s", events)
	}
}

func usage(t *testing.T, c *cluster) {
	s := c.space(t, "usage")
	classes := []string{"hostpath-dir", "hostpath-ext4", "fast"}
	var objects []object
	for _, class := range classes {
		objects = append(objects, claim{Name: class, Class: class}, pod{Name: class, Node: "n1"})
	}
	s.start(objects...)
	for _, class := range classes {
		s.sh(class, fill+"; sync -f /data")
	}
	for _, class := range classes {
		eventually(t, func() error {
			metrics, err := c.get("/api/v1/nodes/n1/proxy/metrics")
			if err != nil {
				return err
			}
			mebibytes := func(name string) float64 {
				pattern := `kubelet_volume_stats_` + name + `_bytes\{namespace="usage",persistentvolumeclaim="` + class + `"\} (\S+)`
				match := regexp.MustCompile(pattern).FindSubmatch(metrics)
				if match == nil {
					return 0
				}
				value, _ := strconv.ParseFloat(string(match[1]), 64)
				return value / mib
			}
			if used, size := mebibytes("used"), mebibytes("capacity"); used < 8 || used > 16 || size < 48 || size > 64 {
				return fmt.Errorf("with 8 of 64 MiB written to %s, the kubelet reports %.1f of %.1f", class, used, size)
			}
			return nil
		})
	}
	s.expectFailure("fast", "dd if=/dev/zero of=/data/big bs=1M count=65 conv=fsync", "quota exceeded")
}
