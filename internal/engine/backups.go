package engine

import (
	"context"

	"github.com/hostpath-csi/hostpath-csi/internal/ident"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Backups are what a keeper of backups needs. The engine holds a volume still, and makes one from a backup; it knows
// nothing of where backups are kept.
type Backups struct {
	*parts
	volumeOps *Volumes
	exports   *Exports
}

// Repository is the keeper of backups.
type Repository interface {
	transfer.Restorer
	Find(ctx context.Context, id string) (volume.Backup, error)
	// Status and Changed must not block. Changed is called for a volume that has come, gone or been modified.
	Status(volumeID string) volume.BackupStatus
	// It travels if it has had other homes.
	Changed(volumeID string, travels bool)
}

// ErrNoRepository is the refusal of a node that keeps no backups.
var ErrNoRepository = volume.ErrPrecondition.Errorf("this node has no repository for backups: start its driver with --backup-repository and --backup-password-file")

// Use gives the engine its repository. That comes before Start, which may resume a restore.
func (b *Backups) Use(r Repository) { b.repository.Store(&r) }

// Installation returns a name that lasts for as long as the node's state, and that no other node has.
func (b *Backups) Installation() string { return b.store.ID() }

// Find returns a backup.
func (b *Backups) Find(ctx context.Context, id string) (volume.Backup, error) {
	return b.findBackup(ctx, id)
}

func (p *parts) findBackup(ctx context.Context, id string) (volume.Backup, error) {
	r := p.repository.Load()
	if r == nil {
		return volume.Backup{}, ErrNoRepository
	}
	return (*r).Find(ctx, id)
}

func (p *parts) openBackup(ctx context.Context, id string) (*transfer.Source, error) {
	found, err := p.findBackup(ctx, id)
	if err != nil {
		return nil, ofThisNode(err)
	}
	// The backup may be from before its volume got an owner.
	local, _, _ := ident.Split(found.VolumeID)
	found.Content.Owner = p.ownerOr(found.Content.Owner, local)
	return transfer.FromBackup(found, *p.repository.Load()), nil
}

func (p *parts) announceToBackups(v *liveVolume) {
	if r := p.repository.Load(); r != nil {
		(*r).Changed(v.WholeID(), v.Record().Replica != nil)
	}
}

// checkBackupSchedule refuses to give a volume a schedule that this node could never keep. before may be nil.
func (p *parts) checkBackupSchedule(rec, before *state.Volume) error {
	if p.repository.Load() != nil || len(volume.BackupScheduleOf(rec)) == 0 || before != nil && len(volume.BackupScheduleOf(before)) > 0 {
		return nil
	}
	return volume.ErrPrecondition.Errorf("%w, or leave out %s", ErrNoRepository, volume.BackupScheduleKey)
}

// Scheduled returns the backup schedules of the volumes whose primary this node is, by their IDs.
func (b *Backups) Scheduled() map[string]volume.Schedule {
	schedules := map[string]volume.Schedule{}
	for _, v := range b.volumes.Under(records.BackedUpVolumes) {
		if rec := v.Record(); rec.Phase == state.Ready {
			schedules[v.WholeID()] = volume.BackupScheduleOf(rec)
		}
	}
	return schedules
}

// Standing is what a node knows to have become of a volume.
type Standing int

// The standings.
const (
	Elsewhere Standing = iota // it is another node's, or nothing is known
	Here                      // this node is its primary
	Gone                      // it was deleted here
)

// Standings returns that of each of some volumes.
func (b *Backups) Standings(ids []string) map[string]Standing {
	standings, unrecorded := map[string]Standing{}, map[string]string{}
	for _, id := range ids {
		local, _, _ := ident.Split(id)
		switch v := b.volumes.ByID(local); {
		case v == nil:
			unrecorded[local] = id
		case v.WholeID() != id || v.Record().Replica != nil && b.volumeOps.replayer.replicas.Locate(id, false).Presence != volume.AsPrimary:
		case v.Record().Deleted != 0 || v.Record().Phase == state.Deleting:
			standings[id] = Gone
		case v.Record().Phase == state.Ready:
			standings[id] = Here
		}
	}
	if len(unrecorded) > 0 {
		for local, fate := range b.store.Fates(func(local string) bool { return unrecorded[local] != "" }) {
			if fate == volume.DeletedHere {
				standings[unrecorded[local]] = Gone
			}
		}
	}
	return standings
}

func (p *parts) backupStatus(v *liveVolume) (status volume.BackupStatus) {
	period := volume.BackupScheduleOf(v.Record()).Shortest()
	if r := p.repository.Load(); r != nil {
		status = (*r).Status(v.WholeID())
	} else if period > 0 {
		status.Failure = ErrNoRepository
	}
	status.Period = period
	return status
}

func (p *parts) backupProblem(v *liveVolume) *volume.Problem {
	if status := p.backupStatus(v); status.Failure != nil {
		return volume.NewImpairment(volume.BackupFailed, "its last backup has failed: %s", status.Failure)
	}
	return nil
}
