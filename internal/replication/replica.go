// Package replication keeps a volume's other homes: it syncs standbys, hands volumes over, promotes and moves them.
// It stores nothing. It decides when to talk to whom; the package ownership decides what may follow from an answer,
// and the engine does that.
//
// Each volume with other homes has a follower, which is woken by a change and by the clock. On the primary it syncs
// each standby, and on a standby it asks after the primary. Every message and every answer carries its sender's
// record, so any one that gets through settles whatever was lost before it. Since a node that was down may know
// none of the present homes, each home also asks every other node once; see survey.go. No lock of the engine's is held
// while another node is waited for.
package replication

import (
	"context"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/time/rate"

	"github.com/hostpath-csi/hostpath-csi/internal/support/keylock"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Peers is the way to the other nodes.
type Peers interface {
	// Confer sends a message, and after it what body writes unless that is nil, and returns the answer. It makes one attempt.
	Confer(ctx context.Context, node string, message []byte, body func(io.Writer) error) ([]byte, error)
	// Answering returns the other nodes that answer promptly.
	Answering(ctx context.Context) []string
	// Holders returns the nodes that can hold volumes: those that answer, and those that are silent and not forgotten.
	Holders(ctx context.Context) (answering, silent []string)
	// IsForgotten reports whether an operator has said that a node is gone for good.
	IsForgotten(node string) bool
	// PoolNodes is Answering for the wanted nodes of this node's pool. It rides out a restart if they are fewer than enough.
	PoolNodes(ctx context.Context, enough int, unwanted func(node string) bool) []string
}

// Service keeps the other homes of one node's volumes.
type Service struct {
	store Store
	peers Peers
	node  string
	log   hclog.Logger
	// lifetime ends when the engine closes.
	lifetime context.Context
	limiter  *rate.Limiter // nil for no limit
	stopping atomic.Bool
	// creating has a lock for each name, which is held until a new volume has its standbys.
	creating keylock.Set

	mu        sync.Mutex
	followers map[string]*follower
}

// Config is what a Service is made of.
type Config struct {
	Node  string // this node's key
	Store Store
	Peers Peers
	Log   hclog.Logger
	// BytesPerSecond limits all syncs together, unless it is 0.
	BytesPerSecond int64
}

// New returns a service whose background work, once started, goes on until lifetime ends.
func New(lifetime context.Context, cfg Config) *Service {
	s := &Service{store: cfg.Store, peers: cfg.Peers, node: cfg.Node, log: cfg.Log, lifetime: lifetime, followers: map[string]*follower{}}
	if cfg.BytesPerSecond > 0 {
		s.limiter = rate.NewLimiter(rate.Limit(cfg.BytesPerSecond), throttledBytes)
	}
	return s
}

// Start follows the volumes that have other homes, until the engine closes.
func (s *Service) Start() {
	s.store.Records.Follow(s)
	go s.keepSurveying()
	go s.keepExpiring()
}

// Changed implements engine.Follower.
func (s *Service) Changed(id string) { s.follower(id).wake() }

// follower returns a volume's follower, and starts one if need be.
func (s *Service) follower(id string) *follower {
	s.mu.Lock()
	defer s.mu.Unlock()
	f := s.followers[id]
	if f == nil {
		f = &follower{Service: s, id: id, woken: make(chan struct{}, 1), contacts: map[string]*contact{}, others: map[string]sighting{}}
		s.followers[id] = f
		go f.follow()
	}
	return f
}

// leave reports whether a follower may end, which it may once its volume has gone from this node.
func (s *Service) leave(f *follower) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if rec := s.store.Records.Record(f.id); rec != nil && rec.Replica != nil {
		return false
	}
	delete(s.followers, f.id)
	return true
}

// wholeID returns the ID by which callers know a record.
func wholeID(rec *state.Volume) string { return ident.Join(rec.ID, rec.BornOn) }

// pause waits for a time, and reports false if the context ends first.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
