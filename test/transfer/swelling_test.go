package transfer_test

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// compactData fills a directory on btrfs with files of over 400 MiB, which take about 24 MiB there: through shared
// blocks, compression, holes and hard links.
const compactData = `cd "$0"
head -c 20M /dev/urandom >db; sync db
for i in 1 2 3 4; do cp --reflink=always db shared$i; ln db linked$i; done
touch text; btrfs property set text compression zstd; yes | head -c 80M >>text
truncate -s 200M sparse`

func fillCompactly(t *testing.T, v rig.Volume) {
	sandbox.Run(t, "sh", "-ec", compactData, v.Mount())
	v.Unmount()
}

// wantRoom checks that a volume has all its data, and about so many MiB free: neither less, nor without a limit.
func wantRoom(t *testing.T, v rig.Volume, mebibytes int64) {
	t.Helper()
	dir := v.Mount()
	sandbox.Run(t, "sh", "-ec", `cd "$0"; cmp db shared4; [ db -ef linked4 ]; yes | head -c 80M | cmp - text`, dir)
	file, err := os.Create(filepath.Join(dir, "new"))
	rig.Check(t, err)
	// Space that is only reserved is not compressed, and is counted at once.
	reserve := func(bytes int64) error { return unix.Fallocate(int(file.Fd()), 0, 0, bytes) }
	if err := reserve((mebibytes - 5) * rig.MiB); err != nil {
		t.Errorf("%s on %s has less than %d MiB free: %v", v.Name, v.Driver.NodeID, mebibytes, err)
	} else if err := reserve((mebibytes + 5) * rig.MiB); !sandbox.Full(err) {
		t.Errorf("%s on %s has more than %d MiB free: %v", v.Name, v.Driver.NodeID, mebibytes, err)
	}
	rig.Check(t, file.Close())
	rig.Check(t, os.Remove(file.Name()))
	sandbox.Run(t, "sync", "--file-system", dir)
	if problems := v.Problems(); problems != "" {
		t.Errorf("%s has the problems %s", v.Name, problems)
	}
	v.Unmount()
}

func TestAVolumeKeepsItsRoomThroughHandovers(t *testing.T) {
	t.Parallel()
	nodes := rig.StartFleet(t, 2, rig.OnBtrfs).Nodes
	v := nodes[0].CreateOn(quotaVolume("db", "1"), "n1", "n2")
	fillCompactly(t, v)
	for _, n := range []*rig.Node{nodes[1], nodes[0], nodes[1]} {
		wantRoom(t, v.On(n), 41)
	}

	// What the data takes more on this node outlasts a restart, an expansion, and a revert.
	v = v.On(nodes[1])
	snapshot, err := v.Snapshot("swollen", nil)
	rig.Check(t, err)
	nodes[1].Restart()
	_, err = v.Expand(96 * rig.MiB)
	rig.Check(t, err)
	wantRoom(t, v, 73)
	_, err = v.Revert(snapshot)
	rig.Check(t, err)
	wantRoom(t, v, 73)
	restored := quotaVolume("restored", "0")
	restored.FromSnapshot = snapshot
	wantRoom(t, nodes[1].CreateOn(restored, "n2"), 41)
}

func TestACopyHasTheRoomOfItsSource(t *testing.T) {
	t.Parallel()
	fleet := rig.NewFleet(t)
	disk := sandbox.QuotaDisk(t, "btrfs", 2*rig.GiB)
	first, second := fleet.Add(rig.OnBtrfs, "--disk", "other="+disk+"/csi"), fleet.Add(rig.OnBtrfs)
	fleet.Start()
	spec := quotaVolume("db", "0")
	spec.Params["disk"] = "default"
	v := first.CreateOn(spec, "n1")
	fillCompactly(t, v)

	clone := quotaVolume("clone", "0")
	clone.FromVolume = v.ID
	wantRoom(t, second.CreateOn(clone, "n2"), 41)

	snapshot, err := v.Snapshot("monday", nil)
	rig.Check(t, err)
	restored := quotaVolume("on-another-node", "0")
	restored.FromSnapshot = snapshot
	wantRoom(t, second.CreateOn(restored, "n2"), 41)
	restored.Name, restored.Params["disk"] = "on-another-disk", "other"
	wantRoom(t, first.CreateOn(restored, "n1"), 41)
	second.CreateOn(rig.Spec{Name: "plain", Bytes: 64 * rig.MiB, FromVolume: v.ID, Params: rig.Params{"plugin": "mkdir"}}, "n2")

	first.Run("volume", "move", "db", "n1", "--disk", "other")
	wantRoom(t, v, 41)
	_, err = v.Revert(snapshot)
	rig.Check(t, err)
	wantRoom(t, v, 41)
	_, err = v.ChangeHomes(adminpb.ChangeHomesRequest_MOVE, "n2")
	rig.Check(t, err)
	wantRoom(t, v.On(second), 41)
}

func TestARevertInPlaceHasTheRoomOfItsSnapshot(t *testing.T) {
	t.Parallel()
	disk := sandbox.Disk(t, "btrfs", rig.GiB, "--mixed") // Its free space is then one figure, which can be set.
	sandbox.Run(t, "btrfs", "quota", "enable", disk)
	d := startWithQuotas(t, "btrfs")
	d.Args = []string{"--disk", "other=" + disk + "/csi", "--reserve", "1MiB"}
	d.Restart()
	spec := quotaVolume("db", "0")
	spec.Params["disk"] = "default"
	v := d.Create(spec)
	fillCompactly(t, v)
	d.Run("snapshot", "create", "db", "monday")
	sandbox.Run(t, "sh", "-ec", `cd "$0"; rm ./*; sync -f .; head -c 50M /dev/urandom >other`, v.Mount())
	v.Unmount()
	d.Run("volume", "move", "db", "n1", "--disk", "other")

	// The snapshot's 180 MiB fit on the other disk only in place of the volume's 50.
	var fs unix.Statfs_t
	rig.Check(t, unix.Statfs(disk, &fs))
	sandbox.Run(t, "fallocate", "--length", strconv.FormatInt(int64(fs.Bavail)*fs.Bsize-160*rig.MiB, 10), disk+"/hog")
	sandbox.Run(t, "sync", "--file-system", disk)
	passed := d.Trace()
	d.Run("volume", "revert", "db", "monday", "--discard-current")
	if !slices.Contains(passed(), "revert.overwrite.cleared") {
		t.Fatal("the revert was not made in place")
	}
	rig.Check(t, os.Remove(disk+"/hog"))
	sandbox.Run(t, "sync", "--file-system", disk)
	wantRoom(t, v, 41)
}
