package cluster

import (
	"errors"
	"fmt"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
)

// noAnswerError says that a node's answer could not be had, as opposed to an error that it answered with.
// It is UNAVAILABLE to gRPC and ErrUnavailable to the volume manager.
type noAnswerError struct {
	message string
	lasting bool // a short retry cannot cure it
}

func noAnswer(format string, args ...any) *noAnswerError {
	return &noAnswerError{message: fmt.Sprintf(format, args...)}
}

func (e *noAnswerError) Error() string { return e.message }
func (e *noAnswerError) Unwrap() error { return hostvol.ErrUnavailable }

// GRPCStatus makes the error pass through the server as it is.
func (e *noAnswerError) GRPCStatus() *status.Status { return status.New(codes.Unavailable, e.message) }

func unanswered(err error) bool {
	var e *noAnswerError
	return errors.As(err, &e)
}

// declinedError is the refusal of a create by some nodes, which others might not share.
type declinedError struct{ message string }

func (e declinedError) Error() string { return e.message }
func (declinedError) Unwrap() error   { return hostvol.ErrNotHere }

var errorKinds = []hostvol.ErrorKind{
	hostvol.ErrInvalid, hostvol.ErrNotFound, hostvol.ErrExists, hostvol.ErrOutOfRange,
	hostvol.ErrNoRoom, hostvol.ErrPrecondition, hostvol.ErrPending, hostvol.ErrUnavailable,
}

func encodeError(err error) *peerpb.Failure {
	if err == nil {
		return nil
	}
	var kind hostvol.ErrorKind
	errors.As(err, &kind)
	return &peerpb.Failure{Kind: string(kind), Message: wireText(err.Error())}
}

func decodeError(failure *peerpb.Failure) error {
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

// wireText mends what protobuf would refuse to encode: file names and plugins' output are any bytes.
func wireText(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }

// plain returns an error's text without gRPC's framing.
func plain(err error) string { return status.Convert(err).Message() }

// some joins the first few items, so that a message stays readable in a large cluster.
func some(items []string, separator string) string {
	const most = 5
	if len(items) <= most {
		return strings.Join(items, separator)
	}
	return fmt.Sprintf("%s%sand %d more", strings.Join(items[:most], separator), separator, len(items)-most)
}
