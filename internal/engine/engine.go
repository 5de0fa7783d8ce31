package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/plugins"
	"github.com/hostpath-csi/hostpath-csi/internal/support/keylock"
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
	StrictRestore bool
	// KeepDeleted is how long a deleted volume can be undeleted. InlineMaxBytes is 0 to allow no inline volumes.
	KeepDeleted    time.Duration
	InlineMaxBytes int64

	Builtins   map[string]volume.Plugin
	Registered volume.Plugin
	Catalog    volume.Catalog
	Attacher   volume.Attacher
	Remote     volume.Remote
	Log        hclog.Logger
}

// Engine is one node's volumes and snapshots. It and its groups of operations are safe for concurrent use.
type Engine struct {
	parts       *parts
	volumes     *Volumes
	mounts      *Mounts
	snapshots   *Snapshots
	exports     *Exports
	health      *Health
	groups      *Groups
	deleted     *Deleted
	inline      *Inline
	schedules   *Schedules
	reverts     *Reverts
	replicas    *Replicas
	backups     *Backups
	maintenance *maintenance

	closing  sync.Once
	closeErr error
}

// parts are what the operations work on. Each guards its own state.
type parts struct {
	nodeKey   string
	log       hclog.Logger
	work      *worker
	disks     *disk.Set
	ballast   *disk.Ballast
	store     *records.Store
	volumes   *records.Table[state.Volume, *liveVolume]
	snapshots *records.Table[state.Snapshot, *liveSnapshot]
	plugins   *plugins.Registry
	backings  *backing.Node
	copier    *transfer.Copier
	attacher  volume.Attacher
	room      *roomKeeper
	chores    chores
	// onSchedule, if set, is told of each volume whose schedule has begun or changed.
	onSchedule atomic.Pointer[func(id string)]

	// follower, if set, is told of each volume with other homes that has changed.
	follower atomic.Pointer[Follower]
	// repository, if set, has the backups. It is told of each volume that has changed.
	repository atomic.Pointer[Repository]
	// verifying is the trial restore that is under way. It gives its room to any request.
	verifying atomic.Pointer[backgroundRun]
	// momentLocks has a lock for the moments of each such volume; see Replicas.withMoments.
	momentLocks keylock.Set
	// interrupted gives, for each disk, what its record log says of the creations that the last run had begun.
	interrupted map[*disk.Disk]func() records.Logged
}

// Open checks and loads a node's state.
func Open(cfg Config) (*Engine, error) {
	p, err := openParts(cfg)
	if err != nil {
		return nil, err
	}
	replay := &replayer{parts: p}
	sources := &sources{p, replay, cfg.Remote}
	e := &Engine{parts: p, snapshots: &Snapshots{p, sources}, mounts: &Mounts{p, replay}, health: newHealth(p)}
	e.volumes = &Volumes{p, replay, sources, e.snapshots, cfg.KeepDeleted}
	e.exports, e.groups = &Exports{p, sources, e.snapshots}, &Groups{parts: p, snapshotOps: e.snapshots}
	e.deleted, e.schedules = &Deleted{p, e.volumes}, &Schedules{p, e.snapshots}
	e.inline, e.reverts = &Inline{p, e.volumes, e.mounts, cfg.InlineMaxBytes}, &Reverts{p, e.volumes}
	e.maintenance = &maintenance{parts: p, volumeOps: e.volumes, snapshotOps: e.snapshots, deleted: e.deleted, inline: e.inline}
	e.replicas, e.backups = &Replicas{p, e.volumes}, &Backups{parts: p, volumeOps: e.volumes, exports: e.exports}
	p.room, replay.reverts, replay.replicas = newRoomKeeper(p), e.reverts, e.replicas

	known := func(id string) bool { return p.volumes.ByID(id) != nil }
	if err := p.ballast.Spend(func() error { return p.attacher.Recover(p.work.ctx, known) }); err != nil {
		return nil, errors.Join(err, e.Close(context.Background()))
	}
	p.ballast.Refill()
	return e, nil
}

func openParts(cfg Config) (_ *parts, err error) {
	dataDir := disk.NewDataDir(cfg.Layout)
	p := &parts{ballast: dataDir.Ballast, nodeKey: ident.NodeKey(cfg.NodeID), log: cfg.Log, attacher: cfg.Attacher, plugins: plugins.New(cfg.Builtins, cfg.Catalog, cfg.Log)}
	if p.disks, err = disk.NewSet(cfg.Layout, cfg.Policy); err != nil {
		return nil, err
	}
	p.copier = transfer.NewCopier(p.disks, cfg.Attacher)
	p.backings = backing.NewNode(backing.Config{
		Disks: p.disks, Ballast: p.ballast, Plugins: p.plugins, Registered: cfg.Registered, Inspect: cfg.Attacher.Inspect,
		Record: p.volumeRecord, RunDir: cfg.RunDir(), PluginDir: cfg.PluginDir,
	})
	if err := p.backings.CheckStatics(cfg.Static); err != nil {
		return nil, err
	}
	var stored state.Contents
	vet := func(c state.Contents) error {
		return cmp.Or(p.checkPlugins(c, cfg.StrictRestore), records.VetPools(p.disks, c))
	}
	if p.store, stored, err = records.Open(dataDir, p.disks, p.log, vet); err != nil {
		return nil, err
	}
	p.volumes = records.NewTable(p.store, records.Volumes, stored.Volumes, p.newVolume)
	p.snapshots = records.NewTable(p.store, records.Snapshots, stored.Snapshots, func(*state.Snapshot) *liveSnapshot { return new(liveSnapshot) })
	p.addStatics(cfg.Static)

	p.interrupted = map[*disk.Disk]func() records.Logged{}
	for _, d := range p.disks.All() {
		p.interrupted[d] = sync.OnceValue(func() records.Logged { return records.ReadLog(d, p.isBeingCreated) })
	}
	p.work = newWorker(p.log)
	return p, nil
}

func (p *parts) checkPlugins(stored state.Contents, strict bool) error {
	if !strict {
		return nil
	}
	for _, rec := range stored.Volumes {
		if _, err := p.plugins.Find(rec.Plugin); err != nil && !rec.Borrowed {
			return fmt.Errorf("volume %q cannot be restored, and --strict-restore is set: %w", rec.Name, err)
		}
	}
	return nil
}

// addStatics lists the volumes that the configuration declares.
func (p *parts) addStatics(statics []disk.NamedDir) {
	for _, declared := range statics {
		if p.volumes.ByName(declared.Name) != nil {
			p.ignoreStatic(declared, errors.New("another volume has its name"))
			continue
		}
		rec, b, err := p.backings.NewStatic(declared, p.store.NewMeta(state.User))
		if err != nil {
			p.ignoreStatic(declared, err)
			continue
		}
		v := &liveVolume{backing: b}
		v.replayed.Store(true)
		p.volumes.Add(v, rec)
	}
}

func (p *parts) ignoreStatic(declared disk.NamedDir, cause error) {
	p.log.Warn("ignoring a static volume", "name", declared.Name, "error", cause)
	p.chores.fail("static/"+declared.Name, disk.Default, volume.NewImpairment(volume.StaticIgnored,
		"the static volume %q is not served (%v): give it another name or directory, and restart the driver", declared.Name, cause))
}

// Start begins replay and the maintenance. Call it once, when Config.Remote can be used, and before any change.
func (e *Engine) Start() { e.maintenance.start() }

// Close waits for work under way until ctx ends, interrupts what is left, and releases the state. It unmounts
// nothing. Later calls return what the first did.
func (e *Engine) Close(ctx context.Context) error {
	e.closing.Do(func() {
		e.parts.work.stop(ctx)
		var hung error
		if e.closeErr, hung = watchdog.Ask(new(watchdog.Guard), watchdog.ShortWait, e.parts.store.Close); hung != nil {
			e.closeErr = fmt.Errorf("the state file was left open, since its disk %w", hung)
		}
	})
	return e.closeErr
}

// Lifetime ends when Close begins. Together with Log, it is for work that is done on top of the engine.
func (e *Engine) Lifetime() context.Context { return e.parts.work.accepting }

// Log returns the engine's logger.
func (e *Engine) Log() hclog.Logger { return e.parts.log }

// NodeKey returns the node's topology value, which ends the ID of all that it makes.
func (e *Engine) NodeKey() string { return e.parts.nodeKey }

// Volumes returns the operations that make, find, change and remove volumes.
func (e *Engine) Volumes() *Volumes { return e.volumes }

// Mounts returns the operations that bring volumes to workloads.
func (e *Engine) Mounts() *Mounts { return e.mounts }

// Snapshots returns the operations on snapshots.
func (e *Engine) Snapshots() *Snapshots { return e.snapshots }

// Groups returns the operations on group snapshots.
func (e *Engine) Groups() *Groups { return e.groups }

// Schedules returns what a scheduler of snapshots needs.
func (e *Engine) Schedules() *Schedules { return e.schedules }

// Reverts returns the operation that puts a snapshot's content back.
func (e *Engine) Reverts() *Reverts { return e.reverts }

// Replicas returns what the keeper of volumes' other homes needs.
func (e *Engine) Replicas() *Replicas { return e.replicas }

// Backups returns what the keeper of backups needs.
func (e *Engine) Backups() *Backups { return e.backups }

// Owners returns the operations that say which tenant a volume belongs to.
func (e *Engine) Owners() *Owners { return &Owners{e.parts} }

// Deleted returns the operations on volumes that are deleted but not yet purged.
func (e *Engine) Deleted() *Deleted { return e.deleted }

// Inline returns the operations on volumes that last only for as long as their pods.
func (e *Engine) Inline() *Inline { return e.inline }

// Exports returns the operations that stream volumes and snapshots.
func (e *Engine) Exports() *Exports { return e.exports }

// Health returns the operations that tell how volumes, disks, plugins and the state are.
func (e *Engine) Health() *Health { return e.health }

// HoldsAny reports whether there is a volume or a snapshot.
func (e *Engine) HoldsAny() bool { return e.parts.volumes.Len()+e.parts.snapshots.Len() > 0 }

// Replaying returns how many volumes still await their replay since the start.
func (e *Engine) Replaying() int { return int(e.maintenance.replaying.Load()) }

// Fingerprint checks every plugin now.
func (e *Engine) Fingerprint() { e.maintenance.fingerprint() }

// Backup writes a consistent copy of the state file.
func (e *Engine) Backup(w io.Writer) error { return e.parts.store.Backup(w) }
