package controller

import (
	"cmp"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/internal/translate"
)

const (
	claimNamespace = translate.KubernetesPrefix + "pvc/namespace"
	claimName      = translate.KubernetesPrefix + "pvc/name"
)

// Spec validates a create, and returns the volume that it asks for.
func Spec(req *csi.CreateVolumeRequest) (volume.Spec, error) {
	spec := volume.Spec{Name: req.GetName(), Size: translate.Range(req.GetCapacityRange()), Parameters: translate.OwnParameters(req.GetParameters())}
	if err := ident.CheckName(spec.Name); err != nil {
		return spec, volume.ErrInvalid.Errorf("%w", err)
	}
	if len(req.GetVolumeCapabilities()) == 0 {
		return spec, translate.Missing("volume_capabilities")
	}
	spec.Mutable = translate.OwnParameters(req.GetMutableParameters())
	if err := volume.CheckMutable(spec.Mutable); err != nil {
		return spec, err
	}
	if namespace := req.GetParameters()[claimNamespace]; namespace != "" && spec.Parameters["namespace"] == "" {
		spec.Parameters["namespace"] = namespace
	}
	if name := req.GetParameters()[claimName]; name != "" {
		spec.Claim = req.GetParameters()[claimNamespace] + "/" + name
	}
	for _, capability := range req.GetVolumeCapabilities() {
		spec.MountFlags = append(spec.MountFlags, capability.GetMount().GetMountFlags()...)
	}
	if source := req.GetVolumeContentSource(); source != nil {
		spec.Source = volume.Source{Snapshot: source.GetSnapshot().GetSnapshotId(), Volume: source.GetVolume().GetVolumeId()}
		// Nomad sends an empty source for none.
		if spec.Source == (volume.Source{}) && source.GetType() != nil {
			return spec, translate.Missing("ID in its volume_content_source")
		}
	}
	var err error
	spec.Access, err = mergeAccess(req.GetVolumeCapabilities())
	return spec, err
}

// mergeAccess returns the one use that covers all the capabilities.
func mergeAccess(capabilities []*csi.VolumeCapability) (merged volume.Access, err error) {
	for i, capability := range capabilities {
		access, err := translate.Access(capability)
		if err != nil {
			return merged, err
		}
		filesystem := cmp.Or(access.Filesystem, merged.Filesystem)
		if i > 0 && access.Block != merged.Block || merged.Filesystem != "" && filesystem != merged.Filesystem {
			return merged, volume.ErrInvalid.Errorf("the capabilities contradict each other: a volume is either raw block or one type of filesystem")
		}
		merged = volume.Access{Block: access.Block, Filesystem: filesystem, MultiNode: access.MultiNode || merged.MultiNode}
	}
	return merged, nil
}
