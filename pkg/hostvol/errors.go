package hostvol

import (
	"errors"
	"fmt"
)

// ErrorKind says what a caller can do about an error. Test for one with errors.Is.
type ErrorKind string

// The kinds of error. An error of no kind is a fault of the driver, a plugin or the machine.
const (
	ErrInvalid      ErrorKind = "invalid request"
	ErrNotFound     ErrorKind = "not found"
	ErrExists       ErrorKind = "already exists"
	ErrOutOfRange   ErrorKind = "size out of range"
	ErrNoRoom       ErrorKind = "not enough room"
	ErrPrecondition ErrorKind = "not possible in this state"
	ErrPending      ErrorKind = "still in progress"
	ErrUnavailable  ErrorKind = "unavailable"
)

func (k ErrorKind) Error() string { return string(k) }

// Errorf returns an error of this kind whose text is just the formatted message.
func (k ErrorKind) Errorf(format string, args ...any) error {
	return &kindError{kind: k, cause: fmt.Errorf(format, args...)}
}

type kindError struct {
	kind  ErrorKind
	cause error
}

func (e *kindError) Error() string   { return e.cause.Error() }
func (e *kindError) Unwrap() []error { return []error{e.kind, e.cause} }

// ErrNotHere marks an error of Create that another node might not give, as when a plugin is unhealthy or declines,
// or a disk is missing. The error keeps its own kind.
var ErrNotHere = errors.New("not possible on this node")

type notHere struct{ error }

func (e notHere) Unwrap() []error { return []error{e.error, ErrNotHere} }
