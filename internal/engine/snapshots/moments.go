package snapshots

import (
	"slices"
	"time"

	"github.com/google/uuid"
	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/changes"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Moments keeps the records of moments.
//
// A moment is a snapshot that was taken for a sync. Each other home that may have it too holds it, as a base for
// deltas. The last moment of a volume's history needs no hold.
//
// A moment differs from other snapshots in one way: its disk says whether it exists, and its record only follows. A
// moment can be a standby's one copy, and the state and the disk can each be put back to an earlier time. So a record
// that is missing, outdated or could not be written costs a longer sync at most.
type Moments struct {
	nodeKey   string
	log       hclog.Logger
	work      *work.Worker
	store     *records.Store
	volumes   *live.Volumes
	snapshots *live.Snapshots
	disks     *disk.Set
	changes   *changes.Logs
}

// Moments returns the operations on moments.
func (ss *Snapshots) Moments() *Moments { return ss.moments }

// Add gives a moment its record, with holds for some nodes, unless it has one. Hold saves that record.
// The caller holds the lock of the volume's moments.
func (ms *Moments) Add(of *state.Volume, m ownership.Moment, nodes []string) {
	if slices.ContainsFunc(ms.snapshots.Under(records.MomentsOf(of.ID)), func(s *live.Snapshot) bool { return s.Record().Moment == m }) {
		return
	}
	rec := &state.Snapshot{
		Meta: ms.store.NewMeta(state.Driver), ID: uuid.NewString(), Phase: state.Ready, Created: time.Now().UnixNano(), Moment: m,
		VolumeID: of.ID, Plugin: of.Plugin, Disk: of.Disk, Kind: of.Kind,
	}
	for _, node := range nodes {
		rec.Holds = append(rec.Holds, state.HomeHold(node))
	}
	ms.snapshots.Add(new(live.Snapshot), rec)
}

// Reconcile brings the records of a volume's moments in line with its disk and its bookmarks. A moment without a record, as those
// of format 2 are, is held for every other home. The caller holds the lock of the volume's moments.
func (ms *Moments) Reconcile(of *state.Volume) {
	found, err := ms.volumes.MomentsOf(of).List()
	if err != nil {
		return
	}
	found.Moments = moments.WithBookmarks(found.Moments, ms.changes.Of(of.ID, "").Names())
	_ = ms.forget(of.ID, func(s *state.Snapshot) bool { // The next call tries again.
		return s.Disk != of.Disk || !slices.Contains(found.Moments, s.Moment)
	})
	for _, m := range found.Moments {
		ms.Add(of, m, of.Replica.View.Others(ms.nodeKey))
	}
}

// Hold has each of some nodes hold just the given moments of a volume. It deletes nothing.
func (ms *Moments) Hold(of *state.Volume, nodes []string, wanted []ownership.Moment) {
	all, unlock, err := live.LockAll(ms.work.Context(), ms.snapshots.Under(records.MomentsOf(of.ID)))
	if err != nil {
		return
	}
	defer unlock()
	var commit []records.Change
	for _, s := range all {
		rec := *s.Record()
		for _, node := range nodes {
			switch hold := state.HomeHold(node); {
			case !slices.Contains(wanted, rec.Moment):
				rec.Holds = slices.DeleteFunc(slices.Clone(rec.Holds), func(h state.Hold) bool { return h == hold })
			case !rec.HasHold(hold):
				rec.Holds = append(slices.Clone(rec.Holds), hold)
			}
		}
		if rec.Revision == 0 || !slices.Equal(rec.Holds, s.Record().Holds) {
			s.Remember(rec) // The holds count in this run even if the commit fails.
			commit = append(commit, s.Put(rec))
		}
	}
	if len(commit) == 0 {
		return
	}
	if err := ms.store.Commit("moment.holds", commit...); err != nil {
		ms.log.Warn("the bases of a volume's syncs could not be recorded, so the first sync after a restart may take longer", "name", of.Name, "id", of.ID, "error", err)
	}
}

// Held returns the moments of a volume that any of some nodes holds.
func (ms *Moments) Held(of *state.Volume, nodes []string) (held []ownership.Moment) {
	for _, s := range ms.snapshots.Under(records.MomentsOf(of.ID)) {
		if slices.ContainsFunc(nodes, func(node string) bool { return s.Record().HasHold(state.HomeHold(node)) }) {
			held = append(held, s.Record().Moment)
		}
	}
	return held
}

// RemoveAll removes all the moments that a volume has on the disk of its record, whoever holds them.
func (ms *Moments) RemoveAll(of *state.Volume) error {
	if err := moments.Of(ms.disks.Named(of.Disk), of.ID).Remove(); err != nil {
		return err
	}
	return ms.forget(of.ID, func(s *state.Snapshot) bool { return s.Disk == of.Disk })
}

// forget removes the records of those moments of a volume that are gone, and touches no data.
func (ms *Moments) forget(volumeID string, isGone func(*state.Snapshot) bool) error {
	gone := slices.DeleteFunc(ms.snapshots.Under(records.MomentsOf(volumeID)), func(s *live.Snapshot) bool { return !isGone(s.Record()) })
	gone, unlock, err := live.LockAll(ms.work.Context(), gone)
	if err != nil || len(gone) == 0 {
		return err
	}
	defer unlock()
	commit := make([]records.Change, len(gone))
	for i, s := range gone {
		commit[i] = s.Remove()
	}
	return ms.store.Commit("moment.record", commit...)
}
