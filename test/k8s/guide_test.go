//go:build e2e

package k8s

import (
	"slices"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig/manual"
)

const guidePath = "docs/kubernetes.md"

// follow runs the guide's block of commands that has the comment <!-- e2e: NAME --> above it.
func follow(t *testing.T, name string) string {
	t.Helper()
	return followWith(t, name)
}

// followWith is follow with arguments for env: variables, and perhaps first another directory.
func followWith(t *testing.T, name string, environment ...string) string {
	t.Helper()
	return run(t, slices.Concat([]string{"env"}, environment, []string{"bash", "-euo", "pipefail", "-c", commands(t, name)})...)
}

func commands(t *testing.T, name string) string {
	t.Helper()
	return manual.Block(t, guidePath, name)
}
