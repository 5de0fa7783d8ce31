package peerpb

import (
	"errors"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// TrialCreate returns the request with which to ask Room whether a node can use a storage class's parameters.
func TrialCreate(parameters map[string]string) *csi.CreateVolumeRequest {
	return &csi.CreateVolumeRequest{Name: "capacity", Parameters: parameters, VolumeCapabilities: []*csi.VolumeCapability{{
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}},
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
	}}}
}

// IsUnusable reports whether a node has refused a TrialCreate for another cause than room, as with a misspelt plugin or
// a disk without quotas.
func IsUnusable(refusal error) bool {
	return errors.Is(refusal, volume.ErrInvalid) || errors.Is(refusal, volume.ErrPrecondition)
}
