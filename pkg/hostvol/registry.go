package hostvol

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sync/singleflight"

	"github.com/hostpath-csi/hostpath-csi/internal/ident"
)

// recheckAfter is how long a failed fingerprint is believed when a create asks for the plugin.
const recheckAfter = 2 * time.Second

// registry finds plugins and follows their health.
type registry struct {
	builtins   map[string]Plugin
	registered Plugin
	catalog    Catalog
	log        hclog.Logger

	firstRound     chan struct{}
	firstRoundDone func()

	shadowed sync.Map // the names that have been warned of

	checks singleflight.Group
	mu     sync.Mutex
	health map[string]pluginHealth
}

type pluginHealth struct {
	version string
	err     error
	checked time.Time
	listed  bool
}

func newRegistry(cfg Config) *registry {
	first := make(chan struct{})
	return &registry{
		builtins: cfg.Builtins, registered: cfg.Registered, catalog: cfg.Catalog, log: cfg.Log,
		firstRound: first, firstRoundDone: sync.OnceFunc(func() { close(first) }), health: map[string]pluginHealth{},
	}
}

// find returns the plugin of an existing volume, healthy or not.
func (r *registry) find(name string) (Plugin, error) {
	plugin, err := r.lookup(name)
	if err != nil {
		return nil, ErrPrecondition.Errorf("plugin %q is missing (%w): put it back in the plugin directory", name, err)
	}
	return plugin, nil
}

func (r *registry) lookup(name string) (Plugin, error) {
	if name == registeredPlugin {
		return r.registered, nil
	}
	if plugin, ok := r.builtins[name]; ok {
		return plugin, nil
	}
	return r.catalog.Lookup(name)
}

func (r *registry) names() []string {
	found, err := r.catalog.Names()
	if err != nil {
		r.log.Error("cannot list the plugin directory", "error", err)
	}
	for _, name := range found {
		if err := ident.CheckPluginName(name); err != nil {
			if _, told := r.shadowed.LoadOrStore(name, true); !told {
				r.log.Warn("an executable is not used", "plugin", name, "error", err)
			}
		}
	}
	found = slices.DeleteFunc(found, isReservedPlugin)
	return slices.Compact(slices.Sorted(slices.Values(slices.AppendSeq(found, maps.Keys(r.builtins)))))
}

func isReservedPlugin(name string) bool { return name == registeredPlugin || name == staticPlugin }

// healthy returns the plugin for a new volume.
func (r *registry) healthy(ctx context.Context, name string) (Plugin, error) {
	plugin, err := r.lookup(name)
	if err != nil {
		return nil, ErrInvalid.Errorf("there is no plugin %q on this node (%w): use one of %s", name, err, strings.Join(r.names(), ", "))
	}
	if name == registeredPlugin {
		return plugin, nil
	}
	r.mu.Lock()
	health, checked := r.health[name]
	r.mu.Unlock()
	if !checked || health.err != nil && time.Since(health.checked) > recheckAfter {
		health = r.check(ctx, name)
	}
	if health.err != nil {
		return nil, ErrPrecondition.Errorf("plugin %q is unhealthy: %w", name, health.err)
	}
	return plugin, nil
}

// check fingerprints a plugin and keeps the result.
func (r *registry) check(ctx context.Context, name string) pluginHealth {
	_, _, _ = r.checks.Do(name, func() (any, error) {
		version, err := r.fingerprint(ctx, name)
		r.mu.Lock()
		defer r.mu.Unlock()
		old, seen := r.health[name]
		_, builtin := r.builtins[name]
		r.health[name] = pluginHealth{cmp.Or(version, old.version), err, time.Now(), old.listed || builtin || err == nil}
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

func (r *registry) fingerprint(ctx context.Context, name string) (string, error) {
	plugin, err := r.find(name)
	if err != nil {
		return "", err
	}
	return plugin.Fingerprint(ctx)
}

// Fingerprint checks every plugin now, and drops those that are gone and have no volumes.
func (m *Manager) Fingerprint() {
	r := m.plugins
	wanted, used := map[string]bool{}, map[string]bool{}
	for _, name := range r.names() {
		wanted[name] = true
	}
	for _, v := range m.volumeList() {
		if name := v.record().Plugin; !isReservedPlugin(name) {
			wanted[name], used[name] = true, true
		}
	}
	var checks sync.WaitGroup
	for name := range wanted {
		checks.Go(func() { r.check(m.ctx, name) })
	}
	checks.Wait()

	r.mu.Lock()
	defer r.mu.Unlock()
	for name, health := range r.health {
		health.listed = health.listed || used[name]
		if r.health[name] = health; !wanted[name] {
			delete(r.health, name)
		}
	}
	r.firstRoundDone()
}

// Plugins returns the built-in plugins, and the others that have been healthy or have volumes.
func (m *Manager) Plugins() []PluginStatus {
	r := m.plugins
	select {
	case <-r.firstRound:
	case <-time.After(time.Second): // One plugin that hangs must not hide the rest.
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	var list []PluginStatus
	for _, name := range slices.Sorted(maps.Keys(r.health)) {
		if health := r.health[name]; health.listed {
			_, builtin := r.builtins[name]
			list = append(list, PluginStatus{Name: name, Version: health.version, Builtin: builtin, Err: health.err})
		}
	}
	return list
}
