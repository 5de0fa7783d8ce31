package hostvol

import (
	"bytes"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/durable"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// A label is a copy of a ready record, kept on its disk for the day that the state file is lost. A disk's
// labels are the lines "ID KIND RECORD" of one file, in which the last line for an ID counts. A file for
// each would double the cost of a create.
//
// Appends are not synced and their errors are ignored, since each start brings the file up to date.
const (
	volumeLabel   = "volume"
	snapshotLabel = "snapshot"
	deletedLabel  = "deleted"

	// spareLabels is how many outdated lines the file may have beyond one for each record.
	spareLabels = 1000
)

type labelFile struct {
	path     string
	mu       sync.Mutex
	appended int // since the last rewrite
}

func labelLine[R state.Record](id, kind string, rec *R) []byte {
	data, _ := state.Encode(rec) // Records always encode.
	return fmt.Appendf(nil, "%s %s %s", id, kind, data)
}

// label appends a line to a disk's labels.
func (m *Manager) label(diskName string, line []byte) {
	d := m.disk(diskName)
	if d == nil {
		return
	}
	d.labels.mu.Lock()
	defer d.labels.mu.Unlock()
	d.labels.appended++
	// It is never made here, where the disk may be missing.
	if fd, err := unix.Open(d.labels.path, unix.O_WRONLY|unix.O_APPEND|unix.O_CLOEXEC, 0); err == nil {
		// The line break comes first, so that a torn line cannot spoil the next.
		_, _ = unix.Write(fd, append([]byte{'\n'}, line...))
		_ = unix.Close(fd)
	}
}

func (m *Manager) unlabel(diskName, id string) { m.label(diskName, []byte(id+" "+deletedLabel)) }

// labels are the lines that count, by ID.
type labels map[string][]byte

func (f *labelFile) read() (found labels, whole []byte) {
	whole, _ = os.ReadFile(f.path)
	found = labels{}
	for line := range bytes.SplitSeq(whole, []byte{'\n'}) {
		line, _, _ = bytes.Cut(line, []byte{0}) // A power cut can leave zeros in place of the lines after it.
		id, rest, _ := bytes.Cut(line, []byte{' '})
		kind, record, _ := bytes.Cut(rest, []byte{' '})
		if string(kind) == deletedLabel {
			delete(found, string(id))
		} else if state.Intact(record) {
			found[string(id)] = line
		}
	}
	return found, whole
}

// decodeLabel returns nil unless there is a label of that kind for the ID.
func decodeLabel[R state.Record](from labels, id, kind string) *R {
	data, found := bytes.CutPrefix(from[id], []byte(id+" "+kind+" "))
	if rec, err := state.Decode[R](data); found && err == nil {
		return rec
	}
	return nil
}

func (m *Manager) labelsOf(diskName string) (found labels) {
	if d := m.disk(diskName); d != nil {
		found, _ = d.labels.read()
	}
	return found
}

// tidyLabels rewrites the labels of each disk: of all, or of those with many outdated lines.
func (m *Manager) tidyLabels(all bool) {
	for _, d := range m.disks {
		m.mu.Lock()
		records := len(m.volumes.byID) + len(m.snapshots.byID)
		m.mu.Unlock()
		d.labels.mu.Lock()
		if (all || d.labels.appended > records+spareLabels) && d.present() == nil {
			if err := m.rewriteLabels(d); err != nil {
				m.log.Warn("the labels could not be brought up to date", "disk", d.name, "error", err)
			}
		}
		d.labels.mu.Unlock()
	}
}

func (m *Manager) rewriteLabels(d *disk) error {
	old, whole := d.labels.read()
	current := make(labels, len(old))
	for _, v := range m.volumeList() {
		if rec := v.record(); rec.Disk == d.name && rec.Phase == state.Ready {
			current[rec.ID] = labelLine(rec.ID, volumeLabel, rec)
		}
	}
	for _, s := range m.snapshotList() {
		if rec := s.record(); rec.Disk == d.name && rec.Phase == state.Ready {
			current[rec.ID] = labelLine(rec.ID, snapshotLabel, rec)
		}
	}
	// The state may be older than the disk. What it doesn't know keeps its label for as long as its data is there.
	for id, line := range old {
		if current[id] != nil {
			continue
		}
		path := d.path(snapshotsDir, id)
		if rec := decodeLabel[state.Volume](old, id, volumeLabel); rec != nil {
			path = m.realPath(rec)
		}
		if _, err := os.Lstat(path); err == nil {
			current[id] = line
		}
	}
	text := make([]byte, 0, len(whole))
	for _, id := range slices.Sorted(maps.Keys(current)) {
		text = append(append(text, '\n'), current[id]...)
	}
	if d.labels.appended = 0; bytes.Equal(text, whole) {
		return nil
	}
	return durable.Replace(d.labels.path, func(temporary string) error { return os.WriteFile(temporary, text, 0o600) })
}
