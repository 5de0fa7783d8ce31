package cluster

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/roster"
	"github.com/hostpath-csi/hostpath-csi/internal/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
)

// Forgetting is the outcome of Forget.
type Forgetting struct {
	Known  bool     // the node was known to hold something, or was forgotten already
	Told   []string // the nodes that have stored the news
	Untold []string // nodes and addresses that have not, and will hear it from the others
}

// Forget tells every node that one is gone for good. Its volumes and snapshots then count as deleted for as long as
// it does not answer. Nothing on it is touched, so all is back if it returns.
func (c *Cluster) Forget(ctx context.Context, key string) (f Forgetting, err error) {
	switch {
	case ident.NodeKey(key) != key:
		return f, hostvol.ErrInvalid.Errorf("%.80q is not the key of a node: see \"hostpath-csi node list\"", key)
	case c.directory == nil:
		return f, hostvol.ErrPrecondition.Errorf("this node has no --peers, so it knows of no other node to forget")
	}
	m := c.directory.members
	r := c.directory.callRoll(ctx, func(entry) bool { return true }, fully)
	if slices.Contains(r.keys, key) {
		return f, hostvol.ErrPrecondition.Errorf("node %q answers, so it is not gone: delete its volumes and snapshots instead, or stop its driver first", key)
	}
	m.refresh(ctx, r, time.Now())

	m.mu.Lock()
	defer m.mu.Unlock()
	f.Known = m.Get(key).Revision > 0
	m.Set(key, roster.Forgotten)
	for _, e := range r.entries {
		if e.err != nil && m.keyOf(e) == key {
			f.Known = true
			m.SeenAt(key, e.address)
		} else if e.err != nil && !c.directory.excuses(r, e) {
			f.Untold = append(f.Untold, e.label())
		}
	}
	stored, failed := m.exchangeWith(ctx, r, func(entry) bool { return true })
	f.Told, f.Untold = stored, append(f.Untold, failed...)
	if !c.self.GetGateway() && m.save() == nil {
		f.Told = append(f.Told, c.self.GetNodeKey())
	}
	if slices.Sort(f.Told); len(f.Told) == 0 {
		return f, hostvol.ErrUnavailable.Errorf("no node could store that %q is gone: try again when one of this release answers, and has room on its disk", key)
	}
	c.log.Warn("forgot a node", "node", key, "told", f.Told, "untold", f.Untold)
	return f, nil
}

// errForgotten is part of the error of a call for a node that has been forgotten, and does not answer.
var errForgotten = errors.New("has been forgotten")

// unlessForgotten turns the failure to reach a forgotten node into the news that what it held is gone. It asks the
// other nodes first, which may have heard of the forgetting, or of the node's return.
func (d *directory) unlessForgotten(ctx context.Context, key string, err error) error {
	if silence, ok := errors.AsType[*noAnswerError](err); !ok || silence.lasting {
		return err
	}
	d.members.refresh(ctx, d.callRoll(ctx, stale, briefly), time.Now().Add(-recent))
	if d.members.Get(key).Standing != roster.Forgotten {
		return err
	}
	return hostvol.ErrNotFound.Errorf("node %q %w, and so have its volumes and snapshots: they are back if it answers again", key, errForgotten)
}

// goneIsDone is for a call that has nothing left to do on a forgotten node.
func goneIsDone[Resp any](resp *Resp, err error) (*Resp, error) {
	if errors.Is(err, errForgotten) {
		return new(Resp), nil
	}
	return resp, err
}
