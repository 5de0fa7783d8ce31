package manifest

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/homes"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// The reclaim policies of a PersistentVolume.
const (
	Retain = "Retain"
	Delete = "Delete"
)

// Kubernetes describes a PersistentVolume and its claim. Only Driver is required.
type Kubernetes struct {
	Driver        string
	Namespace     string // of the claim
	Name          string // of the claim
	StorageClass  string
	ReclaimPolicy string // Retain if it is empty
}

// Render returns the two objects as YAML, bound to each other so that neither can be taken by another.
func (k Kubernetes) Render(v *adminpb.Volume) (string, error) {
	namespace, name := knownAs(v)
	if !isKubernetesNamespace(namespace) {
		namespace = "default"
	}
	if !isObjectName(name) {
		name = plainName(name, v.GetId())
	}
	k.Namespace, k.Name, k.ReclaimPolicy = cmp.Or(k.Namespace, namespace), cmp.Or(k.Name, name), cmp.Or(k.ReclaimPolicy, Retain)
	if err := k.check(v); err != nil {
		return "", err
	}
	var text strings.Builder
	encoder := yaml.NewEncoder(&text)
	encoder.SetIndent(2)
	err := errors.Join(encoder.Encode(k.persistentVolume(v)), encoder.Encode(k.claim(v)), encoder.Close())
	return text.String(), err
}

func (k Kubernetes) check(v *adminpb.Volume) error {
	const rule = "lower-case letters, digits, hyphens and dots, with a letter or a digit at each end"
	switch {
	case !isKubernetesNamespace(k.Namespace):
		return fmt.Errorf("%q cannot be a Kubernetes namespace: give up to 63 lower-case letters, digits and hyphens", k.Namespace)
	case !isObjectName(k.Name):
		return fmt.Errorf("%q cannot be the name of a claim: give up to 253 %s", k.Name, rule)
	case k.StorageClass != "" && !isObjectName(k.StorageClass):
		return fmt.Errorf("%q cannot be the name of a storage class: give one from \"kubectl get storageclass\"", k.StorageClass)
	case k.ReclaimPolicy != Retain && k.ReclaimPolicy != Delete:
		return fmt.Errorf("the reclaim policy is %q: give %s or %s", k.ReclaimPolicy, Retain, Delete)
	case k.ReclaimPolicy == Delete && isStatic(v):
		return errors.New("a static volume cannot be deleted: leave its reclaim policy at " + Retain)
	}
	return nil
}

func (k Kubernetes) persistentVolume(v *adminpb.Volume) object[volumeSpec] {
	pv := object[volumeSpec]{APIVersion: "v1", Kind: "PersistentVolume", Metadata: metadata{Name: persistentVolumeName(v)}}
	if !isStatic(v) {
		// The provisioner deletes only what bears its name, so without this the policy could never be Delete.
		pv.Metadata.Annotations = map[string]string{"pv.kubernetes.io/provisioned-by": k.Driver}
	}
	pv.Spec = volumeSpec{
		Use:           k.use(v),
		Capacity:      size(v),
		ReclaimPolicy: k.ReclaimPolicy,
		ClaimRef:      metadata{Namespace: k.Namespace, Name: k.Name},
		CSI:           csiSource{Driver: k.Driver, VolumeHandle: v.GetId(), FSType: v.GetFilesystem()},
	}
	pv.Spec.NodeAffinity.Required.Terms = []selectorTerm{{
		MatchExpressions: []requirement{{Key: ident.TopologyKey, Operator: "In", Values: homes.UsableNodes(v)}},
	}}
	return pv
}

func (k Kubernetes) claim(v *adminpb.Volume) object[claimSpec] {
	spec := claimSpec{Use: k.use(v), VolumeName: persistentVolumeName(v)}
	spec.Resources.Requests = size(v)
	return object[claimSpec]{APIVersion: "v1", Kind: "PersistentVolumeClaim", Metadata: metadata{Namespace: k.Namespace, Name: k.Name}, Spec: spec}
}

// persistentVolumeName gives a volume that Kubernetes named its old PersistentVolume's name again.
func persistentVolumeName(v *adminpb.Volume) string {
	if uid, ok := strings.CutPrefix(v.GetName(), "pvc-"); ok && ident.IsUUID(uid) {
		return v.GetName()
	}
	return uniqueName(v.GetName(), v.GetId())
}

func (k Kubernetes) use(v *adminpb.Volume) use {
	u := use{StorageClassName: k.StorageClass, AccessModes: []string{"ReadWriteOnce"}, VolumeMode: "Filesystem"}
	if v.GetShared() {
		u.AccessModes = []string{"ReadWriteMany"}
	}
	if v.GetBlock() {
		u.VolumeMode = "Block"
	}
	return u
}

// size gives a volume without a size a nominal one, since Kubernetes demands one above zero.
func size(v *adminpb.Volume) resources {
	return resources{Storage: exactSize(cmp.Or(v.GetBytes(), volume.DefaultBytes))}
}
