package driver_test

import (
	"strings"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

func TestASettingThatWouldBeMisreadStopsTheStart(t *testing.T) {
	t.Parallel()
	for setting, want := range map[string]string{
		"HOSTPATH_CSI_KEEP_DELETE=72h":                 "$HOSTPATH_CSI_KEEP_DELETE is not a setting: did you mean $HOSTPATH_CSI_KEEP_DELETED?",
		"hostpath_csi_keep-deleted=72h":                "did you mean $HOSTPATH_CSI_KEEP_DELETED?",
		"HOSTPATH_CSI_PEER_PORT=7443":                  "$HOSTPATH_CSI_PEER_PORT is not a setting",
		"HOSTPATH_CSI_RESERVE=10":                      "10GiB, or 10B for bytes; or 10%",
		"HOSTPATH_CSI_POOL=fast=100":                   "which unit",
		"HOSTPATH_CSI_DISK=fast=/dev/null/fast # NVMe": "on a line of its own",
		"HOSTPATH_CSI_KEEP_DELETED=7":                  "which unit",
		"HOSTPATH_CSI_PLUGIN_TIMEOUT=2 min":            "as in 90s",
		"HOSTPATH_CSI_SYNC_BANDWIDTH=100Mb/s":          "not bits",
	} {
		d := rig.New(t)
		if d.Env = []string{setting}; d.TryStart() || !strings.Contains(d.Log(), want) {
			t.Errorf("with %s, want a refusal with %q:\n%s", setting, want, d.Log())
		}
	}

	// A recovery that overlooked a disk would leave out its volumes.
	d := rig.New(t)
	d.Env = []string{"HOSTPATH_CSI_DISKS=fast=/mnt/fast"}
	rig.WantRefusal(t, d, "state rebuild", 2, "did you mean $HOSTPATH_CSI_DISK?")
}

func TestTheVariablesOfOrchestratorsAreNotTakenForSettings(t *testing.T) {
	t.Parallel()
	d := rig.New(t)
	d.Env = []string{"HOSTPATH_CSI_BINARY=hostpath-csi", "HOSTPATH_CSI_UNSET=", "NOMAD_PORT_peer=7443"}
	for _, service := range []string{"HOSTPATH_CSI", "HOSTPATH_CSI_METRICS"} {
		for _, link := range []string{
			"SERVICE_HOST=127.0.0.1", "SERVICE_PORT=9808", "SERVICE_PORT_HTTP=9808", "PORT=tcp://127.0.0.1:9808", "PORT_9808_TCP=tcp://127.0.0.1:9808",
			"PORT_9808_TCP_PROTO=tcp", "PORT_9808_TCP_PORT=9808", "PORT_9808_TCP_ADDR=127.0.0.1",
		} {
			d.Env = append(d.Env, service+"_"+link)
		}
	}
	d.Start().Run("status")
}

func TestDaysAndWeeksWorkInEveryDuration(t *testing.T) {
	t.Parallel()
	d := rig.New(t, "--plugin-timeout", "1d")
	d.Env = []string{"HOSTPATH_CSI_KEEP_DELETED=1w2d"}
	rig.Check(t, d.Start().Create(rig.Spec{Name: "v"}).Delete())
	kept, err := d.Admin().ListVolumes(d.Context(), &adminpb.ListRequest{Deleted: true})
	rig.Check(t, err)
	v := kept.GetVolumes()[0]
	if period := time.Duration(v.GetKeptUntil()-v.GetDeleted()) * time.Second; period.Round(time.Minute) != 9*24*time.Hour {
		t.Errorf("the volume is kept for %s", period)
	}
	d.Run("status", "--recent", "2w")
	rig.WantRefusal(t, d, "node evacuate n1 --wait 5", 2, "which unit")
}
