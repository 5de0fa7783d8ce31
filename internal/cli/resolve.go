package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

const (
	lookOnNode = "look for the name only on this `NODE`"

	referenceHelp = `Give a whole name, a whole ID, or for a volume its Kubernetes claim as NAMESPACE/CLAIM, or its ID in Nomad with
or without NAMESPACE/. A name that means several is refused: then give the ID, or --node. While a node cannot be
asked, a name works with a warning, except to delete, forget or accept.`
)

// named is a volume or a snapshot.
type named interface {
	GetId() string
	GetName() string
	GetBlock() bool
}

// ownerOf returns the node key in a text of the form UUID@NODE. Such a text is never taken for a name,
// so that repeating a delete by ID cannot hit a second volume.
func ownerOf(ref string) (node string, isID bool) {
	local, node, ok := ident.Split(ref)
	return node, ok && ident.IsUUID(local)
}

// canBeName is false for a text that CSI cannot carry.
func canBeName(ref string) bool { return utf8.ValidString(ref) }

// matches finds all that a name or an ID can mean, or fails. It is for what stays on the node in its ID.
func matches[T named](ctx context.Context, c *client, list lister[T], q query) ([]T, error) {
	if !canBeName(q.match) {
		return nil, nil
	}
	if node, isID := ownerOf(q.match); isID {
		if c.scope != "" && c.scope != node {
			return nil, failf(exitInvalid, "%s belongs to node %s, not to %s", q.match, node, c.scope)
		}
		found, err := list(ctx, node, q)
		return slices.DeleteFunc(found, func(item T) bool { return item.GetId() != q.match }), err
	}
	found, silence := gather(ctx, c, list, q)
	return found, c.judgeSilence(silence, q, len(found))
}

// judgeSilence decides whether a name may be used although gather has failed, after it has found some matches.
func (c *client) judgeSilence(silence error, q query, found int) error {
	if c.isSilence(silence) && (q.certain || found == 0) {
		return failf(exitUnavailable, "cannot tell what %q means while a node is silent: give an ID, or --node\n%s",
			q.match, message(silence))
	}
	return c.tolerate(silence, q.match)
}

// isSilence reports whether an error of gather says only that some nodes did not answer.
func (c *client) isSilence(err error) bool {
	return err != nil && c.scope == "" && exitCode(err) == exitUnavailable
}

// tolerate turns the silence of some nodes into a warning that they may have the name too.
func (c *client) tolerate(err error, name string) error {
	if !c.isSilence(err) {
		return err
	}
	c.warn(fmt.Sprintf("a node that cannot be asked may have the name %q too\n%s", name, message(err)))
	return nil
}

// only returns the one match.
func only[T named](c *client, kind, ref string, found []T) (none T, err error) {
	switch {
	case len(found) == 1:
		return found[0], nil
	case len(found) > 1:
		ids := make([]string, len(found))
		for i, item := range found {
			ids[i] = item.GetId()
		}
		return none, failf(exitConflict, "%q means more than one %s; give one of these IDs:\n%s", ref, kind, strings.Join(ids, "\n"))
	case c.scope != "":
		return none, failf(exitNotFound, "node %s has no %s %q", c.scope, kind, ref)
	default:
		return none, failf(exitNotFound, "there is no %s %q", kind, ref)
	}
}

func (c *client) findSnapshot(ctx context.Context, q query) (*adminpb.Snapshot, error) {
	found, err := matches(ctx, c, c.snapshotsOn, q)
	if err != nil {
		return nil, err
	}
	return only(c, "snapshot", q.match, found)
}

// findEach resolves every reference, with certainty, before the caller acts on any.
func findEach[T named](ctx context.Context, find func(context.Context, query) (T, error), refs []string) ([]T, error) {
	found := make([]T, len(refs))
	for i, ref := range refs {
		var err error
		if found[i], err = find(ctx, query{match: ref, certain: true}); err != nil {
			return nil, err
		}
	}
	return found, nil
}

// findSource resolves a snapshot or a volume on any node, whatever the client's scope.
func (c *client) findSource(ctx context.Context, ref string) (named, error) {
	everywhere, q := c.unscoped(), query{match: ref}
	_, isID := ownerOf(ref)
	both := func(ctx context.Context, node string, q query) (found []named, err error) {
		snapshots, err := c.snapshotsOn(ctx, node, q)
		for _, snapshot := range snapshots {
			found = append(found, snapshot)
		}
		if err != nil || isID {
			return found, err
		}
		volumes, err := c.volumesOn(ctx, node, q)
		for _, volume := range volumes {
			found = append(found, volume)
		}
		return found, err
	}
	found, err := matches(ctx, everywhere, both, q)
	if isID && len(found) == 0 {
		// A volume may have left the node in its ID, which a snapshot never does.
		volumes, volumeErr := everywhere.volumeWithID(ctx, q)
		if err = cmp.Or(err, volumeErr); len(volumes) > 0 {
			return volumes[0], nil
		}
	}
	if err != nil {
		return nil, err
	}
	// Each home of a volume has answered for it.
	slices.SortFunc(found, byName)
	found = slices.CompactFunc(found, func(a, b named) bool { return a.GetId() == b.GetId() })
	return only(everywhere, "snapshot or volume", ref, found)
}

// localKey is the key of the driver's own node. A gateway has none.
func (c *client) localKey(ctx context.Context) (string, error) {
	self, err := c.admin.GetInventory(ctx, &adminpb.GetInventoryRequest{})
	return self.GetKey(), err
}

// checkName refuses a name for something new that is invalid, or could never be looked up.
func checkName(name string) error {
	if err := ident.CheckName(name); err != nil {
		return failf(exitInvalid, "%v", err)
	}
	if _, isID := ownerOf(name); isID {
		return failf(exitInvalid, "the name %q has the form of an ID: choose another", name)
	}
	return nil
}

// checkNameIsFree refuses a name for a new volume that is invalid, or that a volume has.
func (c *client) checkNameIsFree(ctx context.Context, name, fix string) error {
	if err := checkName(name); err != nil {
		return err
	}
	holders, silence := gather(ctx, c, c.volumesOn, query{match: name})
	if i := slices.IndexFunc(holders, func(v *adminpb.Volume) bool { return v.GetName() == name }); i >= 0 {
		return failf(exitConflict, "volume %q exists (%s), and %s", name, holders[i].GetId(), fix)
	}
	return c.tolerate(silence, name)
}
