//go:build e2e

package k8s

import (
	"os"
	"regexp"
	"slices"
	"testing"
)

const guidePath = "docs/kubernetes.md"

var guideBlock = regexp.MustCompile("(?s)<!-- e2e: ([a-z-]+) -->\n```sh\n(.*?)```")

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
	guide, err := os.ReadFile(guidePath)
	must(t, err)
	for _, block := range guideBlock.FindAllStringSubmatch(string(guide), -1) {
		if block[1] == name {
			return block[2]
		}
	}
	t.Fatalf("%s has no block named %q", guidePath, name)
	return ""
}
