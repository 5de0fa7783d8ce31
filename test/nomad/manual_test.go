//go:build e2e

package nomad

import (
	"regexp"
	"strings"
	"testing"
)

const variablesFile = "hostpath-csi.vars"

// manual returns the code blocks in one language from a section of docs/nomad.md.
func manual(t testing.TB, heading, language string) string {
	t.Helper()
	_, section, _ := strings.Cut(readFile(t, inRepo(t, "docs/nomad.md")), "# "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n##")
	var code string
	for _, block := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllStringSubmatch(section, -1) {
		code += block[1]
	}
	if code == "" {
		t.Fatalf("docs/nomad.md has no %s block under %q", language, heading)
	}
	return code
}

// follow runs the commands of a section of the manual on the machine. The job's variables are kept outside the repository.
func (m *machine) follow(t testing.TB, heading string) string {
	t.Helper()
	return m.shell(t, strings.ReplaceAll(manual(t, heading, "sh"), variablesFile, "/opt/"+variablesFile))
}
