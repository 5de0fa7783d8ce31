// Package fspath compares paths by where they lead.
package fspath

import (
	"path/filepath"
	"strings"
)

// Within reports whether path is dir or lies inside it. Both are clean.
func Within(path, dir string) bool {
	rest, found := strings.CutPrefix(path, dir)
	return found && (rest == "" || rest[0] == '/' || dir == "/")
}

// Overlap reports whether one of two clean paths is, or lies inside, the other.
func Overlap(a, b string) bool { return Within(a, b) || Within(b, a) }

// Resolve returns the absolute form of a path, free of links as far as it exists.
func Resolve(path string) string {
	path, _ = filepath.Abs(path)
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	if parent := filepath.Dir(path); parent != path {
		return filepath.Join(Resolve(parent), filepath.Base(path))
	}
	return path
}
