package state

import "github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"

// Replica is what the record of a volume holds beyond its own storage, once the volume has or has had other homes.
// It is replaced, never changed in place.
type Replica struct {
	ownership.Home
	// OneStream says that the volume moves by one copy of the whole, while it is idle, since a home has no instant
	// snapshots. A standby's copy is then its ordinary storage. Otherwise it is a moment, and it has no other storage.
	OneStream bool `json:"whole,omitempty"`
	// AsOf is when the last moment of the history was taken, by the primary's clock, in Unix nanoseconds.
	AsOf int64 `json:"as_of,omitempty"`
	// Synced is, on the primary, the AsOf of each standby when that was last recorded.
	Synced map[string]int64 `json:"synced,omitempty"`
	// Disks has, on the primary, the disk that was asked for when a standby was added, if any.
	Disks map[string]string `json:"disks,omitempty"`
	// Length is how long the image of the last moment is at least, or 0 if that is not known.
	Length int64 `json:"length,omitempty"`
	// Verified is when this node, as the primary, last compared all copies, in Unix nanoseconds. Differed says that one
	// differed then, though each write was known to have been sent.
	Verified int64 `json:"verified,omitempty"`
	Differed bool  `json:"differed,omitempty"`
}

// SetHome gives the record another state of its home.
func (v *Volume) SetHome(home ownership.Home) {
	var r Replica
	if v.Replica != nil {
		r = *v.Replica
	}
	r.Home, v.Replica = home, &r
}

// Amend marks a change to the volume's size, name or settings as one that its other homes are to take.
func (v *Volume) Amend() {
	if v.Replica != nil {
		home := v.Replica.Home
		home.View.Version++
		v.SetHome(home)
	}
}

// IsHome reports whether there is a record, and its node is among the homes of a volume that has had several.
func (v *Volume) IsHome() bool {
	return v != nil && v.Replica != nil && v.Replica.Role != ownership.Former
}

// IsStandby reports whether the record is that of a copy, of which another node is the primary.
func (v *Volume) IsStandby() bool {
	return v.IsHome() && v.Replica.Role != ownership.Primary
}

// HasOnlyMoments reports whether the record is of a standby that needs no storage but its moments.
func (v *Volume) HasOnlyMoments() bool { return v.IsStandby() && !v.Replica.OneStream }
