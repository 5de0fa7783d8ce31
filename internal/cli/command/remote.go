package command

import (
	"context"
)

// remoteKey is set in the context of a command that the script runs.
type remoteKey struct{}

// AsRemote marks a context as that of a command which the operator's script runs.
func AsRemote(ctx context.Context) context.Context { return context.WithValue(ctx, remoteKey{}, true) }

// IsRemote reports whether the operator's script runs the command, so that its files are on another machine.
func IsRemote(ctx context.Context) bool { return ctx.Value(remoteKey{}) != nil }
