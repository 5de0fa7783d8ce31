package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/hostpath-csi/hostpath-csi/internal/admin/adminpb"
)

const nodesAtOnce = 16

// query selects volumes or snapshots.
type query struct {
	match  string // a name or an ID; empty for all
	status bool
}

// lister lists what one node holds.
type lister[T any] func(ctx context.Context, node string, q query) ([]T, error)

func (c *client) volumesOn(ctx context.Context, node string, q query) ([]*adminpb.Volume, error) {
	var all []*adminpb.Volume
	for req := (&adminpb.ListRequest{Node: node, Match: q.match, Status: q.status}); ; {
		page, err := c.admin.ListVolumes(ctx, req)
		all = append(all, page.GetVolumes()...)
		if req.After = page.GetNext(); req.After == "" {
			return all, err
		}
	}
}

func (c *client) snapshotsOn(ctx context.Context, node string, q query) ([]*adminpb.Snapshot, error) {
	var all []*adminpb.Snapshot
	for req := (&adminpb.ListRequest{Node: node, Match: q.match}); ; {
		page, err := c.admin.ListSnapshots(ctx, req)
		all = append(all, page.GetSnapshots()...)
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
	nodes, err := c.admin.ListNodes(ctx, &adminpb.ListNodesRequest{})
	if err != nil {
		return nil, err
	}
	members := nodes.GetMembers()
	found, errs := make([][]T, len(members)), make([]error, len(members))
	eachMember(members, func(i int, member *adminpb.Member) {
		trouble := member.GetError()
		if trouble == "" {
			var err error
			if found[i], err = list(ctx, member.GetKey(), q); err == nil {
				return
			}
			trouble = message(err)
		}
		errs[i] = fmt.Errorf("no answer from %s: %s", cmp.Or(member.GetKey(), member.GetAddress()), trouble)
	})
	if err := errors.Join(errs...); err != nil {
		return slices.Concat(found...), cmp.Or(ctx.Err(), failf(exitUnavailable, "%v", err))
	}
	return slices.Concat(found...), nil
}

func eachMember(members []*adminpb.Member, do func(i int, member *adminpb.Member)) {
	var running errgroup.Group
	running.SetLimit(nodesAtOnce)
	for i, member := range members {
		running.Go(func() error {
			do(i, member)
			return nil
		})
	}
	_ = running.Wait()
}
