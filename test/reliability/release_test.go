package reliability_test

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestReleaseBuildHasNoFaultPoints(t *testing.T) {
	t.Parallel()
	need(t)
	sandbox.NeedTools(t, "go")
	m := newMachine(t, layout{})
	c := m.newClient()
	live := func() {
		v := ensurePublished(c, c.make(c.create(pluginDir)))
		c.do(c.write(v, 0))
		c.do(v.expand())
		c.do(c.snapshot(v))
		m.finish()
	}
	passed := m.Trace()
	live()
	points := passed()
	if len(points) == 0 {
		t.Fatal("the test build passes no fault point")
	}

	release := filepath.Join(m.Dir, "release")
	build := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-w", "-o", release, "./cmd/hostpath-csi")
	build.Dir, build.Env = rig.Source("."), append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	binary, err := os.ReadFile(release)
	rig.Check(t, err)
	if bytes.Contains(binary, []byte("HOSTPATH_CSI_FAULTS")) {
		t.Error("the release build knows the variable that arms fault points")
	}

	m.Kill()
	for _, point := range points {
		m.Arm(point, "kill")
	}
	passed = m.Trace()
	m.Wrapper = []string{"sh", "-c", `shift; exec "$0" "$@"`, release}
	m.Start()
	live()
	if got := passed(); len(got) > 0 {
		t.Fatalf("the release build passes %q", got)
	}
}
