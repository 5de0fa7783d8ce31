// Package fspath compares paths by where they lead, and tells what is there.
package fspath

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
)

// Within reports whether path is dir or lies inside it. Both are clean.
func Within(path, dir string) bool {
	rest, found := strings.CutPrefix(path, dir)
	return found && (rest == "" || rest[0] == '/' || dir == "/")
}

// Overlap reports whether one of two clean paths is, or lies inside, the other.
func Overlap(a, b string) bool { return Within(a, b) || Within(b, a) }

// mostLinks is the kernel's own limit on the links in a path.
const mostLinks = 40

// Resolve returns the absolute form of a path, free of links as far as it exists. It asks nothing of a
// filesystem that is mounted at the path itself, so it returns even if that one hangs.
func Resolve(path string) string {
	path, _ = filepath.Abs(path)
	for range mostLinks {
		parent := filepath.Dir(path)
		if parent == path {
			break
		}
		resolved, err := filepath.EvalSymlinks(parent)
		if err != nil {
			return filepath.Join(Resolve(parent), filepath.Base(path))
		}
		path = filepath.Join(resolved, filepath.Base(path))
		link, err := os.Readlink(path)
		if err != nil {
			break
		}
		if !filepath.IsAbs(link) {
			link = resolved + "/" + link
		}
		// The link's text is not cleaned first, since ".." may follow another link.
		dir, name := filepath.Split(cmp.Or(strings.TrimRight(link, "/"), "/"))
		if dir, err = filepath.EvalSymlinks(dir + "."); err != nil || !exists(filepath.Join(dir, name)) {
			break
		}
		path = filepath.Join(dir, name)
	}
	return path
}

// exists reads a link instead of the attributes, which the kernel would have to fetch.
func exists(path string) bool {
	_, err := os.Readlink(path)
	return !errors.Is(err, fs.ErrNotExist)
}

// ResolvePromptly is Resolve for a path of the configuration, which may lie inside a filesystem that hangs.
// It then returns the absolute path with its links.
func ResolvePromptly(path string) string {
	path, _ = filepath.Abs(path)
	resolved, err := watchdog.Ask(watchdog.For(path), watchdog.ShortWait, func() string { return Resolve(path) })
	if err != nil {
		return path
	}
	return resolved
}
