package engine

import (
	"cmp"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Health are the operations that tell how volumes, disks, plugins and the state are. They take no lock of a record,
// and give up on storage that hangs.
type Health struct {
	*parts
	walkers map[string]chan struct{} // by disk, so that the walks on one that hangs keep no others waiting
	// ofMounts, if set, tells of mounts that a volume should have and lacks.
	ofMounts atomic.Pointer[func(id string) []volume.Problem]
}

// WatchMounts adds the problems that missing returns for a volume's ID to its health.
func (h *Health) WatchMounts(missing func(id string) []volume.Problem) { h.ofMounts.Store(&missing) }

func newHealth(p *parts) *Health {
	h := &Health{parts: p, walkers: map[string]chan struct{}{}}
	for _, d := range p.disks.All() {
		h.walkers[d.Name] = make(chan struct{}, mostWalkers)
	}
	return h
}

// OfVolume returns what is wrong with a volume, which is nothing if it is well.
func (h *Health) OfVolume(id string) ([]volume.Problem, error) {
	v, err := h.volumes.Find(id)
	if err != nil {
		return nil, err
	}
	ofDisk := h.diskProblem(v.Record())
	if ofDisk != nil && ofDisk.Reason == volume.DiskHung {
		return []volume.Problem{*ofDisk}, nil
	}
	found, err := watchdog.Ask(&v.looks, watchdog.ShortWait, func() []*volume.Problem {
		if grave := h.graveProblem(v, ofDisk); grave != nil {
			return []*volume.Problem{grave}
		}
		return h.otherProblems(v, ofDisk)
	})
	if err != nil {
		found = []*volume.Problem{h.hung(v)}
	}
	var problems []volume.Problem
	for _, p := range found {
		if p != nil {
			problems = append(problems, *p)
		}
	}
	if missing := h.ofMounts.Load(); missing != nil && err == nil {
		problems = append(problems, (*missing)(id)...)
	}
	return problems, nil
}

func (h *Health) diskProblem(rec *state.Volume) *volume.Problem {
	if rec.Disk == "" {
		return nil // It is static.
	}
	return h.disks.Problem(rec.Disk)
}

func (h *Health) hung(v *liveVolume) *volume.Problem {
	return volume.NewProblem(volume.FilesystemFailed, "%v", errHung(h.backings.Path(v.Record())))
}

// graveProblem returns the problem beside which no other matters, or can be told, if the volume has one.
func (h *Health) graveProblem(v *liveVolume, ofDisk *volume.Problem) *volume.Problem {
	rec := v.Record()
	if !rec.Managed {
		if failure, _ := v.backing.Failure(rec); failure != nil {
			return failure
		}
	}
	// A plugin that keeps its storage elsewhere needs the disk only to be there.
	if ofDisk != nil && ofDisk.Unusable && (rec.Managed || ofDisk.Reason == volume.DiskAbsent) {
		return ofDisk
	}
	if rec.Unconfirmed && rec.Phase == state.Ready {
		return backing.Unconfirmed(rec)
	}
	if !rec.Borrowed {
		if _, err := h.plugins.Find(rec.Plugin); err != nil {
			return &volume.Problem{Reason: volume.PluginMissing, Message: err.Error(), Unusable: !v.replayed.Load()}
		}
	}
	// A plugin's path may rightly be missing until its replay.
	if rec.Phase == state.Ready && !rec.HasOnlyMoments() && (rec.Managed || v.replayed.Load()) {
		return h.backings.Missing(rec)
	}
	return nil
}

// otherProblems returns one for each thing that may be wrong, or nil in its place.
func (h *Health) otherProblems(v *liveVolume, ofDisk *volume.Problem) []*volume.Problem {
	rec, last := v.Record(), v.lastProblem.Load()
	if last != nil {
		// What was lacking at the last try has just been looked at afresh.
		switch last.Reason {
		case volume.DiskAbsent, volume.DiskHung, volume.PluginMissing:
			last = nil
		case volume.DataGone:
			last = h.backings.Missing(rec)
		}
	}
	if !rec.Managed {
		ofDisk = nil
	}
	contact, diverged := h.homeProblems(rec)
	if rec.IsStandby() {
		return []*volume.Problem{ofDisk, contact, diverged}
	}
	failing, givenUp := scheduleProblems(v)
	notBackedUp, notRestored := h.backupProblems(v)
	unmountable, ungrown := recordedProblems(rec)
	return []*volume.Problem{
		cmp.Or(last, unmountable), v.replayProblem.Load(), h.mountProblem(rec), ungrown, h.allocationProblem(rec), h.room.problemOf(rec), ofDisk,
		h.sizeProblem(v), h.quotaProblem(rec), failing, givenUp, notBackedUp, notRestored, contact, diverged,
	}
}

// mountProblem tells whether a mounted image or device has stopped serving.
func (p *parts) mountProblem(rec *state.Volume) *volume.Problem {
	if examiner, ok := p.attacher.(volume.Examiner); ok && rec.Kind != state.Directory {
		return examiner.Examine(p.backings.Storage(rec))
	}
	return nil
}

func (h *Health) allocationProblem(rec *state.Volume) *volume.Problem {
	if holes := h.unallocated(rec); holes > 0 {
		return volume.NewImpairment(volume.Unallocated,
			"%s of its thick image are no longer allocated, so writes can fail when the disk is full: free that much on disk %q, and the driver allocates them again", volume.Human(holes), rec.Disk)
	}
	return nil
}

func (h *Health) sizeProblem(v *liveVolume) *volume.Problem {
	if rec := v.Record(); !rec.Enforced && rec.Kind == state.Directory && rec.Bytes > 0 {
		if used := h.walked(v).Bytes; used > rec.Bytes {
			return volume.NewImpairment(volume.OverSize, "it holds %s, more than its size of %s: expand it, or remove files", volume.Human(used), volume.Human(rec.Bytes))
		}
	}
	return nil
}

// Protection tells how far a volume can be undone. It is zero for one that is gone.
func (h *Health) Protection(id string) (p volume.Protection) {
	v, err := h.volumes.Find(id)
	if err != nil {
		return p
	}
	for _, s := range h.snapshots.Under(records.SnapshotsOf(v.Record().ID)) {
		if rec := s.Record(); rec.Phase == state.Ready && rec.Deleted == 0 && time.Unix(0, rec.Created).After(p.LastSnapshot) {
			p.LastSnapshot = time.Unix(0, rec.Created)
		}
	}
	p.Warmup = volume.WarmupOf(v.Record())
	p.Period, p.Backups = volume.ScheduleOf(v.Record()).Shortest(), h.backupStatus(v)
	if schedule := v.schedule.Load(); schedule != nil {
		p.Failures = cmp.Or(schedule.failure.Load(), new(scheduleFailure)).inARow
	}
	return p
}

// Room tells how many deleted volumes each disk keeps, and how many snapshots it has given up.
func (h *Health) Room() []volume.RoomStatus { return h.room.statuses() }

// OfState returns why changes cannot be recorded, or nil if they can.
func (h *Health) OfState() *volume.Problem { return h.store.Problem() }

// Disks describes each disk.
func (h *Health) Disks() []volume.DiskStatus {
	// They are asked side by side, so that several which hang cost one wait.
	list := make([]volume.DiskStatus, len(h.disks.All()))
	var asking sync.WaitGroup
	for i, d := range h.disks.All() {
		asking.Go(func() {
			list[i] = d.Status()
			if short := h.room.byDisk[d.Name].short.Load(); short != nil {
				list[i].Problems = append(list[i].Problems, *short)
			}
			list[i].Problems = append(list[i].Problems, h.chores.problemsOf(d.Name)...)
		})
	}
	asking.Wait()
	return list
}

// Plugins returns the built-in plugins, and the others that have been healthy or have volumes.
func (h *Health) Plugins() []volume.PluginStatus { return h.plugins.Statuses() }

// Strays lists what lies among the volumes and snapshots without a record. The driver never removes it.
func (h *Health) Strays() (strays []string) {
	for _, d := range h.disks.All() {
		strays = append(strays, h.backings.FindUnrecorded(d, h.hasRecord).Strays...)
	}
	return strays
}

// Leftovers lists the failed creations whose storage may still exist.
func (h *Health) Leftovers() []volume.Leftover { return h.backings.Leftovers(h.store.Leftovers.All()) }
