// Package state keeps a node's volume and snapshot records in one bbolt file.
package state

import (
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"errors"
	"hash/crc32"

	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// Phase is where a record stands in its life. All but Ready are intents, recorded before the work.
type Phase string

// The phases.
const (
	Creating  Phase = "creating"
	Ready     Phase = "ready"
	Deleting  Phase = "deleting"
	Abandoned Phase = "abandoned" // a failed creation that is being rolled back
)

// Kind is the form of a volume's storage.
type Kind string

// The kinds of storage.
const (
	Directory Kind = "directory"
	Image     Kind = "image"
	Device    Kind = "device"
)

// Bounds are the capacities given to a plugin, and the caller's own limit, if any.
type Bounds struct {
	Min   int64 `json:"min,omitempty"`
	Max   int64 `json:"max,omitempty"`
	Limit int64 `json:"limit,omitempty"`
}

// Maker is who made a volume or a snapshot.
type Maker string

// The makers.
const (
	User     Maker = ""
	Schedule Maker = "schedule"
	Driver   Maker = "driver" // a temporary snapshot, or a moment
	// Reversion is the maker of the snapshot that holds what a revert has replaced. Only a user deletes it.
	Reversion Maker = "revert"
	// Divergence is the maker of the snapshot that holds what a promotion has left behind. Only a user deletes it.
	Divergence Maker = "divergence"
	Pod        Maker = "pod" // an inline volume, which lasts for as long as it is published
)

// Meta is what the records of volumes and snapshots have in common since format 2.
type Meta struct {
	// Format is that of this record, which is also kept outside the state file. It is 0 for format 1.
	Format int `json:"format,omitempty"`
	// BornOn is the key of the node that made the record. The whole ID is the record's ID, "@" and this key,
	// on whichever node the record is now.
	BornOn string `json:"born_on,omitempty"`
	// Revision grows with each write of the record, so that of two copies the later is known.
	Revision uint64 `json:"revision,omitempty"`
	Maker    Maker  `json:"maker,omitempty"`
}

// IntentKind names a change to a ready volume.
type IntentKind string

// The intents.
const (
	Expand IntentKind = "expand" // make a volume larger
	Revert IntentKind = "revert" // put a snapshot's content back
	Move   IntentKind = "move"   // go to another disk of the node
	// Convert is the intent to exchange a directory with the finished image beside it.
	Convert IntentKind = "convert"
	// Restore is the intent of a record that is Creating: to bring a lost volume back from a backup, under its old ID.
	Restore IntentKind = "restore"
)

// Intent is a change to a ready volume that is under way. It is recorded before the work, for the next start to finish.
type Intent struct {
	Kind IntentKind `json:"kind"`
	Size Bounds     `json:"size,omitzero"` // of Expand and Convert
	// Filesystem and SectorBytes are those of the image of a Convert.
	Filesystem  string `json:"filesystem,omitempty"`
	SectorBytes int    `json:"sector_bytes,omitempty"`
	// Snapshot and Replaced are the UUIDs of the snapshots with the new content of a Revert, and with the old.
	Snapshot string `json:"snapshot,omitempty"`
	// For a Move or a Convert, Replaced is the UUID under which the old copy is to be kept as a deleted volume, if at all.
	Replaced string `json:"replaced,omitempty"`
	// InPlace says that a Revert writes over a built-in volume, since its disk has no room for the new content beside the old.
	InPlace bool `json:"in_place,omitempty"`
	// Disk is the one on which a Move has a copy that is not the volume: at first the new disk, and then the old.
	Disk string `json:"disk,omitempty"`
}

// Volume is the record of a volume.
type Volume struct {
	Meta
	ID         string            `json:"id"` // the UUID alone
	Name       string            `json:"name"`
	Phase      Phase             `json:"phase"`
	Created    int64             `json:"created"` // Unix nanoseconds
	Namespace  string            `json:"namespace"`
	Plugin     string            `json:"plugin"`
	Parameters map[string]string `json:"parameters,omitempty"`
	Disk       string            `json:"disk"`
	Claim      string            `json:"claim,omitempty"` // NAMESPACE/NAME of its Kubernetes claim or its Nomad volume
	// Owner is the Nomad namespace that may use the volume. It is empty while none has been recorded.
	Owner string `json:"owner,omitempty"`

	// Arrived is when this node began to make its copy of a volume that was created before, in Unix nanoseconds.
	Arrived int64 `json:"arrived,omitempty"`

	// Restored is when the volume last came back from a backup under its old ID, in Unix milliseconds, or 0. It tells
	// this incarnation's backups from those of the others, which may be running elsewhere.
	Restored int64 `json:"restored,omitempty"`
	// RestoredFrom is the serial number of that backup.
	RestoredFrom int64 `json:"restored_from,omitempty"`
	// FirstUsed is when a volume that was Unused was first mounted, in Unix nanoseconds.
	FirstUsed int64 `json:"first_used,omitempty"`

	// Mutable holds the parameters that have been changed since the creation. Parameters stays as it was asked for.
	Mutable map[string]string `json:"mutable,omitempty"`
	// Replica is nil unless the volume has, or has had, another home.
	Replica *Replica `json:"replica,omitempty"`
	Intent  Intent   `json:"intent,omitzero"`
	// Growing is how format 1 recorded an Expand intent. Only its migration reads it.
	Growing *Bounds `json:"growing,omitempty"`

	// Deleted is when a volume was deleted whose storage is kept for an undelete, and KeepUntil is for how long that
	// was promised, both in Unix nanoseconds. Such a volume holds no name.
	Deleted   int64 `json:"deleted,omitempty"`
	KeepUntil int64 `json:"keep_until,omitempty"`
	// LeftBy is set in a deleted volume that is only the old storage of another, which a move or a conversion has replaced.
	LeftBy IntentKind `json:"left_by,omitempty"`
	// MadeAs is the name by which its plugin knows it, if an undelete or a rename has given it another.
	MadeAs string `json:"made_as,omitempty"`
	// ConvertedFrom is the plugin that it was made with, if it has become an image since. Its orchestrator still asks for that.
	ConvertedFrom string `json:"converted_from,omitempty"`

	FromSnapshot string `json:"from_snapshot,omitempty"`
	FromVolume   string `json:"from_volume,omitempty"`

	Kind        Kind   `json:"kind,omitempty"`
	Filesystem  string `json:"filesystem,omitempty"`
	SectorBytes int    `json:"sector_bytes,omitempty"` // of an image's loop device; 0 for 512

	Path     string `json:"path,omitempty"`      // as the plugin answered
	RealPath string `json:"real_path,omitempty"` // with links resolved
	Birth    int64  `json:"birth,omitempty"`     // of the root directory; 0 if it has none
	// Failure is why the creation failed, in the record of a leftover.
	Failure string `json:"failure,omitempty"`
	// GrowthFailure and MountFailure are why the last growth and the last mount of its filesystem have failed. A start
	// tries neither, so they are recorded to stay problems.
	GrowthFailure string `json:"growth_failure,omitempty"`
	MountFailure  string `json:"mount_failure,omitempty"`

	Bytes           int64  `json:"bytes"`
	Requested       int64  `json:"requested,omitempty"` // the size that was last asked for, before any rounding; 0 if unknown
	Asked           Bounds `json:"asked"`
	Answered        int64  `json:"answered,omitempty"`         // the plugin's own last figure
	FilesystemBytes int64  `json:"filesystem_bytes,omitempty"` // the Bytes that the filesystem last grew to
	// ExcessBytes is added to a quota, whose data takes that much more here than where it came from.
	ExcessBytes int64 `json:"excess_bytes,omitempty"`
	// ChargedBytes is how much of a quota's size the volume's last moment used on its primary.
	ChargedBytes int64 `json:"charged_bytes,omitempty"`

	// The flags stand together, where they need no padding: a node keeps every record in memory.

	Shared      bool `json:"shared,omitempty"`
	Volatile    bool `json:"volatile,omitempty"`
	FromArchive bool `json:"from_archive,omitempty"`
	Block       bool `json:"block,omitempty"`
	Thin        bool `json:"thin,omitempty"`
	Enforced    bool `json:"enforced,omitempty"`
	// Unused marks a volume that was created empty and with a schedule, until it is first mounted.
	Unused bool `json:"unused,omitempty"`
	// Managed volumes store no path: theirs follows from their disk, which may thus be moved.
	Managed  bool `json:"managed,omitempty"`
	Borrowed bool `json:"borrowed,omitempty"`  // a registered or static directory, which is never filled or removed
	InMemory bool `json:"in_memory,omitempty"` // on tmpfs, so expected to come back empty
	// Claimed says that the plugin's storage was found empty, so all that is in it is the driver's.
	Claimed bool `json:"claimed,omitempty"`
	// Unconfirmed says that a recovery made or kept this record without evidence that it is right.
	Unconfirmed bool `json:"unconfirmed,omitempty"`
}

// HeldName returns the name that no other volume can have because of this one, if any.
func (v *Volume) HeldName() string {
	if v.Deleted != 0 {
		return ""
	}
	return v.Name
}

// Begun returns when the making of the volume's storage on this node began. What is older than that is not the driver's.
func (v *Volume) Begun() int64 { return cmp.Or(v.Arrived, v.Created) }

// Header says whose a state file is.
type Header struct {
	Format int      `json:"format"`
	ID     string   `json:"id"` // also in each disk's marker
	NodeID string   `json:"node_id"`
	Disks  []string `json:"disks,omitempty"` // those that have been given a marker
	// Leftovers are the few failed creations whose storage was not known to be the driver's, and so was not deleted.
	// They are no volumes and hold no names.
	Leftovers []*Volume `json:"leftovers,omitempty"`
	// LastLeft has, by the name of a disk, when a volume with other homes last left it, in Unix nanoseconds. The state
	// has a record of each such volume that came to the node before that time, and is still on that disk.
	LastLeft map[string]int64 `json:"last_left,omitempty"`
}

// Contents is all that a state file holds.
type Contents struct {
	Header    Header
	Volumes   []*Volume
	Snapshots []*Snapshot
}

// Record is anything stored.
type Record interface{ Volume | Snapshot | Header }

const checksumLength = len("01234567 ")

func checksum(body []byte) []byte {
	sum := binary.BigEndian.AppendUint32(nil, crc32.ChecksumIEEE(body))
	return append(hex.AppendEncode(make([]byte, 0, checksumLength), sum), ' ')
}

// Encode returns a record as JSON behind its CRC-32, since bbolt has no checksum over its data.
func Encode[R Record](record *R) ([]byte, error) {
	body, err := json.Marshal(record)
	return append(checksum(body), body...), err
}

// Intact reports whether data passes its checksum.
func Intact(data []byte) bool {
	return len(data) >= checksumLength && string(data[:checksumLength]) == string(checksum(data[checksumLength:]))
}

// Decode is the inverse of Encode.
func Decode[R Record](data []byte) (*R, error) {
	if !Intact(data) {
		return nil, errors.New("a record fails its checksum")
	}
	record := new(R)
	return record, json.Unmarshal(data[checksumLength:], record)
}

// WholeID returns the ID by which callers know the volume.
func (v *Volume) WholeID() string { return ident.Join(v.ID, v.BornOn) }
