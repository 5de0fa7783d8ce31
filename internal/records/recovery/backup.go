package recovery

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// standing is what a recovery makes of a plugin's volume that is in a backup, and is not in its disk's record log, not even as deleted.
type standing int

const (
	unproven standing = iota // it is kept, and waits for the operator
	alive
	deletedSince
)

// backupEvidence is what the disks say of such a volume.
type backupEvidence struct {
	superseded    bool // a later volume has its directory, or its name and plugin
	sameDirectory bool // by its birth time
	underID       bool // the volumes directory has an entry that is named after it
	pathGone      bool
	logSurvived   bool // the disk's record log would have had a line for it
}

func (e backupEvidence) standing() standing {
	switch {
	case e.underID:
		return alive
	case e.superseded:
		return deletedSince
	case e.sameDirectory:
		return alive
	case e.pathGone && e.logSurvived:
		return deletedSince
	}
	return unproven
}

// judgeUnlogged applies standing to the volumes of one disk. Their tombstones may have expired or been dropped by the
// first release, or the log lost with the data directory.
func judgeUnlogged(d *disk.Disk, logged records.Logged, contents *state.Contents) (notes []string) {
	named := map[string]bool{}
	entries, _ := os.ReadDir(d.VolumesDir())
	for _, entry := range entries {
		named[ident.LeadingUUID(entry.Name())] = true
	}
	latest := map[storageKey]int64{}
	for _, v := range contents.Volumes {
		for _, key := range storageKeys(v) {
			latest[key] = max(latest[key], v.Begun())
		}
	}
	contents.Volumes = slices.DeleteFunc(contents.Volumes, func(v *state.Volume) bool {
		if v.Disk != d.Name || v.Managed || logged.Volumes[v.ID] != nil {
			return false
		}
		info, err := fspath.Stat(v.RealPath)
		evidence := backupEvidence{
			superseded:    slices.ContainsFunc(storageKeys(v), func(key storageKey) bool { return latest[key] > v.Begun() }),
			sameDirectory: err == nil && v.Kind == state.Directory && v.Birth != 0 && info.Birth == v.Birth,
			underID:       named[v.ID], pathGone: errors.Is(err, fs.ErrNotExist), logSurvived: logged.Complete,
		}
		switch evidence.standing() {
		case deletedSince:
			notes = append(notes, fmt.Sprintf("volume %q is not in the record log, has no storage of its own at %s any more, and was left out", v.Name, v.Path))
			return true
		case unproven:
			v.Unconfirmed = true
			notes = append(notes, fmt.Sprintf("volume %q is not in the record log, so it may have been deleted since; it waits for `hostpath-csi volume accept`", v.Name))
		}
		return false
	})
	return notes
}

// storageKey is something by which a plugin may find a volume's storage: its name, or its directory.
type storageKey struct{ plugin, name, directory string }

func storageKeys(v *state.Volume) []storageKey {
	var keys []storageKey
	if v.Deleted == 0 {
		keys = append(keys, storageKey{plugin: v.Plugin, name: v.Name})
	}
	if v.Kind == state.Directory {
		keys = append(keys, storageKey{directory: v.RealPath})
	}
	return keys
}
