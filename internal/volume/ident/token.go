package ident

import "strings"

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
