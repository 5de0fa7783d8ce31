package volume

import (
	"cmp"
	"maps"
	"strconv"
	"time"

	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// VisitedName is the last element of the path that the driver's own attacher gives to a visit. A backup keeps a volume's
// files, or its image, under this name.
const VisitedName = "data"

// Backup describes a backup.
type Backup struct {
	ID                   string
	VolumeID, VolumeName string
	Claim                string
	Node                 string // that took it
	Created              time.Time
	Maker                state.Maker
	Content              Content
	Bytes                int64  // the length of its files, or of its image
	Snapshot             string // the ID by which restic knows its data
}

// AsSnapshot describes a backup to an orchestrator, which knows only snapshots.
func (b Backup) AsSnapshot() Snapshot {
	return Snapshot{ID: b.ID, VolumeID: b.VolumeID, Bytes: cmp.Or(b.Content.LeastBytes, b.Content.Bytes), Created: b.Created, Maker: b.Maker}
}

// BackupStatus tells how the backups of a volume are going.
type BackupStatus struct {
	Period    time.Duration // the shortest of its schedule, or 0
	Last      time.Time     // of its newest backup; zero if none is known
	LastBytes int64
	Failure   error // of its last backup, or nil
}

// ParametersLike returns those that make a volume like a recorded one, but without standbys and on any disk. A registered or
// static directory becomes an ordinary volume.
func ParametersLike(rec *state.Volume) map[string]string {
	parameters := map[string]string{"namespace": rec.Namespace, "shared": strconv.FormatBool(rec.Shared), "volatile": strconv.FormatBool(rec.Volatile)}
	if rec.Borrowed || IsReservedName(rec.Plugin) {
		return parameters
	}
	maps.Copy(parameters, currentParameters(rec))
	parameters["plugin"] = rec.Plugin
	if delete(parameters, longPrefix+StandbysKey); !IsExternal(rec) {
		delete(parameters, StandbysKey)
	}
	return parameters
}
