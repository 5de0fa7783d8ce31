package cluster

import (
	"context"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/internal/ident"
	"github.com/hostpath-csi/hostpath-csi/internal/keylock"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
)

// snapshotNameTimeout bounds what other nodes can add to a snapshot.
const snapshotNameTimeout = 2 * time.Second

// lockName lets one create of a name through this instance at a time, so that the next finds it held.
func lockName(ctx context.Context, locks *keylock.Set, name string) (unlock func(), err error) {
	if unlock, err = locks.Lock(ctx, name); err != nil {
		return nil, hostvol.ErrPending.Errorf("an earlier call is still creating %q: try again", name)
	}
	return unlock, nil
}

// census is what nodes have said of a name.
type census struct {
	holders  []string
	siblings map[string]int32 // by node
	errs     []error          // in the order of the nodes; a forgotten one holds nothing
}

func (r *router) takeCensus(ctx context.Context, keys []string, req *peerpb.HoldsRequest) census {
	answers, errs := each(keys, func(key string) (*peerpb.HoldsResponse, error) {
		conn, local, err := r.reach(ctx, key)
		switch {
		case err != nil:
			return nil, err
		case local:
			return r.holdsHere(req), nil
		}
		return goneIsDone(peerpb.NewPeerClient(conn).Holds(ctx, req))
	})
	c := census{siblings: map[string]int32{}, errs: errs}
	for i, key := range keys {
		if c.siblings[key] = answers[i].GetSiblings(); answers[i].GetHeld() {
			c.holders = append(c.holders, key)
		}
	}
	return c
}

// CreateSnapshot goes to the volume's node. CSI also wants a name refused that a snapshot of another
// volume has, so the other nodes are asked first; but none of them can stop a backup by being down.
func (r *router) CreateSnapshot(ctx context.Context, req *csi.CreateSnapshotRequest) (*csi.CreateSnapshotResponse, error) {
	if _, owner, ok := ident.Split(req.GetSourceVolumeId()); ok && req.GetName() != "" {
		unlock, err := lockName(ctx, &r.snapshotNames, req.GetName())
		if err != nil {
			return nil, err
		}
		defer unlock()
		if other := r.otherSnapshotHolder(ctx, req.GetName(), owner); other != "" {
			return nil, hostvol.ErrExists.Errorf("node %q has a snapshot named %q, of another volume: choose another name", other, req.GetName())
		}
	}
	return call(here.CreateSnapshot, there.CreateSnapshot).onOwner(ctx, r, req.GetSourceVolumeId(), req)
}

// otherSnapshotHolder returns a node that has the name, if the owner is known not to have it too.
func (r *router) otherSnapshotHolder(ctx context.Context, name, owner string) string {
	ctx, cancel := context.WithTimeout(ctx, snapshotNameTimeout)
	defer cancel()
	keys := r.directory.callRoll(ctx, stale, briefly).keys
	at := slices.Index(keys, owner)
	if at < 0 || len(keys) == 1 {
		return ""
	}
	c := r.takeCensus(ctx, keys, &peerpb.HoldsRequest{Name: name, Snapshot: true})
	if len(c.holders) == 0 || c.errs[at] != nil || slices.Contains(c.holders, owner) {
		return ""
	}
	return c.holders[0]
}
