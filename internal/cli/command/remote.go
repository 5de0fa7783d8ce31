package command

import (
	"context"
	"regexp"
)

// toolKey is set in the context of a command that kubectl-hostpath or nomad-hostpath runs.
type toolKey struct{}

// AsRemote marks a context as that of a command which one of those tools runs. tool is what the user has typed before it.
func AsRemote(ctx context.Context, tool string) context.Context {
	return context.WithValue(ctx, toolKey{}, tool)
}

// IsRemote reports whether one of those tools runs the command, so that its files are on another machine.
func IsRemote(ctx context.Context) bool { return ctx.Value(toolKey{}) != nil }

// advised matches a command that the tools can run, where a message quotes it or a help shows it.
var advised = regexp.MustCompile(`(?m)(["']|^ +|: )hostpath-csi( (?:volume|snapshot|backup|node|plugin|status|doctor)\b)`)

// Advise names the tool that runs a command, if any, in the commands that a message advises. Its user need not have
// hostpath-csi.
func Advise(ctx context.Context, message string) string {
	tool, _ := ctx.Value(toolKey{}).(string)
	if tool == "" {
		return message
	}
	return advised.ReplaceAllStringFunc(message, func(match string) string {
		parts := advised.FindStringSubmatch(match)
		return parts[1] + tool + parts[2]
	})
}
