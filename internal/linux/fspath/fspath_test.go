package fspath

import (
	"os"
	"path/filepath"
	"testing"
)

func TestResolveFollowsLinksAsFarAsThePathExists(t *testing.T) {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	if err != nil || os.MkdirAll(dir+"/a/b", 0o755) != nil {
		t.Fatal("cannot make the directories:", err)
	}
	for link, to := range map[string]string{
		"absolute": dir + "/a/b", "relative": "a/b/", "chain": "relative", "up": "relative/..", "root": "/", "dangling": "nowhere", "loop": "loop",
	} {
		if err := os.Symlink(to, filepath.Join(dir, link)); err != nil {
			t.Fatal(err)
		}
	}
	for path, want := range map[string]string{
		"a/b": dir + "/a/b", "absolute": dir + "/a/b", "relative": dir + "/a/b", "chain": dir + "/a/b", "up": dir + "/a", "root": "/",
		"chain/new/deeper": dir + "/a/b/new/deeper", "dangling": dir + "/dangling", "dangling/x": dir + "/dangling/x", "loop": dir + "/loop",
	} {
		if got := Resolve(filepath.Join(dir, path)); got != want {
			t.Errorf("%s leads to %s, want %s", path, got, want)
		}
	}
}
