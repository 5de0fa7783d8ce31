package standby_test

import (
	"context"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// A drain of Kubernetes returns after the unpublish, and before the unstage.
func TestANodeCanBeSwitchedOffAfterTheLastUnpublish(t *testing.T) {
	n := start(t, 2, rig.OnXFS, "--sync-bandwidth", "1MiB")
	v := n[0].CreateOn(image(1), "n1")
	file := filepath.Join(v.Mount(), "file")
	change(t, v, doSync, "")
	text := strings.Repeat("acknowledged\n", 1<<20)
	rig.Write(t, file, text)
	rig.Check(t, v.Unpublish(v.Target()))
	switchOff(n[0])
	change(t, v.On(n[1]), promote, "n2")
	v.On(n[1]).WantStored(text)
}

func TestAnUnpublishSucceedsInTimeWhileItsStandbyHangs(t *testing.T) {
	n := start(t, 2, rig.OnXFS)
	v := n[0].CreateOn(image(1), "n1")
	file := filepath.Join(v.Mount(), "file")
	change(t, v, doSync, "")
	rig.Write(t, file, "late")
	n[1].Arm("replica.applied", "hold")
	ctx, cancel := context.WithTimeout(t.Context(), 8*time.Second)
	defer cancel()
	_, err := n[0].Node.NodeUnpublishVolume(ctx, &csi.NodeUnpublishVolumeRequest{VolumeId: v.ID, TargetPath: v.Target()})
	rig.Check(t, err)
	n[1].Disarm("replica.applied")
	rig.Check(t, v.Unstage())
	v.On(n[1]).WantStored("late")
}
