package server

import (
	"context"
	"errors"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
)

var codeOfKind = map[hostvol.ErrorKind]codes.Code{
	hostvol.ErrInvalid:      codes.InvalidArgument,
	hostvol.ErrNotFound:     codes.NotFound,
	hostvol.ErrExists:       codes.AlreadyExists,
	hostvol.ErrOutOfRange:   codes.OutOfRange,
	hostvol.ErrNoRoom:       codes.ResourceExhausted,
	hostvol.ErrPrecondition: codes.FailedPrecondition,
	hostvol.ErrPending:      codes.Aborted,
	hostvol.ErrUnavailable:  codes.Unavailable,
}

// toStatus gives an error its gRPC code. The outermost kind decides.
func toStatus(err error) error {
	if err == nil {
		return nil
	}
	code := codes.Internal
	if kind, ok := errors.AsType[hostvol.ErrorKind](err); ok {
		code = codeOfKind[kind]
	} else if _, ok := status.FromError(err); ok {
		return err
	} else if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled) {
		code = status.FromContextError(err).Code()
	}
	return status.Error(code, strings.ReplaceAll(err.Error(), "\n", "; "))
}
