package hostvol

import "github.com/hostpath-csi/hostpath-csi/internal/volume"

// What callers ask for, and are told.
type (
	// Spec asks for a volume.
	Spec = volume.Spec
	// Range is a requested size. Zero means no bound.
	Range = volume.Range
	// Access is the way in which a volume is to be used.
	Access = volume.Access
	// Source names the snapshot or the volume that a new volume is filled from.
	Source = volume.Source
	// Volume describes a volume.
	Volume = volume.Volume
	// Snapshot describes a snapshot.
	Snapshot = volume.Snapshot
	// Content describes what a Source holds.
	Content = volume.Content
	// Usage is how much of a volume is taken.
	Usage = volume.Usage
	// Capacity is the room for new volumes of one kind.
	Capacity = volume.Capacity
	// Problem is one thing wrong with a volume or a disk.
	Problem = volume.Problem
	// Reason names a kind of Problem.
	Reason = volume.Reason
	// PluginStatus describes a plugin of this node.
	PluginStatus = volume.PluginStatus
	// DiskStatus describes a disk of this node.
	DiskStatus = volume.DiskStatus
	// Leftover is a failed creation whose storage was not deleted.
	Leftover = volume.Leftover
	// ErrorKind says what a caller can do about an error. Test for one with errors.Is.
	ErrorKind = volume.ErrorKind
)

// The kinds of problem.
const (
	DataGone         = volume.DataGone
	DataReplaced     = volume.DataReplaced
	PluginMissing    = volume.PluginMissing
	ReplayFailed     = volume.ReplayFailed
	MountFailed      = volume.MountFailed
	GrowthFailed     = volume.GrowthFailed
	DeleteFailed     = volume.DeleteFailed
	OverSize         = volume.OverSize
	DiskFull         = volume.DiskFull
	DiskAbsent       = volume.DiskAbsent
	DiskFailed       = volume.DiskFailed
	DiskHung         = volume.DiskHung
	FilesystemFailed = volume.FilesystemFailed
	DeviceChanged    = volume.DeviceChanged
	StateFailed      = volume.StateFailed
	Unconfirmed      = volume.Unconfirmed
	Unallocated      = volume.Unallocated
	RevertFailed     = volume.RevertFailed
	ScheduleFailing  = volume.ScheduleFailing
	SnapshotsGivenUp = volume.SnapshotsGivenUp
	StandbyLagging   = volume.StandbyLagging
	PrimarySilent    = volume.PrimarySilent
	HistoryDiverged  = volume.HistoryDiverged
)

// The kinds of error. An error of no kind is a fault of the driver, a plugin or the machine.
const (
	ErrInvalid      = volume.ErrInvalid
	ErrNotFound     = volume.ErrNotFound
	ErrExists       = volume.ErrExists
	ErrOutOfRange   = volume.ErrOutOfRange
	ErrNoRoom       = volume.ErrNoRoom
	ErrPrecondition = volume.ErrPrecondition
	ErrPending      = volume.ErrPending
	ErrUnavailable  = volume.ErrUnavailable
)

// StatFilesystem returns the figures of the whole filesystem that holds path.
func StatFilesystem(path string) (Usage, error) { return volume.StatFilesystem(path) }
