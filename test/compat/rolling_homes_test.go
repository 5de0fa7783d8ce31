//go:build e2e

package compat

import (
	"fmt"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func (s *site) change(v rig.Volume, action adminpb.ChangeHomesRequest_Action, node string) {
	s.t.Helper()
	_, err := v.ChangeHomes(action, node)
	rig.Check(s.t, err)
}

func (s *site) awaitRole(n *rig.Node, v rig.Volume, role string) {
	s.t.Helper()
	sandbox.Await(s.t, fmt.Sprintf("%s is %s for %s", n.NodeID, role, v.Name), func() bool {
		page, err := n.Admin().ListVolumes(n.Context(), &adminpb.ListRequest{Match: v.ID, Standbys: true, Deleted: role == "former"})
		return err == nil && len(page.GetVolumes()) == 1 && page.GetVolumes()[0].GetRole() == role
	})
}

// standbys resume their syncs once both nodes are upgraded. The first stop hands the idle volume over.
func standbys(s *site) func() {
	t, n := s.t, s.Nodes
	image := s.pooled(n[0], "replicated", "standbys", "2", "sync-interval", "2s", "failover", "manual")
	directory := fill(t, n[2].CreateOn(rig.Spec{
		Name: "replicated-directory", Bytes: 32 * rig.MiB,
		Params: rig.Params{"plugin": "quota", "standbys": "1", "standby-nodes": "n1,n3", "sync-interval": "2s"},
	}, "n3"))
	idle := s.pooled(n[0], "idle", "standbys", "1", "standby-nodes", "n1,n2")
	idle.Unmount()
	for _, v := range []rig.Volume{image, directory, idle} {
		s.change(v, adminpb.ChangeHomesRequest_SYNC, "")
	}
	onImage, onDirectory := s.startWorkload(image), s.startWorkload(directory)
	return func() {
		onImage.wantJournalOn(t, n[1].Driver)
		onImage.wantJournalOn(t, n[2].Driver)
		onDirectory.wantJournalOn(t, n[0].Driver)
		for _, home := range n[:2] {
			wantData(t, idle.On(home), idle.Name)
			idle.On(home).Unmount()
		}
	}
}

func moved(s *site) func() {
	from, to := s.Nodes[0], s.Nodes[2]
	v := s.pooled(from, "moved")
	v.Unmount()
	s.change(v, adminpb.ChangeHomesRequest_MOVE, to.NodeID)
	s.awaitRole(from, v, "former")
	return func() {
		s.awaitRole(from, v, "former")
		wantData(s.t, v.On(to), v.Name)
	}
}

// promotions leaves the old primary of three volumes at each stage that follows a promotion: still mounted, unmounted
// with writes that are not yet in a snapshot, and a standby again with that snapshot.
func promotions(s *site) func() {
	t, old, promoted := s.t, s.Nodes[2], s.Nodes[1]
	var volumes []rig.Volume
	for _, role := range []string{"deposed", "diverged", "standby"} {
		v := s.pooled(old, "left-"+role, "standbys", "1", "standby-nodes", "n2,n3", "sync-interval", "1000h")
		s.change(v, adminpb.ChangeHomesRequest_SYNC, "")
		volumes = append(volumes, v)
	}
	deposed, diverged, rejoined := volumes[0], volumes[1], volumes[2]
	old.Kill()
	for _, v := range volumes {
		rig.Write(t, dataFile(v), "unsent by "+v.Name)
		s.change(v.On(promoted), adminpb.ChangeHomesRequest_PROMOTE, promoted.NodeID)
		rig.Write(t, v.On(promoted).Mount()+"/file", "promoted "+v.Name)
	}
	s.Start()
	s.awaitRole(old, rejoined, "deposed")
	rejoined.Unmount()
	s.awaitRole(old, rejoined, "standby")
	// A copy stays diverged for as long as its snapshot cannot be made.
	snapshots := old.DataDir + "/pools/pool/snapshots"
	sandbox.Run(t, "chattr", "+i", snapshots)
	s.awaitRole(old, diverged, "deposed")
	diverged.Unmount()
	s.awaitRole(old, diverged, "diverged")
	s.awaitRole(old, deposed, "deposed")

	return func() {
		s.awaitRole(old, deposed, "deposed")
		s.awaitRole(old, diverged, "diverged")
		sandbox.Run(t, "chattr", "-i", snapshots)
		deposed.Unmount()
		for _, v := range volumes {
			s.awaitRole(old, v, "standby")
			kept, err := old.Admin().ListSnapshots(old.Context(), &adminpb.ListRequest{})
			rig.Check(t, err)
			i := slices.IndexFunc(kept.GetSnapshots(), func(s *adminpb.Snapshot) bool { return s.GetVolumeId() == v.ID && s.GetMaker() == "divergence" })
			if i < 0 {
				t.Fatalf("the unsent writes of %s are in none of %v", v.Name, kept)
			}
			id := kept.GetSnapshots()[i].GetId()
			s.wantRestorable(old, id, "unsent by "+v.Name)
			rig.Check(t, old.DeleteSnapshot(id))
			v.On(promoted).Unmount()
			rig.WantFile(t, v.Mount()+"/file", "promoted "+v.Name)
			v.Unmount()
		}
	}
}
