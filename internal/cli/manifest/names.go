package manifest

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"regexp"
	"strings"
	"unicode"
)

const label = `[a-z0-9]([-a-z0-9]*[a-z0-9])?`

var (
	dnsLabel     = regexp.MustCompile(`^` + label + `$`)
	dnsSubdomain = regexp.MustCompile(`^` + label + `(\.` + label + `)*$`)
	notLabelText = regexp.MustCompile(`[^a-z0-9]+`)
)

// isObjectName is Kubernetes' rule for the name of a PersistentVolume, a claim or a StorageClass.
func isObjectName(name string) bool { return len(name) <= 253 && dnsSubdomain.MatchString(name) }

func isKubernetesNamespace(name string) bool { return len(name) <= 63 && dnsLabel.MatchString(name) }

// isNomadID reports whether Nomad's commands can reach a volume by this ID, which they put into a URL as it is.
func isNomadID(id string) bool {
	isBanned := func(r rune) bool { return !unicode.IsPrint(r) || strings.ContainsRune("/?#%", r) }
	return strings.Trim(id, ".") != "" && !strings.ContainsFunc(id, isBanned)
}

// plainName keeps a name's ASCII letters and digits, with hyphens for what lay between them. Both orchestrators take the result.
func plainName(name, id string) string {
	return cmp.Or(stem(name), uniqueName(name, id))
}

// uniqueName is a plain name that no other volume gets, although volumes of two nodes may have one name.
func uniqueName(name, id string) string {
	sum := sha256.Sum256([]byte(id))
	return cmp.Or(stem(name), "volume") + "-" + hex.EncodeToString(sum[:4])
}

func stem(name string) string {
	return strings.Trim(notLabelText.ReplaceAllString(strings.ToLower(name), "-"), "-")
}
