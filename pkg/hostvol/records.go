package hostvol

import (
	"github.com/hostpath-csi/hostpath-csi/internal/fault"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// write makes one change to the state, between the fault points of its step.
func write(step string, commit func() error) error {
	if err := fault.Error(step + ".before"); err != nil {
		return err
	}
	if err := commit(); err != nil {
		return asNoRoom(err)
	}
	return fault.Error(step + ".after")
}

// save makes rec the volume's record, on disk first.
func (m *Manager) save(step string, v *volume, rec state.Volume) error {
	if err := write(step, func() error { return m.store.PutVolume(&rec) }); err != nil {
		if leavesDoubt(err, v.record().Phase, rec.Phase) {
			v.inDoubt.Store(true)
		}
		return err
	}
	v.inDoubt.Store(false)
	m.adopt(v, &rec)
	if rec.Phase == state.Ready {
		m.label(rec.Disk, labelLine(rec.ID, volumeLabel, &rec))
	}
	return nil
}

// leavesDoubt reports whether a failed write may have changed what the next start takes for ready. A
// commit can fail after it has reached the disk, but one that finds no room doesn't get that far.
func leavesDoubt(err error, from, to state.Phase) bool {
	return !isFull(err) && (from == state.Ready) != (to == state.Ready)
}

// affirm writes a record again if it is in doubt. It comes before the volume's use, lest the next start
// delete it, and before its removal, lest the next start offer it without its data.
func (m *Manager) affirm(v *volume) error {
	if !v.inDoubt.Load() {
		return nil
	}
	return m.ballast.spend(func() error { return m.save("affirm", v, *v.record()) })
}

// adopt makes rec the volume's record in memory.
func (m *Manager) adopt(v *volume, rec *state.Volume) {
	m.mu.Lock()
	defer m.mu.Unlock()
	v.rec.Store(rec)
	m.account(rec.Disk, &v.reserved, reservation(rec))
}

// forget removes a volume's record, and with it the hold on its name, its path and its room.
func (m *Manager) forget(step string, v *volume) error {
	rec := v.record()
	if err := m.ballast.spend(func() error {
		return write(step, func() error { return m.store.DeleteVolume(rec.ID) })
	}); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	v.gone.Store(true)
	m.volumes.remove(rec.ID, rec.Name)
	m.paths.hold(v, "")
	m.account(rec.Disk, &v.reserved, 0)
	return nil
}
