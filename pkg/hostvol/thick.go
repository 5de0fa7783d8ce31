package hostvol

import (
	"context"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// A thick image gets holes if the data directory is copied sparsely, and from fstrim before Linux 5.19.

// unallocated returns how much of a thick image has no blocks on its disk.
func (m *Manager) unallocated(rec *state.Volume) int64 {
	if !rec.Managed || rec.Kind != state.Image || rec.Thin || rec.Phase != state.Ready || rec.Unconfirmed {
		return 0
	}
	return holesIn(m.realPath(rec))
}

func holesIn(path string) int64 {
	var st unix.Stat_t
	if unix.Stat(path, &st) != nil {
		return 0
	}
	return max(st.Size-st.Blocks*512, 0)
}

func (m *Manager) allocationProblem(rec *state.Volume) *Problem {
	if holes := m.unallocated(rec); holes > 0 {
		return &Problem{Unallocated, fmt.Sprintf("%s of its thick image are no longer allocated, so writes can fail when the disk is full: free that much on disk %q, and the driver allocates them again",
			human(holes), rec.Disk), false}
	}
	return nil
}

// reallocate fills the holes of a thick image if its disk has the room. That changes no data, so the volume may be
// in use; but a copy would take it for a write. The volume's lock is held.
func (m *Manager) reallocate(ctx context.Context, v *volume) {
	rec := v.record()
	holes := m.unallocated(rec)
	if holes == 0 || m.checkUnpinned(v) != nil {
		return
	}
	plugin, err := m.pluginOf(rec)
	refiller, refills := plugin.(Refiller)
	if err != nil || !refills {
		return
	}
	d := m.disk(rec.Disk)
	d.allocating.Lock()
	defer d.allocating.Unlock()
	if s, err := m.measure(d); err != nil || holes > m.unreserved(s) {
		return
	}
	if err := refiller.Refill(ctx, m.request(rec, rec.Asked, false)); err != nil {
		m.log.Warn("a thick image has holes, which could not be allocated", "name", rec.Name, "id", rec.ID, "error", err)
		return
	}
	m.log.Info("allocated the holes of a thick image", "name", rec.Name, "id", rec.ID, "bytes", holes)
}

func (m *Manager) reallocateAll() {
	for _, v := range m.volumeList() {
		if m.unallocated(v.record()) > 0 {
			_ = m.change(m.ctx, v, func(ctx context.Context) error {
				m.reallocate(ctx, v)
				return nil
			})
		}
	}
}
