package cli_test

import (
	"os"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestManifestGivesAVolumeItsOldClaim(t *testing.T) {
	n := newNode(t)
	n.Args = append(n.Args, "--driver-name", "disks.example.com")
	n.Start()
	made := n.Create(rig.Spec{Name: "pvc-1", Bytes: 64 << 20, Params: rig.Params{"csi.storage.k8s.io/pvc/namespace": "shop", "csi.storage.k8s.io/pvc/name": "db"}})

	plain := n.run("volume", "manifest", "shop/db", "--for", "kubernetes")
	contains(t, plain.stdout, "driver: disks.example.com", "volumeHandle: "+made.ID, "namespace: shop", "name: db\n", "storage: 64Mi", "[n1]", "Retain")
	contains(t, plain.stderr, "--storage-class")
	if !strings.HasPrefix(plain.stdout, "apiVersion: v1\n") {
		t.Errorf("the output starts with something that kubectl would refuse:\n%s", plain.stdout)
	}

	chosen := n.run("volume", "manifest", made.ID, "--for=kubernetes", "--namespace=test", "--name=copy", "--storage-class=fast", "--reclaim-policy=Delete")
	contains(t, chosen.stdout, "namespace: test", "name: copy", "storageClassName: fast", "Policy: Delete")
	if chosen.stderr != "" {
		t.Errorf("there is a remark: %s", chosen.stderr)
	}
}

func TestManifestNamesTheNodeThatHasTheVolume(t *testing.T) {
	_, b, gateway := startCluster(t)
	made := b.create("db[0]\n${x}", "--param", "shared=true")
	contains(t, gateway.ok("volume", "manifest", made.Name, "--for", "nomad"),
		`plugin_id   = "hostpath"`, `"db-0-x"`, `"db[0]\n\u0024{x}"`, made.ID, `node" = "b"`, "multi-node-multi-writer")
	contains(t, gateway.ok("volume", "manifest", made.ID, "--for", "nomad", "--plugin-id", "local", "--name", "db[1]"), `"local"`, `"db[1]"`)
	contains(t, gateway.ok("volume", "manifest", made.ID, "--for", "kubernetes"), "name: db-0-x\n", "values: [b]", "ReadWriteMany")
}

func TestManifestRefusals(t *testing.T) {
	n := newNode(t)
	rig.Check(t, os.Mkdir(n.path("media"), 0o755))
	n.Args = append(n.Args, "--static", "media="+n.path("media"))
	n.Start()
	n.fails(exitNotFound, "no volume", "volume", "manifest", "absent", "--for", "nomad")
	for says, flags := range map[string][]string{
		`"for"`:               nil,
		"kubernetes or nomad": {"--for", "swarm"},
		"--storage-class":     {"--for", "nomad", "--storage-class", "fast"},
		"--plugin-id":         {"--for", "kubernetes", "--plugin-id", "hostpath"},
		"name of a claim":     {"--for", "kubernetes", "--name", "Media"},
		"static volume":       {"--for", "kubernetes", "--reclaim-policy", "Delete"},
	} {
		n.fails(exitInvalid, says, append([]string{"volume", "manifest", "media"}, flags...)...)
	}
}

func TestManifestOfADeletedVolumeWaitsForItsUndelete(t *testing.T) {
	n := newNode(t)
	n.Args = append(n.Args, "--keep-deleted", "1h")
	n.Start()
	made := n.Create(rig.Spec{Name: "pvc-1", Params: rig.Params{"csi.storage.k8s.io/pvc/namespace": "shop", "csi.storage.k8s.io/pvc/name": "db"}})
	before := n.ok("volume", "manifest", "shop/db", "--for", "kubernetes")
	n.ok("volume", "delete", made.ID)
	for _, ref := range []string{"pvc-1", "shop/db", made.ID} {
		n.fails(exitNotFound, "volume undelete", "volume", "manifest", ref, "--for", "kubernetes")
	}
	n.ok("volume", "undelete", "shop/db")
	if after := n.ok("volume", "manifest", "shop/db", "--for", "kubernetes"); after != before {
		t.Errorf("the manifest was\n%s\nand is\n%s", before, after)
	}
}

func TestManifestRefusesAnInlineVolume(t *testing.T) {
	sandbox.NeedRoot(t)
	n := newNode(t)
	n.Args = append(n.Args, "--inline-max-size", "16MiB")
	n.Start()
	_, err := n.Node.NodePublishVolume(t.Context(), &csi.NodePublishVolumeRequest{
		VolumeId: "csi-1", TargetPath: n.path("pod"), VolumeCapability: rig.Spec{}.Capability(),
		VolumeContext: map[string]string{"csi.storage.k8s.io/ephemeral": "true"},
	})
	rig.Check(t, err)
	n.fails(exitConflict, "--from", "volume", "manifest", "csi-1", "--for", "kubernetes")
	n.create("kept", "--from", "csi-1")
	_, err = n.Node.NodeUnpublishVolume(t.Context(), &csi.NodeUnpublishVolumeRequest{VolumeId: "csi-1", TargetPath: n.path("pod")})
	rig.Check(t, err)
	contains(t, n.ok("volume", "manifest", "kept", "--for", "kubernetes"), "name: kept\n")
}
