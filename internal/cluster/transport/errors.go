package transport

import (
	"errors"
	"fmt"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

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
