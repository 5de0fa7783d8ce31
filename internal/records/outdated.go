package records

import (
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// risk is the part of a record that puts its volume at risk; see IsAtRisk.
type risk struct {
	id      string
	deleted int64
	intent  state.Intent
}

func riskOf(v *state.Volume) risk { return risk{v.ID, v.Deleted, v.Intent} }

// MayBeOutdated reports whether a record puts its volume at risk as it did at the start, when its disk's log could not
// be read. It must not be acted on unasked before the next start.
func (s *Store) MayBeOutdated(v *state.Volume) bool {
	return s.unchecked[riskOf(v)] || v.Replica != nil && s.IsUnverified(v.ID)
}

// SnapshotMayBeOutdated is MayBeOutdated for a snapshot that is deleted and kept.
func (s *Store) SnapshotMayBeOutdated(rec *state.Snapshot) bool {
	return s.unchecked[risk{id: rec.ID, deleted: rec.Deleted}]
}
