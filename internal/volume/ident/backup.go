package ident

import (
	"crypto/rand"
	"encoding/hex"
	"regexp"
)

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
