package engine

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/health"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/room"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/snapshots"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/views"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/volumes"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/changes"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/plugins"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/snapshotter"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Config configures an Engine. Only Catalog and Remote may be nil.
type Config struct {
	disk.Layout
	Policy        disk.Policy
	Static        []disk.NamedDir
	PluginDir     string // kept clear of volumes
	StrictRestore bool   // refuse to open while a volume's plugin is missing
	// KeepDeleted is how long a deleted volume can be undeleted. InlineMaxBytes is 0 to allow no inline volumes.
	KeepDeleted    time.Duration
	InlineMaxBytes int64
	// AllowsStandbys says that replication will stand on the engine.
	AllowsStandbys bool
	// NoTracking keeps the engine from using BPF.
	NoTracking bool

	Builtins     map[string]volume.Plugin
	Registered   volume.Plugin // serves the parameter "path"
	Catalog      volume.Catalog
	Snapshotters func(*transfer.Copier) snapshotter.Set
	Attacher     volume.Attacher
	Remote       volume.Remote
	Log          hclog.Logger
}

// Open checks and loads a node's state, or makes its first.
func Open(cfg Config) (*Engine, error) {
	dataDir := disk.NewDataDir(cfg.Layout)
	e := new(Engine)
	h := &e.handle
	if err := h.load(cfg, dataDir); err != nil {
		return nil, err
	}
	e.wire(cfg, dataDir.Ballast)

	tracked := h.Copier.Changes().Recover()
	known := func(id string) bool { return h.Volumes.ByID(id) != nil }
	if err := dataDir.Ballast.Spend(func() error { return h.Attacher.Recover(h.Work.Context(), known) }); err != nil {
		return nil, errors.Join(err, e.Close(context.Background()))
	}
	// The attacher has just taken off the last driver's own mounts, which may have been an image's only one.
	for _, id := range tracked {
		go func() { // Its disk may hang.
			if len(h.Attacher.Mounts(id)) == 0 {
				h.Copier.Changes().Unmounted(id)
			}
		}()
	}
	dataDir.Ballast.Refill()
	return e, nil
}

// load opens the storage and the records.
func (h *Handle) load(cfg Config, dataDir *disk.DataDir) (err error) {
	h.NodeKey, h.Log, h.Attacher = ident.NodeKey(cfg.NodeID), cfg.Log, cfg.Attacher
	if h.Disks, err = disk.NewSet(cfg.Layout, cfg.Policy); err != nil {
		return err
	}
	h.Plugins = plugins.New(cfg.Builtins, cfg.Catalog, cfg.Log)
	logs := changes.New(changes.Config{
		Dir: filepath.Join(cfg.DataDir, "changes"), RunDir: cfg.RunDir(), IsOff: cfg.NoTracking, Log: cfg.Log,
		IsWanted: func(id string) bool {
			rec := h.Volumes.RecordOf(id)
			return volume.IsProtected(rec) && rec.Phase == state.Ready
		},
	})
	h.Attacher.Watch(logs)
	h.Copier = transfer.NewCopier(h.Disks, cfg.Attacher, logs)
	h.Snapshotters = cfg.Snapshotters(h.Copier)
	h.Backings = backing.NewNode(backing.Config{
		Disks: h.Disks, Ballast: dataDir.Ballast, Plugins: h.Plugins, Registered: cfg.Registered, Inspect: cfg.Attacher.Inspect,
		Record: func(id string) *state.Volume { return h.Volumes.RecordOf(id) }, RunDir: cfg.RunDir(), PluginDir: cfg.PluginDir,
	})
	if err := h.Backings.CheckStatics(cfg.Static); err != nil {
		return err
	}
	var stored state.Contents
	h.Store, stored, err = records.Open(dataDir, h.Disks, h.Log, func(c state.Contents) error {
		if cfg.StrictRestore {
			if err := checkPlugins(h.Plugins, c); err != nil {
				return err
			}
		}
		return records.VetPools(h.Disks, c)
	})
	if err != nil {
		return err
	}
	h.Work, h.Chores = work.New(h.Log), work.NewChores(h.Log)
	h.Volumes = live.NewVolumes(live.Config{NodeKey: h.NodeKey, Work: h.Work, Store: h.Store, Disks: h.Disks, Backings: h.Backings, Attacher: h.Attacher}, stored.Volumes)
	h.Snapshots = live.NewSnapshots(h.Store, stored.Snapshots)
	for _, declared := range cfg.Static {
		if err := h.Volumes.AddStatic(declared); err != nil {
			h.Log.Warn("ignoring a static volume", "name", declared.Name, "error", err)
			h.Chores.Fail("static/"+declared.Name, disk.Default, volume.NewImpairment(volume.StaticIgnored,
				"the static volume %q is not served (%v): give it another name or directory, and restart the driver", declared.Name, err))
		}
	}
	return nil
}

func checkPlugins(registry *plugins.Registry, stored state.Contents) error {
	for _, rec := range stored.Volumes {
		if _, err := registry.Find(rec.Plugin); err != nil && !rec.Borrowed {
			return fmt.Errorf("volume %q cannot be restored, and --strict-restore is set: %w", rec.Name, err)
		}
	}
	return nil
}

// wire builds the operations, from the lowest up.
func (e *Engine) wire(cfg Config, ballast *disk.Ballast) {
	h := &e.handle
	h.Room = room.New(room.Config{
		Log: h.Log, Work: h.Work, Store: h.Store, Volumes: h.Volumes, Snapshots: h.Snapshots,
		Disks: h.Disks, Backings: h.Backings, Snapshotters: h.Snapshotters, Copier: h.Copier,
	})
	h.SnapshotOps, e.groups, e.deletedSnapshots = snapshots.New(snapshots.Config{
		NodeKey: h.NodeKey, Log: h.Log, Work: h.Work, Chores: h.Chores, Store: h.Store, Volumes: h.Volumes, Snapshots: h.Snapshots,
		Disks: h.Disks, Ballast: ballast, Plugins: h.Plugins, Backings: h.Backings, Snapshotters: h.Snapshotters, Copier: h.Copier, Room: h.Room,
		// A volume is replayed before it is copied, and a revert takes a snapshot. So each of the two needs the other.
		PinVolume: func(ctx context.Context, id string) (*transfer.Source, error) {
			return h.Ops.Sources.PinVolume(ctx, id)
		},
	})
	h.Ops = volumes.New(volumes.Config{
		NodeKey: h.NodeKey, Log: h.Log, Work: h.Work, Chores: h.Chores, Store: h.Store, Volumes: h.Volumes, Snapshots: h.Snapshots,
		Disks: h.Disks, Ballast: ballast, Plugins: h.Plugins, Backings: h.Backings, Snapshotters: h.Snapshotters, Copier: h.Copier,
		Attacher: h.Attacher, Room: h.Room, SnapshotOps: h.SnapshotOps, Remote: cfg.Remote,
		KeepDeleted: cfg.KeepDeleted, InlineMaxBytes: cfg.InlineMaxBytes, AllowsStandbys: cfg.AllowsStandbys,
	})
	h.Views = views.New(views.Config{
		Work: h.Work, Volumes: h.Volumes, Snapshots: h.Snapshots, Disks: h.Disks, Backings: h.Backings, Snapshotters: h.Snapshotters, Copier: h.Copier,
		Attacher: h.Attacher, SnapshotOps: h.SnapshotOps, Sources: h.Ops.Sources,
	})
	h.Health = health.New(health.Config{
		Work: h.Work, Chores: h.Chores, Store: h.Store, Volumes: h.Volumes, Snapshots: h.Snapshots,
		Disks: h.Disks, Plugins: h.Plugins, Backings: h.Backings, Attacher: h.Attacher, Room: h.Room, Copier: h.Copier,
	})
	e.maintenance = newMaintenance(*h, e.deletedSnapshots, ballast)
}
