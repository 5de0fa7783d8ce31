package hostvol

import (
	"context"
	"errors"
	"maps"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/schedule"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/attach"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/builtins"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol/registered"
)

type (
	// Layout says where a node keeps its state and its volumes.
	Layout = disk.Layout
	// NamedDir is a disk of a Layout.
	NamedDir = disk.NamedDir
	// Volume describes a volume.
	Volume = volume.Volume
)

// Config configures a Manager. Only the Layout's NodeID and DataDir are required.
type Config struct {
	Layout
	Builtins map[string]Plugin // by name; they are added to the driver's own
}

// Manager is one node's volumes and snapshots. It is safe for concurrent use.
type Manager engine.Engine

// Open checks and loads a node's state, or makes its first.
func Open(cfg Config) (*Manager, error) {
	if cfg.NodeID == "" || cfg.DataDir == "" {
		return nil, errors.New("the configuration has no NodeID or no DataDir: give both")
	}
	all, log := builtins.All(cfg.VolumeDirs()), hclog.NewNullLogger()
	maps.Copy(all, cfg.Builtins)
	e, err := engine.Open(engine.Config{
		Layout: cfg.Layout, Policy: disk.Policy{Overcommit: 1}, Builtins: all, Registered: registered.Plugin{},
		Snapshotters: builtins.Snapshotters, Attacher: attach.New(cfg.RunDir(), log), Log: log,
	})
	return (*Manager)(e), err
}

// Start begins replay, the maintenance and the volumes' schedules. Call it once, before the manager is served.
func (m *Manager) Start() {
	e := (*engine.Engine)(m)
	scheduled := schedule.NewNode(e.Handle())
	e.Start()
	schedule.Start(e.Lifetime(), schedule.Config{Volumes: scheduled, Snapshots: e.Snapshots(), Log: e.Log()})
}

// Close waits for work under way until ctx ends, interrupts what is left, and releases the state. It unmounts
// nothing, and may be called again.
func (m *Manager) Close(ctx context.Context) error { return (*engine.Engine)(m).Close(ctx) }

// Get returns a volume.
func (m *Manager) Get(id string) (Volume, error) { return (*engine.Engine)(m).Volumes().Get(id) }
