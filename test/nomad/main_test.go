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

	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// inRepo makes a path in the repository absolute.
func inRepo(t testing.TB, path string) string {
	t.Helper()
	abs, err := filepath.Abs(filepath.Join("../..", path))
	must(t, err)
	return abs
}

func readFile(t testing.TB, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	must(t, err)
	return string(text)
}

func writeFile(t testing.TB, path, text string) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, []byte(text), 0o644))
}

// replace changes text that must be there, so that a test can't drift from the file that it varies.
func replace(t testing.TB, text, old, replacement string) string {
	t.Helper()
	if !strings.Contains(text, old) {
		t.Fatalf("%q is not in:\n%s", old, text)
	}
	return strings.ReplaceAll(text, old, replacement)
}

// await polls until check has no complaint, and fails with the last one.
func await(t testing.TB, check func() error) {
	t.Helper()
	awaitWithin(t, 2*time.Minute, check)
}

func awaitWithin(t testing.TB, limit time.Duration, check func() error) {
	t.Helper()
	deadline := time.Now().Add(limit)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			t.Fatalf("timed out: %v", err)
		}
		time.Sleep(250 * time.Millisecond)
	}
}

// step runs a subtest that the later ones depend on.
func step(t *testing.T, name string, run func(*testing.T)) {
	t.Helper()
	if !t.Run(name, run) {
		t.FailNow()
	}
}
