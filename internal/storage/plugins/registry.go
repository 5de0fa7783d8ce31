// Package plugins finds a node's plugins by name, and follows their health.
package plugins

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sync/singleflight"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// recheckAfter is how long a failed fingerprint is believed when a create asks for the plugin.
const recheckAfter = 2 * time.Second

// Registry holds the built-in plugins, and finds the others in a catalog.
type Registry struct {
	builtins map[string]volume.Plugin
	catalog  volume.Catalog // nil if there is none
	log      hclog.Logger

	firstRound     chan struct{}
	firstRoundDone func()
	shadowed       sync.Map // the names that have been warned of

	checks singleflight.Group
	mu     sync.Mutex
	health map[string]health
}

type health struct {
	version string
	err     error
	checked time.Time
	listed  bool
}

// New returns a registry. It runs no plugin.
func New(builtins map[string]volume.Plugin, catalog volume.Catalog, log hclog.Logger) *Registry {
	first := make(chan struct{})
	return &Registry{
		builtins: builtins, catalog: catalog, log: log,
		firstRound: first, firstRoundDone: sync.OnceFunc(func() { close(first) }), health: map[string]health{},
	}
}

// Builtin returns a plugin that is part of the driver, or nil.
func (r *Registry) Builtin(name string) volume.Plugin { return r.builtins[name] }

// Find returns the plugin of an existing volume, healthy or not.
func (r *Registry) Find(name string) (volume.Plugin, error) {
	plugin, err := r.lookup(name)
	if err != nil {
		return nil, volume.ErrPrecondition.Errorf("plugin %q is missing (%w): put it back in the plugin directory", name, err)
	}
	return plugin, nil
}

func (r *Registry) lookup(name string) (volume.Plugin, error) {
	if plugin, ok := r.builtins[name]; ok {
		return plugin, nil
	}
	if r.catalog == nil {
		return nil, errors.New("it is not built in")
	}
	return r.catalog.Lookup(name)
}

func (r *Registry) names() []string {
	names := slices.Collect(maps.Keys(r.builtins))
	if r.catalog != nil {
		found, err := r.catalog.Names()
		if err != nil {
			r.log.Error("cannot list the plugin directory", "error", err)
		}
		for _, name := range found {
			if err := CheckName(name, r.builtins); err == nil {
				names = append(names, name)
			} else if _, told := r.shadowed.LoadOrStore(name, true); !told {
				r.log.Warn("an executable is not used", "plugin", name, "error", err)
			}
		}
	}
	slices.Sort(names)
	return names
}

// CheckName refuses a name under which an executable would never be run.
func CheckName(name string, builtins map[string]volume.Plugin) error {
	if builtins[name] != nil || volume.IsReservedName(name) {
		return fmt.Errorf("the name %q is that of a built-in plugin, which is used instead: rename the file", name)
	}
	return nil
}

// Healthy returns the plugin for a new volume.
func (r *Registry) Healthy(ctx context.Context, name string) (volume.Plugin, error) {
	plugin, err := r.lookup(name)
	if err != nil {
		return nil, volume.ErrInvalid.Errorf("there is no plugin %q on this node (%w): use one of %s", name, err, strings.Join(r.names(), ", "))
	}
	r.mu.Lock()
	known, checked := r.health[name]
	r.mu.Unlock()
	if !checked || known.err != nil && time.Since(known.checked) > recheckAfter {
		known = r.check(ctx, name)
	}
	if known.err != nil {
		return nil, volume.ErrPrecondition.Errorf("plugin %q is unhealthy: %w", name, known.err)
	}
	return plugin, nil
}

// check fingerprints a plugin and keeps the result.
func (r *Registry) check(ctx context.Context, name string) health {
	_, _, _ = r.checks.Do(name, func() (any, error) {
		version, err := r.fingerprint(ctx, name)
		r.mu.Lock()
		defer r.mu.Unlock()
		old, seen := r.health[name]
		_, builtin := r.builtins[name]
		r.health[name] = health{cmp.Or(version, old.version), err, time.Now(), old.listed || builtin || err == nil}
		switch {
		case err != nil && !seen && builtin:
			r.log.Info("a built-in plugin is not available here", "plugin", name, "reason", err)
		case err != nil && (!seen || old.err == nil):
			r.log.Warn("a plugin is unhealthy", "plugin", name, "error", err)
		case err == nil && (!seen || old.err != nil):
			r.log.Info("a plugin is healthy", "plugin", name, "version", version)
		}
		return nil, nil
	})
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.health[name]
}

func (r *Registry) fingerprint(ctx context.Context, name string) (string, error) {
	plugin, err := r.Find(name)
	if err != nil {
		return "", err
	}
	return plugin.Fingerprint(ctx)
}

// Refresh fingerprints every plugin now, and drops those that are gone and that no volume uses.
func (r *Registry) Refresh(ctx context.Context, used map[string]bool) {
	wanted := map[string]bool{}
	maps.Copy(wanted, used)
	for _, name := range r.names() {
		wanted[name] = true
	}
	var checks sync.WaitGroup
	for name := range wanted {
		checks.Go(func() { r.check(ctx, name) })
	}
	checks.Wait()

	r.mu.Lock()
	defer r.mu.Unlock()
	for name, known := range r.health {
		known.listed = known.listed || used[name]
		if r.health[name] = known; !wanted[name] {
			delete(r.health, name)
		}
	}
	r.firstRoundDone()
}

// Statuses returns the built-in plugins, and the others that have been healthy or have volumes.
func (r *Registry) Statuses() []volume.PluginStatus {
	select {
	case <-r.firstRound:
	case <-time.After(time.Second): // One plugin that hangs must not hide the rest.
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	var list []volume.PluginStatus
	for _, name := range slices.Sorted(maps.Keys(r.health)) {
		if known := r.health[name]; known.listed {
			_, builtin := r.builtins[name]
			list = append(list, volume.PluginStatus{Name: name, Version: known.version, Builtin: builtin, Err: known.err})
		}
	}
	return list
}
