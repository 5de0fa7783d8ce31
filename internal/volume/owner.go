package volume

import (
	"regexp"
	"strings"
)

// Everyone is the owner of a volume that an administrator has shared with all of Nomad's namespaces.
const Everyone = "*"

var nomadNamespace = regexp.MustCompile(`^[A-Za-z0-9-]{1,128}$`)

// IsNomadNamespace reports whether Nomad allows a namespace to have this name.
func IsNomadNamespace(name string) bool { return nomadNamespace.MatchString(name) }

// NomadID returns the ID by which Nomad's jobs know the volume, or nothing if that has not been recorded.
func (v Volume) NomadID() string {
	if v.Owner == "" {
		return "" // A claim without an owner is a Kubernetes claim.
	}
	_, id, _ := strings.Cut(v.Claim, "/")
	return id
}
