package engine

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"testing"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/attach"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/builtins"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol/mkdir"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol/registered"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// faultyPlugin keeps a directory for each name, as many executables do, and fails as a test tells it to.
type faultyPlugin struct {
	dir       string
	made      error // what Create returns after it has made the directory
	deleteErr error
}

func (p *faultyPlugin) Fingerprint(context.Context) (string, error) { return "1", nil }

func (p *faultyPlugin) Create(_ context.Context, req volume.Request) (volume.Answer, error) {
	path := filepath.Join(p.dir, req.Name)
	return volume.Answer{Path: path}, cmp.Or(os.MkdirAll(path, 0o700), p.made)
}

func (p *faultyPlugin) Delete(_ context.Context, req volume.Request) error {
	if p.deleteErr != nil {
		return p.deleteErr
	}
	return os.RemoveAll(filepath.Join(p.dir, req.Name))
}

// fixture is an engine in this process, with the real attacher. Nothing is mounted, so it needs no privilege.
type fixture struct {
	*Engine
	t      *testing.T
	cfg    Config
	plugin *faultyPlugin
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{t: t, plugin: &faultyPlugin{dir: fspath.Resolve(t.TempDir())}}
	f.cfg = Config{
		Layout: disk.Layout{NodeID: "n1", DataDir: t.TempDir()}, Policy: disk.Policy{Overcommit: 1}, Log: hclog.NewNullLogger(),
		Builtins:     map[string]volume.Plugin{"mkdir": mkdir.Plugin{}, "by-name": f.plugin},
		Snapshotters: builtins.Snapshotters,
		Registered:   registered.Plugin{Roots: []string{f.plugin.dir}},
	}
	f.start()
	t.Cleanup(f.stop)
	return f
}

// start returns once all that the last run left has been reconciled.
func (f *fixture) start() {
	f.cfg.Attacher = attach.New(f.cfg.RunDir(), f.cfg.Log)
	var err error
	f.Engine, err = Open(f.cfg)
	check(f.t, err)
	f.maintenance.afterStart(f.handle.Volumes.All(), f.handle.Snapshots.All())
}

func (f *fixture) stop() { check(f.t, f.Close(f.t.Context())) }

// restartWith starts the engine on the state as a crash would have left it.
func (f *fixture) restartWith(crash func(*state.Contents)) {
	f.stop()
	path := filepath.Join(f.cfg.DataDir, "state.db")
	contents, err := state.Read(path)
	check(f.t, err)
	crash(&contents)
	check(f.t, state.Write(path, contents))
	f.start()
}

func (f *fixture) loseLog() { check(f.t, os.Truncate(filepath.Join(f.cfg.DataDir, "labels"), 0)) }

// spec asks for a volume of the plugin mkdir or by-name, or for a registered directory.
func (f *fixture) spec(kind string) volume.Spec {
	spec := volume.Spec{Name: "db", Size: volume.Range{Min: volume.MiB}, Parameters: map[string]string{"plugin": kind}}
	if kind == "registered" {
		spec.Parameters = map[string]string{"path": f.plugin.dir + "/db"}
		check(f.t, os.MkdirAll(f.plugin.dir+"/db", 0o700))
	}
	return spec
}

// withData makes a volume that holds one file.
func (f *fixture) withData(kind string) volume.Volume {
	v, err := f.Volumes().Create(f.t.Context(), f.spec(kind))
	check(f.t, err)
	check(f.t, os.WriteFile(v.Path+"/data", []byte("precious"), 0o600))
	return v
}

func hasData(dir string) bool { return !fspath.IsAbsent(dir + "/data") }
