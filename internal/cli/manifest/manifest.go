// Package manifest renders what makes an orchestrator use a volume that the driver has and the orchestrator does not know.
package manifest

import (
	"strconv"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// Volume is what a manifest says of a volume.
type Volume struct {
	ID         string
	Homes      []string // the keys of the nodes that can mount it; if empty, the one in its ID
	Name       string
	Namespace  string // its parameter of that name
	Claim      string // NAMESPACE/NAME of its Kubernetes claim, or of its registration in Nomad
	Owner      string // the Nomad namespace that may mount it
	Bytes      int64  // 0 if it has no size
	Block      bool
	Filesystem string // empty for directories and raw block
	Shared     bool
	Static     bool
}

func (v Volume) nodes() []string {
	if len(v.Homes) == 0 {
		return []string{ident.Node(v.ID)}
	}
	return v.Homes
}

// knownAs returns what workloads called the volume, and the namespace that it was made for, if it names one.
func (v Volume) knownAs() (namespace, name string) {
	if namespace, name, ok := strings.Cut(v.Claim, "/"); ok {
		return namespace, name
	}
	if v.Namespace == volume.DefaultNamespace {
		return "", v.Name
	}
	return v.Namespace, v.Name
}

// exactSize writes a size with the largest of the prefixes Ki to Pi that divides it, or with none. A size that was
// rounded up would make the orchestrator expand the volume, or count room that it does not have.
func exactSize(bytes int64) string {
	prefix := ""
	for _, next := range []string{"Ki", "Mi", "Gi", "Ti", "Pi"} {
		if bytes%1024 != 0 {
			break
		}
		bytes, prefix = bytes/1024, next
	}
	return strconv.FormatInt(bytes, 10) + prefix
}
