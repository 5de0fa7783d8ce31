package records

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// absenceFile returns the empty file that lets the driver start without a disk that holds volumes. The driver keeps
// one for each disk that was absent at its last start or stop, and an operator may make one by hand.
func (s *Store) absenceFile(diskName string) string {
	return filepath.Join(s.dataDir.Path, diskName+".absent")
}

// refuseDroppedDisks stops a start that has lost the flag of a working disk or pool. Without the refusal, a rollout
// with a forgotten setting would succeed on every node, and leave all those volumes unusable.
func (s *Store) refuseDroppedDisks(contents state.Contents) error {
	for _, name := range contents.Header.Disks {
		if s.disks.Named(name) == nil && disk.IsUsed(contents, name) && fspath.IsAbsent(s.absenceFile(name)) {
			return fmt.Errorf("disk %[1]q holds volumes or snapshots, but no --disk or --pool names it: give that setting again, or roll back; "+
				"if the disk is lost for good, make an empty file %[2]s and start the driver again", name, s.absenceFile(name))
		}
	}
	return nil
}

// noteAbsentDisks brings the absence files of the configured disks up to date. A disk that hangs keeps what it has.
func (s *Store) noteAbsentDisks(known []string) {
	for _, d := range s.disks.All() {
		if d.Name == disk.Default || !slices.Contains(known, d.Name) {
			continue
		}
		absent := d.Usable(watchdog.ShortWait)
		if errors.Is(absent, watchdog.ErrHung) {
			continue
		}
		err, hung := watchdog.Ask(new(watchdog.Guard), watchdog.LongWait, func() error { return setFile(s.absenceFile(d.Name), absent != nil) })
		if err := errors.Join(err, hung); err != nil {
			s.log.Warn("could not note whether a disk is absent", "disk", d.Name, "error", err)
		}
	}
}

// setFile durably makes or removes an empty file. It writes nothing if the file is already as wanted.
func setFile(path string, wanted bool) error {
	_, err := os.Lstat(path)
	switch {
	case wanted && errors.Is(err, fs.ErrNotExist):
		err = os.WriteFile(path, nil, 0o600)
	case !wanted && err == nil:
		err = os.Remove(path)
	default:
		return nil
	}
	if err != nil {
		return err
	}
	return durable.Sync(filepath.Dir(path))
}
