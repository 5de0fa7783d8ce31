package volume

import (
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"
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

// HasKind reports whether an error has a kind, and so has been explained.
func HasKind(err error) bool {
	_, has := errors.AsType[ErrorKind](err)
	return has
}

// ErrNotHere marks an error of Create that another node might not give, as when a plugin is unhealthy or declines,
// or a disk is missing. The error keeps its own kind.
var ErrNotHere = errors.New("not possible on this node")

type notHere struct{ error }

func (e notHere) Unwrap() []error { return []error{e.error, ErrNotHere} }

// NotHere marks an error as ErrNotHere.
func NotHere(err error) error { return notHere{err} }

// IgnoreNotFound returns nil for ErrNotFound, and any other error as it is.
func IgnoreNotFound(err error) error {
	if errors.Is(err, ErrNotFound) {
		return nil
	}
	return err
}

// NotFound is the error for the ID of a volume or a snapshot that does not exist.
func NotFound(noun, id string) error {
	return ErrNotFound.Errorf("%s %q does not exist: see \"hostpath-csi %s list\"", noun, id, noun)
}

// About puts the name of a volume or a snapshot before an error, which may be nil.
func About(noun, name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s %q: %w", noun, name, err)
}

// IsFull reports whether an error comes from a full disk or quota.
func IsFull(err error) bool {
	// bbolt reports a failure to grow its file as text alone.
	return err != nil && (errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) ||
		strings.HasSuffix(err.Error(), unix.ENOSPC.Error()))
}

// AsNoRoom gives an error from a full disk its kind and its fix. It returns any other as it is.
func AsNoRoom(err error) error {
	if IsFull(err) && !errors.Is(err, ErrNoRoom) {
		return ErrNoRoom.Errorf("%w: free some space, or delete a volume or snapshot", err)
	}
	return err
}
