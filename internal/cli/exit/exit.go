// Package exit gives each error its exit code and its text.
package exit

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/rpcerror"
)

// The exit codes, which Help explains.
const (
	Failed      = 1
	Invalid     = 2
	NotFound    = 3
	Conflict    = 4
	Unavailable = 5
	NoRoom      = 6
	Interrupted = 130
)

// Help lists the exit codes.
const Help = `Exit codes:
    0  done
    1  failed, or a check found a fault
    2  the command or the request is invalid
    3  no such volume, snapshot or mount
    4  conflict: a name is taken or ambiguous, or the volume's state forbids it, as when in use
    5  the driver or a node cannot be reached
    6  not enough room
  130  interrupted`

// Error is an error with its exit code.
type Error struct {
	code int
	text string
}

func (f *Error) Error() string { return f.text }

// Errorf returns an error with an exit code.
func Errorf(code int, format string, args ...any) error {
	return &Error{code: code, text: fmt.Sprintf(format, args...)}
}

// Message is an error's text without gRPC's wrapping.
func Message(err error) string {
	if Code(err) == Interrupted {
		return "interrupted; a change that the driver has begun may still finish"
	}
	message := status.Convert(err).Message()
	// The service's name holds its version. Later drivers explain that themselves, but the first ones do not.
	if status.Code(err) == codes.Unimplemented && strings.Contains(message, adminpb.Admin_ServiceDesc.ServiceName) {
		return "the driver runs an older release than this command: use the driver's own binary, or restart the driver with this one"
	}
	return message
}

// Code returns the exit code for an error of a command or of the driver.
func Code(err error) int {
	if own, ok := errors.AsType[*Error](err); ok {
		return own.code
	}
	if errors.Is(err, context.Canceled) {
		return Interrupted
	}
	switch rpcerror.Cause(err) {
	case codes.InvalidArgument, codes.OutOfRange:
		return Invalid
	case codes.NotFound:
		return NotFound
	case codes.AlreadyExists, codes.FailedPrecondition, codes.Aborted:
		return Conflict
	case codes.Unavailable, codes.DeadlineExceeded:
		return Unavailable
	case codes.ResourceExhausted:
		return NoRoom
	case codes.Canceled:
		return Interrupted
	default:
		return Failed
	}
}
