package convert

import (
	"regexp"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/operator/kubernetes/restorable"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestAStateFromBeforeTheConversionFindsTheImage(t *testing.T) {
	d := start(t)
	v := d.Create(rig.Spec{Name: "db", Bytes: 16 * mib}).Store("before")
	d.Run("state", "backup", d.Dir+"/backup")
	rig.Check(t, convert(v))
	v.Store("after")
	d.Stop()
	sandbox.Run(t, "cp", d.Dir+"/backup", d.DataDir+"/state.db")
	d.Start()
	v.WantStored("after")
}

func TestAConvertedVolumeMovesToAnotherDisk(t *testing.T) {
	t.Parallel()
	second := sandbox.Disk(t, "ext4", rig.GiB)
	n := rig.StartFleet(t, 1, rig.OnPlain, "--disk", "second="+second+"/data").Nodes[0]
	v := n.Create(rig.Spec{Name: "db", Bytes: 16 * mib, Params: rig.Params{"disk": "default"}}).Store("before")
	earlier, err := v.Snapshot("earlier", nil)
	rig.Check(t, err)
	rig.Check(t, convert(v))
	n.Run("volume", "move", v.Store("after").ID, "n1", "--disk", "second")
	v.WantStored("after")
	n.Create(rig.Spec{Name: "restored", FromSnapshot: earlier}).WantStored("before")
}

func TestWhatIsFromBeforeAConversionSaysSo(t *testing.T) {
	d := start(t, "--keep-deleted", "1h")
	v := d.Create(rig.Spec{Name: "db", Bytes: 16 * mib}).Store("old")
	d.Run("snapshot", "create", "db", "early")
	rig.Check(t, convert(v))
	v.Store("new")
	d.Run("snapshot", "create", "db", "late")
	if list := d.Run("snapshot", "list"); !regexp.MustCompile(`early .*before the conversion\nlate .* -\n`).MatchString(list) {
		t.Errorf("the snapshots are:\n%s", list)
	}
	deleted, err := d.Admin().ListVolumes(d.Context(), &adminpb.ListRequest{Deleted: true})
	rig.Check(t, err)
	if kept := deleted.GetVolumes(); len(kept) != 1 || len(restorable.Kept(kept)) != 0 {
		t.Errorf("a claim would be offered its old directory: %v", kept)
	}
	rig.Check(t, v.Delete())
	rig.WantRefusal(t, d, "volume undelete db", 4, v.ID+"  the volume, deleted")
	rig.WantRefusal(t, d, "volume undelete db", 4, "the directory from before a conversion")
}
