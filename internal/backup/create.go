package backup

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/backup/restic"
	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const (
	// recordName is the one file of a seal or a note.
	recordName = "volume.json"
	// sealHost is the host of seals and notes. That of data is its volume's ID.
	sealHost = "hostpath-csi"
)

// Create backs up a volume or a snapshot of this node. It ends with its caller. tell may be nil.
func (s *Service) Create(ctx context.Context, from volume.Source, tell restic.Progress) (volume.Backup, error) {
	return s.create(ctx, from, state.User, tell)
}

func (s *Service) create(ctx context.Context, from volume.Source, maker state.Maker, tell restic.Progress) (volume.Backup, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.lifetime, cancel)()
	source := from.Volume + from.Snapshot
	unlock, err := s.volumeLocks.Lock(ctx, source)
	if err != nil {
		return volume.Backup{}, err
	}
	defer unlock()
	s.prepareResume(ctx, source)
	leave, err := takePlace(ctx, s.saves)
	if err != nil {
		return volume.Backup{}, err
	}
	defer leave()
	if err := s.underWay.Acquire(ctx, 1); err != nil {
		return volume.Backup{}, err
	}
	defer s.underWay.Release(1)

	r := &run{Service: s, tell: tell, leave: leave, seal: entry{
		Backup: volume.Backup{Node: s.node, Maker: maker}, kind: sealKind, installation: s.installation, ofSnapshot: from.Snapshot != "",
	}}
	end := s.noteUnderWay(source)
	err = r.save(ctx, from)
	end(err != nil && (ctx.Err() != nil || errors.Is(err, volume.ErrUnavailable)))
	if err != nil && r.tries > 0 {
		s.ledger.update(func(p *pending) { p.HasUnused = true })
	}
	if from.Volume != "" && ctx.Err() == nil {
		s.noteOutcome(from.Volume, err)
	}
	if err != nil && r.tries > 0 || r.tries > 1 || s.tidyFailures.Load() > 0 {
		s.tidyUp.send()
	}
	s.reverify.send()
	return r.seal.Backup, err
}

func (s *Service) noteOutcome(volumeID string, err error) {
	s.ledger.update(func(p *pending) {
		switch {
		case err == nil:
			delete(p.Failures, volumeID)
		case !isCalledOff(err):
			p.Failures[volumeID] = failure{err.Error(), time.Now()}
		}
	})
}

// isCalledOff reports whether a backup has ended because its volume is wanted for something else, or is gone.
func isCalledOff(err error) bool {
	return errors.Is(err, engine.ErrGaveWay) || errors.Is(err, volume.ErrNotFound)
}

// run is the making of one backup.
type run struct {
	*Service
	tell   restic.Progress
	leave  func() // gives its place to another backup
	tries  int    // to save the data
	seal   entry
	record state.Volume
}

func (r *run) save(ctx context.Context, from volume.Source) error {
	if _, err := r.index.loaded(ctx); err != nil {
		return err
	}
	if _, err := restic.Version(ctx); err != nil {
		return err
	}
	if !r.index.hasSeen() {
		if err := r.initialise(ctx); err != nil {
			return err
		}
	}
	if err := r.engine.Read(ctx, from, r.saveData); errors.Is(err, restic.ErrNoRepository) {
		return cmp.Or(r.index.checkNeverSeen(), err)
	} else if err != nil {
		return err
	}
	r.leave()
	fault.Point("backup.seal.before")
	data := entry{Backup: volume.Backup{ID: r.seal.ID}, kind: dataKind, snapshot: r.seal.Snapshot, installation: r.installation}
	if err := r.saveRecord(ctx, &r.seal, &r.record); err != nil {
		return err
	}
	fault.Point("backup.seal.after")
	r.index.add(data, r.seal)
	return nil
}

func (r *run) saveData(ctx context.Context, still engine.Still) (err error) {
	r.tries++
	if err := r.describe(ctx, still); err != nil {
		return err
	}
	b := &r.seal.Backup
	data := entry{Backup: volume.Backup{ID: b.ID, VolumeName: b.VolumeName}, kind: dataKind, installation: r.installation}
	saving := restic.Saving{Path: still.Path, Host: b.VolumeID, Tags: data.tags(), Parent: r.parent(still.Origin), Bytes: b.Takes, Stalled: r.leave}
	total := r.Status(b.VolumeID, &r.record).LastBytes
	if still.Content.Image {
		saving.BytesAs, total = volume.VisitedName, still.Content.Bytes
	}
	if saving.Scan = r.tell != nil && total == 0; r.tell != nil {
		saving.Progress = func(done, scanned int64) { r.tell(done, max(cmp.Or(total, scanned), done)) }
	}
	fault.Point("backup.data.before")
	defer fault.Point("backup.data.after")
	if b.Snapshot, b.Bytes, err = r.restic.Save(ctx, saving); still.Content.Image && b.Bytes != b.Content.Bytes {
		b.Content.Bytes, b.Content.LeastBytes = b.Bytes, 0 // It has been expanded since it was described.
	}
	return err
}

// describe fills in the seal. Each try gets another ID, so that no seal can be taken for that of an earlier try's data.
func (r *run) describe(ctx context.Context, still engine.Still) error {
	e := &r.seal
	r.record, e.ID, e.VolumeID, e.incarnation = still.Record, ident.NewBackupID(), ident.Join(still.Record.ID, still.Record.BornOn), still.Record.Restored
	e.restoredFrom = still.Record.RestoredFrom
	e.VolumeName, e.Claim, e.Created, e.Content = still.Record.Name, still.Record.Claim, still.At, still.Content
	if still.Content.Image {
		e.Takes, e.Content.DataBytes = cmp.Or(still.Content.DataBytes, still.Content.Bytes), 0
		return nil
	}
	found, err := takeSurvey(ctx, still)
	if err != nil {
		return err
	}
	if e.Takes, e.Inexact, e.origin = found.bytes, found.inexact(), still.Origin; found.hasFalseTimes {
		e.origin = ""
	}
	// A built-in directory has no limit, or one that makes room for what a restore adds.
	if rec := &still.Record; rec.Filesystem != "" || rec.Enforced && !rec.Managed {
		e.Need = found.need(rec.Filesystem, e.Content.Bytes)
	}
	return nil
}

// parent returns restic's ID for the last backup whose times tell which files are unchanged, or nothing.
func (r *run) parent(origin string) string {
	backups := r.index.known().volumes[r.seal.VolumeID].backupsOf(r.seal.incarnation)
	if i := slices.IndexFunc(backups, func(e entry) bool { return e.origin == origin && e.installation == r.installation }); origin != "" && i >= 0 {
		return backups[i].Snapshot
	}
	return ""
}

// saveRecord saves a seal or a note, and gives it its serial and its ID in restic.
func (s *Service) saveRecord(ctx context.Context, e *entry, record *state.Volume) error {
	dir, err := os.MkdirTemp("", "hostpath-csi-seal")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	text, _ := json.MarshalIndent(record, "", "  ") // Records always encode.
	path := filepath.Join(dir, recordName)
	if err := os.WriteFile(path, text, 0o600); err != nil {
		return err
	}
	e.serial = max(s.index.known().nextSerial(e.VolumeID), e.incarnation)
	e.snapshot, _, err = s.restic.Save(ctx, restic.Saving{Path: path, Host: sealHost, Tags: e.tags(), FollowsSuccess: e.kind == sealKind})
	return err
}

// initialise has the repository made, unless it is there.
func (s *Service) initialise(ctx context.Context) error {
	s.peers.Initialise(ctx)
	return s.Initialise(ctx)
}

// Initialise makes the repository, unless it is there, or has been there and is gone.
func (s *Service) Initialise(ctx context.Context) error {
	unlock, err := s.volumeLocks.Lock(ctx, "")
	if err != nil {
		return err
	}
	defer unlock()
	if s.index.hasSeen() {
		return nil
	}
	// An init that is cut short can leave a key without its repository.
	if err := s.restic.Init(s.lifetime); err != nil {
		return err
	}
	s.index.noteSeen()
	s.tidyUp.send()
	return nil
}
