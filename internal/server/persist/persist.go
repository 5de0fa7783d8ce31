// Package persist brings back the mounts of "volume mount --persist" at each start, as an orchestrator does with its own.
package persist

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/home"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/support/keylock"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// retryPause is the time between two tries of a mount that has failed.
const retryPause = 5 * time.Second

// Service keeps a node's persistent mounts.
type Service struct {
	engine *engine.Engine
	homes  *home.Health
	// confirm asks a volume's standbys whether one of them has been promoted.
	confirm func(ctx context.Context, id string)
	list    *list
	// lifetime ends when the driver stops.
	lifetime context.Context

	targetLocks keylock.Set
	mu          sync.Mutex
	failures    map[Mount]error // of each that this run has tried and not yet made
	unprotected map[Mount]error // of each whose bare mount point takes writes
}

// Open reads the list of mounts. It makes none of them.
func Open(lifetime context.Context, e *engine.Engine, homes *home.Health, dataDir string, confirm func(ctx context.Context, id string)) (*Service, error) {
	l, err := readList(dataDir)
	if err != nil {
		return nil, err
	}
	s := &Service{engine: e, homes: homes, confirm: confirm, list: l, lifetime: lifetime, failures: map[Mount]error{}, unprotected: map[Mount]error{}}
	e.Health().WatchMounts(s.problems)
	return s, nil
}

// Add makes a mount that exists persistent.
func (s *Service) Add(ctx context.Context, m Mount) error {
	m.Target = fspath.Resolve(m.Target)
	unlock, err := s.targetLocks.Lock(ctx, m.Target)
	if err != nil {
		return err
	}
	defer unlock()
	if err := s.engine.Mounts().Check(m.Volume, m.Target); err != nil {
		return err
	}
	s.protect(m)
	return s.list.replace(m.Target, m)
}

// protect keeps writes from a mount's bare mount point. A failure becomes a problem of the volume.
func (s *Service) protect(m Mount) {
	err := protect(m.Target)
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.unprotected, m)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		s.unprotected[m] = err
	}
}

// Unmount takes a volume off a target, which stays in place. If that succeeds, the mount no longer persists.
// Its bare directory goes on refusing writes, since a workload may still be set up to use it.
func (s *Service) Unmount(ctx context.Context, id, target string) error {
	// The list's own spelling comes first, since a link may since have been put in its place.
	if !slices.Contains(s.Targets(id), target) && filepath.IsAbs(target) {
		target = fspath.Resolve(target)
	}
	unlock, err := s.targetLocks.Lock(ctx, target)
	if err != nil {
		return err
	}
	defer unlock()
	isPersistent := slices.Contains(s.Targets(id), target)
	if v, err := s.engine.Volumes().Get(id); isPersistent && err == nil && v.Block {
		_ = unprotect(target) // The unmount removes a device file, and logs a failure to do so.
	}
	// Something else may be in the place of a mount that is missing.
	if !isPersistent || s.isMounted(Mount{Volume: id, Target: target}) {
		err = s.engine.Mounts().Unmount(ctx, id, volume.Target{Path: target, Keep: true})
	}
	if !isPersistent {
		return err
	}
	if err != nil {
		_ = protect(target) // The mount stays, and so does any problem with its mount point.
		return err
	}
	return s.list.replace(target)
}

// WhileUnmounted takes a volume's persistent mounts off, runs fn, and makes them again whatever fn returns. They stay
// in the list throughout, so after a crash the next start makes them. If the volume also has other mounts, they all
// stay, and fn finds it in use.
func (s *Service) WhileUnmounted(ctx context.Context, id string, fn func() error) error {
	var mounts []Mount
	for _, m := range s.list.all() {
		if m.Volume == id && s.isMounted(m) {
			mounts = append(mounts, m)
		}
	}
	if targets, _ := s.engine.Mounts().Targets(id); len(targets) != len(mounts) {
		return fn()
	}
	// The caller may have given up by now. A mount that fails is the problem MountMissing, and is tried again.
	defer func() {
		for _, m := range mounts {
			s.keepTrying(m)
		}
	}()
	for _, m := range slices.Backward(mounts) {
		unlock, err := s.targetLocks.Lock(ctx, m.Target)
		if err != nil {
			return err
		}
		defer unlock()
		if err := s.engine.Mounts().Unmount(ctx, id, volume.Target{Path: m.Target, Keep: true}); err != nil {
			return err
		}
	}
	return fn()
}

// Targets returns those at which a volume is mounted at each start.
func (s *Service) Targets(id string) (targets []string) {
	for _, m := range s.list.all() {
		if m.Volume == id {
			targets = append(targets, m.Target)
		}
	}
	return targets
}

// Restore makes the mounts, and returns once each has been tried.
func (s *Service) Restore() {
	mounts := s.list.all()
	firstTries := make([]chan struct{}, len(mounts))
	var all sync.WaitGroup
	for i, m := range mounts {
		firstTries[i] = make(chan struct{})
		all.Go(func() {
			defer close(firstTries[i])
			for j, outer := range mounts[:i] {
				if fspath.Within(m.Target, outer.Target) {
					<-firstTries[j]
				}
			}
			s.keepTrying(m)
		})
	}
	all.Wait()
}

// keepTrying tries a mount once, and goes on in the background if that fails.
func (s *Service) keepTrying(m Mount) {
	if !s.try(s.lifetime, m) {
		go s.retry(s.lifetime, m)
	}
}

// retry repeats a mount that has failed, until it needs no further try or ctx ends.
func (s *Service) retry(ctx context.Context, m Mount) {
	for isDone := false; !isDone; isDone = s.try(ctx, m) {
		select {
		case <-ctx.Done():
			return
		case <-time.After(retryPause):
		}
	}
}

// try reports whether a mount needs no further try.
func (s *Service) try(ctx context.Context, m Mount) bool {
	unlock, err := s.targetLocks.Lock(ctx, m.Target)
	if err != nil {
		return true
	}
	defer unlock()
	if slices.Contains(s.list.all(), m) {
		err = s.mount(ctx, m)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil || ctx.Err() != nil {
		delete(s.failures, m)
		return true
	}
	if last := s.failures[m]; last == nil || last.Error() != err.Error() {
		s.engine.Log().Error("a persistent mount has failed, and will be tried again", "id", m.Volume, "target", m.Target, "error", err)
	}
	s.failures[m] = err
	return false
}

func (s *Service) mount(ctx context.Context, m Mount) error {
	if s.isMounted(m) {
		s.protect(m) // An earlier release may have made the mount.
		return nil
	}
	// Targets looks for nothing but the record.
	if _, err := s.engine.Mounts().Targets(m.Volume); err != nil {
		s.engine.Log().Warn("a persistent mount ends, since its volume is no longer on this node", "id", m.Volume, "target", m.Target, "error", err)
		return s.list.replace(m.Target)
	}
	if err := s.checkPlace(m); err != nil {
		return err
	}
	defer s.protect(m) // The mount may fail, or be the one to make the mount point.
	v, err := s.engine.Volumes().Get(m.Volume)
	if err == nil && !v.Block {
		err = os.MkdirAll(m.Target, 0o750) // If it stayed absent, a workload could make it and write there.
	}
	if err != nil {
		return err
	}
	// A handover or a promotion is a person's or an orchestrator's decision, and never that of a start.
	s.confirm(ctx, m.Volume)
	if homes := s.homes.Homes(m.Volume); homes.Role != "" && homes.Role != string(ownership.Primary) {
		return errors.New("another node has become its primary, from which \"hostpath-csi volume mount\" takes it back")
	}
	err = s.engine.Mounts().Mount(ctx, m.Volume, volume.Access{Block: v.Block, Filesystem: v.Filesystem}, volume.Target{Path: m.Target, ReadOnly: m.ReadOnly})
	if err == nil {
		s.engine.Log().Info("made a persistent mount", "name", v.Name, "id", m.Volume, "target", m.Target)
	}
	return err
}

// checkPlace refuses a target that is no longer what it was when the user chose it.
func (s *Service) checkPlace(m Mount) error {
	for _, outer := range s.list.all() {
		if outer != m && fspath.Within(m.Target, outer.Target) && !s.isMounted(outer) {
			return volume.ErrPrecondition.Errorf("it lies inside the mount at %q, which is missing too", outer.Target)
		}
	}
	// A volume that holds another's target may have put a link in its place.
	if now := fspath.Resolve(m.Target); now != m.Target {
		return volume.ErrPrecondition.Errorf("that path now leads to %q", now)
	}
	vacant, err := fspath.IsVacant(m.Target)
	if err == nil && !vacant {
		err = errors.New("something has been written there, which a mount would hide until you move it away")
	}
	return err
}

func (s *Service) isMounted(m Mount) bool {
	targets, _ := s.engine.Mounts().Targets(m.Volume) // A volume that is gone has none.
	return slices.Contains(targets, m.Target)
}

func (s *Service) problems(id string) (problems []volume.Problem) {
	for _, m := range s.list.all() {
		if m.Volume != id {
			continue
		}
		s.mu.Lock()
		failure, unprotected := s.failures[m], s.unprotected[m]
		s.mu.Unlock()
		if unprotected != nil {
			problems = append(problems, *volume.NewImpairment(volume.MountPointWritable,
				"the bare mount point %q could not be made to refuse writes (%v), so a workload that starts without the volume would write there: mount it elsewhere, or remove the cause and repeat \"hostpath-csi volume mount --persist\"", m.Target, unprotected))
		}
		if s.isMounted(m) {
			continue
		}
		cause, fix := "", "run \"hostpath-csi volume mount\""
		if failure != nil {
			cause, fix = " ("+failure.Error()+")", "remove the cause"
		}
		problems = append(problems, *volume.NewImpairment(volume.MountMissing,
			"its persistent mount at %q is missing%s: %s, or end the mount with \"hostpath-csi volume unmount\"", m.Target, cause, fix))
	}
	return problems
}
