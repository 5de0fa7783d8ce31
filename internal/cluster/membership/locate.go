package membership

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/discovery"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
)

// thisInstance stands for the local node's address, which it need not know.
const thisInstance = "this instance"

// locate makes one attempt to find the address of a node. Once every address is known, it calls nobody.
func (d *Directory) locate(ctx context.Context, key string) (string, error) {
	began := time.Now()
	// An address that has not answered may hide a second node with this key, so it is worth a short wait.
	found := d.source.Known(ctx)
	entries := d.probe(ctx, found.Addresses, failedAndStale, shortWait)
	addresses := d.addressesOf(entries, key)

	if len(addresses) == 0 {
		found = d.source.Current(ctx)
		entries = d.probe(ctx, found.Addresses, failedOrStale, shortWait)
		addresses = d.addressesOf(entries, key)
	}
	if len(addresses) > 1 {
		// A node that has moved looks like two until its old address is asked again.
		entries = d.probe(ctx, found.Addresses,
			func(e entry) bool { return e.holds(key) && e.checked.Before(began) },
			func(e entry) time.Time {
				if e.holds(key) && e.err == nil {
					return fullWait(e)
				}
				return time.Time{}
			})
		addresses = d.addressesOf(entries, key)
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

func everyEntry(entry) bool { return true }

func stale(e entry) bool { return time.Since(e.checked) > recent }

// failedOrStale selects an address that has just failed too, since its node may be restarting.
func failedOrStale(e entry) bool { return e.err != nil || stale(e) }

// failedAndStale leaves alone the addresses that have answered, and those that have only just failed.
func failedAndStale(e entry) bool { return e.err != nil && stale(e) }

func fullWait(e entry) time.Time { return e.started.Add(2 * probeTimeout) }

// shortWait waits briefly, and not at all for an address whose last probe was slow. So one that hangs delays calls once.
func shortWait(e entry) time.Time {
	if e.slow {
		return time.Time{}
	}
	return e.started.Add(transport.Grace)
}

// addressesOf returns one address for each process that answers as the node.
func (d *Directory) addressesOf(entries []entry, key string) (addresses []string) {
	var instances []string
	if d.IsLocal(key) {
		addresses, instances = []string{thisInstance}, []string{d.self.GetInstance()}
	}
	for _, e := range entries {
		if e.err == nil && e.holds(key) && !slices.Contains(instances, e.node.GetInstance()) {
			addresses, instances = append(addresses, e.address), append(instances, e.node.GetInstance())
		}
	}
	return addresses
}

func (d *Directory) duplicate(key string, addresses []string) error {
	d.log.Error("several nodes have one node ID", "node", key, "addresses", addresses)
	return transport.NoAnswerForLong(
		"%d nodes have the node ID %q (%s), so none of them is used: give each its own --node-id",
		len(addresses), key, transport.JoinFew(addresses, " and "))
}

func notFound(key string, entries []entry, found discovery.Result) error {
	var others, failures []string
	// The node may also be remembered at an address where nothing listens any more.
	if i := slices.IndexFunc(entries, func(e entry) bool { return e.holds(key) && e.isOtherVersion() }); i >= 0 {
		return unreachable(key, entries[i].address, entries[i].err)
	}
	for _, e := range entries {
		switch {
		case e.err != nil && e.holds(key):
			return unreachable(key, e.address, e.err)
		case e.err != nil:
			failures = append(failures, fmt.Sprintf("%s: %v", e.String(), e.err))
		case !e.node.GetGateway():
			others = append(others, e.node.GetNodeKey())
		}
	}
	if found.Err != nil {
		failures = append(failures, found.Err.Error())
	}
	message := fmt.Sprintf("node %q cannot be reached: no peer answers by that name", key)
	slices.Sort(others)
	if len(others) > 0 {
		message += " (found " + transport.JoinFew(slices.Compact(others), ", ") + ")"
	}
	message += "; check that its driver runs and that --peers lists it, or if it is gone for good, run \"hostpath-csi node forget\""
	if len(failures) > 0 {
		message += ": " + transport.JoinFew(failures, "; ")
	}
	return transport.NoAnswer("%s", message)
}

func unreachable(key, address string, cause error) error {
	if transport.IsOtherVersion(cause) {
		return transport.OtherVersion("node %q cannot be reached at %s: %v", key, address, cause)
	}
	return transport.NoAnswer("node %q cannot be reached at %s: %v; try again when its driver is back, or if it is gone for good, run \"hostpath-csi node forget\"", key, address, cause)
}
