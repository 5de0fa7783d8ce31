package executable

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

const fingerprintTimeout = 5 * time.Second

type plugin struct {
	catalog *Catalog
	name    string
}

// isPlainName reports whether a name is safe for a script to join into a path or pass as an argument.
func isPlainName(name string) bool {
	return !strings.HasPrefix(name, "-") && !strings.HasPrefix(name, ".") &&
		!strings.ContainsFunc(name, func(r rune) bool { return r == '/' || unicode.IsControl(r) })
}

// Plan refuses what a plugin could not take safely.
func (p *plugin) Plan(req volume.Request) (volume.Plan, error) {
	for what, name := range map[string]string{"name": req.Name, "namespace": req.Namespace} {
		if !isPlainName(name) {
			return volume.Plan{}, volume.ErrInvalid.Errorf("the %s %q cannot be given to plugin %q, which may join it into a path: leave out /, control characters and a leading - or a leading dot", what, name, p.name)
		}
	}
	// Joined to the volumes directory, such a name would be another volume's entry.
	if _, err := os.Lstat(filepath.Join(req.VolumesDir, req.Name)); err == nil && req.First && ident.IsUUID(req.Name) {
		return volume.Plan{}, volume.ErrInvalid.Errorf("the name %q is another volume's ID: choose another", req.Name)
	}
	return volume.Plan{Bytes: req.MinBytes}, nil
}

func (p *plugin) Fingerprint(ctx context.Context) (string, error) {
	return call(ctx, p, run{operation: "fingerprint"}, parseVersion)
}

func (p *plugin) Create(ctx context.Context, req volume.Request) (volume.Answer, error) {
	env := append(p.environment(req),
		"DHV_CAPACITY_MIN_BYTES="+strconv.FormatInt(req.MinBytes, 10),
		"DHV_CAPACITY_MAX_BYTES="+strconv.FormatInt(req.MaxBytes, 10))
	return call(ctx, p, run{operation: "create", volume: req.ID, env: env}, parseAnswer)
}

func (p *plugin) Delete(ctx context.Context, req volume.Request) error {
	env := append(p.environment(req), "DHV_CREATED_PATH="+req.Path)
	_, err := call[struct{}](ctx, p, run{operation: "delete", volume: req.ID, env: env}, nil)
	return err
}

func (p *plugin) environment(req volume.Request) []string {
	parameters := map[string]string{} // Never null.
	maps.Copy(parameters, req.Parameters)
	encoded, _ := json.Marshal(parameters) // Strings always encode.
	cfg := p.catalog.cfg
	return []string{
		"DHV_VOLUMES_DIR=" + req.VolumesDir,
		"DHV_PLUGIN_DIR=" + cfg.Dir,
		"DHV_NAMESPACE=" + req.Namespace,
		"DHV_VOLUME_NAME=" + req.Name,
		volumeIDVariable + req.ID,
		"DHV_NODE_ID=" + cfg.NodeID,
		"DHV_NODE_POOL=" + cfg.NodePool,
		"DHV_PARAMETERS=" + string(encoded),
	}
}

// call runs one operation, and returns what parse makes of its output. Without parse, the output is ignored.
func call[T any](ctx context.Context, p *plugin, r run, parse func([]byte) (T, error)) (result T, _ error) {
	cfg := p.catalog.cfg
	limit, fix := cfg.Timeout, "fix the plugin, or raise --plugin-timeout"
	if r.volume == "" {
		limit, fix = fingerprintTimeout, "a fingerprint should do no real work"
	} else {
		slots := p.catalog.slotsOf(p.name)
		if slots.Acquire(ctx, 1) != nil {
			return result, fmt.Errorf("wait for the other runs of plugin %q: %w", p.name, context.Cause(ctx))
		}
		defer slots.Release(1)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("no answer within %s: %s", limit, fix))
	defer cancel()
	r.path, r.wantsOutput = filepath.Join(cfg.Dir, p.name), parse != nil
	began := time.Now()
	out, err := p.catalog.execute(ctx, r)
	if err == nil && parse != nil {
		result, err = parse(out)
	}
	if cfg.Observe != nil {
		cfg.Observe(p.name, r.operation, time.Since(began), err)
	}
	if err == nil {
		return result, nil
	}
	if flaw := flawOf(r.path); flaw != "" && cfg.MountNS == "" {
		return result, fmt.Errorf("%s of plugin %q failed, since %s (%w)", r.operation, p.name, flaw, err)
	}
	return result, fmt.Errorf("%s of plugin %q failed: %w", r.operation, p.name, err)
}
