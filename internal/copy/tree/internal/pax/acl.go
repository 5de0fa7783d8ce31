package pax

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// addACLs turns the text that "tar --acls" stores into the kernel's attributes. Passing over it would widen
// access, since the group bits of a file with an ACL are only its mask.
func (x *extended) addACLs(h *Header) error {
	for _, which := range []string{"access", "default"} {
		text, name := x.values["SCHILY.acl."+which], "system.posix_acl_"+which
		if text == "" || slices.ContainsFunc(h.Xattrs, func(a Xattr) bool { return a.Name == name }) {
			continue
		}
		value, err := encodeACL(text)
		if err != nil {
			return err
		}
		h.Xattrs = append(h.Xattrs, Xattr{name, value})
	}
	return nil
}

// aclEntry is the kernel's struct posix_acl_xattr_entry.
type aclEntry struct {
	Tag, Permissions uint16
	ID               uint32
}

func encodeACL(text string) (string, error) {
	// The tag for a named user or group is twice that for the owning one.
	tags := map[string]uint16{"user": 0x01, "group": 0x04, "mask": 0x10, "other": 0x20}
	var entries []aclEntry
	for line := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == '\n' || r == ',' }) {
		line, _, _ = strings.Cut(line, "#")
		parts := strings.Split(strings.TrimSpace(line), ":")
		if len(parts) < 3 || tags[parts[0]] == 0 {
			return "", FormatError("an ACL is damaged")
		}
		entry := aclEntry{Tag: tags[parts[0]], ID: math.MaxUint32}
		if who := parts[1]; who != "" {
			if len(parts) > 3 { // star and bsdtar add the number after the permissions.
				who = parts[3]
			}
			id, err := strconv.ParseUint(who, 10, 32)
			if err != nil {
				return "", FormatError(fmt.Sprintf("an ACL names %.40q without its number: "+
					"make the archive with --xattrs --xattrs-include='*' instead of --acls", who))
			}
			entry.Tag, entry.ID = 2*entry.Tag, uint32(id)
		}
		for bit, letter := range "xwr" {
			if strings.ContainsRune(parts[2], letter) {
				entry.Permissions |= 1 << bit
			}
		}
		entries = append(entries, entry)
	}
	slices.SortFunc(entries, func(a, b aclEntry) int { return cmp.Or(cmp.Compare(a.Tag, b.Tag), cmp.Compare(a.ID, b.ID)) })
	const version = 2
	value, err := binary.Append(binary.LittleEndian.AppendUint32(nil, version), binary.LittleEndian, entries)
	return string(value), err
}
