package storm_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// cluster is three nodes, and the volumes that they should have.
type cluster struct {
	t       testing.TB
	nodes   []*node
	volumes []*volume
	// ctx ends with the first failure, and with it all that runs in the background.
	ctx  context.Context
	fail context.CancelCauseFunc
	busy sync.WaitGroup

	acknowledged, retried             atomic.Int64
	snapshots, reverts, verifications atomic.Int64
	comparedCopies, comparedSnapshots atomic.Int64
	// lastFault is when a fault has last begun or ended, in Unix nanoseconds.
	lastFault atomic.Int64

	mu      sync.Mutex
	journal []string
}

func newCluster(t testing.TB, storage rig.Storage) *cluster {
	t.Helper()
	sandbox.NeedRoot(t)
	sandbox.NeedMounts(t) // Without namespaces, the packet filter would be the machine's.
	sandbox.NeedTools(t, "nft", "setpriv", "losetup", "mkfs.xfs", "xfs_growfs")
	c, fleet := &cluster{t: t}, rig.NewFleet(t)
	c.ctx, c.fail = context.WithCancelCause(context.Background())
	for range 3 {
		c.nodes = append(c.nodes, addNode(t, fleet, storage))
	}
	t.Cleanup(c.end)
	fleet.Start()
	return c
}

// note adds to the journal, which is shown after a failure.
func (c *cluster) note(format string, args ...any) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.journal = append(c.journal, time.Now().UTC().Format("15:04:05.000 ")+fmt.Sprintf(format, args...))
}

// noteFault is note for the beginning or the end of a fault.
func (c *cluster) noteFault(format string, args ...any) {
	c.lastFault.Store(time.Now().UnixNano())
	c.note(format, args...)
}

func (c *cluster) end() {
	c.fail(nil)
	for _, n := range c.nodes {
		if err := n.heal(); err != nil {
			c.t.Error(err)
		}
		if !n.Running() {
			n.halt() // A workload may be waiting for a thaw.
		}
	}
	c.busy.Wait()
	if c.t.Failed() {
		c.t.Logf("seed %d; the end of the journal:\n%s", *seed, strings.Join(c.journal[max(len(c.journal)-60, 0):], "\n"))
	}
	if *keepLogs == "" {
		return
	}
	prefix := filepath.Join(*keepLogs, strings.ReplaceAll(c.t.Name(), "/", "-"))
	rig.Check(c.t, os.MkdirAll(*keepLogs, 0o700))
	err := os.WriteFile(prefix+".journal", []byte(strings.Join(c.journal, "\n")+"\n"), 0o600)
	for _, n := range c.nodes {
		err = errors.Join(err, os.WriteFile(prefix+"."+n.NodeID, []byte(n.Log()), 0o600))
	}
	rig.Check(c.t, err)
}

func (c *cluster) named(key string) *node {
	return c.nodes[slices.IndexFunc(c.nodes, func(n *node) bool { return n.NodeID == key })]
}

// logged counts how often the drivers have logged a text.
func (c *cluster) logged(text string) (count int) {
	for _, n := range c.nodes {
		count += strings.Count(n.Log(), text)
	}
	return count
}

func (c *cluster) each(fn func(*volume) error) (work []func() error) {
	for _, v := range c.volumes {
		work = append(work, func() error { return fn(v) })
	}
	return work
}

// job is work in the background.
type job struct{ left atomic.Int64 }

func (j *job) isDone() bool { return j.left.Load() == 0 }

// begin runs each function in the background. An error of any ends the test at its next await.
func (c *cluster) begin(work ...func() error) *job {
	j := &job{}
	j.left.Store(int64(len(work)))
	for _, fn := range work {
		c.busy.Go(func() {
			defer j.left.Add(-1)
			if err := fn(); err != nil {
				c.fail(err)
			}
		})
	}
	return j
}

// await waits until a condition holds. It needs no limit of its own, since all work in the background has one.
func (c *cluster) await(holds func() bool) {
	c.t.Helper()
	for c.ctx.Err() == nil && !holds() {
		time.Sleep(5 * time.Millisecond)
	}
	rig.Check(c.t, context.Cause(c.ctx))
}

// do runs work to its end.
func (c *cluster) do(work ...func() error) {
	c.t.Helper()
	c.await(c.begin(work...).isDone)
}

// patience is how long a request may go on failing while no fault begins or ends.
const patience = 90 * time.Second

// isPassing reports whether an orchestrator or a user would answer an error by trying again.
func isPassing(err error) bool {
	return slices.Contains([]codes.Code{codes.Unavailable, codes.Aborted, codes.DeadlineExceeded, codes.Canceled, codes.FailedPrecondition}, status.Code(err))
}

// notYet is a passing error for something that should come about by itself.
func notYet(format string, args ...any) error {
	return status.Errorf(codes.Unavailable, format, args...)
}

// insist repeats a request until it succeeds. Any error that is not a passing one is a failure.
func (c *cluster) insist(what string, try func(context.Context) error) error {
	return c.insistWithin(time.Second, what, try)
}

// insistWithin is insist with the time that the first try has.
func (c *cluster) insistWithin(limit time.Duration, what string, try func(context.Context) error) error {
	c.note("%s", what)
	var last string
	for began := time.Now(); c.ctx.Err() == nil; {
		// A short limit gives a request up in the middle, as callers do. It grows, so that a slow machine gets there.
		ctx, cancel := context.WithTimeout(c.ctx, limit)
		err := try(ctx)
		if ctx.Err() != nil {
			limit *= 2
		}
		cancel()
		switch waited := time.Since(began); {
		case err == nil:
			c.note("%s: done after %v", what, waited.Round(time.Millisecond))
			c.acknowledged.Add(1)
			return nil
		case !isPassing(err):
			return fmt.Errorf("%s: %w", what, err)
		case waited > patience && time.Since(time.Unix(0, c.lastFault.Load())) > patience:
			return fmt.Errorf("%s still fails after %v: %w", what, patience, err)
		case err.Error() != last:
			last = err.Error()
			c.note("%s: %s", what, last)
			c.retried.Add(1)
		}
		limit = min(limit, patience/3)
		time.Sleep(min(25*time.Millisecond+time.Since(began)/10, 250*time.Millisecond))
	}
	return context.Cause(c.ctx)
}
