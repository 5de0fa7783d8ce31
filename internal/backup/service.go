package backup

import (
	"context"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sync/semaphore"

	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/keylock"
	"github.com/hostpath-csi/hostpath-csi/internal/restic"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/watchdog"
)

// A node makes so many backups at once, and beside them as many restores. Each takes a restic, and so its memory.
const runsAtOnce = 2

// failureShown is how long the health of a volume tells of a backup that has failed.
const failureShown = time.Hour

// Peers is what a node needs of the others.
type Peers interface {
	// Initialise has another node make the repository, unless it is this one's turn or no other can.
	Initialise(ctx context.Context)
	// Holder returns the key of another node that has a copy of a volume, or nothing, and whether that is its primary.
	// It fails if a node that may have one is silent.
	Holder(ctx context.Context, volumeID string) (node string, isPrimary bool, _ error)
}

// Service makes, lists, restores and prunes the backups of one node.
type Service struct {
	engine       *engine.Backups
	peers        Peers
	log          hclog.Logger
	node         string
	installation string
	lifetime     context.Context

	restic *restic.Repository
	index  *index

	// volumeLocks has one for each volume or snapshot, and one without a name for the making of the repository.
	volumeLocks keylock.Set
	// Whoever removes garbage or checks the repository takes all of saves.
	saves, restores *semaphore.Weighted
	restoring       table[*progress] // by the ID of each backup that is being restored
	failures        table[*failure]  // by the ID of each volume whose last backup has failed
	toPrune         table[bool]      // by the ID of each volume with a new scheduled backup
	hasUnused       atomic.Bool      // the repository may hold data that no backup has

	replan, tidyUp signal
	background     sync.WaitGroup
}

// table is a map that is safe for concurrent use.
type table[T any] struct{ sync.Map }

// get returns the zero value for an ID that is absent.
func (t *table[T]) get(id string) T {
	found, _ := t.Load(id)
	value, _ := found.(T)
	return value
}

type failure struct {
	cause error
	at    time.Time
}

// signal wakes one goroutine, once for any number of sends.
type signal chan struct{}

func (s signal) send() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// New gives an engine that has not been started its repository. It runs nothing.
func New(e *engine.Engine, cfg restic.Config, dataDir string, peers Peers) *Service {
	s := &Service{
		engine: e.Backups(), peers: peers, log: e.Log(), node: e.NodeKey(), installation: e.Backups().Installation(), lifetime: e.Lifetime(),
		saves: semaphore.NewWeighted(runsAtOnce), restores: semaphore.NewWeighted(runsAtOnce), replan: make(signal, 1), tidyUp: make(signal, 1),
	}
	s.restic = restic.New(cfg, s.installation, filepath.Join(dataDir, "backup-cache"))
	s.index = newIndex(s.restic, cfg, dataDir)
	s.engine.Use(s)
	return s
}

// Start follows the schedules, and keeps the repository tidy, until the engine closes.
func (s *Service) Start() {
	s.background.Go(s.followSchedules)
	s.background.Go(s.keepTidy)
}

// Wait gives what Start began the time to end, and so to remove its locks. It gives up on work whose disk hangs.
func (s *Service) Wait() {
	_, _ = watchdog.Ask(new(watchdog.Guard), watchdog.ShortWait, func() bool {
		s.background.Wait()
		return true
	})
}

// Changed implements engine.Repository.
func (s *Service) Changed(volumeID string, travels bool) {
	s.replan.send()
	// Another node may have backed it up since this one last looked.
	if travels || s.index.known().volumes[volumeID] != nil {
		s.tidyUp.send()
	}
}

// Status implements engine.Repository.
func (s *Service) Status(volumeID string) (status volume.BackupStatus) {
	if h := s.index.known().volumes[volumeID]; h != nil {
		newest := h.newest()
		status.Last, status.LastBytes = newest.Created, newest.Bytes
	}
	if f := s.failures.get(volumeID); f != nil && time.Since(f.at) < failureShown {
		status.Failure = f.cause
	}
	return status
}
