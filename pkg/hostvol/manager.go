package hostvol

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/ident"
	"github.com/hostpath-csi/hostpath-csi/internal/keylock"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// NamedDir is a directory with a name: a disk or a static volume.
type NamedDir struct {
	Name string
	Dir  string
}

// Layout says where a node keeps its state and its volumes.
type Layout struct {
	NodeID  string
	DataDir string
	Disks   []NamedDir // beside "default", which is DataDir unless it is named here
	// IdentityFile, if set, keeps the state's ID on another disk than the state. A data directory whose disk has
	// failed to mount is then not taken for a new install.
	IdentityFile string
}

// Reserve is the part of each disk that is never promised: the larger of the two.
type Reserve struct {
	Bytes    int64
	Fraction float64
}

// Config configures a Manager.
type Config struct {
	Layout
	Overcommit    float64
	Reserve       Reserve
	Static        []NamedDir
	PluginDir     string // kept clear of volumes
	StrictRestore bool

	Builtins   map[string]Plugin // must hold "mkdir" and "image", the defaults
	Registered Plugin            // serves the parameter "path"
	Catalog    Catalog
	Attacher   Attacher
	Remote     Remote // nil for a node on its own
	Log        hclog.Logger
}

// Manager is one node's volumes and snapshots. It is safe for concurrent use.
type Manager struct {
	cfg        Config
	key        string
	log        hclog.Logger
	dirLock    *os.File
	store      *state.Store
	stateWatch stateWatch
	ballast    *ballast
	disks      []*disk
	plugins    *registry

	runDir, pluginDir string // resolved

	// Changes take the lock of a name, which a volume has before it has an ID and until its record is gone.
	volumeLocks, snapshotLocks keylock.Set
	// A freeze takes the lock of its volume's ID, and so does whatever would block in the kernel on that freeze.
	freezeLocks keylock.Set

	headerMu sync.Mutex // taken before mu
	header   state.Header

	mu        sync.Mutex
	volumes   index[*volume]
	snapshots index[*snapshot]
	paths     pathIndex
	leftovers map[string]*state.Volume
	unheard   map[attempt]failure

	ctx       context.Context // of work, which outlives its callers
	cancel    context.CancelFunc
	closing   chan struct{}
	work      sync.WaitGroup
	chores    sync.WaitGroup
	replaying atomic.Int64
	purge     chan struct{}
	walkers   chan struct{}
}

// Open checks and loads a node's state.
func Open(cfg Config) (*Manager, error) {
	m := &Manager{
		cfg: cfg, key: ident.NodeKey(cfg.NodeID), log: cfg.Log,
		paths: newPathIndex(), unheard: map[attempt]failure{},
		closing: make(chan struct{}), purge: make(chan struct{}, 1), walkers: make(chan struct{}, maxWalkers),
	}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	m.plugins = newRegistry(cfg)
	m.runDir, m.pluginDir = cfg.RunDir(), fspath.Resolve(cfg.PluginDir)
	if err := m.load(); err != nil {
		return nil, errors.Join(err, m.release())
	}
	return m, nil
}

// Start begins replay and the periodic chores. Call it once Remote can be used, and before any change.
func (m *Manager) Start() {
	volumes, snapshots := m.volumeList(), m.snapshotList()
	m.replaying.Store(int64(len(volumes)))
	m.chores.Go(func() { m.replayAll(volumes, snapshots) })
	m.chores.Go(m.purgeLoop)
	m.chores.Go(m.choreLoop)
}

// Close waits for work under way until ctx ends, interrupts what is left, and releases the state.
// It unmounts nothing.
func (m *Manager) Close(ctx context.Context) error {
	m.mu.Lock()
	close(m.closing)
	m.mu.Unlock()
	defer context.AfterFunc(ctx, m.cancel)()
	m.work.Wait()
	m.cancel()
	m.chores.Wait()
	return m.release()
}

func (m *Manager) release() error {
	m.cancel()
	var errs []error
	if m.store != nil {
		errs = append(errs, m.store.Close())
	}
	if m.dirLock != nil {
		errs = append(errs, m.dirLock.Close())
	}
	return errors.Join(errs...)
}

// NodeKey returns the node's topology value, which ends each of its IDs.
func (m *Manager) NodeKey() string { return m.key }

// Backup writes a consistent copy of the state file.
func (m *Manager) Backup(w io.Writer) error {
	// A restore takes a volume of the backup that has no label for one that was deleted since.
	for _, d := range m.disks {
		_ = durable.Sync(d.labels.path)
	}
	return m.store.Backup(w)
}

const choreInterval = 30 * time.Second

func (m *Manager) choreLoop() {
	ticker := time.NewTicker(choreInterval)
	defer ticker.Stop()
	for {
		m.Fingerprint()
		select {
		case <-m.closing:
			return
		case <-ticker.C:
		}
		m.retryRemovals()
		m.reallocateAll()
		m.tidyLabels(false)
		m.wakePurge()
	}
}

// local returns the part of an ID that names something on this node.
func (m *Manager) local(noun, id string) (string, error) {
	local, key, ok := ident.Split(id)
	switch {
	case !ok:
		return "", notFound(noun, id)
	case key != m.key:
		return "", ErrUnavailable.Errorf("%s %s is on node %q, and this is node %q: call that node, or connect the two with --peers", noun, id, key, m.key)
	}
	return local, nil
}

func notFound(noun, id string) error {
	return ErrNotFound.Errorf("%s %q does not exist: see \"hostpath-csi %s list\"", noun, id, noun)
}

// about puts the volume's or snapshot's name before an error.
func about(noun, name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s %q: %w", noun, name, err)
}
