package placement

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/membership"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/support/keylock"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// lockName lets one create of a name through this instance at a time, so that the next finds it held.
func lockName(ctx context.Context, locks *keylock.Set, name string) (unlock func(), err error) {
	if unlock, err = locks.Lock(ctx, name); err != nil {
		return nil, volume.ErrPending.Errorf("an earlier call is still creating %q: try again", name)
	}
	return unlock, nil
}

// nameAnswers are what nodes have said of a name.
type nameAnswers struct {
	holders  []string
	siblings map[string]int32 // by node
	errs     []error          // in the order of the nodes; a forgotten one holds nothing
}

func (p *Placer) askForName(ctx context.Context, keys []string, req *peerpb.HoldsRequest) nameAnswers {
	answers, errs := transport.Each(keys, func(key string) (*peerpb.HoldsResponse, error) {
		return membership.IgnoreForgotten(p.nodes.Holds(ctx, key, req))
	})
	c := nameAnswers{siblings: map[string]int32{}, errs: errs}
	for i, key := range keys {
		c.siblings[key] = answers[i].GetSiblings()
		if answers[i].GetHeld() {
			c.holders = append(c.holders, key)
		}
	}
	return c
}

// LockSnapshotName comes before a snapshot is made on its volume's node. CSI wants a name refused that a snapshot of
// another volume has, so the other nodes are asked; but one that is down does not prevent the snapshot.
func (p *Placer) LockSnapshotName(ctx context.Context, name, owner string) (unlock func(), err error) {
	return p.lockSnapshotName(ctx, &peerpb.HoldsRequest{Name: name, Snapshot: true}, owner, "a snapshot named %q, of another volume")
}

// OtherSnapshotHolder returns another node than owner that has a snapshot of the name, or nothing.
func (p *Placer) OtherSnapshotHolder(ctx context.Context, name, owner string) string {
	return p.otherSnapshotHolder(ctx, &peerpb.HoldsRequest{Name: name, Snapshot: true}, owner)
}

// LockGroupName is LockSnapshotName for a group snapshot.
func (p *Placer) LockGroupName(ctx context.Context, name, owner string) (unlock func(), err error) {
	return p.lockSnapshotName(ctx, &peerpb.HoldsRequest{GroupName: name}, owner, "a group snapshot named %q, of other volumes")
}

func (p *Placer) lockSnapshotName(ctx context.Context, req *peerpb.HoldsRequest, owner, held string) (unlock func(), err error) {
	name := cmp.Or(req.GetName(), req.GetGroupName())
	if unlock, err = lockName(ctx, &p.snapshotNames, name); err != nil {
		return nil, err
	}
	if other := p.otherSnapshotHolder(ctx, req, owner); other != "" {
		unlock()
		return nil, volume.ErrExists.Errorf("node %q has %s: choose another name", other, fmt.Sprintf(held, name))
	}
	return unlock, nil
}

// otherSnapshotHolder returns a node that has the name, if the owner is known not to have it too.
func (p *Placer) otherSnapshotHolder(ctx context.Context, req *peerpb.HoldsRequest, owner string) string {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	keys := p.nodes.Responsive(ctx)
	at := slices.Index(keys, owner)
	if at < 0 || len(keys) == 1 {
		return ""
	}
	c := p.askForName(ctx, keys, req)
	if len(c.holders) == 0 || c.errs[at] != nil || slices.Contains(c.holders, owner) {
		return ""
	}
	return c.holders[0]
}
