// Package manifest renders what makes an orchestrator use a volume that the driver has and the orchestrator does not know.
package manifest

import (
	"strconv"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

func isStatic(v *adminpb.Volume) bool { return v.GetPlugin() == volume.StaticName }

// knownAs returns what workloads called the volume, and the namespace that it was made for, if it names one.
func knownAs(v *adminpb.Volume) (namespace, name string) {
	if namespace, name, ok := strings.Cut(v.GetClaim(), "/"); ok {
		return namespace, name
	}
	if v.GetNamespace() == volume.DefaultNamespace {
		return "", v.GetName()
	}
	return v.GetNamespace(), v.GetName()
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
