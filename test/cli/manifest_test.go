package cli_test

import (
	"os"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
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
