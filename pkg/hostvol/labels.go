package hostvol

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"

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
	// mostTombstones is how many of the latest "deleted" lines survive a rewrite, to keep an old backup of the state
	// from bringing their volumes back.
	mostTombstones = 20000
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
	if d := m.disk(diskName); d != nil {
		_ = d.labels.append(line)
	}
}

func (f *labelFile) append(line []byte) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.appended++
	// It is never made here, where the disk may be missing.
	file, err := os.OpenFile(f.path, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	// The line break comes first, so that a torn line cannot spoil the next.
	_, err = file.Write(append([]byte{'\n'}, line...))
	return errors.Join(err, file.Close())
}

func tombstone(id string) []byte { return []byte(id + " " + deletedLabel) }

// writeTombstone says on a volume's disk that it is deleted. For a built-in volume, its missing data says so too.
// Any other's path may outlive it, so its tombstone is made to survive a full disk and a power cut.
func (m *Manager) writeTombstone(rec *state.Volume) {
	d := m.disk(rec.Disk)
	if d == nil || rec.Managed {
		m.label(rec.Disk, tombstone(rec.ID))
		return
	}
	if err := m.ballast.spend(func() error { return cmp.Or(d.labels.append(tombstone(rec.ID)), durable.Sync(d.labels.path)) }); err != nil {
		m.log.Warn("the delete could not be noted on its disk, so a recovery may bring the volume back", "name", rec.Name, "error", err)
	}
}

// labels are the lines that count, by ID.
type labels map[string][]byte

// labelLog is what a disk's file of labels says.
type labelLog struct {
	labels  labels
	deleted map[string]int // the place of each ID's tombstone in the file
	whole   []byte
	exists  bool
}

func (f *labelFile) read() labelLog {
	whole, err := os.ReadFile(f.path)
	log := labelLog{labels: labels{}, deleted: map[string]int{}, whole: whole, exists: err == nil}
	place := 0
	for line := range bytes.SplitSeq(whole, []byte{'\n'}) {
		place++
		line, _, _ = bytes.Cut(line, []byte{0}) // A power cut can leave zeros in place of the lines after it.
		id, rest, _ := bytes.Cut(line, []byte{' '})
		kind, record, _ := bytes.Cut(rest, []byte{' '})
		if string(kind) == deletedLabel {
			delete(log.labels, string(id))
			log.deleted[string(id)] = place
		} else if state.Intact(record) {
			delete(log.deleted, string(id))
			log.labels[string(id)] = line
		}
	}
	return log
}

// buried reports whether a record is of a volume that was deleted after the record was written. Built-in volumes
// are judged by their data instead: the first release also wrote a tombstone when it began a creation anew.
func (l labelLog) buried(rec *state.Volume) bool {
	return rec.Phase == state.Ready && !rec.Managed && l.deleted[rec.ID] > 0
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
		found = d.labels.read().labels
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
	log := d.labels.read()
	old, whole := log.labels, log.whole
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
	deleted := slices.SortedFunc(maps.Keys(log.deleted), func(a, b string) int { return log.deleted[a] - log.deleted[b] })
	for _, id := range deleted[max(len(deleted)-mostTombstones, 0):] {
		if current[id] == nil {
			text = append(append(text, '\n'), tombstone(id)...)
		}
	}
	for _, id := range slices.Sorted(maps.Keys(current)) {
		text = append(append(text, '\n'), current[id]...)
	}
	if d.labels.appended = 0; bytes.Equal(text, whole) {
		return nil
	}
	return durable.Replace(d.labels.path, func(temporary string) error { return os.WriteFile(temporary, text, 0o600) })
}
