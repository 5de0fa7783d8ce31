package state

import (
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// Snapshot is the record of a volume's content at one instant: a user's snapshot, a scheduled one, a temporary one or
// a moment. The last two have no name. A temporary one is never Ready, and lasts only for as long as its reader.
type Snapshot struct {
	Meta
	ID       string `json:"id"`
	Name     string `json:"name"`
	Phase    Phase  `json:"phase"`
	Created  int64  `json:"created"`
	VolumeID string `json:"volume_id"`
	// VolumeBornOn ends the volume's whole ID, if that is another key than the snapshot's own.
	VolumeBornOn string `json:"volume_born_on,omitempty"`
	Plugin       string `json:"plugin"`
	Disk         string `json:"disk"`

	// Holds say who keeps the snapshot. It is deleted when the last is released. The slice is replaced, never changed.
	Holds []Hold `json:"holds,omitempty"`
	// Moment is its place in the history that its volume's homes share. It is zero unless it was taken for a sync.
	Moment ownership.Moment `json:"moment,omitzero"`
	// Serial orders the scheduled snapshots of one volume, whatever the clock has done.
	Serial uint64 `json:"serial,omitempty"`
	Group  Group  `json:"group,omitzero"`
	// Owner is that of its volume.
	Owner string `json:"owner,omitempty"`
	// Deleted is when a snapshot was deleted whose data is kept for an undelete, and KeepUntil is when that ends,
	// both in Unix nanoseconds. Such a snapshot holds no name.
	Deleted   int64 `json:"deleted,omitempty"`
	KeepUntil int64 `json:"keep_until,omitempty"`

	// Amended counts the changes to the name, the owner and Deleted. Of two homes' records, that with more is the later.
	Amended uint64 `json:"amended,omitempty"`
	// Removal is why a snapshot is Deleting.
	Removal Removal `json:"removal,omitempty"`

	Kind Kind `json:"kind"` // Directory or Image
	// Layered says that it is kept as a layer.
	Layered bool `json:"layered,omitempty"`
	// Spare is where a second copy may lie, while the snapshot goes to another disk.
	Spare Place `json:"spare,omitzero"`
	// Native is how formats 1 and 2 marked a btrfs subvolume. Only their migration reads it.
	Native      bool   `json:"native,omitempty"`
	Filesystem  string `json:"filesystem,omitempty"`
	SectorBytes int    `json:"sector_bytes,omitempty"`
	Fuzzy       bool   `json:"fuzzy,omitempty"`
	// Frozen says that its filesystem was frozen for it, and so can be read without replaying its journal.
	Frozen bool `json:"frozen,omitempty"`

	Bytes           int64 `json:"bytes"`
	LeastBytes      int64 `json:"least_bytes,omitempty"` // a request that is enough to restore it; 0 for Bytes
	Reserved        int64 `json:"reserved,omitempty"`
	FilesystemBytes int64 `json:"filesystem_bytes,omitempty"`
	ChargedBytes    int64 `json:"charged_bytes,omitempty"` // how much of its size a quota volume had used
}

// HeldName returns the name that no other snapshot can have because of this one, if any.
func (s *Snapshot) HeldName() string {
	if s.Deleted != 0 {
		return ""
	}
	return s.Name
}

// IsMoment reports whether the snapshot was taken for a sync.
func (s *Snapshot) IsMoment() bool { return s.Moment != ownership.Moment{} }

// HasHold reports whether the snapshot has a hold.
func (s *Snapshot) HasHold(h Hold) bool { return slices.Contains(s.Holds, h) }

// Place is where a copy of a snapshot lies on its node.
type Place struct {
	Disk    string `json:"disk"`
	Layered bool   `json:"layered,omitempty"`
}

// Removal is why a node removes its copy of a snapshot.
type Removal string

// The removals.
const (
	Deleted Removal = ""        // The other homes remove their copies too.
	Expired Removal = "expired" // Its time is up, which each home works out for itself.
	Moved   Removal = "moved"   // The node is no home of its volume any more, and each home has a copy.
)

// Hold is one reason to keep a snapshot. A reader's hold is not stored, since it ends with the driver.
type Hold struct {
	Holder Holder `json:"holder"`
	Node   string `json:"node,omitempty"` // of a HomeHold
}

// Holder is the kind of a hold.
type Holder string

// The holds that name no node.
var (
	UserHold     = Hold{Holder: "user"}
	ScheduleHold = Hold{Holder: "schedule"}
)

// HomeHold keeps a moment that another home may have too, so that a delta to that node can build on it.
func HomeHold(node string) Hold { return Hold{Holder: "home", Node: node} }

// FirstHolds returns the holds that a snapshot gets from its maker.
func (m Maker) FirstHolds() []Hold {
	switch m {
	case Driver:
		return nil
	case Schedule:
		return []Hold{ScheduleHold}
	}
	return []Hold{UserHold}
}

// Group is what the snapshots that show one moment across volumes have in common. It has no record of its own: its
// members become Ready in one commit, and begin to leave in one.
type Group struct {
	ID   string `json:"id"` // the UUID alone
	Name string `json:"name"`
	Size int    `json:"size"` // how many members it was made with
}

// WholeID returns the ID by which callers know the snapshot.
func (s *Snapshot) WholeID() string { return ident.Join(s.ID, s.BornOn) }
