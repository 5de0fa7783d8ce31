package hostvol

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// replayWorkers bounds the replays that run at once for one plugin, so a plugin that hangs delays no other.
const replayWorkers = 4

// Replaying returns how many volumes still await their replay since the start.
func (m *Manager) Replaying() int { return int(m.replaying.Load()) }

func (m *Manager) replayAll(volumes []*volume, snapshots []*snapshot) {
	queues := map[string]chan *volume{}
	for _, v := range volumes {
		name := v.record().Plugin
		if queues[name] == nil {
			queues[name] = make(chan *volume, len(volumes))
		}
		queues[name] <- v
	}
	var workers sync.WaitGroup
	workers.Go(func() {
		for _, s := range snapshots {
			m.settleSnapshot(s)
		}
	})
	for _, queue := range queues {
		close(queue)
		for range replayWorkers {
			workers.Go(func() {
				for v := range queue {
					m.settleInBackground(v)
					m.replaying.Add(-1)
				}
			})
		}
	}
	workers.Wait()
	m.tidyLabels(true)
	for _, path := range m.Strays() {
		m.log.Warn("found data without a record, and left it alone", "path", path)
	}
	m.log.Info("replay has ended", "volumes", len(volumes))
}

func (m *Manager) settleInBackground(v *volume) {
	err := m.change(m.ctx, v, func(ctx context.Context) error { return m.settle(ctx, v) })
	if err != nil && !errors.Is(err, errClosing) && !errors.Is(err, errGone) && m.ctx.Err() == nil {
		rec := v.record()
		m.log.Error("replay failed", "name", rec.Name, "id", m.describe(rec).ID, "error", err)
	}
}

// settle finishes whatever a record says was under way, and replays the volume if it stays.
func (m *Manager) settle(ctx context.Context, v *volume) error {
	switch v.record().Phase {
	case state.Creating:
		if err := m.resume(ctx, v); err != nil {
			return err
		}
	case state.Deleting:
		return m.delete(ctx, v)
	case state.Abandoned:
		return m.resumeRollback(ctx, v)
	}
	if tidier, ok := m.cfg.Attacher.(Tidier); ok {
		if err := tidier.Tidy(ctx, m.storage(v.record())); err != nil {
			m.log.Warn("left a staging mount of an earlier release in place", "name", v.record().Name, "error", err)
		}
	}
	if err := m.ready(ctx, v); err != nil {
		return err
	}
	m.reallocate(ctx, v)
	if rec := v.record(); rec.Growing != (state.Bounds{}) {
		return m.grow(ctx, v, rec.Growing, 0)
	}
	return nil
}

// settleSnapshot removes a snapshot that no call is working on, unless it is ready.
func (m *Manager) settleSnapshot(s *snapshot) {
	rec := s.record()
	_, err := exclusive(m.ctx, m, &m.snapshotLocks, rec.Name, func(ctx context.Context) (struct{}, error) {
		m.mu.Lock()
		current := m.snapshots.byID[rec.ID] == s
		m.mu.Unlock()
		rec := s.record()
		if current && rec.Phase == state.Ready {
			m.releaseSharedRoom(s)
		}
		if !current || rec.Phase == state.Ready {
			return struct{}{}, nil
		}
		if label := decodeLabel[state.Snapshot](m.labelsOf(rec.Disk), rec.ID, snapshotLabel); label != nil && rec.Phase == state.Creating {
			return struct{}{}, m.saveSnapshot("snapshot.ready", s, *label) // As in resume.
		}
		return struct{}{}, m.discardSnapshot(ctx, s)
	})
	if err != nil && m.ctx.Err() == nil {
		m.log.Error("an unfinished snapshot could not be removed, which will be retried", "name", rec.Name, "id", rec.ID, "error", err)
	}
}

// retryRemovals retries the rollbacks and deletes that failed.
func (m *Manager) retryRemovals() {
	for _, v := range m.volumeList() {
		if isLeaving(v.record().Phase) {
			m.settleInBackground(v)
		}
	}
	for _, s := range m.snapshotList() {
		if isLeaving(s.record().Phase) {
			m.settleSnapshot(s)
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.unheard, func(_ attempt, f failure) bool { return time.Since(f.at) > failureLifetime })
}

// ready makes sure that a volume's data is at its path, replaying it if need be. Its lock is held.
func (m *Manager) ready(ctx context.Context, v *volume) error {
	rec := v.record()
	if rec.Phase != state.Ready {
		return ErrPrecondition.Errorf("it is being deleted: repeat the delete to finish that")
	}
	if rec.Plugin == staticPlugin {
		return m.dataProblem(rec).err()
	}
	if err := m.affirm(v); err != nil {
		return err
	}
	if rec.Unconfirmed {
		return unconfirmed(rec).err()
	}
	// A failed replay is tried again until it succeeds, but not under a workload.
	settled := v.unreplayed.Load() == nil || len(m.cfg.Attacher.Mounts(rec.ID)) > 0
	if v.replayed.Load() && settled && m.undisturbed(v) || m.adoptInUse(v) {
		return nil
	}
	v.replayed.Store(false)
	problem := m.replay(ctx, v, false)
	if problem != nil && problem.Reason == ReplayFailed && ctx.Err() == nil && m.adoptInPlace(v) {
		m.log.Error("replay failed, but the volume's directory is in place and will be used", "name", rec.Name, "id", rec.ID, "error", problem.Message)
		v.unreplayed.Store(&Problem{ReplayFailed, "its directory is in place and can be mounted, but " + problem.Message, false})
		problem = nil
	} else {
		v.unreplayed.Store(nil)
	}
	v.trouble.Store(problem)
	return problem.err()
}

// adoptInPlace takes a volume whose replay failed as it is, if its birth time proves the directory to be the recorded one.
// A registered directory is refused only by the operator's own flags, so that refusal stands.
func (m *Manager) adoptInPlace(v *volume) bool {
	rec := v.record()
	if rec.Kind != state.Directory || rec.Plugin == registeredPlugin {
		return false
	}
	l, err := m.locate(v, rec, Answer{Path: rec.RealPath})
	if err != nil || !rec.Managed && (rec.Birth == 0 || l.root.birth != rec.Birth) {
		return false
	}
	v.root = l.root.id
	v.replayed.Store(true)
	return true
}

// undisturbed reports whether the storage is where the last replay left it: a plugin's mount can be taken
// off at any time, leaving an empty directory.
func (m *Manager) undisturbed(v *volume) bool {
	rec := v.record()
	if rec.Managed {
		return m.dataProblem(rec) == nil
	}
	r, err := statRoot(rec.RealPath)
	return err == nil && r.id == v.root && !located{realPath: rec.RealPath, root: r}.replaces(rec)
}

// adoptInUse takes a volume that has stayed mounted since the last run as it is, since a plugin's create
// might disturb the workload.
func (m *Manager) adoptInUse(v *volume) bool {
	rec := *v.record()
	if v.replayed.Load() || v.trouble.Load() != nil || len(m.cfg.Attacher.Mounts(rec.ID)) == 0 {
		return false
	}
	if rec.Kind == state.Device && m.mountProblem(&rec) != nil {
		return false // The recorded name may be another device's by now.
	}
	l, err := m.locate(v, &rec, Answer{Path: rec.Path})
	if err != nil || l.replaces(&rec) || rec.Kind == state.Directory && !m.someTargetShows(rec.ID, l.root) {
		return false
	}
	v.root = l.root.id
	v.replayed.Store(true)
	return true
}

// someTargetShows reports whether a workload is using just this directory. It is not if the volume is only staged,
// which mounts nothing, or if the plugin's mount has come off and left the bare directory at the volume's path.
func (m *Manager) someTargetShows(id string, want root) bool {
	return slices.ContainsFunc(m.cfg.Attacher.Mounts(id), func(target string) bool {
		seen, err := statRoot(target)
		return err == nil && seen.id == want.id
	})
}

// replay runs the plugin's create for an existing volume. With accept, another directory will do.
func (m *Manager) replay(ctx context.Context, v *volume, accept bool) *Problem {
	old := v.record()
	plugin, problem := m.means(old)
	if problem == nil && old.Managed {
		problem = m.dataProblem(old)
	}
	if problem != nil {
		return problem
	}
	failed := func(err error) *Problem {
		return &Problem{ReplayFailed, fmt.Sprintf("it could not be restored, which the next use will try again: %v", err), true}
	}
	unlock, err := m.excludeFreezeFor(ctx, old)
	if err != nil {
		return failed(err)
	}
	defer unlock()
	// A plugin that has grown the volume may refuse the old size.
	answer, err := runCreate(ctx, "replay.plugin", plugin, m.request(old, cmp.Or(old.Growing, old.Asked), false))
	if err != nil && old.Growing != (state.Bounds{}) {
		answer, err = runCreate(ctx, "replay.plugin", plugin, m.request(old, old.Asked, false))
	}
	v.answered = answer.Path
	if errors.Is(err, fs.ErrNotExist) && old.Plugin == registeredPlugin {
		return cmp.Or(m.dataProblem(old), failed(err))
	}
	if err != nil {
		return failed(err)
	}
	rec := *old
	if problem, err := m.relocate(v, &rec, answer, accept); err != nil {
		return failed(err)
	} else if problem != nil {
		return problem
	}
	if rec.Path != old.Path || rec.RealPath != old.RealPath || rec.Birth != old.Birth || rec.InMemory != old.InMemory {
		if err := m.ballast.spend(func() error { return m.save("replay.record", v, rec) }); err != nil {
			return failed(err)
		}
	}
	v.replayed.Store(true)
	return nil
}

// relocate applies a later answer of the plugin to rec, unless it would put other data in the volume's place.
func (m *Manager) relocate(v *volume, rec *state.Volume, answer Answer, accept bool) (*Problem, error) {
	l, err := m.locate(v, rec, answer)
	if err != nil {
		return nil, err
	}
	if l.replaces(rec) && !accept {
		m.mu.Lock()
		m.paths.hold(v, rec.RealPath) // The data may well still be there.
		m.mu.Unlock()
		return &Problem{DataReplaced, fmt.Sprintf("%q is not the directory that held its data, so a disk may be missing: bring the data back, or run \"hostpath-csi volume accept\" to go on with what is there", l.path), true}, nil
	}
	l.apply(v, rec)
	return nil, nil
}

// Accept makes whatever the plugin now answers with the volume's data, and confirms a record that a recovery
// had no evidence for.
func (m *Manager) Accept(ctx context.Context, id string) error { return m.accept(ctx, id, false) }

// AcceptAsBlock is Accept for an image that a recovery took for a filesystem, though it is raw block in which
// a workload had made one.
func (m *Manager) AcceptAsBlock(ctx context.Context, id string) error { return m.accept(ctx, id, true) }

func (m *Manager) accept(ctx context.Context, id string, asBlock bool) error {
	v, err := m.findVolume(id)
	if err != nil {
		return err
	}
	return m.change(ctx, v, func(ctx context.Context) error {
		rec := *v.record()
		if asBlock && !rec.Block {
			if !rec.Unconfirmed || rec.Kind != state.Image {
				return ErrPrecondition.Errorf("only an image with the problem Unconfirmed can be accepted as raw block")
			}
			rec.Block, rec.Filesystem = true, ""
		}
		if rec.Unconfirmed {
			rec.Unconfirmed = false
			if err := m.save("accept.record", v, rec); err != nil {
				return err
			}
		}
		if err := m.ready(ctx, v); err == nil || v.trouble.Load() == nil || v.trouble.Load().Reason != DataReplaced {
			return err
		}
		problem := m.replay(ctx, v, true)
		v.trouble.Store(problem)
		return problem.err()
	})
}
