package server

import (
	"fmt"
	"io"
	"log"
	"strings"
	"unicode"

	"github.com/go-logr/logr/funcr"
	"github.com/hashicorp/go-hclog"
	"google.golang.org/grpc/grpclog"
	"k8s.io/klog/v2"
)

// NewLogger returns a logger in which each entry is one line, whatever text users put into it.
func NewLogger(w io.Writer, level string, asJSON bool) (hclog.Logger, error) {
	parsed := hclog.LevelFromString(level)
	if parsed == hclog.NoLevel {
		return nil, fmt.Errorf("--log-level is %q: give trace, debug, info, warn or error", level)
	}
	return oneLine{hclog.New(&hclog.LoggerOptions{Output: w, Level: parsed, JSONFormat: asJSON}), asJSON}, nil
}

// oneLine quotes values with control characters, which hclog would print over several lines, and cuts
// those of oversized requests.
type oneLine struct {
	hclog.Logger
	asJSON bool
}

const mostLogged = 8 << 10

func (l oneLine) tame(args []any) []any {
	for i, arg := range args {
		text, isText := arg.(string)
		if err, isErr := arg.(error); isErr {
			text, isText = err.Error(), true
		}
		if !isText {
			continue
		}
		text = text[:min(len(text), mostLogged)]
		if args[i] = text; !l.asJSON && strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) }) {
			args[i] = hclog.Quote(text)
		}
	}
	return args
}

func (l oneLine) Debug(msg string, args ...any) { l.Logger.Debug(msg, l.tame(args)...) }
func (l oneLine) Info(msg string, args ...any)  { l.Logger.Info(msg, l.tame(args)...) }
func (l oneLine) Warn(msg string, args ...any)  { l.Logger.Warn(msg, l.tame(args)...) }
func (l oneLine) Error(msg string, args ...any) { l.Logger.Error(msg, l.tame(args)...) }

// routeLibraryLogs sends what libraries log to ours. Their errors reach callers too, so most is for debugging.
func routeLibraryLogs(to hclog.Logger) {
	writer := func(level hclog.Level) io.Writer {
		return to.StandardWriter(&hclog.StandardLoggerOptions{ForceLevel: level})
	}
	grpclog.SetLoggerV2(grpclog.NewLoggerV2(io.Discard, writer(hclog.Debug), writer(hclog.Error)))
	klog.SetLogger(funcr.New(func(_, entry string) { to.Debug("mount-utils", "entry", entry) }, funcr.Options{}))
	log.SetOutput(writer(hclog.Warn))
}
