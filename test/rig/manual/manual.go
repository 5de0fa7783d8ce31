// Package manual lets tests type the commands that the manual gives its readers.
package manual

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

var markedBlock = regexp.MustCompile("(?s)<!-- e2e: ([a-z0-9-]+) -->\n```\\w+\n(.*?)```")

// Block returns the code of a page that has the comment <!-- e2e: NAME --> above it.
func Block(t testing.TB, page, name string) string {
	t.Helper()
	text, err := os.ReadFile(page)
	if err != nil {
		t.Fatal(err)
	}
	for _, block := range markedBlock.FindAllStringSubmatch(string(text), -1) {
		if block[1] == name {
			return block[2]
		}
	}
	t.Fatalf("%s has no block named %q", page, name)
	return ""
}

// Unpack returns a new directory, outside the checkout, with the release archive that $RELEASE_ARCHIVE names. Without
// that variable it copies the same files from the checkout, which saves building the archive.
func Unpack(t testing.TB, checkout string) string {
	t.Helper()
	dir := sandbox.Dir(t)
	if archive := os.Getenv("RELEASE_ARCHIVE"); archive != "" {
		sandbox.Run(t, "tar", "--extract", "--strip-components=1", "--file", archive, "--directory", dir)
		return dir
	}
	for _, name := range []string{"Dockerfile", ".dockerignore", "bin", "deploy", "docs"} {
		sandbox.Run(t, "cp", "--recursive", filepath.Join(checkout, name), dir)
	}
	return dir
}
