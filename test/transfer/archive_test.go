package transfer_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// restoreFromTar stops a driver, and replaces its data directory with what an archive of it gives back.
func restoreFromTar(t *testing.T, d *rig.Driver) {
	d.Kill()
	sandbox.Run(t, "sh", "-ec", `mv "$0" "$0.old"; mkdir -m 700 "$0"; tar -C "$0.old" -c . | tar -C "$0" -x`, d.DataDir)
}

func startWithQuotas(t *testing.T, filesystem string) *rig.Driver {
	disk := sandbox.QuotaDisk(t, filesystem, rig.GiB)
	d := rig.New(t)
	d.DataDir = filepath.Join(disk, "data")
	return d.Start()
}

// wantLimited checks that a volume of 64 MiB holds a text, is healthy, and has its limit.
func wantLimited(t *testing.T, v rig.Volume, text string) {
	t.Helper()
	rig.WantFile(t, v.Mount()+"/file", text)
	if problems := v.Problems(); problems != "" {
		t.Errorf("%s has the problems %s", v.Name, problems)
	}
	file, err := os.Create(v.Target() + "/large")
	rig.Check(t, err)
	if err := sandbox.Append(file, 80*rig.MiB); !sandbox.Full(err) {
		t.Errorf("a write past the size of %s gave %v", v.Name, err)
	}
	rig.Check(t, file.Close())
	v.Unmount()
}

func TestQuotasAreBackAfterARestoreOfTheDataDirectory(t *testing.T) {
	t.Parallel()
	for _, filesystem := range sandbox.QuotaKinds() {
		t.Run(filesystem, func(t *testing.T) {
			d := startWithQuotas(t, filesystem)
			v := d.Create(quotaVolume("db", "0"))
			v.Store("old")
			snapshot, err := v.Snapshot("monday", nil)
			rig.Check(t, err)
			v.Store("new")
			restoreFromTar(t, d)
			d.Start()
			wantLimited(t, v, "new")

			restored := quotaVolume("restored", "0")
			restored.FromSnapshot = snapshot
			wantLimited(t, d.Create(restored), "old")
			_, err = v.Revert(snapshot)
			rig.Check(t, err)
			wantLimited(t, v, "old")
			rig.Check(t, d.DeleteSnapshot(snapshot))
			if volumes, snapshots := d.Entries("volumes"), d.Entries("snapshots"); len(volumes) != 2 || len(snapshots) != 1 {
				t.Errorf("the disk has the volumes %q and the snapshots %q", volumes, snapshots)
			}
		})
	}
}

func TestAKillWhileASubvolumeIsMadeAgainLosesNothing(t *testing.T) {
	t.Parallel()
	for _, point := range []string{"quota.copied", "quota.exchanged"} {
		t.Run(point, func(t *testing.T) {
			d := startWithQuotas(t, "btrfs")
			v := d.Create(quotaVolume("db", "0"))
			v.Store("data")
			restoreFromTar(t, d)
			d.Arm(point, "kill")
			d.Launch()
			d.Wait()
			d.Start()
			wantLimited(t, v, "data")
			if entries := d.Entries("volumes"); len(entries) != 1 {
				t.Errorf("the disk has %q", entries)
			}
		})
	}
}

func TestALostLimitIsAProblemAndIsSetAgainUnderAWorkload(t *testing.T) {
	t.Parallel()
	d := startWithQuotas(t, "btrfs")
	v := d.Create(quotaVolume("db", "0"))
	rig.Write(t, v.Mount()+"/file", "data")
	sandbox.Run(t, "btrfs", "qgroup", "limit", "none", v.Path())
	if problems := v.Problems(); problems != "LimitMissing" {
		t.Errorf("its problems are %q", problems)
	}
	d.Restart()
	d.AwaitReplay()
	wantLimited(t, v, "data")
}

func TestAPlainDirectoryIsNotReplacedUnderAWorkload(t *testing.T) {
	t.Parallel()
	d := startWithQuotas(t, "btrfs")
	v := d.Create(quotaVolume("db", "0"))
	restoreFromTar(t, d)
	rig.Check(t, os.Mkdir(d.Dir+"/workload", 0o755))
	sandbox.Run(t, "mount", "--bind", v.Path(), d.Dir+"/workload")
	d.Start().AwaitReplay()
	if problems := v.Problems(); !strings.Contains(problems, "LimitMissing") {
		t.Errorf("its problems are %q", problems)
	}
	rig.Write(t, d.Dir+"/workload/file", "late")
	sandbox.Run(t, "umount", d.Dir+"/workload")
	wantLimited(t, v, "late")
}

func TestHomesThatWereRestoredFromArchivesGoOnSyncing(t *testing.T) {
	t.Parallel()
	fleet := rig.StartFleet(t, 2, rig.OnBtrfs)
	v := fleet.Nodes[0].CreateOn(quotaVolume("db", "1"), "n1", "n2")
	v.Store("old")
	_, err := v.ChangeHomes(adminpb.ChangeHomesRequest_SYNC, "")
	rig.Check(t, err)
	for _, n := range fleet.Nodes {
		restoreFromTar(t, n.Driver)
	}
	fleet.Start()
	v.Store("new")
	wantLimited(t, v.On(fleet.Nodes[1]), "new")
}
