//go:build e2e

package compat

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/restic"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// site is a cluster that a release runs, and that is upgraded a node at a time.
type site struct {
	*rig.Fleet
	t         *testing.T
	workloads []*workload
}

// feature stores one kind of thing with the release. It returns the check that follows the upgrade.
type feature func(*site) (check func())

func newSite(t *testing.T, binary string, args ...string) *site {
	s := &site{Fleet: rig.NewFleet(t), t: t}
	for range 3 {
		n := s.Add(rig.OnBtrfs, args...)
		useBinary(n.Driver, binary)
		addPlugins(n.Driver)
	}
	return s
}

func TestAClusterOfFormat1IsUpgradedUnderItsWorkloads(t *testing.T) {
	t.Parallel()
	newSite(t, format1Binary(t)).upgrade(everyPlugin)
}

func TestAClusterOfTheReleaseIsUpgradedUnderItsWorkloads(t *testing.T) {
	t.Parallel()
	sandbox.NeedTools(t, "restic", "chattr")
	repository := restic.InDirectory(t, sandbox.Dir(t)).Prepare()
	s := newSite(t, releasedBinary(t), append(repository.Flags(), "--keep-deleted", "24h")...)
	for _, n := range s.Nodes {
		n.AddPool("pool", "1Gi")
	}
	s.upgrade(everyPlugin, promotions, standbys, moved, scheduled, group, keptDelete, backups, persistentMount)
}

func (s *site) upgrade(features ...feature) {
	t := s.t
	var checks []func()
	for _, store := range features {
		checks = append(checks, store(s))
	}
	volumes := slices.Sorted(slices.Values(s.Nodes[0].List()))
	for i, n := range s.Nodes {
		if i > 0 {
			s.wantMixedVersions()
		}
		n.Stop()
		s.awaitWorkloads()
		n.Binary = rig.Binary()
		n.Start().AwaitReplay()
		s.awaitWorkloads()
	}
	s.Start()
	for _, asked := range s.Nodes {
		sandbox.Await(t, asked.NodeID+" lists all volumes after the upgrade", func() bool {
			return slices.Equal(slices.Sorted(slices.Values(asked.List())), volumes)
		})
	}
	for _, check := range checks {
		check()
	}
	for _, n := range s.Nodes {
		sandbox.Await(t, n.NodeID+" has no problem", func() bool {
			_, err := n.TryRun("status")
			return err == nil
		})
	}
}

// wantMixedVersions wants every node to refuse a list, in which the other version's volumes would look deleted.
func (s *site) wantMixedVersions() {
	for _, asked := range s.Nodes {
		sandbox.Await(s.t, asked.NodeID+" says that a node must be upgraded", func() bool {
			_, err := asked.Controller.ListVolumes(asked.Context(), &csi.ListVolumesRequest{})
			if status.Code(err) != codes.Unavailable {
				s.t.Fatalf("the list of %s gave %v", asked.NodeID, err)
			}
			return strings.Contains(err.Error(), untilUpgraded)
		})
	}
}

func (s *site) awaitWorkloads() {
	for _, w := range s.workloads {
		w.awaitProgress(s.t)
	}
}

func (s *site) startWorkload(v rig.Volume) *workload {
	w := startWorkload(s.t, v)
	s.workloads = append(s.workloads, w)
	return w
}

// pooled makes an image in a node's pool, mounts it and writes its name to it. Parameters are keys and values in turn.
func (s *site) pooled(n *rig.Node, name string, parameters ...string) rig.Volume {
	spec := rig.Spec{Name: name, Bytes: 32 * rig.MiB, Params: rig.Params{"plugin": "image", "disk": "pool"}}
	for pair := range slices.Chunk(parameters, 2) {
		spec.Params[pair[0]] = pair[1]
	}
	return fill(s.t, n.CreateOn(spec, n.NodeID))
}

// wantRestorable checks the content of a snapshot or a backup, in a new volume on a node.
func (s *site) wantRestorable(n *rig.Node, id, text string) {
	s.t.Helper()
	restored := n.CreateOn(rig.Spec{Name: "restored", FromSnapshot: id}, n.NodeID)
	wantData(s.t, restored, text)
	remove(s.t, restored)
}

// everyPlugin also starts the cluster, since its flags name some of the volumes.
func everyPlugin(s *site) func() {
	t, n := s.t, s.Nodes[0]
	volumes, snapshots := useEveryKind(t, n.Driver, func() { s.Start() })
	var workloads []*workload
	for _, v := range volumes {
		if !v.Block {
			workloads = append(workloads, s.startWorkload(v))
		}
	}
	return func() {
		for _, w := range workloads {
			w.wantJournalOn(t, n.Driver)
		}
		for _, v := range volumes {
			wantData(t, v, v.Name)
			v.Unmount()
		}
		wantEveryKindRestorable(t, n.Driver, snapshots)
	}
}

func scheduled(s *site) func() {
	t, n := s.t, s.Nodes[0]
	v := s.pooled(n, "scheduled")
	rig.Check(t, v.Schedule("3s=1000"))
	sandbox.Await(t, "the schedule has made snapshots", func() bool { return len(v.Snapshots()) >= 2 })
	before := v.Snapshots()
	w := s.startWorkload(v)
	return func() {
		count := len(v.Snapshots())
		sandbox.Await(t, "the schedule goes on", func() bool { return len(v.Snapshots()) > count })
		rig.Check(t, v.Schedule("none"))
		if now := v.Snapshots(); !slices.Equal(now[:len(before)], before) {
			t.Errorf("the scheduled snapshots were %q, and are %q", before, now)
		}
		w.wantJournalOn(t, n.Driver)
		rig.Write(t, v.Mount()+"/file", "to be reverted")
		v.Unmount()
		_, err := v.Revert(before[0])
		rig.Check(t, err)
		wantData(t, v, v.Name)
	}
}

func group(s *site) func() {
	t, n := s.t, s.Nodes[1]
	members := []rig.Volume{s.pooled(n, "table"), s.pooled(n, "log")}
	taken, err := n.Group("both", members...)
	rig.Check(t, err)
	for _, v := range members {
		rig.Write(t, dataFile(v), "after the group")
	}
	return func() {
		for _, v := range members {
			s.wantRestorable(n, v.MemberOf(taken), v.Name)
			wantData(t, v, "after the group")
		}
		rig.Check(t, n.DeleteGroup(taken.GetGroupSnapshotId()))
		if left := members[0].Snapshots(); len(left) > 0 {
			t.Errorf("the group's delete has left %q", left)
		}
	}
}

func keptDelete(s *site) func() {
	v := s.pooled(s.Nodes[1], "deleted")
	remove(s.t, v)
	return func() {
		rig.Check(s.t, v.Undelete(""))
		wantData(s.t, v, v.Name)
	}
}

func backups(s *site) func() {
	t, n := s.t, s.Nodes[1]
	v := s.pooled(n, "backed-up")
	n.Run("volume", "modify", v.ID, "--param", "backup-schedule=weekly=4")
	list := func() []backup { return rig.JSON[[]backup](n.Driver, "backup", "list", v.ID) }
	sandbox.Await(t, "the schedule has made a backup", func() bool { return len(list()) > 0 })
	n.Run("backup", "create", v.ID)
	before := list()
	rig.Write(t, dataFile(v), "after the backups")
	// The release has not recorded that this takes more than its volume's size once it is restored.
	sparse := n.CreateOn(rig.Spec{Name: "sparse", Bytes: 16 * rig.MiB, Params: rig.Params{"plugin": "image"}}, n.NodeID)
	file, err := os.Create(sparse.Mount() + "/file")
	rig.Check(t, err)
	for at := int64(0); at < 20*rig.MiB && err == nil; at += 64 << 10 {
		_, err = file.WriteAt([]byte("data"), at)
	}
	rig.Check(t, errors.Join(err, file.Close()))
	ofSparse := rig.JSON[backup](n.Driver, "backup", "create", sparse.ID)
	remove(t, sparse)
	return func() {
		for _, b := range before {
			s.wantRestorable(s.Nodes[2], b.ID, v.Name)
		}
		s.wantRestorable(n, rig.JSON[backup](n.Driver, "backup", "create", v.ID).ID, "after the backups")
		described, err := n.Admin().ListVolumes(n.Context(), &adminpb.ListRequest{Match: v.ID, Status: true})
		if rig.Check(t, err); described.GetVolumes()[0].GetProtection().GetBackupPeriod() != 7*24*60*60 {
			t.Errorf("the backup schedule is gone: %v", described)
		}
		n.Run("backup", "restore", ofSparse.ID, "--as", "grown")
		n.Run("volume", "delete", "grown")
		n.Run("volume", "modify", v.ID, "--param", "backup-schedule=2s=1")
		sandbox.Await(t, "the release's scheduled backup is pruned", func() bool { return !slices.Contains(list(), before[0]) })
		n.Run("volume", "modify", v.ID, "--param", "backup-schedule=none")
	}
}

type backup struct{ ID string }

// persistentMount reboots its node, so it is checked last.
func persistentMount(s *site) func() {
	n := s.Nodes[1]
	v := s.pooled(n, "persistent")
	v.Unmount()
	target := n.Dir + "/persistent"
	n.Run("volume", "mount", v.ID, target, "--persist")
	return func() {
		rig.WantFile(s.t, target+"/file", v.Name)
		n.ReleasePools(n.DataDir)
		s.Start()
		sandbox.Await(s.t, "the mount is back", func() bool { return len(sandbox.Mounts(target)) == 1 })
		rig.WantFile(s.t, target+"/file", v.Name)
	}
}

func TestAVolumeThatTheReleaseHasRestoredElsewhereNeverStaysOnTwoNodes(t *testing.T) {
	t.Parallel()
	sandbox.NeedTools(t, "restic")
	s := newSite(t, releasedBinary(t), restic.InDirectory(t, sandbox.Dir(t)).Prepare().Flags()...)
	s.Start()
	born, other := s.Nodes[0], s.Nodes[1]
	v := born.CreateOn(rig.Spec{Name: "notes"}, born.NodeID).Store("backed up")
	id := rig.JSON[backup](born.Driver, "backup", "create", v.ID).ID
	rig.Check(t, v.Delete())
	other.Run("backup", "restore", id, "--same-id", "--node", other.NodeID)
	v.On(other).Store("written after the first restore")

	restoreAgain := []string{"backup", "restore", id, "--same-id", "--node", born.NodeID}
	upgrade := func(n *rig.Node) {
		n.Binary = rig.Binary()
		n.Start()
	}
	born.Stop()
	upgrade(born)
	if refusal := born.Refusal(restoreAgain...); !strings.Contains(refusal, untilUpgraded) {
		t.Errorf("while the other node runs the release: %s", refusal)
	}

	// Nothing tells of the first restore while its node is down. The later restore outranks it when that node is back.
	s.Nodes[2].Stop()
	upgrade(s.Nodes[2])
	other.Stop()
	born.Stop()
	born.Start().Run(restoreAgain...)
	upgrade(other)
	other.AwaitOutput("snapshot list", "notes-diverged")
	v.WantStored("backed up")
}
