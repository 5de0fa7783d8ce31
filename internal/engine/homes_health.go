package engine

import (
	"context"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

var errCopyGone = volume.ErrPrecondition.Errorf("this node's copy of it is gone from its disk: promote another home, or restore a backup")

// Fault returns why this node cannot serve a volume in its role, or nil. While there is one, other homes must not
// count on what its record says.
func (r *Replicas) Fault(ctx context.Context, id string) error {
	v, err := r.find(id)
	if err != nil {
		return err
	}
	if rec := v.Record(); !r.store.IsLogged(rec.ID) && r.diskFault(rec) == nil {
		if err := r.work.do(ctx, promptly(v.Lock), func(context.Context) error { return r.ensureAgreed(v) }); err != nil {
			return err
		}
	}
	return r.StorageFault(id)
}

func (r *Replicas) diskFault(rec *state.Volume) error {
	if problem := r.disks.Problem(rec.Disk); problem != nil && problem.Unusable {
		return volume.AsError(problem)
	}
	return nil
}

// StorageFault is Fault for a disk that cannot be used, or data that is gone or cut short.
func (r *Replicas) StorageFault(id string) error {
	v, err := r.find(id)
	if err != nil {
		return err
	}
	rec := v.Record()
	if err := r.diskFault(rec); err != nil {
		return err
	}
	switch home := rec.Replica; {
	case home == nil:
	case home.IsGranted() && !home.Whole && !r.momentsOf(rec).Has(home.History.Last()):
		return errCopyGone
	case home.Role == ownership.Primary && rec.Managed && fspath.IsAbsent(r.backings.Path(rec)) && v.Record() == rec:
		return volume.AsError(r.backings.Missing(rec))
	case home.Role == ownership.Primary && rec.Managed && rec.Kind == state.Image && rec.Intent.Kind == "":
		if length, err := fspath.Size(r.backings.Path(rec)); err == nil && length < rec.Bytes && v.Record() == rec {
			return volume.ErrPrecondition.Errorf("its image is cut short, to %d of its %d bytes: bring back a whole copy, or %s", length, rec.Bytes, volume.IfDataIsGone(rec))
		}
	}
	return nil
}

// LacksData reports whether a home is certain to have no copy: its disk is there, without the volume and its last moment.
func (r *Replicas) LacksData(rec *state.Volume) bool { return r.lacksData(rec) }

func (p *parts) lacksData(rec *state.Volume) bool {
	d := p.disks.Named(rec.Disk)
	return rec.Managed && d != nil && d.Usable(watchdog.ShortWait) == nil &&
		fspath.IsAbsent(d.VolumePath(rec.ID)) && !p.momentsOf(rec).Has(rec.Replica.History.Last())
}

// CheckTakeOver returns why a standby could not mount the volume and serve its writes, or nil. A handover cannot be
// taken back, so this is asked first.
func (r *Replicas) CheckTakeOver(ctx context.Context, rec *state.Volume) error {
	if rec.Replica.Whole {
		return nil // It has just made the volume, as any create does.
	}
	if problem := r.store.Problem(); problem != nil {
		return volume.AsError(problem)
	}
	if _, err := r.plugins.Healthy(ctx, rec.Plugin); err != nil {
		return err
	}
	return r.CheckRoomToTakeOver(ctx, rec)
}

// Homes tells where a volume is kept. It is zero for one that has never had another home.
func (h *Health) Homes(id string) (homes volume.Homes) {
	v, err := h.findAny(id)
	if err != nil || v.Record().Replica == nil {
		return homes
	}
	rec := v.Record()
	term := rec.Replica.View.Term
	homes = volume.Homes{Role: string(rec.Replica.Role), Epoch: term.Epoch, Promotions: term.Promotions, SyncInterval: volume.ReplicationOf(rec).SyncInterval, Diverged: len(h.knownDivergences(rec))}
	if f := h.follower.Load(); f != nil {
		homes.All, _ = (*f).Status(rec)
	}
	return homes
}

// Divergence names a snapshot with writes that are not part of its volume's history.
type Divergence struct {
	ID   string `json:"id"`
	Name string `json:"name"`
}

// Divergences returns this node's divergence snapshots of a volume, which it need not have any more.
func (r *Replicas) Divergences(id string) []Divergence {
	local, _, _ := ident.Split(id)
	return r.divergences(local)
}

func (p *parts) divergences(volumeID string) (found []Divergence) {
	for _, s := range p.snapshots.Under(records.SnapshotsOf(volumeID)) {
		if rec := s.Record(); rec.Maker == state.Divergence && rec.Phase == state.Ready && rec.Deleted == 0 {
			found = append(found, Divergence{s.WholeID(), rec.Name})
		}
	}
	return found
}

func (h *Health) knownDivergences(rec *state.Volume) []Divergence {
	if f := h.follower.Load(); f != nil {
		return slices.Concat(h.divergences(rec.ID), (*f).DivergedElsewhere(rec))
	}
	return h.divergences(rec.ID)
}

// homeProblems returns one for each thing that may be wrong between a volume's homes, or nil in its place.
func (h *Health) homeProblems(rec *state.Volume) (contact, diverged *volume.Problem) {
	if rec.Replica == nil {
		return nil, nil
	}
	if f := h.follower.Load(); f != nil {
		_, contact = (*f).Status(rec)
	}
	if mounts := h.attacher.Mounts(rec.ID); rec.Replica.Role == ownership.Deposed && len(mounts) > 0 {
		return contact, volume.NewImpairment(volume.HistoryDiverged, "node %s has been promoted, but it is still mounted at %s, where writes no longer reach the volume: stop that workload, and they are kept in a snapshot",
			rec.Replica.View.Term.Primary, mounts[0])
	}
	if kept := h.knownDivergences(rec); len(kept) > 0 {
		diverged = volume.DivergenceProblem(ident.Node(kept[0].ID), kept[0].Name, kept[0].ID)
	}
	return contact, diverged
}
