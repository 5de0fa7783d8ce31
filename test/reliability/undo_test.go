package reliability_test

import (
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// The model's calls for undoing.

func (c *client) deleteForGood(v *volume) error {
	if err := v.Delete(); err != nil || !c.m.keeps {
		return err
	}
	if err := v.Purge(); status.Code(err) != codes.NotFound {
		return err
	}
	return nil
}

func (v *volume) deleteAndUndelete() *call {
	return simple("undelete", v.Name, func() error {
		if err := v.Delete(); err != nil {
			return err
		}
		return v.Undelete("")
	}, func() {})
}

func (s *snapshot) revert() *call {
	return simple("revert", s.of.Name, func() error {
		_, err := s.of.Revert(s.id)
		return err
	}, func() { s.of.data = s.data })
}

func (c *client) group(members ...*volume) *call {
	name := c.newName()
	var made atomic.Pointer[csi.VolumeGroupSnapshot]
	return &call{"snapshot", name, func() (string, error) {
		var volumes []rig.Volume
		for _, v := range members {
			volumes = append(volumes, v.Volume)
		}
		group, err := c.m.Group(name, volumes...)
		made.Store(group)
		return group.GetGroupSnapshotId(), err
	}, func(id string) {
		for _, v := range members {
			c.snapshots = append(c.snapshots, &snapshot{name: name, id: v.MemberOf(made.Load()), kind: v.kind, bytes: v.Capacity, data: v.data, of: v, group: id})
		}
	}}
}

func (c *client) deleteGroup(s *snapshot) *call {
	return simple("delete", s.name, func() error { return c.m.DeleteGroup(s.group) }, func() {
		c.snapshots = slices.DeleteFunc(c.snapshots, func(other *snapshot) bool { return other.group == s.group })
	})
}

// schedule gives a volume a schedule, and returns when the first snapshot of that has been taken.
func (v *volume) schedule() *call {
	return simple("modify", v.Name, func() error {
		if err := v.Schedule("monthly=1"); err != nil {
			return err
		}
		return v.awaitSnapshot()
	}, func() {})
}

func (v *volume) awaitSnapshot() (err error) {
	inTime := sandbox.Poller{Limit: time.Minute, Interval: 2 * time.Millisecond}.Holds(func() bool {
		var ids []string
		ids, err = v.TrySnapshots()
		return err != nil || len(ids) > 0
	})
	if !inTime {
		return fmt.Errorf("volume %s has got no scheduled snapshot", v.Name)
	}
	return err
}

// awaitSchedules waits for the snapshots that a start makes up for, so that the driver is idle.
func (m *machine) awaitSchedules() {
	m.t.Helper()
	resp, err := m.Admin().ListVolumes(m.Context(), &adminpb.ListRequest{})
	rig.Check(m.t, err)
	for _, v := range resp.GetVolumes() {
		if v.GetParameters()["snapshot-schedule"]+v.GetParameters()["hostpath.csi.local/snapshot-schedule"] != "" {
			rig.Check(m.t, (&volume{Volume: rig.Volume{ID: v.GetId(), Driver: m.Driver}}).awaitSnapshot())
		}
	}
}

// replaced returns the snapshots of what reverts have replaced.
func (m *machine) replaced() (ids []string) {
	m.t.Helper()
	resp, err := m.Admin().ListSnapshots(m.Context(), &adminpb.ListRequest{})
	rig.Check(m.t, err)
	for _, s := range resp.GetSnapshots() {
		if state.Maker(s.GetMaker()) == state.Reversion {
			ids = append(ids, s.GetId())
		}
	}
	return ids
}

// dropReplaced deletes them, as their user would.
func (m *machine) dropReplaced() {
	m.t.Helper()
	for _, id := range m.replaced() {
		rig.Check(m.t, m.DeleteSnapshot(id))
	}
}

// prepareRevert returns the revert of a volume that has been written to and expanded since its snapshot.
func prepareRevert(c *client, _ *volume) *call {
	c.m.dropReplaced()
	v := ensurePublished(c, used(c))
	c.do(c.snapshot(v))
	for slot := range v.data {
		c.do(c.write(v, slot))
	}
	c.do(v.unpublish())
	c.do(v.expandOnNode(v.kind.step))
	return c.snapshots[1].revert()
}

// wantOldOrNew checks the volume of an interrupted revert. If it has the new content, the old must be in a snapshot.
func wantOldOrNew(c *client) {
	c.m.t.Helper()
	c.m.AwaitReplay()
	pending, v, s := c.pending, c.volumes[1], c.snapshots[1]
	old := v.data
	rig.Check(c.m.t, v.Publish(v.Target(), false))
	isOld := v.verify(v.Target()) == nil
	if v.data = s.data; !isOld {
		rig.Check(c.m.t, v.verify(v.Target()))
	}
	rig.Check(c.m.t, v.Unpublish(v.Target()))
	replaced := c.m.replaced()
	if !isOld && len(replaced) != 1 {
		c.m.t.Fatalf("it has been reverted, and what it held is in %d snapshots", len(replaced))
	}
	for _, id := range replaced {
		restored := c.make(c.restore(&snapshot{id: id, kind: v.kind, bytes: v.Capacity, data: old}))
		c.remove(ensurePublished(c, restored))
	}
	c.pending = pending
}
