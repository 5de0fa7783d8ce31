package tenancy

import (
	"path"
	"regexp"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Nomad stages a volume at BASE/staging/NAMESPACE/ID/MODE, and publishes it at BASE/per-alloc/ALLOCATION/ID/MODE.
var (
	modeName = regexp.MustCompile(`^r[ow]-(file-system|block-device)-[a-z-]+$`)
	// Both BASE and ID may contain "/staging/", so the bases that Nomad chooses by itself are tried first.
	stagingLayouts = []*regexp.Regexp{
		regexp.MustCompile(`(?s)^(.*?/csi(?:/(?:monolith|node)/[^/]+)?)/staging/(.+)$`),
		regexp.MustCompile(`(?s)^(.*?)/staging/(.+)$`),
	}
)

var errBadID = volume.ErrInvalid.Errorf("the volume's ID in Nomad leads out of its namespace's directory: register it under an ID without \"..\"")

// stagingPath is a path at which Nomad stages a volume. Old releases of Nomad leave the namespace out.
type stagingPath struct {
	base string
	registration
}

func isNomadPath(dir string) bool { return modeName.MatchString(path.Base(dir)) }

// parseStaging returns false for a path at which Nomad would not stage a volume.
func parseStaging(dir string) (stagingPath, bool) {
	if !isNomadPath(dir) {
		return stagingPath{}, false
	}
	for _, layout := range stagingLayouts {
		if found := layout.FindStringSubmatch(path.Dir(path.Clean(dir))); found != nil {
			namespace, id, hasNamespace := strings.Cut(found[2], "/")
			if !hasNamespace {
				namespace, id = "", found[2]
			}
			return stagingPath{found[1], registration{Namespace: namespace, ID: id}}, true
		}
	}
	return stagingPath{}, false
}

// matchesTarget reports whether Nomad has built a target from the same ID as the staging path. Nomad resolves ".." in
// an ID, so "../shop/data" is staged in the directory of the namespace shop. The target then has that namespace in
// the place of the allocation.
func (s stagingPath) matchesTarget(target string) bool {
	rest, isInside := strings.CutPrefix(path.Dir(path.Clean(target)), s.base+"/per-alloc/")
	allocation, id, _ := strings.Cut(rest, "/")
	return isInside && id == s.ID && allocation != s.Namespace
}
