package ident

import (
	"path/filepath"
	"strings"
	"testing"
)

func FuzzIDsThatSplitAreSafeAndJoinAgain(f *testing.F) {
	for _, seed := range []string{"", "@", "a@b", "../a@b", "a@b@c", "6ba7b810-9dad-11d1-80b4-00c04fd430c8@node.example", "a\n@b"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, id string) {
		local, key, ok := Split(id)
		if ok && (Join(local, key) != id || !filepath.IsLocal(local) || filepath.Base(local) != local || len(Token(id)) > 128) {
			t.Errorf("Split(%q) = %q, %q", id, local, key)
		}
	})
}

func FuzzEveryNodeIDGivesAKeyOfItsOwn(f *testing.F) {
	for _, seed := range []string{"n1", "-", "a b", "ü", strings.Repeat("long.", 40)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, nodeID string) {
		key := NodeKey(nodeID)
		if _, got, ok := Split(Join("v", key)); !ok || got != key || key == NodeKey(nodeID+"/") {
			t.Errorf("NodeKey(%q) = %q", nodeID, key)
		}
	})
}

func FuzzTokensThatParseAreOnesThatWereGivenOut(f *testing.F) {
	for _, seed := range []string{"", "invalid-token", "7", Token("a@b"), Token("")} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, token string) {
		if after, ok := ParseToken(token); ok && token != "" && (after == "" || Token(after) != token) {
			t.Errorf("ParseToken(%q) = %q", token, after)
		}
	})
}

// A node's key is in its volumes' IDs, so it may never change.
func TestNodeKeysAreStable(t *testing.T) {
	for nodeID, want := range map[string]string{"node-1.example": "node-1.example", "rack 1/a": "rack-1-a-6661a1e24df5813f"} {
		if got := NodeKey(nodeID); got != want {
			t.Errorf("NodeKey(%q) = %q, want %q", nodeID, got, want)
		}
	}
}
