//go:build e2e && drill

package k8s

import (
	"path/filepath"
	"strings"
	"testing"
)

func TestOperatorLooksAfterEverydayJobs(t *testing.T) {
	t.Chdir("../..")
	c := startClusterOf(t, "ext4", 2)
	follow(t, "namespace")
	follow(t, "install")
	run(t, "helm", "upgrade", "hostpath-csi", "deploy/k8s/chart", "--namespace=hostpath-csi", "--reset-then-reuse-values", "--set=keepDeleted=1h", "--wait")
	runSteps(t, c,
		step{"a directory is converted, protected, and gives a file back", converted},
		step{"a nearly full claim grows", growsByItself},
		step{"a pod on a node that cannot serve its class is told why", pinnedToAnUnfitNode},
	)
}

func converted(t *testing.T, c *cluster) {
	s := idleVolume(t, c, "converted", "hostpath-dir")
	id, file := s.persistentVolume(s.volumeOf("data")).Spec.CSI.VolumeHandle, filepath.Join(t.TempDir(), "sum")
	kubectl(t, "hostpath", "volume", "convert", id, "--plugin", "image")
	awaitClass := func() {
		s.kubectl("wait", "--for=jsonpath={.status.currentVolumeAttributesClassName}=hostpath-csi-hourly", "pvc/data", timeoutFlag)
	}
	s.kubectl("patch", "pvc/data", "--patch", `{"spec": {"volumeAttributesClassName": "hostpath-csi-hourly"}}`)
	awaitClass()
	kubectl(t, "hostpath", "volume", "modify", id, "--param", "standbys=1", "--param", "sync-interval=7s")
	primary, standby := s.awaitPair("data")
	// The replacement of its PersistentVolume has Kubernetes apply the class again.
	s.awaitEvent("PersistentVolumeClaim", "data", "has lost its PersistentVolume")
	s.awaitEvent("PersistentVolumeClaim", "data", "No data is lost")
	awaitClass()
	if shown := kubectl(t, "hostpath", "volume", "inspect", id); !strings.Contains(shown, "sync-interval=7s") {
		t.Errorf("the class has undone a change:\n%s", shown)
	}
	if events := s.kubectl("get", "events"); strings.Contains(events, "EarlierDataFound") {
		t.Errorf("the claim is told of its old directory:\n%s", events)
	}
	kubectl(t, "hostpath", "snapshot", "create", id, "first")
	kubectl(t, "hostpath", "snapshot", "get", "first", "sum", file)
	kubectl(t, "cordon", primary.name)
	s.wantDataOn(standby)
	kubectl(t, "uncordon", primary.name)
	if got, want := run(t, "cat", file), s.sh("data", checksum); got != want {
		t.Errorf("the file has %q, want %q", got, want)
	}

	s.sh("data", "echo after the conversion >/data/later")
	s.kubectl("delete", "pod/data", "pvc/data", timeoutFlag)
	s.start(claim{Name: "data", Class: "hostpath-dir", Restore: "latest"}, pod{Name: "data"})
	s.sh("data", verify+"; test -s /data/later")
}

func growsByItself(t *testing.T, c *cluster) {
	s := c.space(t, "growing")
	s.start(class{Name: "growing", Parameters: "plugin: image, csi.storage.k8s.io/fstype: xfs, grow-to: 400Mi"}, claim{Name: "data", Class: "growing", Size: "320Mi"}, pod{Name: "data"})
	s.expectFailure("data", "dd if=/dev/zero of=/data/big bs=1M conv=fsync count=321", noSpace)
	s.awaitEvent("PersistentVolumeClaim", "data", "set allowVolumeExpansion")
	kubectl(t, "patch", "storageclass/growing", "--patch", `{"allowVolumeExpansion": true}`)
	s.awaitSize("data", "400Mi")
	s.sh("data", "dd if=/dev/zero of=/data/more bs=1M conv=fsync count=60")
}

func pinnedToAnUnfitNode(t *testing.T, c *cluster) {
	s, fit, unfit := c.space(t, "pinned"), c.nodes[0], c.nodes[1]
	fit.sh(t, `mkdir -p /srv/plugins; printf '#!/bin/sh\necho {\\"version\\":\\"1.0.0\\"}\n' >/srv/plugins/rare; chmod +x /srv/plugins/rare`)
	unfit.sh(t, "mkdir -p /srv/plugins")
	run(t, "helm", "upgrade", "hostpath-csi", "deploy/k8s/chart", "--namespace=hostpath-csi", "--reset-then-reuse-values", "--set=plugins.hostDir=/srv/plugins", "--wait")
	s.create(class{Name: "rare", Parameters: "plugin: rare"}, claim{Name: "data", Class: "rare"}, pod{Name: "data", Node: unfit.name})
	s.awaitEvent("PersistentVolumeClaim", "data", "cannot serve the class rare", "node "+unfit.name, `no plugin "rare"`)
}
