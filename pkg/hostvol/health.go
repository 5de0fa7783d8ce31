package hostvol

import (
	"errors"
	"fmt"

	"github.com/hostpath-csi/hostpath-csi/internal/filesystem"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// err returns the problem as an error, or nil for no problem.
func (p *Problem) err() error {
	if p == nil {
		return nil
	}
	return ErrPrecondition.Errorf("%s", p.Message)
}

// means returns a record's plugin, or the problem if that or the record's disk is missing.
func (m *Manager) means(rec *state.Volume) (Plugin, *Problem) {
	if _, err := m.usableDisk(rec.Disk); err != nil {
		return nil, &Problem{DiskAbsent, err.Error(), true}
	}
	plugin, err := m.plugins.find(rec.Plugin)
	if err != nil {
		return nil, &Problem{PluginMissing, err.Error(), true}
	}
	return plugin, nil
}

// dataProblem tells whether the storage is gone from its path.
func (m *Manager) dataProblem(rec *state.Volume) *Problem {
	path := m.realPath(rec)
	kind, err := kindAt(path)
	if err == nil && kind == rec.Kind {
		return nil
	}
	if err == nil {
		err = fmt.Errorf("%q is not a %s", path, rec.Kind)
	}
	return &Problem{DataGone, fmt.Sprintf("its data is gone (%v), and the driver will not put an empty volume in its place: bring the data back, or delete the volume", err), true}
}

// storageFailure tells whether the filesystem that holds a volume has failed, and if so whether it can still be read.
func (m *Manager) storageFailure(rec *state.Volume) (problem *Problem, readable bool) {
	var err error
	if d := m.disk(rec.Disk); rec.Managed && d != nil {
		if err = filesystem.Check(d.dir); err != nil {
			problem = &Problem{DiskFailed, d.failed(err).Error(), true}
		}
	} else if rec.Kind == state.Directory {
		if err = filesystem.CheckForeign(rec.RealPath); err != nil {
			problem = &Problem{FilesystemFailed, fmt.Sprintf("the filesystem of %q %v: look for the cause in the kernel's log, stop the workloads, then repair it and mount it again", rec.RealPath, err), true}
		}
	}
	return problem, !errors.Is(err, filesystem.ErrDead)
}

// mountProblem tells whether a mounted image or device has stopped serving.
func (m *Manager) mountProblem(rec *state.Volume) *Problem {
	if examiner, ok := m.cfg.Attacher.(Examiner); ok && rec.Kind != state.Directory {
		return examiner.Examine(m.storage(rec))
	}
	return nil
}

func unconfirmed(rec *state.Volume) *Problem {
	if rec.Managed {
		return &Problem{Unconfirmed, "a recovery found its data without a record, so it may be half copied, or of another kind than it seems: look at its path, then run \"hostpath-csi volume accept\", or delete it", true}
	}
	return &Problem{Unconfirmed, "only a backup of the state knows it, so it may have been deleted since and its storage be another's: look at its path, then run \"hostpath-csi volume accept\" or \"hostpath-csi volume forget\"", true}
}

// Health returns what is wrong with a volume, which is nothing if it is well.
func (m *Manager) Health(id string) ([]Problem, error) {
	v, err := m.findVolume(id)
	if err != nil {
		return nil, err
	}
	rec := v.record()
	var problems []Problem
	add := func(p *Problem) {
		if p != nil {
			problems = append(problems, *p)
		}
	}
	// A managed volume's disk is measured once, for all that can be wrong with it.
	var ofDisk *Problem
	if d := m.disk(rec.Disk); rec.Managed && d != nil {
		ofDisk = diskProblem(m.measure(d))
	} else if failure, _ := m.storageFailure(rec); failure != nil {
		return []Problem{*failure}, nil
	}
	if ofDisk != nil && ofDisk.Unusable {
		return []Problem{*ofDisk}, nil
	}
	if rec.Unconfirmed && rec.Phase == state.Ready {
		return []Problem{*unconfirmed(rec)}, nil
	}
	if rec.Plugin == staticPlugin {
		add(m.dataProblem(rec))
		return problems, nil
	}
	_, lacking := m.means(rec)
	if lacking != nil {
		lacking.Unusable = lacking.Reason == DiskAbsent || !v.replayed.Load()
		add(lacking)
		return problems, nil
	}
	// A plugin's path may rightly be missing until its replay.
	if gone := m.dataProblem(rec); gone != nil && rec.Phase == state.Ready && (rec.Managed || v.replayed.Load()) {
		add(gone)
		return problems, nil
	}
	// What was lacking at the last try has been looked at afresh above.
	if p := v.trouble.Load(); p != nil && p.Reason != DiskAbsent && p.Reason != PluginMissing && (p.Reason != DataGone || m.dataProblem(rec) != nil) {
		add(p)
	}
	add(v.unreplayed.Load())
	add(m.mountProblem(rec))
	add(v.ungrown.Load())
	add(m.allocationProblem(rec))
	add(ofDisk)
	if !rec.Enforced && rec.Kind == state.Directory {
		if used, _ := m.walked(v); used > rec.Bytes {
			add(&Problem{OverSize, fmt.Sprintf("it holds %s, more than its size of %s: expand it, or remove files", human(used), human(rec.Bytes)), false})
		}
	}
	return problems, nil
}
