//go:build e2e

package compat

import (
	"fmt"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// In a module of its own, the example can name no internal package.
func TestTheExampleBuildsAndRunsInAnotherModule(t *testing.T) {
	const module = "github.com/hostpath-csi/hostpath-csi"
	dir := sandbox.Dir(t)
	requirements := strings.Replace(read(t, rig.Source("go.mod")), "module "+module, "module example.org/driver", 1)
	rig.Write(t, dir+"/go.mod", fmt.Sprintf("%s\nrequire %s v0.0.0\nreplace %[2]s => %q\n", requirements, module, rig.Source(".")))
	rig.Write(t, dir+"/go.sum", read(t, rig.Source("go.sum")))
	rig.Write(t, dir+"/example_test.go", read(t, rig.Source("pkg/hostvol/example_test.go")))
	if out := sandbox.Run(t, "go", "test", "-C", dir, "-v", "."); !strings.Contains(out, "--- PASS: Example") {
		t.Errorf("the example did not run:\n%s", out)
	}
}
