// Package plugincheck takes an executable plugin through a volume's life in a scratch directory, with the
// driver's own runner, and reports where it breaks the protocol.
package plugincheck

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol/executable"
)

// Config says what to check, and how.
type Config struct {
	File       string
	Parameters map[string]string
	Bytes      int64         // of the volume, which then grows to twice that
	Timeout    time.Duration // of each create and delete
	Dir        string        // where to make the scratch directory; empty for the system's default
}

// Status is the outcome of one check.
type Status string

// A warning is about something that the protocol allows. A check is skipped if it does not apply, or
// depends on one that failed.
const (
	Pass Status = "pass"
	Warn Status = "warn"
	Fail Status = "fail"
	Skip Status = "skip"
)

// Result is one check with what it found.
type Result struct {
	Check  string `json:"check"`
	Status Status `json:"status"`
	Detail string `json:"detail"`
}

// Passed tells whether no check failed.
func Passed(results []Result) bool {
	return !slices.ContainsFunc(results, func(r Result) bool { return r.Status == Fail })
}

// ErrNoPlugin means that Config.File cannot be a plugin.
var ErrNoPlugin = errors.New("no plugin to check")

// verdictError is how a check ends with a warning or a skip. Any other error is a failure.
type verdictError struct {
	status Status
	detail string
}

func (v verdictError) Error() string { return v.detail }

// checker is the state of one run.
type checker struct {
	cfg       Config
	plugin    volume.Plugin
	pluginDir string
	scratch   scratch
	began     time.Time
	// main is the volume that most checks are about.
	main *testVolume
	// made lists the volumes that may exist.
	made []*testVolume
}

// Run checks a plugin, and then removes what it made. An error is the checker's own, never the plugin's.
func Run(ctx context.Context, cfg Config) (results []Result, err error) {
	file, err := filepath.Abs(cfg.File)
	if err == nil {
		file, err = filepath.EvalSymlinks(file)
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoPlugin, err)
	}
	c := &checker{cfg: cfg, pluginDir: filepath.Dir(file), began: time.Now()}
	if c.scratch, err = newScratch(cfg.Dir); err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, c.cleanUp(context.WithoutCancel(ctx))) }()
	catalog := executable.NewCatalog(executable.Config{
		Dir: c.pluginDir, RunDir: c.scratch.runs(), NodeID: "plugin-check", NodePool: "default", Timeout: cfg.Timeout,
	})
	if c.plugin, err = catalog.Lookup(filepath.Base(file)); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoPlugin, err)
	}

	blocker := ""
	for _, step := range c.steps() {
		if blocker != "" {
			results = append(results, Result{step.name, Skip, blocker + " failed"})
			continue
		}
		detail, err := step.run(ctx)
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		result := Result{step.name, Pass, detail}
		if v, ok := errors.AsType[verdictError](err); ok {
			result.Status, result.Detail = v.status, v.detail
		} else if err != nil {
			result.Status, result.Detail = Fail, err.Error()
			if step.vital {
				blocker = step.name
			}
		}
		results = append(results, result)
	}
	return results, nil
}

// cleanUp asks the plugin first, since it may have made things outside the scratch directory.
func (c *checker) cleanUp(ctx context.Context) error {
	var errs []error
	for _, v := range c.made {
		if err := c.plugin.Delete(ctx, v.request); err != nil && !c.scratch.holds(v.request.Path) {
			errs = append(errs, fmt.Errorf("%q may be left over, to remove by hand: %w", v.request.Path, err))
		}
	}
	return errors.Join(append(errs, c.scratch.remove(ctx))...)
}
