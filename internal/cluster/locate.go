package cluster

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/discovery"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/roster"
)

// thisInstance stands for the local node's address, which it need not know.
const thisInstance = "this instance"

// locate makes one attempt to find the address of a node. Once every address is known, it calls nobody.
func (d *directory) locate(ctx context.Context, key string) (string, error) {
	began := time.Now()
	// An address that has not answered may hide a second node with this key, so it is worth a short wait.
	found := d.source.Known(ctx)
	entries := d.probe(ctx, found.Addresses, func(e entry) bool { return e.err != nil && stale(e) }, briefly)
	addresses := d.claimants(entries, key)

	if len(addresses) == 0 {
		found = d.source.Current(ctx)
		entries = d.probe(ctx, found.Addresses, func(e entry) bool { return e.err != nil || stale(e) }, briefly)
		addresses = d.claimants(entries, key)
	}
	if len(addresses) > 1 {
		// A node that has moved looks like two until its old address is asked again.
		entries = d.probe(ctx, found.Addresses,
			func(e entry) bool { return e.holds(key) && e.checked.Before(began) },
			func(e entry) time.Time {
				if e.holds(key) && e.err == nil {
					return fully(e)
				}
				return time.Time{}
			})
		addresses = d.claimants(entries, key)
	}
	switch len(addresses) {
	case 0:
		return "", notFound(key, entries, found)
	case 1:
		return addresses[0], nil
	default:
		return "", d.duplicate(key, addresses)
	}
}

func stale(e entry) bool { return time.Since(e.checked) > recent }

func fully(e entry) time.Time { return e.started.Add(2 * probeTimeout) }

// briefly lets an address that hangs hold up calls once, and no more.
func briefly(e entry) time.Time {
	if e.slow {
		return time.Time{}
	}
	return e.started.Add(grace)
}

// claimants returns one address for each process that answers as the node.
func (d *directory) claimants(entries []entry, key string) (addresses []string) {
	var instances []string
	if (entry{node: d.self}).holds(key) {
		addresses, instances = []string{thisInstance}, []string{d.self.GetInstance()}
	}
	for _, e := range entries {
		if e.err == nil && e.holds(key) && !slices.Contains(instances, e.node.GetInstance()) {
			addresses, instances = append(addresses, e.address), append(instances, e.node.GetInstance())
		}
	}
	return addresses
}

func (d *directory) duplicate(key string, addresses []string) error {
	d.log.Error("several nodes have one node ID", "node", key, "addresses", addresses)
	return &noAnswerError{lasting: true, message: fmt.Sprintf(
		"%d nodes have the node ID %q (%s), so none of them is used: give each its own --node-id",
		len(addresses), key, some(addresses, " and "))}
}

func notFound(key string, entries []entry, found discovery.Result) error {
	var others, failures []string
	for _, e := range entries {
		switch {
		case e.err != nil && e.holds(key):
			return unreachable(key, e.address, e.err)
		case e.err != nil:
			failures = append(failures, fmt.Sprintf("%s: %v", e.label(), e.err))
		case !e.node.GetGateway():
			others = append(others, e.node.GetNodeKey())
		}
	}
	if found.Err != nil {
		failures = append(failures, found.Err.Error())
	}
	message := fmt.Sprintf("node %q cannot be reached: no peer answers by that name", key)
	if slices.Sort(others); len(others) > 0 {
		message += " (found " + some(slices.Compact(others), ", ") + ")"
	}
	message += "; check that its driver runs and that --peers lists it, or if it is gone for good, run \"hostpath-csi node forget\""
	if len(failures) > 0 {
		message += ": " + some(failures, "; ")
	}
	return noAnswer("%s", message)
}

func unreachable(key, address string, cause error) error {
	return noAnswer("node %q cannot be reached at %s: %v; try again when its driver is back, or if it is gone for good, run \"hostpath-csi node forget\"", key, address, cause)
}

// roll is the outcome of asking every address.
type roll struct {
	keys    []string // of the nodes that answered, this one included; sorted
	missing []string // each address that did not, with the reason
	entries []entry
	found   discovery.Result
}

// callRoll finds all the nodes, waiting for each as long as patience says.
func (d *directory) callRoll(ctx context.Context, due func(entry) bool, patience func(entry) time.Time) roll {
	r := roll{found: d.source.Current(ctx)}
	r.entries = d.probe(ctx, r.found.Addresses, due, patience)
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
		if e.err != nil && !d.excuses(r, e) {
			r.missing = append(r.missing, fmt.Sprintf("%s: %v", e.label(), e.err))
		}
	}
	if r.found.Blind {
		r.missing = append(r.missing, r.found.Err.Error())
	}
	return r
}

// excuses reports whether a dead address hides no node: it was a gateway's, or its node has moved or is forgotten.
func (d *directory) excuses(r roll, e entry) bool {
	return e.node.GetGateway() || slices.Contains(r.keys, e.node.GetNodeKey()) || d.members.Get(d.members.keyOf(e)).Standing == roster.Forgotten
}

// everyNode returns the keys of all discovered nodes, or an error if an address does not answer.
func (d *directory) everyNode(ctx context.Context) ([]string, error) {
	r, err := d.fullRoll(ctx)
	return r.keys, err
}

// everyHolder is everyNode, but also fails while a node that holds anything is missing from discovery.
func (d *directory) everyHolder(ctx context.Context) ([]string, error) {
	r, err := d.fullRoll(ctx)
	if err != nil {
		return nil, err
	}
	// What a node says of itself is asked for anew only where the list would fail without it.
	since := time.Now().Add(-recent)
	if len(d.members.missing(r)) > 0 {
		since = time.Now()
	}
	d.members.refresh(ctx, r, since)
	if missing := d.members.missing(r); len(missing) > 0 {
		return nil, noAnswer("not every peer answers (node %s: %v)", missing[0].Key, errMissing)
	}
	return r.keys, nil
}

func (d *directory) fullRoll(ctx context.Context) (r roll, err error) {
	err = retry(ctx, func() error {
		r = d.callRoll(ctx, func(e entry) bool { return e.err != nil || stale(e) }, func(e entry) time.Time {
			if e.err == nil {
				return fully(e)
			}
			return briefly(e) // the retry does the waiting, and only if the address is not excused
		})
		if len(r.missing) == 0 && len(r.keys) > 0 {
			return nil
		}
		d.members.refresh(ctx, r, time.Now().Add(-recent)) // The others may know that a silent node is forgotten.
		return r.shortfall()
	})
	return r, err
}

// answeringNodes returns the keys of the nodes that answer promptly, and an error only if none does.
func (d *directory) answeringNodes(ctx context.Context) (keys []string, err error) {
	err = retry(ctx, func() error {
		r := d.callRoll(ctx, stale, briefly)
		if keys = r.keys; len(keys) == 0 {
			return r.shortfall()
		}
		return nil
	})
	return keys, err
}

func (r roll) shortfall() error {
	switch {
	case len(r.missing) > 0:
		return noAnswer("not every peer answers (%s)", some(r.missing, "; "))
	case r.found.Err != nil:
		return noAnswer("no storage node has been discovered yet (%v)", r.found.Err)
	default:
		return noAnswer("no storage node has been discovered yet: check that --peers lists them")
	}
}
