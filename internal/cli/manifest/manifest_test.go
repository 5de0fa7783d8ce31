package manifest

import (
	"reflect"
	"strings"
	"testing"

	"github.com/hashicorp/hcl"
	"go.yaml.in/yaml/v3"
	"pgregory.net/rapid"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

const (
	id      = "0b5e3c0a-58a1-4f5e-9d0c-6a3f1f6f7a11@n1"
	pvcName = "pvc-7c1d2e9b-3f44-4a58-8a35-0d9c1b2a3e4f"
)

func TestKubernetesObjects(t *testing.T) {
	v := &adminpb.Volume{Id: id, Name: pvcName, Namespace: "shop", Claim: "shop/data-db-0", Bytes: 10 << 30, Filesystem: "ext4"}
	got, err := Kubernetes{Driver: "disks.example.com"}.Render(v)
	want := `apiVersion: v1
kind: PersistentVolume
metadata:
  name: ` + pvcName + `
  annotations:
    pv.kubernetes.io/provisioned-by: disks.example.com
spec:
  storageClassName: ""
  accessModes: [ReadWriteOnce]
  volumeMode: Filesystem
  capacity:
    storage: 10Gi
  persistentVolumeReclaimPolicy: Retain
  claimRef:
    namespace: shop
    name: data-db-0
  csi:
    driver: disks.example.com
    volumeHandle: ` + id + `
    fsType: ext4
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions:
            - key: hostpath.csi.local/node
              operator: In
              values: [n1]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  namespace: shop
  name: data-db-0
spec:
  storageClassName: ""
  accessModes: [ReadWriteOnce]
  volumeMode: Filesystem
  resources:
    requests:
      storage: 10Gi
  volumeName: ` + pvcName + "\n"
	if err != nil || got != want {
		t.Errorf("got %v and\n%s", err, got)
	}
}

func TestNomadSpecification(t *testing.T) {
	got, err := Nomad{PluginID: "hostpath"}.Render(&adminpb.Volume{Id: id, Name: "db[0]", Namespace: "default", Bytes: 320 << 20, Filesystem: "xfs"})
	want := `type        = "csi"
plugin_id   = "hostpath"
id          = "db[0]"
name        = "db[0]"
external_id = "` + id + `"

capacity_min = "320MiB"

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}

capability {
  access_mode     = "single-node-reader-only"
  attachment_mode = "file-system"
}

mount_options {
  fs_type = "xfs"
}

topology_request {
  required {
    topology {
      segments = { "hostpath.csi.local/node" = "n1" }
    }
  }
}
`
	if err != nil || got != want {
		t.Errorf("got %v and\n%s", err, got)
	}
}

type renderer interface {
	Render(*adminpb.Volume) (string, error)
}

func TestKindsOfVolumeAndOptions(t *testing.T) {
	k8s, nomad := Kubernetes{Driver: "d"}, Nomad{PluginID: "p"}
	static := &adminpb.Volume{Id: "media@n1", Name: "media", Shared: true, Plugin: volume.StaticName}
	moved := []*adminpb.Home{{Node: "b", Role: "primary"}, {Node: "c", Role: "standby"}}
	claimed := &adminpb.Volume{Id: id, Name: pvcName, Namespace: "shop", Claim: "shop/data"}
	for name, c := range map[string]struct {
		with         renderer
		volume       *adminpb.Volume
		has, hasNone []string
	}{
		"raw block in Kubernetes": {k8s, &adminpb.Volume{Id: id, Name: "v", Block: true}, []string{"volumeMode: Block"}, []string{"Filesystem", "fsType"}},
		"raw block in Nomad":      {nomad, &adminpb.Volume{Id: id, Name: "v", Block: true}, []string{"block-device", "mount_options {}"}, []string{"file-system", "reader"}},
		"shared raw block":        {nomad, &adminpb.Volume{Id: id, Name: "v", Block: true, Shared: true}, []string{"multi-node-multi-writer"}, []string{"single"}},
		"static in Kubernetes":    {k8s, static, []string{"ReadWriteMany", "storage: 1Gi"}, []string{"ReadWriteOnce", "provisioned-by"}},
		"static in Nomad":         {nomad, static, []string{"multi-node-multi-writer", "single-node-writer"}, []string{"capacity"}},
		"odd size in Kubernetes":  {k8s, &adminpb.Volume{Id: id, Name: "v", Bytes: 1000001}, []string{`storage: "1000001"`}, nil},
		"odd size in Nomad":       {nomad, &adminpb.Volume{Id: id, Name: "v", Bytes: 1000001}, []string{`"1000001B"`}, nil},
		"homes in Kubernetes":     {k8s, &adminpb.Volume{Id: "a@born", Name: "v", Homes: moved}, []string{"values: [b, c]"}, []string{"[born"}},
		"homes in Nomad":          {nomad, &adminpb.Volume{Id: "a@born", Name: "v", Homes: moved}, []string{"= \"b\" }\n    }\n    topology {", `= "c" }`}, []string{`"born"`}},
		"greatest size":           {k8s, &adminpb.Volume{Id: id, Name: "v", Bytes: 1 << 60}, []string{"storage: 1024Pi"}, nil},
		// Kubernetes reads YAML 1.1, in which these would be a boolean and a number.
		"words that are no text": {k8s, &adminpb.Volume{Id: "a@010", Name: "no", Namespace: "on"}, []string{`name: "no"`, `namespace: "on"`, `["010"]`}, nil},
		"namespace parameter":    {nomad, &adminpb.Volume{Id: id, Name: "v", Namespace: "Team-1"}, []string{`namespace   = "Team-1"`}, nil},
		"unusable namespace":     {k8s, &adminpb.Volume{Id: id, Name: "v", Namespace: "Team 1"}, []string{"namespace: default"}, nil},
		"a claim moves to Nomad": {nomad, claimed, []string{`id          = "data"`}, []string{"namespace"}},
		"Nomad's options":        {Nomad{"other", "prod", "db[1]"}, claimed, []string{`"other"`, `"prod"`, `"db[1]"`, pvcName}, []string{`"data"`}},
		"Kubernetes' options": {
			Kubernetes{"d", "prod", "db.1", "fast", Delete}, claimed,
			[]string{"namespace: prod", "name: db.1", "storageClassName: fast", "Policy: Delete"}, []string{"shop", "name: data", `""`},
		},
	} {
		t.Run(name, func(t *testing.T) {
			got, err := c.with.Render(c.volume)
			if err != nil {
				t.Fatal(err)
			}
			for _, text := range c.has {
				if !strings.Contains(got, text) {
					t.Errorf("there is no %s in\n%s", text, got)
				}
			}
			for _, text := range c.hasNone {
				if strings.Contains(got, text) {
					t.Errorf("there is %s in\n%s", text, got)
				}
			}
		})
	}
}

func TestRefusals(t *testing.T) {
	for _, c := range []struct {
		with renderer
		says string
	}{
		{Kubernetes{Namespace: "a.b"}, "namespace"},
		{Kubernetes{Namespace: strings.Repeat("a", 64)}, "namespace"},
		{Kubernetes{Name: "db[0]"}, "name of a claim"},
		{Kubernetes{Name: "db\n"}, "name of a claim"},
		{Kubernetes{Name: strings.Repeat("a", 254)}, "name of a claim"},
		{Kubernetes{StorageClass: "Fast"}, "storage class"},
		{Kubernetes{ReclaimPolicy: "Recycle"}, "Retain or Delete"},
		{Kubernetes{ReclaimPolicy: Delete}, "static"},
		{Nomad{}, "plugin ID"},
		{Nomad{PluginID: "p", Namespace: "*"}, "namespace"},
		{Nomad{PluginID: "p", ID: "a/b"}, "cannot reach"},
	} {
		if got, err := c.with.Render(&adminpb.Volume{Id: "media@n1", Name: "media", Plugin: volume.StaticName}); err == nil || got != "" || !strings.Contains(err.Error(), c.says) {
			t.Errorf("%+v gave %q and %v", c.with, got, err)
		}
	}
}

// names are what the parsers of the two orchestrators read from a volume's manifests.
type names struct{ persistentVolume, claim, nomadID, nomadName string }

func namesOf(t rapid.TB, v *adminpb.Volume) names {
	objects, err := Kubernetes{Driver: "d"}.Render(v)
	if err != nil {
		t.Fatal(err)
	}
	var pv object[volumeSpec]
	var claim object[claimSpec]
	decoder := yaml.NewDecoder(strings.NewReader(objects))
	if decoder.Decode(&pv) != nil || decoder.Decode(&claim) != nil || claim.Spec.VolumeName != pv.Metadata.Name || !reflect.DeepEqual(pv.Spec.ClaimRef, claim.Metadata) {
		t.Fatalf("these are not bound to each other:\n%s", objects)
	}
	text, err := Nomad{PluginID: "p"}.Render(v)
	if err != nil {
		t.Fatal(err)
	}
	var spec struct{ ID, Name string }
	if err := hcl.Decode(&spec, text); err != nil {
		t.Fatalf("%v in\n%s", err, text)
	}
	return names{pv.Metadata.Name, claim.Metadata.Name, spec.ID, spec.Name}
}

func TestNames(t *testing.T) {
	unnamed := uniqueName("", id)
	for _, c := range []struct{ name, claim, nomadID string }{
		{"notes", "notes", "notes"},
		{"a.b", "a.b", "a.b"},
		{"db[0]", "db-0", "db[0]"},
		{`My "Files"\`, "my-files", `My "Files"\`},
		{"a\n---\nkind: Pod", "a-kind-pod", "a-kind-pod"},
		{`${file("x")}`, "file-x", `${file("x")}`},
		{"$${a", "a", "$${a"},
		{"%{ if x }", "if-x", "if-x"},
		{"a/b?c#d", "a-b-c-d", "a-b-c-d"},
		{"données", "donn-es", "données"},
		{"写真", unnamed, "写真"},
		{"..", unnamed, unnamed},
	} {
		if got := namesOf(t, &adminpb.Volume{Id: id, Name: c.name}); got.claim != c.claim || got.nomadID != c.nomadID || got.nomadName != c.name {
			t.Errorf("%q gave %q", c.name, got)
		}
	}
}

func TestNamesakesGetPersistentVolumesOfTheirOwn(t *testing.T) {
	here, there := namesOf(t, &adminpb.Volume{Id: "media@n1", Name: "media"}), namesOf(t, &adminpb.Volume{Id: "media@n2", Name: "media"})
	if here.persistentVolume == there.persistentVolume {
		t.Errorf("both are %s", here.persistentVolume)
	}
}

func TestAnyNameStaysTextOrBecomesValid(t *testing.T) {
	runes := rapid.OneOf(rapid.RuneFrom([]rune("$%{}\"\\\n\r\t.-a#")), rapid.Rune())
	valid := rapid.StringOfN(runes, 1, -1, 128).Filter(func(name string) bool { return ident.CheckName(name) == nil })
	rapid.Check(t, func(t *rapid.T) {
		name := valid.Draw(t, "name")
		got := namesOf(t, &adminpb.Volume{Id: id, Name: name, Namespace: name})
		if got.nomadName != name || !isNomadID(got.nomadID) || !isObjectName(got.claim) || !isObjectName(got.persistentVolume) {
			t.Fatalf("%q gave %q", name, got)
		}
	})
}
