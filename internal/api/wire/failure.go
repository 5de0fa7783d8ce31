package wire

import (
	"context"
	"errors"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

var errorKinds = []volume.ErrorKind{
	volume.ErrInvalid, volume.ErrNotFound, volume.ErrExists, volume.ErrOutOfRange,
	volume.ErrNoRoom, volume.ErrPrecondition, volume.ErrPending, volume.ErrUnavailable,
}

// EncodeError converts an error, which may be nil, to a message that keeps its kind.
func EncodeError(err error) *Failure {
	if err == nil {
		return nil
	}
	var kind volume.ErrorKind
	// The caller's deadline may expire on this node a moment before it does on the caller's.
	if !errors.As(err, &kind) && (errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled)) {
		kind = volume.ErrPending
	}
	return &Failure{Kind: string(kind), Message: Text(err.Error())}
}

// DecodeError is the inverse of EncodeError.
func DecodeError(failure *Failure) error {
	if failure == nil {
		return nil
	}
	for _, kind := range errorKinds {
		if string(kind) == failure.GetKind() {
			return kind.Errorf("%s", failure.GetMessage())
		}
	}
	return errors.New(failure.GetMessage())
}
