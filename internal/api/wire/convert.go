// Package wire holds what the peer protocol and the admin protocol share: some messages, and the one stream of bytes.
package wire

import (
	"context"
	"errors"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Text replaces invalid UTF-8, which protobuf refuses to encode. Paths and plugins' output can hold any bytes.
func Text(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }

// Texts is Text for each of a list.
func Texts(texts []string) []string {
	valid := make([]string, len(texts))
	for i, text := range texts {
		valid[i] = Text(text)
	}
	return valid
}

// ErrorText is Text for an error, and is empty for nil.
func ErrorText(err error) string {
	if err == nil {
		return ""
	}
	return Text(err.Error())
}

// EncodePlugins converts the state of plugins to messages.
func EncodePlugins(plugins []volume.PluginStatus) (encoded []*Plugin) {
	for _, p := range plugins {
		encoded = append(encoded, &Plugin{Name: Text(p.Name), Version: Text(p.Version), Builtin: p.Builtin, Error: ErrorText(p.Err)})
	}
	return encoded
}

// EncodeProblems converts problems to messages.
func EncodeProblems(problems []volume.Problem) (encoded []*Problem) {
	for _, p := range problems {
		encoded = append(encoded, &Problem{Reason: string(p.Reason), Message: Text(p.Message), Unusable: p.Unusable})
	}
	return encoded
}

// EncodeDisks converts the state of disks to messages.
func EncodeDisks(disks []volume.DiskStatus) (encoded []*Disk) {
	for _, d := range disks {
		encoded = append(encoded, &Disk{
			Name: Text(d.Name), Dir: Text(d.Dir), TotalBytes: d.TotalBytes, FreeBytes: d.FreeBytes,
			ReservedBytes: d.ReservedBytes, AvailableBytes: d.AvailableBytes, Problems: EncodeProblems(d.Problems),
		})
	}
	return encoded
}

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
