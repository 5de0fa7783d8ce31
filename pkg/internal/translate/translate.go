// Package translate converts between CSI's messages and the engine's types, for the Controller
// and Node services alike.
package translate

import (
	"maps"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// Missing is the error for a required field that was not given.
func Missing(field string) error {
	return volume.ErrInvalid.Errorf("the request has no %s: that field is required", field)
}

// Access validates a capability, and returns the use that it describes.
func Access(capability *csi.VolumeCapability) (volume.Access, error) {
	access := volume.Access{Block: capability.GetBlock() != nil, Filesystem: strings.ToLower(capability.GetMount().GetFsType())}
	switch {
	case capability == nil:
		return access, Missing("volume_capability")
	case !access.Block && capability.GetMount() == nil:
		return access, Missing("access type, block or mount, in its volume capability")
	}
	switch mode := capability.GetAccessMode().GetMode(); mode {
	case csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER, csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY,
		csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER, csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER:
	case csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY, csi.VolumeCapability_AccessMode_MULTI_NODE_SINGLE_WRITER,
		csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER:
		access.MultiNode = true
	default:
		return access, volume.ErrInvalid.Errorf("access mode %s is not supported: give one such as SINGLE_NODE_WRITER", mode)
	}
	return access, nil
}

// KubernetesPrefix begins the keys that Kubernetes adds to a request's parameters.
const KubernetesPrefix = "csi.storage.k8s.io/"

// OwnParameters returns the parameters less those that Kubernetes adds.
func OwnParameters(parameters map[string]string) map[string]string {
	own := maps.Clone(parameters)
	maps.DeleteFunc(own, func(key, _ string) bool { return strings.HasPrefix(key, KubernetesPrefix) })
	return own
}

// Range returns the size that a capacity range, which may be nil, asks for.
func Range(r *csi.CapacityRange) volume.Range {
	return volume.Range{Min: r.GetRequiredBytes(), Max: r.GetLimitBytes()}
}

// Topology returns the topology of a node.
func Topology(nodeKey string) *csi.Topology {
	return &csi.Topology{Segments: map[string]string{ident.TopologyKey: nodeKey}}
}

// Health returns a volume's problems as CSI reports them.
func Health(id string, problems []volume.Problem) *csi.VolumeHealth {
	health := &csi.VolumeHealth{VolumeId: id}
	for _, p := range problems {
		entry := &csi.VolumeHealth_VolumeHealthEntry{Status: csi.VolumeHealthErrorType_DEGRADED, Reason: string(p.Reason), Message: p.Message}
		switch {
		case p.Reason == volume.DataGone || p.Reason == volume.DataReplaced:
			entry.Status = csi.VolumeHealthErrorType_DATA_LOSS
		case p.Unusable:
			entry.Status = csi.VolumeHealthErrorType_INACCESSIBLE
		}
		health.HealthStatuses = append(health.HealthStatuses, entry)
	}
	return health
}
