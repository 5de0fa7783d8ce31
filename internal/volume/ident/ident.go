// Package ident defines the identifiers that leave a node: volume and snapshot IDs, node keys and page tokens.
package ident

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"regexp"
	"strings"

	"github.com/google/uuid"
)

// TopologyKey is the topology segment whose value is a node key.
const TopologyKey = "hostpath.csi.local/node"

var (
	topologyValue = regexp.MustCompile(`^[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?$`)
	notKeyText    = regexp.MustCompile(`[^A-Za-z0-9]+`)
	localPart     = regexp.MustCompile(`^[a-z0-9-]{1,63}$`)
)

// NodeKey returns the node ID if that is a valid topology value, else a shortened and hashed form.
func NodeKey(nodeID string) string {
	if topologyValue.MatchString(nodeID) {
		return nodeID
	}
	sum := sha256.Sum256([]byte(nodeID))
	stem := notKeyText.ReplaceAllString(nodeID, "-")
	return strings.TrimLeft(stem[:min(len(stem), 46)]+"-"+hex.EncodeToString(sum[:8]), "-")
}

// Join makes the ID of a volume or snapshot from its UUID or static name and its node's key.
func Join(local, nodeKey string) string { return local + "@" + nodeKey }

// Split takes an ID apart. It reports false for text that no node can have issued.
func Split(id string) (local, nodeKey string, ok bool) {
	local, nodeKey, _ = strings.Cut(id, "@")
	if !localPart.MatchString(local) || !topologyValue.MatchString(nodeKey) {
		return "", "", false
	}
	return local, nodeKey, true
}

// Node returns the node key in an ID, or nothing if the text is no ID.
func Node(id string) string {
	_, nodeKey, _ := Split(id)
	return nodeKey
}

// IsUUID reports whether s is a UUID in the form that the driver issues.
func IsUUID(s string) bool {
	parsed, err := uuid.Parse(s)
	return err == nil && parsed.String() == s
}

// IsStaticName reports whether s can name a static volume.
func IsStaticName(s string) bool { return localPart.MatchString(s) && uuid.Validate(s) != nil }

// LeadingUUID returns the part of a file's name that would be a UUID. Plugins name their files after a volume's:
// <uuid>.img, for one.
func LeadingUUID(name string) string {
	return name[:min(len(name), len("00000000-0000-0000-0000-000000000000"))]
}

// A backup belongs to no node, so its ID has no key.
var backupID = regexp.MustCompile(`^backup-[0-9a-f]{16}$`)

// NewBackupID returns the ID for a backup.
func NewBackupID() string {
	var random [8]byte
	_, _ = rand.Read(random[:]) // It never fails.
	return "backup-" + hex.EncodeToString(random[:])
}

// IsBackupID reports whether a text has the form of a backup's ID.
func IsBackupID(text string) bool { return backupID.MatchString(text) }

// tokenPrefix leaves the longest ID, of 127 bytes, within CSI's limit for a string.
const tokenPrefix = ">"

// Token returns the page token that continues a list after the given ID. Lists are sorted by ID, so a
// token means the same on every node and stays good when entries come and go.
func Token(lastID string) string { return tokenPrefix + lastID }

// ParseToken returns the ID after which a page starts, which is empty for the empty token.
func ParseToken(token string) (afterID string, ok bool) {
	if token == "" {
		return "", true
	}
	afterID, found := strings.CutPrefix(token, tokenPrefix)
	if _, _, valid := Split(afterID); !found || !valid {
		return "", false
	}
	return afterID, true
}
