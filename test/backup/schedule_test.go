//go:build e2e

package backup

import (
	"os"
	"regexp"
	"slices"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func scheduled(t *testing.T, v rig.Volume) []listed {
	t.Helper()
	return slices.DeleteFunc(list(t, v.Driver, v.ID), func(b listed) bool { return b.MadeBy != "schedule" })
}

func TestScheduledBackupsArePrunedAndOutliveTheirVolume(t *testing.T) {
	address := rig.FreeAddress(t)
	d, r := start(t, "--http-listen", address)
	v := d.Create(image("db")).Store("first")
	users := backUp(t, d, v.ID)
	r.Run("backup", "--quiet", d.PluginDir) // It is somebody else's, in the same repository.
	v.Store("second")
	d.Run("volume", "modify", "db", "--param", "backup-schedule=2s=2")
	sandbox.Await(t, "a backup is made", func() bool { return len(scheduled(t, v)) > 0 })
	first := scheduled(t, v)[0]
	d.Restart()
	sandbox.Await(t, "it is pruned", func() bool { return !slices.Contains(scheduled(t, v), first) })
	rig.AwaitMetric(t, address, `volume_backup_period_seconds\{.*name="db".*\} 2`)
	rig.AwaitMetric(t, address, `volume_last_backup_timestamp_seconds\{.*name="db".*\} 1\.\d+e\+09`)
	rig.AwaitMetric(t, address, `volume_last_backup_bytes\{.*name="db".*\} 6`)
	rig.AwaitMetric(t, address, `volume_last_backup_success\{.*name="db".*\} 1`)
	alerts, err := os.ReadFile(rig.Source("deploy/prometheus/alerts.yml"))
	rig.Check(t, err)
	for _, used := range regexp.MustCompile(`hostpath_csi_(\w+_backup_\w+)`).FindAllStringSubmatch(string(alerts), -1) {
		rig.AwaitMetric(t, address, used[1]+`\{.*`)
	}

	rig.Check(t, v.Delete())
	awaitNotedAsDeleted(t, v)
	kept := scheduled(t, v)
	if len(kept) < 2 {
		t.Fatalf("it has kept %v", kept)
	}
	restoreAs(t, d, users, v.Spec, "users").WantStored("first")
	d.Create(from(kept[len(kept)-1], spec("last"))).WantStored("second")
	r.Run("ls", "--path", d.PluginDir, "latest")
	wantOnly(t, d, 2)
}

func TestAScheduleThatCannotBeKeptIsRefused(t *testing.T) {
	d, _ := start(t)
	_, err := d.TryCreate(spec("db", "backup-schedule", "nightly"))
	rig.WantError(t, err, codes.InvalidArgument, "backup-schedule", "PERIOD=COUNT")

	v := d.Create(spec("db", "backup-schedule", "daily=7"))
	d.Stop()
	d.Args = nil
	other := d.Start().Create(spec("other"))
	_, err = d.TryCreate(spec("third", "backup-schedule", "daily=7"))
	rig.WantError(t, err, codes.FailedPrecondition, "--backup-repository")
	rig.WantError(t, other.Modify(rig.Params{"backup-schedule": "daily=7"}), codes.FailedPrecondition, "--backup-repository")
	rig.WantRefusal(t, d, "backup create db", conflict, "--backup-repository")
	if v.Store("still usable"); v.Problems() != "BackupFailed" {
		t.Errorf("its problems are %q", v.Problems())
	}
	if rig.Check(t, v.Modify(rig.Params{"backup-schedule": "none"})); v.Problems() != "" {
		t.Errorf("its problems are %q", v.Problems())
	}
}

func TestAScheduleFollowsItsVolumeToAnotherNode(t *testing.T) {
	t.Parallel()
	fleet := rig.StartFleet(t, 2, rig.OnXFS, newRepository(t).Flags()...)
	n1, n2 := fleet.Nodes[0], fleet.Nodes[1]
	v := n1.CreateOn(image("db", "standbys", "1", "backup-schedule", "2s=2"), "n1", "n2").Store("on n1")
	sandbox.Await(t, "n1 makes a backup", func() bool { return len(scheduled(t, v)) > 0 })
	first := scheduled(t, v)[0]
	v.On(n2).Store("on n2")
	sandbox.Await(t, "n2 has pruned all that n1 has made", func() bool {
		return !slices.ContainsFunc(scheduled(t, v), func(b listed) bool { return b.Node == first.Node })
	})
	wantLost(t, n1.Driver)
}
