package backup

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sync/semaphore"

	"github.com/hostpath-csi/hostpath-csi/internal/backup/restic"
	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/support/keylock"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// A node makes so many backups at once, and beside them as many restores. Each takes a restic, and so its memory.
const runsAtOnce = 2

// allRuns is more than the backups that are ever under way.
const allRuns = 1 << 20

// failureShown is how long the health of a volume without a schedule tells of a backup that has failed.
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
	ledger *ledger
	// directory is the repository if that is one, and lostWith names the disks that would be lost together with it.
	directory string
	lostWith  atomic.Pointer[[]string]

	// volumeLocks has one for each volume or snapshot, and one without a name for the making of the repository.
	volumeLocks keylock.Set
	// Each backup takes one of underWay, and whoever needs the repository to itself takes allRuns.
	underWay *semaphore.Weighted
	// These bound the runs of restic. One that is stalled gives its place to the next.
	saves, restores, trials *semaphore.Weighted
	restoring               table[*atomic.Int64] // the bytes written, by the ID of each backup that is being restored
	listedEarly             table[*time.Time]    // when each restore was asked for that has yet to call Find
	// hasUnindexed says that an interrupted backup may have sent data which the next cannot find.
	hasUnindexed atomic.Bool
	forgets      atomic.Int64 // counts the removals of snapshots that have begun or ended
	tidyFailures atomic.Int64 // in a row

	replan, tidyUp, reverify signal
	background               sync.WaitGroup
}

// takePlace waits for one of some places. release may be called more than once.
func takePlace(ctx context.Context, places *semaphore.Weighted) (release func(), _ error) {
	if err := places.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	return sync.OnceFunc(func() { places.Release(1) }), nil
}

// table is a map that is safe for concurrent use.
type table[T any] struct{ sync.Map }

// get returns the zero value for an ID that is absent.
func (t *table[T]) get(id string) T {
	found, _ := t.Load(id)
	value, _ := found.(T)
	return value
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
		saves: semaphore.NewWeighted(runsAtOnce), restores: semaphore.NewWeighted(runsAtOnce), trials: semaphore.NewWeighted(1), underWay: semaphore.NewWeighted(allRuns),
		replan: make(signal, 1), tidyUp: make(signal, 1), reverify: make(signal, 1), directory: cfg.Directory(),
	}
	s.restic = restic.New(cfg, s.installation, &restic.Cache{Dir: filepath.Join(dataDir, "backup-cache"), Room: func() int64 { return s.engine.RoomAt(dataDir) }})
	s.index = newIndex(s.restic, cfg, dataDir)
	var hasLedger bool
	s.ledger, hasLedger = openLedger(filepath.Join(dataDir, "backup-pending.json"), cfg.String(), s.log)
	s.hasUnindexed.Store(len(s.ledger.read().Unfinished) > 0)
	s.ledger.update(func(p *pending) {
		p.HasUnused = p.HasUnused || !hasLedger && s.index.hasSeen() // An earlier release forgot that at each stop.
		for id := range p.Unfinished {
			p.Unfinished[id] = time.Now() // It may have run until just now.
		}
	})
	s.engine.Use(s)
	return s
}

// Start follows the schedules, verifies backups and keeps the repository tidy, until the engine closes.
func (s *Service) Start() {
	s.background.Go(s.followSchedules)
	s.background.Go(s.keepTidy)
	s.background.Go(s.keepVerifying)
}

// Wait gives what Start began the time to end, and so to remove its locks. It gives up on work whose disk hangs.
func (s *Service) Wait() {
	_, _ = watchdog.Ask(new(watchdog.Guard), watchdog.ShortWait, func() bool {
		s.background.Wait()
		return true
	})
}

// Changed implements engine.Repository.
func (s *Service) Changed(volumeID string, replicated bool) {
	s.replan.send()
	s.reverify.send()
	// Another node may have backed it up since this one last looked.
	if replicated || s.index.known().volumes[volumeID] != nil {
		s.tidyUp.send()
	}
}

// Status implements engine.Repository.
func (s *Service) Status(volumeID string, rec *state.Volume) (status volume.BackupStatus) {
	if e, exists := newest(s.index.known().volumes[volumeID].backupsOf(rec.Restored)); exists {
		status.Last, status.LastBytes = e.Created, e.Bytes
	}
	if disks := s.lostWith.Load(); disks != nil {
		status.OnOwnDisk = rec.Managed && slices.Contains(*disks, rec.Disk)
	}
	p := s.ledger.read()
	if f, hasFailed := p.Failures[volumeID]; hasFailed && (time.Since(f.At) < failureShown || len(volume.BackupScheduleOf(rec)) > 0) {
		status.Failure = errors.New(f.Cause)
	}
	t := p.Trials[volumeID]
	if status.Verified, status.VerifySkipped = t.Passed, t.Skipped; t.Failure != "" {
		status.VerifyFailure = errors.New(t.Failure)
	}
	return status
}

// Problems implements engine.Repository.
func (s *Service) Problems() (problems []volume.Problem) {
	report := func(format string, cause string) {
		problems = append(problems, *volume.NewImpairment(volume.RepositoryFailing, format, cause))
	}
	p := s.ledger.read()
	if p.Damage != "" {
		report("%s; then run \"hostpath-csi backup check\" again", p.Damage)
	}
	if p.Tidying.Cause != "" {
		report("the repository for backups cannot be read or pruned, which is tried again: %s", p.Tidying.Cause)
	}
	if stall := s.restic.Stall(); stall != nil {
		report("a backup or a restore is stalled, and will be ended unless it goes on: %s", stall.Error())
	}
	return problems
}

// locate finds out which disks the repository is on. It hangs if the repository's directory does.
func (s *Service) locate() []string {
	if s.directory == "" {
		return nil
	}
	dir := s.directory
	for dir != "/" && fspath.IsAbsent(dir) { // The first backup makes it there.
		dir = filepath.Dir(dir)
	}
	disks := s.engine.DisksLostWith(dir)
	s.lostWith.Store(&disks)
	return disks
}
