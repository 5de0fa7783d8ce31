package membership

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/discovery"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/roster"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
)

// round is the outcome of asking every address.
type round struct {
	keys    []string // of the nodes that answered, this one included; sorted
	missing []string // each address that did not, with the reason
	entries []entry
	found   discovery.Result
}

// probeAll finds all the nodes, waiting for each until the time that waitUntil gives.
func (d *Directory) probeAll(ctx context.Context, due func(entry) bool, waitUntil func(entry) time.Time) round {
	r := round{found: d.source.Current(ctx)}
	r.entries = d.probe(ctx, r.found.Addresses, due, waitUntil)
	if !d.self.GetGateway() {
		r.keys = append(r.keys, d.self.GetNodeKey())
	}
	for _, e := range r.entries {
		if e.err == nil && !e.node.GetGateway() {
			r.keys = append(r.keys, e.node.GetNodeKey())
		}
	}
	slices.Sort(r.keys)
	r.keys = slices.Compact(r.keys)
	for _, e := range r.entries {
		if e.err != nil && !d.hidesNoNode(r, e) {
			r.missing = append(r.missing, fmt.Sprintf("%s: %v", e.String(), e.err))
		}
	}
	if r.found.Blind {
		r.missing = append(r.missing, r.found.Err.Error())
	}
	return r
}

// hidesNoNode reports whether an address that does not answer can be ignored: it was a gateway's, or its node has
// moved or is forgotten.
func (d *Directory) hidesNoNode(r round, e entry) bool {
	return e.node.GetGateway() || slices.Contains(r.keys, e.node.GetNodeKey()) || d.IsForgotten(d.keyOf(e))
}

// EveryNode returns the keys of all discovered nodes, or an error if an address does not answer.
func (d *Directory) EveryNode(ctx context.Context) ([]string, error) {
	r, err := d.probeUntilAllAnswer(ctx)
	return r.keys, err
}

// EveryHolder is EveryNode, but also fails while a node that holds anything is missing from discovery.
func (d *Directory) EveryHolder(ctx context.Context) ([]string, error) {
	r, err := d.probeUntilAllAnswer(ctx)
	if err != nil {
		return nil, err
	}
	// A recent exchange of rosters is enough, unless it says that a node is missing.
	since := time.Now().Add(-recent)
	if len(d.missingNodes(r)) > 0 {
		since = time.Now()
	}
	d.refreshRoster(ctx, r, since)
	if missing := d.missingNodes(r); len(missing) > 0 {
		return nil, transport.NoAnswer("not every peer answers (node %s: %v)", missing[0].Key, errMissing)
	}
	return r.keys, nil
}

func (d *Directory) probeUntilAllAnswer(ctx context.Context) (r round, err error) {
	err = transport.Retry(ctx, func() error {
		r = d.probeAll(ctx, failedOrStale, func(e entry) time.Time {
			if e.err == nil {
				return fullWait(e)
			}
			return shortWait(e) // the retry does the waiting, and only if the address may hide a node
		})
		if len(r.missing) == 0 && len(r.keys) > 0 {
			return nil
		}
		d.refreshRoster(ctx, r, time.Now().Add(-recent)) // The others may know that a silent node is forgotten.
		return r.incompleteError()
	})
	return r, err
}

// AnsweringNodes returns the keys of the nodes that answer promptly, and an error only if none does.
func (d *Directory) AnsweringNodes(ctx context.Context) (keys []string, err error) {
	err = transport.Retry(ctx, func() error {
		r := d.probeAll(ctx, stale, shortWait)
		keys = r.keys
		if len(keys) == 0 {
			return r.incompleteError()
		}
		return nil
	})
	return keys, err
}

func (r round) incompleteError() error {
	switch {
	case len(r.missing) > 0:
		return transport.NoAnswer("not every peer answers (%s)", transport.JoinFew(r.missing, "; "))
	case r.found.Err != nil:
		return transport.NoAnswer("no storage node has been discovered yet (%v)", r.found.Err)
	default:
		return transport.NoAnswer("no storage node has been discovered yet: check that --peers lists them")
	}
}

// ResponsiveNodes returns the keys of the nodes that answer within a short wait, which may be none.
func (d *Directory) ResponsiveNodes(ctx context.Context) []string {
	return d.probeAll(ctx, stale, shortWait).keys
}

// Holders returns the keys of the nodes that answer within a short wait, and the nodes that may hold something and do
// not, by their keys or else their addresses.
func (d *Directory) Holders(ctx context.Context) (keys, silent []string) {
	r := d.probeAll(ctx, func(e entry) bool { return e.err != nil }, shortWait)
	if len(r.missing) > 0 || len(d.missingNodes(r)) > 0 || d.self.GetGateway() {
		d.refreshRoster(ctx, r, time.Now().Add(-recent)) // The others may know that a node is forgotten, or missing.
	}
	for _, e := range r.entries {
		key := d.keyOf(e)
		// A known node holds nothing unless it has said otherwise, which one of another version cannot.
		isEmpty := key != "" && d.roster.Get(key).Standing != roster.Holding && !e.isOtherVersion()
		if e.err != nil && !isEmpty && !d.hidesNoNode(r, e) {
			silent = append(silent, cmp.Or(key, e.address))
		}
	}
	for _, known := range d.missingNodes(r) {
		silent = append(silent, known.Key)
	}
	return r.keys, silent
}

// Answering returns the sorted keys of the other nodes that answer promptly.
func (d *Directory) Answering(ctx context.Context) []string {
	return slices.DeleteFunc(d.ResponsiveNodes(ctx), d.IsLocal)
}

// PoolNodes returns the keys of the other nodes of this node's pool that answer, but for the unwanted ones. If those
// are fewer than enough, it rides out a restart.
func (d *Directory) PoolNodes(ctx context.Context, enough int, unwanted func(key string) bool) (keys []string) {
	_ = transport.Retry(ctx, func() error { // The caller explains a lack of nodes.
		r := d.probeAll(ctx, failedOrStale, shortWait)
		isInPool := map[string]bool{}
		for _, e := range r.entries {
			if e.err == nil && !e.node.GetGateway() {
				isInPool[e.node.GetNodeKey()] = e.node.GetNodePool() == d.self.GetNodePool()
			}
		}
		keys = slices.DeleteFunc(r.keys, func(key string) bool { return d.IsLocal(key) || !isInPool[key] || unwanted(key) })
		if len(keys) < enough && len(r.missing) > 0 {
			return r.incompleteError()
		}
		return nil
	})
	return keys
}
