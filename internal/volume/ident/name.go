package ident

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/google/uuid"
)

const longestName = 128

// CheckName is the one rule for the name of a new volume or snapshot, which is CSI's.
func CheckName(name string) error {
	isBanned := func(r rune) bool { return unicode.IsControl(r) && !strings.ContainsRune("\t\n\r", r) }
	switch {
	case name == "":
		return errors.New("the request has no name: that field is required")
	case len(name) > longestName:
		return fmt.Errorf("the name is %d bytes long, and CSI allows %d: shorten it", len(name), longestName)
	case !utf8.ValidString(name):
		return fmt.Errorf("the name %q is not UTF-8: choose another", name)
	case strings.ContainsFunc(name, isBanned):
		return fmt.Errorf("the name %q holds a control character: leave it out", name)
	}
	return nil
}

// Derive returns a name for a snapshot that the driver takes: as much of stem as fits, and then suffix. Its end is
// random, so nobody else can be asking for it.
func Derive(stem, suffix string) string {
	suffix += "-" + uuid.NewString()[:6]
	return strings.ToValidUTF8(stem[:min(len(stem), longestName-len(suffix))], "") + suffix
}

// Member is a name with an index, such as db[2], which Nomad's per_alloc gives to each volume of a set.
type Member struct {
	Before, After string
	Index         int
}

var indexed = regexp.MustCompile(`(?s)^(.*)\[(0|[1-9][0-9]{0,8})\]([^\[]*)$`)

// ParseMember reports false for a name without an index.
func ParseMember(name string) (Member, bool) {
	parts := indexed.FindStringSubmatch(name)
	if parts == nil {
		return Member{}, false
	}
	index, _ := strconv.Atoi(parts[2]) // The pattern admits only numbers that fit.
	return Member{Before: parts[1], After: parts[3], Index: index}, true
}

// Sibling returns the name of another member of the set.
func (m Member) Sibling(index int) string { return fmt.Sprintf("%s[%d]%s", m.Before, index, m.After) }
