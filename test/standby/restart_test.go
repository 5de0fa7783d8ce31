package standby_test

import (
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/sandbox"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// Nomad repeats no call, so the driver has to wait for a node that restarts, however a volume came to be there.
func TestACallRidesOutARestartOfThePrimary(t *testing.T) {
	for name, test := range map[string]struct {
		standbys  int
		movedTo   string
		primary   string
		bystander string // a node that is down all the while
	}{
		"where it was born, with another node down": {primary: "n2", bystander: "n3"},
		"after a move":                         {movedTo: "n3", primary: "n3"},
		"after a move, with its old node down": {movedTo: "n3", primary: "n3", bystander: "n2"},
		"while a standby answers":              {standbys: 1, primary: "n2"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			fleet := rig.StartFleet(t, 3, rig.OnXFS)
			front, primary := fleet.Nodes[0], fleet.Named(test.primary)
			v := front.CreateOn(image(test.standbys), "n2", "n3")
			if test.standbys > 0 {
				change(t, v, doSync, "")
			}
			if test.movedTo != "" {
				change(t, v, move, test.movedTo)
			}
			if test.bystander != "" {
				fleet.Named(test.bystander).Stop()
			}

			missed := func() int { return strings.Count(front.Log(), "does not answer: peer=\"node "+test.primary) }
			for name, call := range map[string]func() error{
				"get": func() error {
					_, err := front.Controller.ControllerGetVolume(front.Context(), &csi.ControllerGetVolumeRequest{VolumeId: v.ID})
					return err
				},
				"expand":   func() error { _, err := v.Expand(128 * rig.MiB); return err },
				"snapshot": func() error { _, err := v.Snapshot("s", nil); return err },
			} {
				before, outcome := missed(), make(chan error, 1)
				primary.Kill() // A stop would hand an idle volume over.
				go func() { outcome <- call() }()
				sandbox.Await(t, "n1 misses the primary", func() bool { return missed() > before })
				primary.Start()
				if err := <-outcome; err != nil {
					t.Errorf("%s: %v", name, err)
				}
				sandbox.Await(t, "n1 reaches the primary", func() bool {
					_, err := front.Admin().GetInventory(front.Context(), &adminpb.GetInventoryRequest{Node: test.primary})
					return err == nil
				})
			}
		})
	}
}
