package standby_test

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestACreateWithStandbysIsRefusedWithTheFix(t *testing.T) {
	t.Parallel()
	fleet := rig.NewFleet(t)
	n := []*rig.Node{fleet.Add(rig.OnXFS), fleet.Add(rig.OnPlain, rig.Untracked), fleet.Add(rig.OnXFS, "--node-pool", "other")}
	fleet.Start()
	for name, refused := range map[string]struct {
		spec  rig.Spec
		nodes []string
		code  codes.Code
		words string
	}{
		"a directory":          {image(1, "plugin", "mkdir"), []string{"n1"}, codes.InvalidArgument, "use the plugin image"},
		"three standbys":       {image(3), []string{"n1"}, codes.InvalidArgument, "0, 1 or 2"},
		"a short interval":     {image(1, "sync-interval", "10ms"), []string{"n1"}, codes.InvalidArgument, "at least 1s"},
		"a bad failover":       {image(1, "failover", "yes"), []string{"n1"}, codes.InvalidArgument, "manual or auto"},
		"no reflinks there":    {image(1), []string{"n1"}, codes.ResourceExhausted, `disk "default" of node "n2"`},
		"too few in the pool":  {image(2), []string{"n1"}, codes.ResourceExhausted, "1 other nodes"},
		"a node that is not":   {image(1, "standby-nodes", "n9"), []string{"n1"}, codes.Unavailable, `"n9"`},
		"too few are required": {image(2), []string{"n1", "n3"}, codes.ResourceExhausted, "required topology"},
	} {
		_, err := n[0].TryCreateOn(refused.spec, refused.nodes...)
		if status.Code(err) != refused.code || !strings.Contains(err.Error(), refused.words) {
			t.Errorf("%s: got %v, want %s with %q", name, err, refused.code, refused.words)
		}
		if ids := n[0].List(); len(ids) > 0 {
			t.Fatalf("%s has left %q", name, ids)
		}
	}

	req := image(1).Request()
	for _, key := range []string{"n3", "n1"} {
		req.AccessibilityRequirements = cmp.Or(req.GetAccessibilityRequirements(), &csi.TopologyRequirement{})
		req.AccessibilityRequirements.Requisite = append(req.AccessibilityRequirements.Requisite, &csi.Topology{Segments: map[string]string{ident.TopologyKey: key}})
	}
	resp, err := n[1].Controller.CreateVolume(n[1].Context(), req)
	rig.Check(t, err)
	if keys := slices.Sorted(slices.Values(keysOf(resp.GetVolume()))); !slices.Equal(keys, []string{"n1", "n3"}) {
		t.Fatalf("its homes are %q", keys)
	}
	v := rig.Volume{ID: resp.GetVolume().GetVolumeId(), Driver: n[0].Driver}
	rig.WantError(t, v.Modify(rig.Params{"standbys": "2"}), codes.ResourceExhausted, "no other node")
	_, err = v.ChangeHomes(add, "n2")
	rig.WantError(t, err, codes.ResourceExhausted, "instant snapshots")
	_, err = v.ChangeHomes(move, "n2")
	rig.WantError(t, err, codes.ResourceExhausted, "instant snapshots")
	_, err = v.ChangeHomes(remove, keysOf(resp.GetVolume())[0])
	rig.WantError(t, err, codes.FailedPrecondition, "volume move")
}

func TestAStandbyReservesItsRoom(t *testing.T) {
	n := start(t, 2, rig.OnXFS)
	spec := image(1, "thin", "true")
	spec.Bytes = 5 * rig.GiB
	spec.Block = true
	v := n[0].CreateOn(spec, "n1")
	other := image(0, "thin", "true")
	other.Name, other.Bytes, other.Block = "other", 5*rig.GiB, true
	_, err := n[1].TryCreateOn(other, "n2")
	rig.WantError(t, err, codes.ResourceExhausted)
	change(t, v, remove, "n2")
	awaitNothing(t, n[1], v)
	n[1].CreateOn(other, "n2")
	if again := n[0].CreateOn(spec, "n1"); again.ID != v.ID {
		t.Fatalf("a repeated create has made %s", again.ID)
	}
	wantTopology(t, v, "n1")
}

func TestUndoingWorksWithStandbys(t *testing.T) {
	n := start(t, 2, rig.OnXFS, "--keep-deleted", "1h")
	v := n[0].CreateOn(image(1), "n1")
	there := v.On(n[1])
	v.Store("good")
	good, err := v.Snapshot("good", nil)
	rig.Check(t, err)
	there.Store("bad")
	if again, err := there.Snapshot("good", nil); again != good {
		t.Fatalf("a repeated snapshot is %q: %v", again, err)
	}

	// The snapshot was taken by what is now the standby.
	there.Mount()
	_, err = there.Revert(good)
	rig.WantError(t, err, codes.FailedPrecondition, "stop the workload")
	there.Unmount()
	_, err = there.Revert(good)
	rig.Check(t, err)
	there.WantStored("good")

	// Its schedule runs wherever it is.
	rig.Check(t, v.Schedule("1s=1"))
	sandbox.Await(t, "its primary takes a snapshot", func() bool {
		return slices.ContainsFunc(v.Snapshots(), func(id string) bool { return ident.Node(id) == "n2" })
	})
	rig.Check(t, v.Schedule("none"))

	rig.Check(t, v.Delete())
	sandbox.Await(t, "its standby hears of the delete", func() bool { return on(t, n[0], v).GetDeleted() != 0 })
	if ids := n[0].List(); len(ids) > 0 {
		t.Fatalf("the list is %q", ids)
	}
	rig.Check(t, v.Undelete("renamed"))
	sandbox.Await(t, "its standby hears of the undelete", func() bool { return on(t, n[0], v).GetName() == "renamed" })
	v.WantStored("good")
	rig.Check(t, errors.Join(v.Delete(), v.Purge()))
	awaitNothing(t, n[0], v)
	awaitNothing(t, n[1], v)
}

func TestANewStandbyGetsItsDiskThroughACrashOfThePrimary(t *testing.T) {
	for _, disk := range []string{"default", "other"} {
		t.Run(disk, func(t *testing.T) {
			t.Parallel()
			fleet := rig.NewFleet(t)
			n := []*rig.Node{fleet.Add(rig.OnXFS), fleet.Add(rig.OnXFS, "--disk", "other="+sandbox.Disk(t, "xfs", rig.GiB))}
			fleet.Start()
			v := n[0].CreateOn(image(0), "n1")
			n[0].Run("volume", "standby", "add", "db", "n2")
			change(t, v, remove, "n2")
			awaitNothing(t, n[1], v)
			n[0].Arm("replica.home.after", "kill")
			if out, err := n[0].TryRun("volume", "standby", "add", "db", "n2", "--disk", disk); err == nil {
				t.Fatal(out)
			}
			n[0].Wait()
			n[0].Start()
			change(t, v, doSync, "")
			if got := on(t, n[1], v).GetDisk(); got != disk {
				t.Errorf("it is on the disk %q", got)
			}
		})
	}
}

func TestAStandbyIsNotSaidToBeOnADiskThatItIsNotOn(t *testing.T) {
	n := start(t, 2, rig.OnPool)
	n[0].CreateOn(image(1, "disk", "pool"), "n1")
	n[0].Run("volume", "standby", "add", "db", "n2", "--disk", "pool")
	if refusal := n[0].Refusal("volume", "standby", "add", "db", "n2", "--disk", "default"); !strings.Contains(refusal, "remove that standby first") {
		t.Fatal(refusal)
	}
}
