//go:build e2e

// Package nomad runs the files in deploy/nomad and the commands in docs/nomad.md on real Nomad clusters.
// Each client is a machine of its own: namespaces, cgroups and a disk. The network has no way out.
package nomad

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

// inRepo makes a path in the repository absolute.
func inRepo(t testing.TB, path string) string {
	t.Helper()
	abs, err := filepath.Abs(filepath.Join("../..", path))
	rig.Check(t, err)
	return abs
}

func readFile(t testing.TB, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	rig.Check(t, err)
	return string(text)
}

func writeFile(t testing.TB, path, text string) {
	t.Helper()
	rig.Check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	rig.Check(t, os.WriteFile(path, []byte(text), 0o644))
}

// replace changes text that must be there, so that a test can't drift from the file that it varies.
func replace(t testing.TB, text, old, replacement string) string {
	t.Helper()
	if !strings.Contains(text, old) {
		t.Fatalf("%q is not in:\n%s", old, text)
	}
	return strings.ReplaceAll(text, old, replacement)
}

const pollInterval = 250 * time.Millisecond

// await polls until a check returns nil, and otherwise fails the test with its last error.
var await = sandbox.Poller{Limit: 2 * time.Minute, Interval: pollInterval}.Eventually

// step runs a subtest that the later ones depend on.
func step(t *testing.T, name string, run func(*testing.T)) {
	t.Helper()
	if !t.Run(name, run) {
		t.FailNow()
	}
}
