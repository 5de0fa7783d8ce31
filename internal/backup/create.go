package backup

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/backup/local"
	"github.com/hostpath-csi/hostpath-csi/internal/backup/restic"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Create backs up a volume or a snapshot of this node. It is interrupted when ctx ends. progress may be nil.
func (s *Service) Create(ctx context.Context, from volume.Source, progress restic.Progress) (volume.Backup, error) {
	return s.create(ctx, from, state.User, progress)
}

func (s *Service) create(ctx context.Context, from volume.Source, maker state.Maker, progress restic.Progress) (volume.Backup, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.lifetime, cancel)()
	source := from.Volume + from.Snapshot
	unlock, err := s.sourceLocks.Lock(ctx, source)
	if err != nil {
		return volume.Backup{}, err
	}
	defer unlock()
	if err := s.resumer.prepare(ctx, source); err != nil && ctx.Err() == nil {
		s.log.Warn("a backup may send some data again", "id", source, "error", err)
	}
	release, err := acquireSlot(ctx, s.saveSlots)
	if err != nil {
		return volume.Backup{}, err
	}
	defer release()
	if err := s.lock.Acquire(ctx, 1); err != nil {
		return volume.Backup{}, err
	}
	defer s.lock.Release(1)

	r := &run{service: s, progress: progress, releaseSlot: release, seal: entry{
		Backup: volume.Backup{Node: s.node, Maker: maker}, kind: sealKind, installation: s.installation, ofSnapshot: from.Snapshot != "",
	}}
	end := s.resumer.track(source)
	err = r.save(ctx, from)
	end(err != nil && (ctx.Err() != nil || errors.Is(err, volume.ErrUnavailable)))
	if err != nil && r.tries > 0 {
		s.ledger.update(func(p *pending) { p.HasUnused = true })
	}
	if from.Volume != "" && ctx.Err() == nil {
		s.ledger.recordOutcome(from.Volume, err)
	}
	if err != nil && r.tries > 0 || r.tries > 1 {
		s.maintenance.runNow() // An attempt may have left data without a seal.
	} else {
		s.maintenance.retryNow()
	}
	if err == nil {
		s.trials.Add(r.seal.VolumeID)
	}
	return r.seal.Backup, err
}

// isPreempted reports whether a backup has ended because its volume is being deleted, reverted or moved, or is gone.
func isPreempted(err error) bool {
	return errors.Is(err, local.ErrGaveWay) || errors.Is(err, volume.ErrNotFound)
}

// run is the making of one backup.
type run struct {
	service     *Service
	progress    restic.Progress
	releaseSlot func()
	tries       int // how often saveData has been called
	seal        entry
	record      state.Volume
}

func (r *run) save(ctx context.Context, from volume.Source) error {
	s := r.service
	if _, err := s.store.loaded(ctx); err != nil {
		return err
	}
	if _, err := s.restic.Version(ctx); err != nil {
		return err
	}
	if !s.store.hasSeen() {
		s.peers.Initialise(ctx)
		if err := s.Initialise(ctx); err != nil {
			return err
		}
	}
	if err := s.storage.Read(ctx, from, r.saveData); errors.Is(err, restic.ErrNoRepository) {
		return cmp.Or(s.store.checkNeverSeen(), err)
	} else if err != nil {
		return err
	}
	r.releaseSlot()
	fault.Point("backup.seal.before")
	data := entry{Backup: volume.Backup{ID: r.seal.ID}, kind: dataKind, snapshot: r.seal.Snapshot, installation: r.seal.installation}
	if err := s.store.saveRecord(ctx, &r.seal, &r.record); err != nil {
		return err
	}
	fault.Point("backup.seal.after")
	s.store.add(data, r.seal)
	return nil
}

func (r *run) saveData(ctx context.Context, input local.Input) (err error) {
	r.tries++
	if err := r.describe(ctx, input); err != nil {
		return err
	}
	b := &r.seal.Backup
	data := entry{Backup: volume.Backup{ID: b.ID, VolumeName: b.VolumeName}, kind: dataKind, installation: r.seal.installation}
	saving := restic.Saving{Path: input.Path, Host: b.VolumeID, Tags: data.tags(), Parent: r.parent(input.Origin), Bytes: b.Takes, Stalled: r.releaseSlot}
	total := r.service.Status(b.VolumeID, &r.record).LastBytes
	if input.Content.Image {
		saving.BytesAs, total = volume.VisitedName, input.Content.Bytes
	}
	if r.progress != nil {
		saving.Scan = total == 0
		saving.Progress = func(done, scanned int64) { r.progress(done, max(cmp.Or(total, scanned), done)) }
	}
	fault.Point("backup.data.before")
	defer fault.Point("backup.data.after")
	b.Snapshot, b.Bytes, err = r.service.restic.Save(ctx, saving)
	if input.Content.Image && b.Bytes != b.Content.Bytes {
		b.Content.Bytes, b.Content.LeastBytes = b.Bytes, 0 // The volume has been expanded since it was described.
	}
	return err
}

// describe fills in the seal. Each attempt gets a new ID, so that the seal cannot match the data of an earlier attempt.
func (r *run) describe(ctx context.Context, input local.Input) error {
	e := &r.seal
	r.record, e.ID, e.VolumeID, e.incarnation = input.Record, ident.NewBackupID(), input.Record.WholeID(), input.Record.Restored
	e.restoredFrom = input.Record.RestoredFrom
	e.VolumeName, e.Claim, e.Created, e.Content = input.Record.Name, input.Record.Claim, input.At, input.Content
	if input.Content.Image {
		e.Takes, e.Content.DataBytes = cmp.Or(input.Content.DataBytes, input.Content.Bytes), 0
		return nil
	}
	found, err := takeInventory(ctx, input)
	if err != nil {
		return err
	}
	e.Takes, e.Inexact, e.origin = found.bytes, found.inexact(), input.Origin
	if found.hasUnreliableTimes {
		e.origin = ""
	}
	// A built-in directory has no limit, or one that makes room for what a restore adds.
	if rec := &input.Record; rec.Filesystem != "" || rec.Enforced && !rec.Managed {
		e.Need = found.need(rec.Filesystem, e.Content.Bytes)
	}
	return nil
}

// parent returns restic's ID for the last backup with the same origin, or an empty string. restic skips the files whose
// times are as in the parent, which is safe only within one origin; see local.Input.
func (r *run) parent(origin string) string {
	backups := r.service.store.cached().volumes[r.seal.VolumeID].backupsOf(r.seal.incarnation)
	if i := slices.IndexFunc(backups, func(e entry) bool { return e.origin == origin && e.installation == r.seal.installation }); origin != "" && i >= 0 {
		return backups[i].Snapshot
	}
	return ""
}

// Initialise makes the repository, unless it exists or this node has seen it before.
func (s *Service) Initialise(ctx context.Context) error {
	unlock, err := s.sourceLocks.Lock(ctx, "")
	if err != nil {
		return err
	}
	defer unlock()
	if s.store.hasSeen() {
		return nil
	}
	// The caller's context is not used, because an interrupted init can leave a key without its repository.
	if err := s.restic.Init(s.lifetime); err != nil {
		return err
	}
	s.store.markSeen()
	s.maintenance.runNow()
	return nil
}
