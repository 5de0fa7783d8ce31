package replication

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/time/rate"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/fencing"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/history"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/schedule/queue"
	"github.com/hostpath-csi/hostpath-csi/internal/support/keylock"
)

// Peers is the way to the other nodes.
type Peers interface {
	protocol.Dialer
	// Answering returns the other nodes that answer promptly.
	Answering(ctx context.Context) []string
	// Holders returns the nodes that can hold volumes: those that answer, and those that are silent and not forgotten.
	Holders(ctx context.Context) (answering, silent []string)
	// IsForgotten reports whether an operator has said that a node is gone for good.
	IsForgotten(node string) bool
	// OtherVersion returns an error if one of the nodes is running, but speaks another version of the protocol.
	OtherVersion(nodes ...string) error
	// PoolNodes is Answering for the wanted nodes of this node's pool. It rides out a restart if they are fewer than enough.
	PoolNodes(ctx context.Context, enough int, unwanted func(node string) bool) []string
}

// Config is what a Service is made of.
type Config struct {
	Node  string // this node's key
	Store Store
	Peers Peers
	Log   hclog.Logger
	// BytesPerSecond limits all syncs together, unless it is 0.
	BytesPerSecond int64
	// HasOperator says that an operator is meant to run, so that volumes with failover=auto are fenced.
	HasOperator bool
}

// Service replicates one node's volumes.
type Service struct {
	node     string
	store    *Store
	peers    Peers
	log      hclog.Logger
	lifetime context.Context
	limiter  *rate.Limiter // nil for no limit
	stopping atomic.Bool
	leases   *fencing.Leases
	history  *history.Follower
	replicas *replicas
	// creating has a lock for each name, which is held until a new volume has its standbys.
	creating keylock.Set

	// All background work runs from these queues. All but the last are keyed by a volume's ID.
	reconciles, prunes, expansions, verifications, confirmations *queue.Queue[string]
	syncs                                                        *queue.Queue[syncKey]
}

// syncKey names one standby of one volume, so that a standby which is slow or down holds up no other.
type syncKey struct{ id, node string }

// The backoff after a failed sync doubles between these.
const firstRetry, longestRetry = time.Second, 16 * time.Second

// New returns a service whose background work, once started, goes on until lifetime ends.
func New(lifetime context.Context, cfg Config) *Service {
	s := &Service{node: cfg.Node, store: &cfg.Store, peers: cfg.Peers, log: cfg.Log, lifetime: lifetime}
	s.replicas = &replicas{store: s.store, byID: map[string]*replica{}, make: func(id string) *replica { return newReplica(s, id) }}
	if cfg.BytesPerSecond > 0 {
		s.limiter = rate.NewLimiter(rate.Limit(cfg.BytesPerSecond), throttledBytes)
	}
	s.reconciles = queue.New(queue.Config[string]{Run: s.replicas.perVolume((*replica).reconcile)})
	s.prunes = queue.New(queue.Config[string]{Run: s.replicas.perVolume((*replica).prune)})
	s.expansions = queue.New(queue.Config[string]{Run: s.replicas.perVolume((*replica).expand), MinBackoff: fastCheck, MaxBackoff: slowCheck})
	s.verifications = queue.New(queue.Config[string]{Run: s.replicas.perVolume((*replica).verifyIfDue), MinBackoff: time.Minute, MaxBackoff: 6 * time.Hour, Limit: 1})
	s.confirmations = queue.New(queue.Config[string]{Run: s.replicas.perVolume((*replica).askOtherHomes), Limit: surveyedAtOnce})
	s.leases = fencing.New(fencing.Config{
		Node: cfg.Node, HasOperator: cfg.HasOperator, Memory: cfg.Store.Leases, Records: cfg.Store.Records, Mounts: cfg.Store.Mounts, Replicas: parts{s}, Peers: cfg.Peers, Log: cfg.Log,
	})
	s.history = history.New(history.Config{Node: cfg.Node, Snapshots: cfg.Store.Snapshots, Fetcher: cfg.Store.History, Replicas: parts{s}, Peers: cfg.Peers, Log: cfg.Log})
	s.syncs = queue.New(queue.Config[syncKey]{MinBackoff: firstRetry, MaxBackoff: longestRetry, Run: func(ctx context.Context, key syncKey) (time.Duration, error) {
		if r := s.replicas.lookUp(key.id); r != nil {
			return r.primary.syncInBackground(ctx, key.node)
		}
		return queue.Never, nil
	}})
	return s
}

// Start begins the background work.
func (s *Service) Start() {
	s.leases.Start(s.lifetime)
	s.store.Records.Observe(s)
	s.confirmations.Start(s.lifetime)
	s.reconciles.Start(s.lifetime)
	s.prunes.Start(s.lifetime)
	s.expansions.Start(s.lifetime)
	s.syncs.Start(s.lifetime)
	s.history.Start(s.lifetime)
	s.verifications.Start(s.lifetime)

	started := time.Now()
	surveys := queue.New(queue.Config[struct{}]{Run: func(ctx context.Context, _ struct{}) (time.Duration, error) {
		s.survey(ctx)
		return min(max(time.Since(started), firstRetry), slowCheck), nil // Soon after a start, the other nodes are still being found.
	}})
	surveys.Add(struct{}{})
	surveys.Start(s.lifetime)
}

// Leases returns the node's leases.
func (s *Service) Leases() *fencing.Leases { return s.leases }

// Changed implements home.Observer.
func (s *Service) Changed(id string) { s.replicas.of(id).wake() }

// deadline is a time that goroutines share. Its zero value has passed.
type deadline struct{ at atomic.Pointer[time.Time] }

func (d *deadline) setIn(delay time.Duration) { d.at.Store(new(time.Now().Add(delay))) }

// remaining is positive until the deadline has passed.
func (d *deadline) remaining() time.Duration {
	if at := d.at.Load(); at != nil {
		return time.Until(*at)
	}
	return 0
}
