// Package local is this node's side of backups. It holds a volume still while a backup reads it, makes a volume from a
// backup, and tells what has become of each volume. It knows nothing of restic, or of when a backup is due.
package local

import (
	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/health"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/volumes"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Volumes tells the backup service what this node has.
type Volumes struct {
	store     *records.Store
	volumes   *live.Volumes
	disks     *disk.Set
	backings  *backing.Node
	sources   *volumes.Sources
	volumeOps *volumes.Volumes

	repository Repository // nil if the node has none
}

// Repository is the backup service.
type Repository interface {
	volumes.Backups
	// The others must not block.
	Status(volumeID string, rec *state.Volume) volume.BackupStatus
	// Changed is called for a volume that has come, gone or been modified. replicated is true if the volume has ever had
	// a copy on another node.
	Changed(volumeID string, replicated bool)
}

// NewVolumes must be called before the engine is started. A node without a repository needs Volumes too, to report the
// volumes whose backups it cannot take.
func NewVolumes(h engine.Handle) *Volumes {
	vs := &Volumes{
		store: h.Store, volumes: h.Volumes, disks: h.Disks, backings: h.Backings, sources: h.Ops.Sources, volumeOps: h.Ops.Volumes,
	}
	h.Health.Add(health.Reporter{Problems: vs.problemsOf, Protection: func(v *live.Volume, p *volume.Protection) { p.Backups = vs.status(v) }})
	return vs
}

// Use gives the node its repository. Call it before the engine's start, which may resume a restore.
func (vs *Volumes) Use(r Repository) {
	vs.repository = r
	vs.sources.UseBackups(r)
	vs.volumes.Subscribe(func(v *live.Volume, event live.Event) {
		if event == live.NewSettings {
			r.Changed(v.WholeID(), v.Record().Replica != nil)
		}
	})
}

// Scheduled returns the records of the volumes that have a backup schedule, and whose primary this node is, by their IDs.
func (vs *Volumes) Scheduled() map[string]*state.Volume {
	scheduled := map[string]*state.Volume{}
	for _, v := range vs.volumes.Under(records.BackedUpVolumes) {
		if rec := v.Record(); rec.Phase == state.Ready {
			scheduled[v.WholeID()] = rec
		}
	}
	return scheduled
}

// Record returns the record of a volume whose primary this node is, or nil.
func (vs *Volumes) Record(id string) *state.Volume {
	if v, err := vs.volumes.Find(id); err == nil {
		if rec := v.Record(); rec.Phase == state.Ready && !rec.IsStandby() {
			return rec
		}
	}
	return nil
}

// HasVolumes reports whether this node has any volume or standby.
func (vs *Volumes) HasVolumes() bool {
	for range vs.volumeOps.AfterWithStandbys("") {
		return true
	}
	return false
}

// Standing is what a node knows to have become of a volume.
type Standing int

// The standings.
const (
	Elsewhere Standing = iota // it is another node's, or nothing is known
	Here                      // this node is its primary
	Gone                      // it was deleted here
)

// Standings returns the Standing of each volume in ids.
func (vs *Volumes) Standings(ids []string) map[string]Standing {
	standings, unrecorded := map[string]Standing{}, map[string]string{}
	for _, id := range ids {
		local, _, _ := ident.Split(id)
		standings[id] = Elsewhere
		switch v := vs.volumes.ByID(local); {
		case v == nil:
			unrecorded[local] = id
		case v.WholeID() != id || v.Record().Replica != nil && vs.volumes.Locate(id, false).Presence != volume.AsPrimary:
		case v.Record().Deleted != 0 || v.Record().Phase == state.Deleting:
			standings[id] = Gone
		case v.Record().Phase == state.Ready:
			standings[id] = Here
		}
	}
	if len(unrecorded) > 0 {
		for local, presence := range vs.store.Tombstones(func(local string) bool { return unrecorded[local] != "" }) {
			if presence == volume.DeletedHere {
				standings[unrecorded[local]] = Gone
			}
		}
	}
	return standings
}

func (vs *Volumes) status(v *live.Volume) (status volume.BackupStatus) {
	period := volume.BackupScheduleOf(v.Record()).Shortest()
	if vs.repository != nil {
		status = vs.repository.Status(v.WholeID(), v.Record())
	} else if period > 0 {
		status.Failure = volume.ErrNoRepository
	}
	status.Period = period
	return status
}

// HasLostData reports whether this node has the record of a built-in volume, whose disk has nothing of it or is no
// longer among the node's. A disk that is merely absent may yet come back.
func (vs *Volumes) HasLostData(id string) bool {
	v, err := vs.volumes.Find(id)
	return err == nil && !v.Record().IsStandby() && hasLostData(vs.disks, vs.backings, v.Record())
}

func hasLostData(disks *disk.Set, backings *backing.Node, rec *state.Volume) bool {
	if !rec.Managed || rec.Phase != state.Ready || rec.Deleted != 0 || rec.Intent.Kind != "" {
		return false
	}
	if rec.IsStandby() {
		return backings.LacksData(rec)
	}
	if disks.Named(rec.Disk) == nil {
		return true
	}
	d, err := disks.Usable(rec.Disk)
	return err == nil && fspath.IsAbsent(d.VolumePath(rec.ID)) && fspath.IsAbsent(d.MomentsPath(rec.ID))
}

// problemsOf returns a problem for a volume's failed backup, and another for its failed trial restore.
func (vs *Volumes) problemsOf(v *live.Volume) (problems []*volume.Problem) {
	if v.Record().IsStandby() {
		return nil
	}
	status := vs.status(v)
	if status.Failure != nil {
		problems = append(problems, volume.NewImpairment(volume.BackupFailed, "its last backup has failed: %s", status.Failure))
	}
	if status.VerifyFailure != nil {
		problems = append(problems, volume.NewImpairment(volume.RestoreFailed, "its backup failed a trial restore, which \"hostpath-csi backup verify\" repeats: %s", status.VerifyFailure))
	}
	return problems
}
