package volume

import "fmt"

// Reason names a kind of problem with a volume or a disk.
type Reason string

// The kinds of problem.
const (
	DataGone      Reason = "DataGone"
	DataReplaced  Reason = "DataReplaced"
	PluginMissing Reason = "PluginMissing"
	ReplayFailed  Reason = "ReplayFailed"
	MountFailed   Reason = "MountFailed"
	GrowthFailed  Reason = "GrowthFailed"
	DeleteFailed  Reason = "DeleteFailed"
	OverSize      Reason = "OverSize"
	DiskFull      Reason = "DiskFull"
	DiskAbsent    Reason = "DiskAbsent"

	DiskHung         Reason = "DiskHung"
	DiskFailed       Reason = "DiskFailed"
	FilesystemFailed Reason = "FilesystemFailed"
	DeviceChanged    Reason = "DeviceChanged"
	StateFailed      Reason = "StateFailed"
	Unconfirmed      Reason = "Unconfirmed"
	Unallocated      Reason = "Unallocated"
	RoomShort        Reason = "RoomShort"

	RemovalFailed   Reason = "RemovalFailed"
	SnapshotGone    Reason = "SnapshotGone"
	RecordLogFailed Reason = "RecordLogFailed"
	StaticIgnored   Reason = "StaticIgnored"

	RevertFailed     Reason = "RevertFailed"
	ScheduleFailing  Reason = "ScheduleFailing"
	SnapshotsGivenUp Reason = "SnapshotsGivenUp"

	BackupFailed      Reason = "BackupFailed"
	RestoreFailed     Reason = "RestoreFailed"
	RepositoryFailing Reason = "RepositoryFailing"
	MountMissing      Reason = "MountMissing"

	StandbyLagging  Reason = "StandbyLagging"
	PrimarySilent   Reason = "PrimarySilent"
	HistoryDiverged Reason = "HistoryDiverged"
)

// Problem is one thing wrong with a volume or a disk.
type Problem struct {
	Reason   Reason
	Message  string // what is wrong and what to do
	Unusable bool   // false if it only impairs
}

// NewProblem returns a problem that makes a volume or a disk unusable.
func NewProblem(reason Reason, format string, args ...any) *Problem {
	return &Problem{Reason: reason, Message: fmt.Sprintf(format, args...), Unusable: true}
}

// NewImpairment returns a problem with which a volume or a disk can still be used.
func NewImpairment(reason Reason, format string, args ...any) *Problem {
	return &Problem{Reason: reason, Message: fmt.Sprintf(format, args...)}
}

// AsError returns a problem as an ErrPrecondition, or nil for no problem.
func AsError(p *Problem) error {
	if p == nil {
		return nil
	}
	return ErrPrecondition.Errorf("%s", p.Message)
}
