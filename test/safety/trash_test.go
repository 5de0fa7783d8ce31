package safety

import (
	"os"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestATrashThatCannotBeEmptiedIsAProblem(t *testing.T) {
	t.Parallel()
	d := newDriver(t).Start()
	v := withData(t, d, plainDir.named("volume"))
	inner := v.Path() + "/inner"
	rig.Check(t, os.Mkdir(inner, 0o700))
	sandbox.Run(t, "mount", "-t", "tmpfs", "inner", inner)
	rig.Check(t, v.Delete())
	sandbox.Await(t, "doctor reports the trash", func() bool { return strings.Contains(doctor(d), "keeps its room") })

	sandbox.Release(d.DataDir + "/trash")
	rig.Check(t, withData(t, d, plainDir.named("next")).Delete())
	sandbox.Await(t, "the trash is empty", func() bool {
		return len(d.Entries("trash")) == 0 && !strings.Contains(doctor(d), "keeps its room")
	})
}
