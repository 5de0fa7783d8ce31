// Package rpcerror is the one table from the driver's errors to gRPC codes. Orchestrators act on a code and only
// show the message, so a call's code is the one that makes them do the right thing.
package rpcerror

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

var codeOfKind = map[volume.ErrorKind]codes.Code{
	volume.ErrInvalid:      codes.InvalidArgument,
	volume.ErrNotFound:     codes.NotFound,
	volume.ErrExists:       codes.AlreadyExists,
	volume.ErrOutOfRange:   codes.OutOfRange,
	volume.ErrNoRoom:       codes.ResourceExhausted,
	volume.ErrPrecondition: codes.FailedPrecondition,
	volume.ErrPending:      codes.Aborted,
	volume.ErrUnavailable:  codes.Unavailable,
}

// codeFor returns the code for one request, given the one that the error has by its kind.
func codeFor(req any, code codes.Code, notHere bool) codes.Code {
	switch req := req.(type) {
	case *csi.CreateVolumeRequest:
		// Kubernetes' provisioner lets the scheduler choose another node only on this code.
		if notHere && isPinned(req) {
			return codes.ResourceExhausted
		}
	case *csi.ControllerExpandVolumeRequest, *csi.NodeExpandVolumeRequest:
		// The resizer and the kubelet take RESOURCE_EXHAUSTED for work in progress, and would ignore a corrected size.
		if code == codes.ResourceExhausted {
			return codes.OutOfRange
		}
	}
	return code
}

func isPinned(req *csi.CreateVolumeRequest) bool {
	return slices.ContainsFunc(req.GetAccessibilityRequirements().GetRequisite(), func(t *csi.Topology) bool {
		return t.GetSegments()[ident.TopologyKey] != ""
	})
}

// A status carries what its code cannot in an ErrorInfo of this domain.
const (
	domain        = "hostpath.csi.local"
	notHereReason = "NOT_ON_THIS_NODE"
	recodedReason = "RECODED"
	causeKey      = "cause" // the code by kind
)

// Status turns the error of a request, which is nil for a stream, into a gRPC status. The outermost kind decides.
func Status(req any, err error) error {
	if err == nil {
		return nil
	}
	cause, notHere, message := Cause(err), IsNotHere(err), err.Error()
	if _, hasKind := errors.AsType[volume.ErrorKind](err); !hasKind {
		message = status.Convert(err).Message()
	}
	answer := status.New(codeFor(req, cause, notHere), strings.ReplaceAll(message, "\n", "; "))
	if !notHere && answer.Code() == cause {
		return statusError{answer, err}
	}
	info := &errdetails.ErrorInfo{Domain: domain, Reason: recodedReason, Metadata: map[string]string{causeKey: cause.String()}}
	if notHere {
		info.Reason = notHereReason
	}
	if detailed, err := answer.WithDetails(info); err == nil {
		answer = detailed
	}
	return statusError{answer, err}
}

// Convert applies Status to the error of a handler that defers it.
func Convert(req any, err *error) { *err = Status(req, *err) }

// statusError has a code for gRPC, and is still the error that it was for errors.Is and for whoever prints it.
type statusError struct {
	status *status.Status
	error
}

func (e statusError) GRPCStatus() *status.Status { return e.status }
func (e statusError) Unwrap() error              { return e.error }

// Cause returns the code that an error has by its kind, whichever code its call gave it. It is OK for nil.
func Cause(err error) codes.Code {
	if kind, ok := errors.AsType[volume.ErrorKind](err); ok {
		return codeOfKind[kind]
	}
	if info := infoOf(err); info != nil {
		for code := range codes.Unauthenticated {
			if code.String() == info.GetMetadata()[causeKey] {
				return code
			}
		}
	}
	if s, ok := status.FromError(err); ok {
		return s.Code()
	}
	if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled) {
		return status.FromContextError(err).Code()
	}
	return codes.Internal
}

// IsNotHere reports whether a create failed on one node in a way that it might not on another.
func IsNotHere(err error) bool {
	return errors.Is(err, volume.ErrNotHere) || infoOf(err).GetReason() == notHereReason
}

func infoOf(err error) *errdetails.ErrorInfo {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.GetDomain() == domain {
			return info
		}
	}
	return nil
}
