package cli

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// birthplaceWait is how long the node in an ID is waited for alone. A volume may have left it because it was to go.
const birthplaceWait = 250 * time.Millisecond

// gatherVolumes is gather with each volume once.
func (c *client) gatherVolumes(ctx context.Context, q query) ([]*adminpb.Volume, error) {
	answers, err := gather(ctx, c, c.volumesOn, q)
	return markSilentHomes(bestAnswers(answers), err), err
}

// volumeMatches finds all the volumes that a name or an ID can mean, or fails.
func (c *client) volumeMatches(ctx context.Context, q query) ([]*adminpb.Volume, error) {
	if _, isID := ownerOf(q.match); isID {
		return c.volumeWithID(ctx, q)
	}
	if !canBeName(q.match) {
		return nil, nil
	}
	found, silence := c.gatherVolumes(ctx, q)
	if len(found) == 1 && found[0].GetName() == q.match && !q.deleted && areAllHomes(found[0], silence) {
		return found, nil // A node has a name only once, so these have no other volume of that name.
	}
	return found, c.judgeSilence(silence, q, len(found))
}

// areAllHomes reports whether every node that gather has missed is known to keep a volume.
func areAllHomes(v *adminpb.Volume, err error) bool {
	silent, ok := errors.AsType[*silentNodes](err)
	return ok && !slices.ContainsFunc(silent.keys, func(key string) bool {
		return key != primaryOf(v) && homeOn(v, key).GetAsOf() == 0
	})
}

// volumeWithID asks the node where a volume was born, and the others unless it has never had another home.
func (c *client) volumeWithID(ctx context.Context, q query) ([]*adminpb.Volume, error) {
	withID := func(ctx context.Context, node string, q query) ([]*adminpb.Volume, error) {
		found, err := c.volumesOn(ctx, node, q)
		return slices.DeleteFunc(found, func(v *adminpb.Volume) bool { return v.GetId() != q.match }), err
	}
	birthplace, _ := ownerOf(q.match)
	if c.scope != "" {
		found, err := withID(ctx, c.scope, q)
		if len(found) == 0 && c.scope != birthplace {
			return nil, failf(exitInvalid, "%s belongs to node %s or has moved from there, and is not known to be on %s: leave out --node", q.match, birthplace, c.scope)
		}
		return bestAnswers(found), err
	}
	brief, cancel := context.WithTimeout(ctx, birthplaceWait)
	defer cancel()
	if found, _ := withID(brief, birthplace, q); len(found) > 0 && isSedentary(found[0]) {
		return found, nil
	}
	found, silence := gather(ctx, c, withID, q)
	switch {
	case len(found) > 0 && ctx.Err() == nil:
		return markSilentHomes(bestAnswers(found), silence), nil
	case c.isSilence(silence):
		return nil, failf(exitUnavailable, "no node that answers has %s, so it may be on one that is silent\n%s", q.match, message(silence))
	case silence != nil:
		return nil, silence
	default:
		return withID(ctx, birthplace, q) // That node may be unknown or forgotten, which only the driver can tell apart.
	}
}

// findVolume resolves a volume. The scope says only where to look for the name: the answer is the best of all homes'.
func (c *client) findVolume(ctx context.Context, q query) (*adminpb.Volume, error) {
	found, err := c.findAnswer(ctx, q)
	if err != nil || c.scope == "" || q.deleted || isSedentary(found) {
		return found, err
	}
	q.match = found.GetId()
	return c.unscoped().findAnswer(ctx, q)
}

// findAnswer resolves a volume, as the nodes in scope know it.
func (c *client) findAnswer(ctx context.Context, q query) (*adminpb.Volume, error) {
	found, err := c.volumeMatches(ctx, q)
	if err != nil {
		return nil, err
	}
	if q.deleted {
		return only(c, "deleted volume", q.match, found)
	}
	if len(found) == 0 {
		// It is only for the advice, so a node that is silent does not matter.
		quiet := *c
		quiet.warn = func(string) {}
		deleted, _ := quiet.volumeMatches(ctx, query{match: q.match, deleted: true})
		// The old copy of a volume that has moved does not make it a deleted one.
		if slices.ContainsFunc(deleted, func(v *adminpb.Volume) bool { return c.scope == "" || !isFormer(v) }) {
			return nil, failf(exitNotFound, "volume %q has been deleted: \"hostpath-csi volume undelete\" brings it back, and \"hostpath-csi volume purge\" removes it for good", q.match)
		}
	}
	return only(c, "volume", q.match, found)
}

// findLocalVolume resolves a volume that the driver's own node is a home of, as that node knows it. It can mount no other.
func (c *client) findLocalVolume(ctx context.Context, ref string) (*adminpb.Volume, error) {
	key, err := c.localKey(ctx)
	if err != nil {
		return nil, err
	}
	if key != "" {
		here := *c
		here.scope = key
		var found *adminpb.Volume
		switch found, err = here.findAnswer(ctx, query{match: ref, status: true, mountsOnly: true}); exitCode(err) {
		case exitInvalid:
			err = nil // It is the ID of another node's volume.
		case exitNotFound:
		default:
			return found, err
		}
	}
	elsewhere, lookErr := c.unscoped().findVolume(ctx, query{match: ref})
	if lookErr != nil {
		return nil, cmp.Or(err, lookErr)
	}
	homes := nodesOf(homesAs(elsewhere, volume.PrimaryHome, volume.StandbyHome))
	if slices.Contains(homes, key) {
		return elsewhere, nil // This node is a new standby, which has yet to hear of it.
	}
	return nil, failf(exitInvalid, "volume %q is on node %s: run this command there", ref, strings.Join(homes, " or "))
}
