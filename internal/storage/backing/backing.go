// Package backing is the storage behind volumes. There are four kinds, each a type:
//
//   - builtIn: the entry volumes/ID on one of the node's disks, which can be nobody else's.
//   - external: a directory or a device that an executable plugin keeps where it likes.
//   - registered: a directory that was there before, given by the parameter path.
//   - static: a directory that the driver's flags declare. It has no plugin and no stored record.
//
// The package owns the answer to "is this ours to delete or overwrite?". It gives that as a Verdict, whose zero
// value is no, and which no other package can turn into a yes.
package backing

import (
	"context"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Backing is the storage of one volume, with what this run has learnt of it. Each method takes the volume's record
// as it is now. The caller holds the volume's lock, except for Refusal and Failure.
type Backing interface {
	// Plugin returns the volume's plugin, or the problem if that or its disk is missing. A static volume has neither.
	Plugin(rec *state.Volume) (volume.Plugin, *volume.Problem)
	// Refusal returns an error if volumes of this kind never allow the operation.
	Refusal(rec *state.Volume, op Operation) error
	// Failure tells whether the filesystem that holds the volume has failed, and if so whether it can still be read.
	Failure(rec *state.Volume) (problem *volume.Problem, readable bool)

	// Create runs the plugin's create with the request.
	Create(ctx context.Context, plugin volume.Plugin, rec *state.Volume, req volume.Request) (volume.Answer, error)
	// Locate checks where an answer leads, and keeps other volumes from that path.
	Locate(rec *state.Volume, answer volume.Answer) (volume.Location, error)
	// Confirm takes a location as the place of the volume's data.
	Confirm(l volume.Location)
	// Undisturbed reports whether the data is still where it was last confirmed to be.
	Undisturbed(rec *state.Volume) bool
	// Salvage confirms the recorded directory of a volume whose replay has failed, if that is sure to be its data.
	Salvage(rec *state.Volume) bool

	// Occupancy tells what is in the storage that a first create has answered with, before anything is written to it.
	Occupancy(rec *state.Volume) (Occupancy, error)
	// JudgeFailedCreate decides what becomes of the storage of a first create that has failed.
	JudgeFailedCreate(rec *state.Volume, cause error, resumed bool) Verdict
	// JudgeRollback is JudgeFailedCreate for a rollback that was interrupted or has failed.
	JudgeRollback(rec *state.Volume) Verdict
	// JudgeDelete decides on the storage of a volume that a user deletes, or returns why it refuses.
	JudgeDelete(rec *state.Volume) (Verdict, error)

	// delete runs the plugin's delete. Node.Delete calls it, for a Verdict that allows that.
	delete(ctx context.Context, plugin volume.Plugin, rec *state.Volume, req volume.Request) error
}

// Operation is something that a user asks of a volume, and that not every kind allows.
type Operation int

// The operations.
const (
	Delete Operation = iota
	Expand
	Forget // drop the record, and keep the storage
	Modify
	Revert
)

var errCannotForget = volume.ErrPrecondition.Errorf("only the volumes of executable plugins can be forgotten: delete it instead")

// Verdict says whether a volume's storage may be removed. The zero value is no: it may hold someone's data.
type Verdict struct {
	action action
	path   string // for the plugin's delete
}

type action int

const (
	keep action = iota
	runDelete
	nothingLeft
)

// Keeps reports that the storage must stay, and its record too, if only as a leftover.
func (v Verdict) Keeps() bool { return v.action == keep }

// NothingLeft reports that the volume has no storage of its own, so only its record is to go.
func (v Verdict) NothingLeft() bool { return v.action == nothingLeft }

// Occupancy is what is in a new volume's storage. The zero value is data that must not be written over.
type Occupancy struct {
	// Ours says that all that is there is the driver's: it has made the storage, or has recorded that it was empty.
	Ours bool
	// Empty storage becomes ours once the record says so, by its field Claimed.
	Empty bool
	// Filesystem is the known filesystem that a device holds, if any.
	Filesystem string
}
