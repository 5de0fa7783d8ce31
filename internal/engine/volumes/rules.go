package volumes

import (
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/snapshotter"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Rules refuse the settings that a volume could not keep on its disk, or on this node.
type Rules struct {
	nodeKey      string
	disks        *disk.Set
	snapshotters snapshotter.Set
	backups      Backups // nil for a node without a repository
}

// IsInstant reports whether the volumes of a plugin and a kind have instant snapshots on a disk.
func (r *Rules) IsInstant(plugin string, kind state.Kind, d *disk.Disk) bool {
	return r.snapshotters.For(snapshotter.Subject{Plugin: plugin, Kind: kind}, d).IsInstant()
}

// CheckSchedule refuses a schedule for storage whose every snapshot would freeze its workload for a whole copy.
func (r *Rules) CheckSchedule(rec *state.Volume, kind state.Kind) error {
	if kind == state.Directory || rec.Block || len(volume.ScheduleOf(rec)) == 0 {
		return nil
	}
	const fix = "use an image in a pool (--pool, and the parameter disk) or on an XFS or btrfs disk, or leave out " + volume.ScheduleKey
	if kind == state.Device {
		return volume.ErrInvalid.Errorf("each scheduled snapshot would freeze the workload while its plugin's whole device is copied: %s", fix)
	}
	d, err := r.disks.Usable(rec.Disk)
	if err == nil && !r.IsInstant(rec.Plugin, kind, d) {
		return volume.ErrInvalid.Errorf("disk %q cannot share blocks between files, so each scheduled snapshot would freeze the workload for a whole copy: %s", d.Name, fix)
	}
	return err
}

// mostCopiedUnderFreeze is the size up to which an image can be expected to be copied within one freeze.
const mostCopiedUnderFreeze = 1024 * volume.MiB

// checkBackupSchedule refuses to give a volume a schedule that this node could never keep. before may be nil.
func (r *Rules) checkBackupSchedule(rec, before *state.Volume) error {
	if len(volume.BackupScheduleOf(rec)) == 0 || before != nil && len(volume.BackupScheduleOf(before)) > 0 {
		return nil
	}
	if r.backups == nil {
		return volume.ErrPrecondition.Errorf("%w, or leave out %s", volume.ErrNoRepository, volume.BackupScheduleKey)
	}
	d := r.disks.Named(rec.Disk)
	if isImage := rec.Managed && (rec.Block || rec.Filesystem != ""); isImage && rec.Bytes > mostCopiedUnderFreeze && d != nil && !r.IsInstant(rec.Plugin, state.Image, d) {
		return volume.ErrInvalid.Errorf("disk %q cannot share blocks between files, so an image of over %s could not be backed up while it is written: use a pool (--pool, and the parameter disk) or an XFS or btrfs disk, or leave out %s",
			d.Name, volume.Human(mostCopiedUnderFreeze), volume.BackupScheduleKey)
	}
	return nil
}

// CheckStandbysOn refuses a disk on which a volume of a kind could have no standbys, or be none.
func (r *Rules) CheckStandbysOn(rec *state.Volume, kind state.Kind, d *disk.Disk) error {
	if rec.Managed && r.IsInstant(rec.Plugin, kind, d) {
		return nil
	}
	return volume.ErrInvalid.Errorf("standbys need instant snapshots, and a volume of plugin %q has none on disk %q of node %q: use the plugin image in a pool (--pool, and the parameter disk) or on XFS or btrfs, or the plugin quota on btrfs",
		rec.Plugin, d.Name, r.nodeKey)
}

// CheckStandbys returns why a volume cannot have standbys where it is, or nil.
func (r *Rules) CheckStandbys(rec *state.Volume) error {
	d, err := r.disks.Usable(rec.Disk)
	if err != nil {
		return err
	}
	return r.CheckStandbysOn(rec, rec.Kind, d)
}
