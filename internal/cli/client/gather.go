package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
)

const nodesAtOnce = 16

// Query selects volumes or snapshots.
type Query struct {
	Match      string // a name, an ID or a claim; empty for all
	Certain    bool   // a name is refused unless every node answers
	Status     bool
	MountsOnly bool // narrows Status to the mounts, which are known even if the storage hangs
	Deleted    bool // what is kept for an undelete, in place of the rest
	group      bool // the match is a group snapshot, whose members are wanted
}

// lister lists what one node holds.
type lister[T any] func(ctx context.Context, node string, q Query) ([]T, error)

// Nodes returns all the nodes that the driver knows, including those that do not answer.
func (c *Client) Nodes(ctx context.Context) ([]*adminpb.Node, error) {
	cluster, err := c.Admin.ListNodes(ctx, &adminpb.ListNodesRequest{})
	return cluster.GetNodes(), err
}

// VolumesOn lists the volumes that a node is a home of, in any role.
func (c *Client) VolumesOn(ctx context.Context, node string, q Query) ([]*adminpb.Volume, error) {
	var all []*adminpb.Volume
	for req := (&adminpb.ListRequest{Node: node, Match: q.Match, Status: q.Status, MountsOnly: q.MountsOnly, Deleted: q.Deleted, Standbys: true}); ; {
		page, err := c.Admin.ListVolumes(ctx, req)
		all = append(all, page.GetVolumes()...)
		if req.After = page.GetNext(); req.After == "" {
			return all, err
		}
	}
}

func (c *Client) SnapshotsOn(ctx context.Context, node string, q Query) ([]*adminpb.Snapshot, error) {
	var all []*adminpb.Snapshot
	for req := (&adminpb.ListRequest{Node: node, Match: q.Match, Group: q.group, Deleted: q.Deleted}); ; {
		page, err := c.Admin.ListSnapshots(ctx, req)
		all = append(all, page.GetSnapshots()...)
		if req.After = page.GetNext(); req.After == "" {
			return all, err
		}
	}
}

// Gather asks every node in scope. If some do not answer, it returns what the others hold, and an error.
func Gather[T any](ctx context.Context, c *Client, list lister[T], q Query) ([]T, error) {
	if c.Scope != "" {
		return list(ctx, c.Scope, q)
	}
	nodes, err := c.Nodes(ctx)
	if err != nil {
		return nil, err
	}
	return GatherFrom(ctx, nodes, list, q)
}

// GatherFrom is Gather for nodes that the caller has already listed.
func GatherFrom[T any](ctx context.Context, nodes []*adminpb.Node, list lister[T], q Query) ([]T, error) {
	found, errs := make([][]T, len(nodes)), make([]error, len(nodes))
	eachNode(nodes, func(i int, node *adminpb.Node) {
		problem := node.GetError()
		if problem == "" {
			var err error
			if found[i], err = list(ctx, node.GetKey(), q); err == nil {
				return
			}
			problem = exit.Message(err)
		}
		errs[i] = fmt.Errorf("no answer from %s: %s", cmp.Or(node.GetKey(), node.GetAddress()), problem)
	})
	err := errors.Join(errs...)
	if err == nil {
		return slices.Concat(found...), nil
	}
	silent := &silentNodes{error: exit.Errorf(exit.Unavailable, "%v", err)}
	for i, node := range nodes {
		if errs[i] != nil {
			silent.keys = append(silent.keys, node.GetKey())
		}
	}
	return slices.Concat(found...), cmp.Or(ctx.Err(), error(silent))
}

// silentNodes is the failure of a Gather that some nodes have not answered.
type silentNodes struct {
	error
	keys []string // with an empty one for each that has never answered
}

func (s *silentNodes) Unwrap() error { return s.error }

// SilentKeys returns the nodes that have not answered a Gather, from its error.
func SilentKeys(err error) []string {
	if silent, ok := errors.AsType[*silentNodes](err); ok {
		return silent.keys
	}
	return nil
}

// AskEachNode calls ask for each node that answers. A failure is recorded as that node's error.
func AskEachNode[T any](nodes []*adminpb.Node, ask func(key string) (T, error)) []T {
	answers := make([]T, len(nodes))
	eachNode(nodes, func(i int, node *adminpb.Node) {
		if node.GetError() == "" {
			var err error
			if answers[i], err = ask(node.GetKey()); err != nil {
				node.Error = exit.Message(err)
			}
		}
	})
	return answers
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
