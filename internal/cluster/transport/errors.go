package transport

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// noAnswerError says that a node's answer could not be had, as opposed to an error that it answered with.
// It is UNAVAILABLE to gRPC and ErrUnavailable to the engine.
type noAnswerError struct {
	message string
	lasting bool // a short retry cannot fix it
}

// NoAnswer returns the error for a node whose answer could not be had, but may be soon.
func NoAnswer(format string, args ...any) error {
	return &noAnswerError{message: fmt.Sprintf(format, args...)}
}

// NoAnswerForLong is NoAnswer where a short retry would not help.
func NoAnswerForLong(format string, args ...any) error {
	return &noAnswerError{message: fmt.Sprintf(format, args...), lasting: true}
}

// MayAnswerSoon reports whether an error is from NoAnswer.
func MayAnswerSoon(err error) bool {
	silence, ok := errors.AsType[*noAnswerError](err)
	return ok && !silence.lasting
}

func (e *noAnswerError) Error() string { return e.message }
func (e *noAnswerError) Unwrap() error { return volume.ErrUnavailable }

// GRPCStatus makes the error pass through the server as it is.
func (e *noAnswerError) GRPCStatus() *status.Status { return status.New(codes.Unavailable, e.message) }

// IsUnanswered reports whether an error is the lack of a node's answer.
func IsUnanswered(err error) bool {
	var e *noAnswerError
	return errors.As(err, &e)
}

var errorKinds = []volume.ErrorKind{
	volume.ErrInvalid, volume.ErrNotFound, volume.ErrExists, volume.ErrOutOfRange,
	volume.ErrNoRoom, volume.ErrPrecondition, volume.ErrPending, volume.ErrUnavailable,
}

// EncodeError puts an error of the engine, which may be nil, into the protocol's terms.
func EncodeError(err error) *peerpb.Failure {
	if err == nil {
		return nil
	}
	var kind volume.ErrorKind
	// The caller's deadline may be up here a moment before it is there.
	if !errors.As(err, &kind) && (errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled)) {
		kind = volume.ErrPending
	}
	return &peerpb.Failure{Kind: string(kind), Message: wire.Text(err.Error())}
}

// DecodeError is the inverse of EncodeError.
func DecodeError(failure *peerpb.Failure) error {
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

// Message returns an error's text without gRPC's framing.
func Message(err error) string { return status.Convert(err).Message() }

// JoinFew joins the first few items, so that a message stays readable in a large cluster.
func JoinFew(items []string, separator string) string {
	const most = 5
	if len(items) <= most {
		return strings.Join(items, separator)
	}
	return fmt.Sprintf("%s%sand %d more", strings.Join(items[:most], separator), separator, len(items)-most)
}

// ExplainUnimplemented gives the fix for a call that a node of an earlier release does not know. Any other error, and
// nil, comes back as it is.
func ExplainUnimplemented(node string, err error) error {
	if status.Code(err) == codes.Unimplemented {
		return volume.ErrUnavailable.Errorf("node %q runs an earlier release, which cannot do this: upgrade its driver, then try again", node)
	}
	return err
}
