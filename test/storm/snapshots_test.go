package storm_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// snapshot is the model of one, which every home of its volume must have.
type snapshot struct {
	id, name string
	// moments has what the volume held while the snapshot was taken. Once that has been read, it has only what was found.
	moments history
}

// mostSnapshots is how many a volume gathers before one is deleted.
const mostSnapshots = 5

// check holds what was read from a snapshot against the model. Any later read must find the same.
func (s *snapshot) check(found content) error {
	if !s.moments.hasMoment(found) {
		return fmt.Errorf("the snapshot %s holds no moment from while it was taken:\n  got %v\nfirst %v\n last %v", s.name, found, s.moments[0].before, s.moments.last().after)
	}
	s.moments = history{}.withDurable(found)
	return nil
}

func (v *volume) hasSnapshot(id string) bool {
	return slices.ContainsFunc(v.snapshots, func(s *snapshot) bool { return s.id == id })
}

// snapshotStep does one thing at random with the snapshots of a volume.
func (v *volume) snapshotStep() error {
	switch choice := v.random.IntN(10); {
	case choice < 2:
		return v.verify()
	case len(v.snapshots) >= mostSnapshots, len(v.snapshots) > 2 && choice < 4:
		return v.deleteSnapshot(pick(v.random, v.snapshots))
	case len(v.snapshots) > 0 && choice >= 8:
		return v.revert(pick(v.random, v.snapshots), v.random.IntN(2) == 0)
	case choice == 4:
		return inTurn(v.unmount, func() error { return v.takeSnapshot(0) }, v.ensureMounted)
	default:
		return v.takeSnapshot(v.random.IntN(8))
	}
}

// takeSnapshot asks for a snapshot while the workload makes some writes.
func (v *volume) takeSnapshot(writes int) error {
	v.snapshotsTaken++
	s, first := &snapshot{name: fmt.Sprint(v, "-s", v.snapshotsTaken)}, len(v.history)-1
	via, answer := v.anyNode(), make(chan error, 1)
	go func() {
		answer <- v.c.insist(fmt.Sprint(v, ": take ", s.name, " via ", via), func(ctx context.Context) error {
			resp, err := via.client.Controller.CreateSnapshot(ctx, &csi.CreateSnapshotRequest{SourceVolumeId: v.id, Name: s.name})
			s.id = resp.GetSnapshot().GetSnapshotId()
			return err
		})
	}()
	var err error
	for ; writes > 0 && err == nil && len(answer) == 0; writes-- {
		err = v.write()
	}
	if err := errors.Join(err, <-answer); err != nil {
		return err
	}
	v.c.note("%s: %s is %s", v, s.name, s.id)
	s.moments, v.snapshots = slices.Clone(v.history[first:]), append(v.snapshots, s)
	v.c.snapshots.Add(1)
	return nil
}

func (v *volume) deleteSnapshot(s *snapshot) error {
	via := v.anyNode()
	v.snapshots = slices.DeleteFunc(v.snapshots, func(other *snapshot) bool { return other == s })
	v.deletedSnapshots = append(v.deletedSnapshots, s.id)
	return v.c.insist(fmt.Sprint(v, ": delete ", s.name, " via ", via), func(ctx context.Context) error {
		_, err := via.client.Controller.DeleteSnapshot(ctx, &csi.DeleteSnapshotRequest{SnapshotId: s.id})
		return err
	})
}

// revert stops the workload, and starts it again on the content of a snapshot.
func (v *volume) revert(s *snapshot, discard bool) error {
	if err := v.unmount(); err != nil {
		return err
	}
	via, tries := v.anyNode(), 0
	var replaced *adminpb.Snapshot
	err := v.c.insist(fmt.Sprint(v, ": revert to ", s.name, " via ", via), func(ctx context.Context) error {
		tries++
		resp, err := via.client.Admin().Revert(ctx, &adminpb.RevertRequest{VolumeId: v.id, SnapshotId: s.id, DiscardCurrent: discard})
		replaced = resp.GetReplaced()
		return err
	})
	if err != nil {
		return err
	}
	found, err := v.start(v.homes[0])
	if err != nil {
		return err
	}
	if err := s.check(found); err != nil {
		return fmt.Errorf("%s after its revert: %w", v, err)
	}
	before := history{v.history.last()}
	if tries > 1 {
		before = before.withDurable(found) // An earlier try may have reverted it already.
	}
	if replaced != nil {
		v.snapshots = append(v.snapshots, &snapshot{replaced.GetId(), replaced.GetName(), before})
	} else if !discard && tries == 1 {
		return fmt.Errorf("%s: the revert to %s has kept no snapshot of what it replaced", v, s.name)
	}
	v.history = v.history.withDurable(found)
	v.c.reverts.Add(1)
	return nil
}

// unknownSnapshots returns those of the volume that a node has from one maker, and that the model has never had.
func (v *volume) unknownSnapshots(n *node, maker state.Maker) (unknown []*snapshot, err error) {
	err = v.c.insist(fmt.Sprint(v, ": list the snapshots on ", n), func(ctx context.Context) error {
		resp, err := n.client.Admin().ListSnapshots(ctx, &adminpb.ListRequest{})
		for _, s := range resp.GetSnapshots() {
			if s.GetVolumeId() == v.id && state.Maker(s.GetMaker()) == maker && !v.hasSnapshot(s.GetId()) && !slices.Contains(v.deletedSnapshots, s.GetId()) {
				unknown = append(unknown, &snapshot{id: s.GetId(), name: s.GetName()})
			}
		}
		return err
	})
	return unknown, err
}

// dropUnansweredReverts deletes the snapshots that were kept by reverts whose answers got lost.
func (v *volume) dropUnansweredReverts() error {
	for _, n := range v.c.nodes {
		unknown, err := v.unknownSnapshots(n, state.Reversion)
		if err != nil {
			return err
		}
		for _, s := range unknown {
			if err := v.deleteSnapshot(s); err != nil {
				return err
			}
		}
	}
	return nil
}

// restore reads a snapshot as a user would, from a new volume.
func (v *volume) restore(n *node, s *snapshot) (found content, err error) {
	restored := v.c.newVolume(v.kind, "from-"+s.id[:8], v.random)
	restored.spec.FromSnapshot = s.id
	if err := restored.create(n); err != nil {
		return found, err
	}
	if found, err = restored.start(n); err != nil {
		return found, err
	}
	return found, restored.delete()
}

// verify has the driver check every copy and snapshot. No fault here damages any, so it must find nothing.
func (v *volume) verify() error {
	via := v.anyNode()
	defer v.c.verifications.Add(1)
	return v.c.insist(fmt.Sprint(v, ": verify via ", via), func(ctx context.Context) error {
		stream, err := via.client.Admin().ChangeHomes(ctx, &adminpb.ChangeHomesRequest{VolumeId: v.id, Action: adminpb.ChangeHomesRequest_VERIFY})
		for err == nil {
			var progress *adminpb.HomesProgress
			if progress, err = stream.Recv(); progress.GetFinding() != nil {
				return fmt.Errorf("it has found damage: %v", progress.GetFinding())
			}
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		return err
	})
}
