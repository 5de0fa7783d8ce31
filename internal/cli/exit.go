package cli

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/api/rpcerror"
)

const (
	exitFailed      = 1
	exitInvalid     = 2
	exitNotFound    = 3
	exitConflict    = 4
	exitUnavailable = 5
	exitNoRoom      = 6
	exitInterrupted = 130
)

const exitHelp = `Exit codes:
    0  done
    1  failed, or a check found a fault
    2  the command or the request is invalid
    3  no such volume, snapshot or mount
    4  conflict: a name is taken or ambiguous, or the volume's state forbids it, as when in use
    5  the driver or a node cannot be reached
    6  not enough room
  130  interrupted`

// failure is an error with its exit code.
type failure struct {
	code int
	text string
}

func (f *failure) Error() string { return f.text }

func failf(code int, format string, args ...any) error {
	return &failure{code: code, text: fmt.Sprintf(format, args...)}
}

// message is an error's text without gRPC's wrapping.
func message(err error) string {
	if exitCode(err) == exitInterrupted {
		return "interrupted; a change that the driver has begun may still finish"
	}
	return status.Convert(err).Message()
}

func exitCode(err error) int {
	if own, ok := errors.AsType[*failure](err); ok {
		return own.code
	}
	if errors.Is(err, context.Canceled) {
		return exitInterrupted
	}
	switch rpcerror.Cause(err) {
	case codes.InvalidArgument, codes.OutOfRange:
		return exitInvalid
	case codes.NotFound:
		return exitNotFound
	case codes.AlreadyExists, codes.FailedPrecondition, codes.Aborted:
		return exitConflict
	case codes.Unavailable, codes.DeadlineExceeded:
		return exitUnavailable
	case codes.ResourceExhausted:
		return exitNoRoom
	case codes.Canceled:
		return exitInterrupted
	default:
		return exitFailed
	}
}

// needsUpgrade explains a call that an older driver does not know.
func needsUpgrade(err error, task string) error {
	if status.Code(err) == codes.Unimplemented {
		return failf(exitFailed, "the driver on that node is too old to %s: upgrade it", task)
	}
	return err
}
