package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
)

const nodesAtOnce = 16

// query selects volumes or snapshots.
type query struct {
	match      string // a name, an ID or a claim; empty for all
	certain    bool   // a name is refused unless every node answers
	status     bool
	mountsOnly bool // narrows status, which an older driver gives whole
	deleted    bool // what is kept for an undelete, in place of the rest
	group      bool // the match is a group snapshot, whose members are wanted
}

// lister lists what one node holds.
type lister[T any] func(ctx context.Context, node string, q query) ([]T, error)

// volumesOn lists the volumes that a node is a home of, in any role.
func (c *client) volumesOn(ctx context.Context, node string, q query) ([]*adminpb.Volume, error) {
	var all []*adminpb.Volume
	for req := (&adminpb.ListRequest{Node: node, Match: q.match, Status: q.status, MountsOnly: q.mountsOnly, Deleted: q.deleted, Standbys: true}); ; {
		page, err := c.admin.ListVolumes(ctx, req)
		// An older driver answers with its other volumes.
		all = append(all, slices.DeleteFunc(page.GetVolumes(), func(v *adminpb.Volume) bool { return q.deleted && v.GetDeleted() == 0 })...)
		if req.After = page.GetNext(); req.After == "" {
			return all, err
		}
	}
}

func (c *client) snapshotsOn(ctx context.Context, node string, q query) ([]*adminpb.Snapshot, error) {
	var all []*adminpb.Snapshot
	for req := (&adminpb.ListRequest{Node: node, Match: q.match, Group: q.group, Deleted: q.deleted}); ; {
		page, err := c.admin.ListSnapshots(ctx, req)
		// An older driver answers with its other snapshots, which must not be shown as deleted.
		all = append(all, slices.DeleteFunc(page.GetSnapshots(), func(s *adminpb.Snapshot) bool { return q.deleted && s.GetDeleted() == 0 })...)
		if req.After = page.GetNext(); req.After == "" {
			return all, err
		}
	}
}

// gather asks every node in scope. If some do not answer, it returns what the others hold, and an error.
func gather[T any](ctx context.Context, c *client, list lister[T], q query) ([]T, error) {
	if c.scope != "" {
		return list(ctx, c.scope, q)
	}
	cluster, err := c.admin.ListNodes(ctx, &adminpb.ListNodesRequest{})
	if err != nil {
		return nil, err
	}
	return gatherFrom(ctx, cluster.GetNodes(), list, q)
}

func gatherFrom[T any](ctx context.Context, nodes []*adminpb.Node, list lister[T], q query) ([]T, error) {
	found, errs := make([][]T, len(nodes)), make([]error, len(nodes))
	eachNode(nodes, func(i int, node *adminpb.Node) {
		problem := node.GetError()
		if problem == "" {
			var err error
			if found[i], err = list(ctx, node.GetKey(), q); err == nil {
				return
			}
			problem = message(err)
		}
		errs[i] = fmt.Errorf("no answer from %s: %s", cmp.Or(node.GetKey(), node.GetAddress()), problem)
	})
	err := errors.Join(errs...)
	if err == nil {
		return slices.Concat(found...), nil
	}
	silent := &silentNodes{error: failf(exitUnavailable, "%v", err)}
	for i, node := range nodes {
		if errs[i] != nil {
			silent.keys = append(silent.keys, node.GetKey())
		}
	}
	return slices.Concat(found...), cmp.Or(ctx.Err(), error(silent))
}

// silentNodes is the failure of a gather that some nodes have not answered.
type silentNodes struct {
	error
	keys []string // with an empty one for each that has never answered
}

func (s *silentNodes) Unwrap() error { return s.error }

func isAmongSilent(key string, err error) bool {
	silent, ok := errors.AsType[*silentNodes](err)
	return ok && slices.Contains(silent.keys, key)
}

func eachNode(nodes []*adminpb.Node, do func(i int, node *adminpb.Node)) {
	var running errgroup.Group
	running.SetLimit(nodesAtOnce)
	for i, node := range nodes {
		running.Go(func() error {
			do(i, node)
			return nil
		})
	}
	_ = running.Wait()
}
