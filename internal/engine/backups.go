package engine

import (
	"context"
	"sync"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Backups are what a keeper of backups needs. The engine holds a volume still, and makes one from a backup; it knows
// nothing of where backups are kept.
type Backups struct {
	*parts
	volumeOps *Volumes
	exports   *Exports
	// busy has the UUID of each volume that has changed under a backup since it was last seen unmounted.
	busy sync.Map
}

// Repository is the keeper of backups.
type Repository interface {
	transfer.Restorer
	Find(ctx context.Context, id string) (volume.Backup, error)
	// The others must not block.
	Status(volumeID string, rec *state.Volume) volume.BackupStatus
	// Problems returns what is wrong with the repository itself.
	Problems() []volume.Problem
	// Changed is called for a volume that has come, gone or been modified. replicated is true if the volume has ever had
	// a copy on another node.
	Changed(volumeID string, replicated bool)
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
	if found.Content.ChargedBytes == 0 && p.plugins.Cloner(found.Content.Plugin) != nil {
		found.Content.ChargedBytes = found.Content.Bytes // The backup of a quota by an earlier release. Its data did fit.
	}
	return transfer.FromBackup(found, *p.repository.Load()), nil
}

func (p *parts) announceToBackups(v *liveVolume) {
	if r := p.repository.Load(); r != nil {
		(*r).Changed(v.WholeID(), v.Record().Replica != nil)
	}
}

// mostCopiedUnderFreeze is the size up to which an image can be expected to be copied within one freeze.
const mostCopiedUnderFreeze = 1024 * volume.MiB

// checkBackupSchedule refuses to give a volume a schedule that this node could never keep. before may be nil.
func (p *parts) checkBackupSchedule(rec, before *state.Volume) error {
	if len(volume.BackupScheduleOf(rec)) == 0 || before != nil && len(volume.BackupScheduleOf(before)) > 0 {
		return nil
	}
	if p.repository.Load() == nil {
		return volume.ErrPrecondition.Errorf("%w, or leave out %s", ErrNoRepository, volume.BackupScheduleKey)
	}
	d := p.disks.Named(rec.Disk)
	if isImage := rec.Managed && (rec.Block || rec.Filesystem != ""); isImage && rec.Bytes > mostCopiedUnderFreeze && d != nil && !d.CanShare(d.Dir) {
		return volume.ErrInvalid.Errorf("disk %q cannot share blocks between files, so an image of over %s could not be backed up while it is written: use a pool (--pool, and the parameter disk) or an XFS or btrfs disk, or leave out %s",
			d.Name, volume.Human(mostCopiedUnderFreeze), volume.BackupScheduleKey)
	}
	return nil
}

// Scheduled returns the records of the volumes that have a backup schedule, and whose primary this node is, by their IDs.
func (b *Backups) Scheduled() map[string]*state.Volume {
	scheduled := map[string]*state.Volume{}
	for _, v := range b.volumes.Under(records.BackedUpVolumes) {
		if rec := v.Record(); rec.Phase == state.Ready {
			scheduled[v.WholeID()] = rec
		}
	}
	return scheduled
}

// Record returns that of a volume whose primary this node is, or nil.
func (b *Backups) Record(id string) *state.Volume {
	if v, err := b.volumes.Find(id); err == nil {
		if rec := v.Record(); rec.Phase == state.Ready && !rec.IsStandby() {
			return rec
		}
	}
	return nil
}

// HasVolumes reports whether this node has any.
func (b *Backups) HasVolumes() bool {
	for range b.volumeOps.AfterWithStandbys("") {
		return true
	}
	return false
}

// RoomAt returns how much of a path's filesystem is neither in use nor promised.
func (b *Backups) RoomAt(path string) int64 { return b.disks.RoomAt(path) }

// DisksLostWith returns the names of the disks that would be lost together with a path. It hangs if the path does.
func (b *Backups) DisksLostWith(path string) []string { return b.disks.LostWith(path) }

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
		standings[id] = Elsewhere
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
		status = (*r).Status(v.WholeID(), v.Record())
	} else if period > 0 {
		status.Failure = ErrNoRepository
	}
	status.Period = period
	return status
}

// backupProblems returns one for a failed backup and one for a failed trial restore, or nil in the place of each.
func (p *parts) backupProblems(v *liveVolume) (backup, restore *volume.Problem) {
	status := p.backupStatus(v)
	if status.Failure != nil {
		backup = volume.NewImpairment(volume.BackupFailed, "its last backup has failed: %s", status.Failure)
	}
	if status.VerifyFailure != nil {
		restore = volume.NewImpairment(volume.RestoreFailed, "its backup failed a trial restore, which \"hostpath-csi backup verify\" repeats: %s", status.VerifyFailure)
	}
	return backup, restore
}

// OfRepository returns the problems of the repository for backups.
func (h *Health) OfRepository() []volume.Problem {
	if r := h.repository.Load(); r != nil {
		return (*r).Problems()
	}
	return nil
}
