package replication

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/home"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/homespb"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/schedule/queue"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// verification is one run of Verify.
type verification struct {
	service *Service
	id      string
	slowly  bool
	found   []protocol.Finding
	// hasDiffered says that a copy differs from the primary, though each write is known to have been sent.
	hasDiffered bool
}

// Verify reads every home's copy and snapshots of a volume whose primary this node is, and repairs what it can. It also
// returns what it has found if it could not look at everything.
func (s *Service) Verify(ctx context.Context, id string) ([]protocol.Finding, error) {
	return s.verify(ctx, id, false)
}

func (s *Service) verify(ctx context.Context, id string, slowly bool) ([]protocol.Finding, error) {
	if _, err := s.store.Volumes.Get(id); err != nil {
		return nil, err
	}
	v := &verification{service: s, id: id, slowly: slowly}
	errs := []error{v.image(ctx)}
	r := s.replicas.homeOf(id)
	var standbys []string
	if r != nil {
		rec, err := r.primary.record()
		if err != nil {
			return nil, err
		} else if !rec.Replica.OneStream {
			standbys = rec.Replica.View.Others(s.node)
		}
	}
	own, err := s.verifySnapshots(ctx, id, slowly)
	v.found, errs = append(v.found, own...), append(errs, err)
	for _, node := range standbys {
		err := v.standby(ctx, r.primary, node)
		if notRead := v.snapshotsOn(ctx, r, node); err == nil {
			err = notRead
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("its standby on node %q was not wholly verified: %w", node, err))
		}
	}
	for _, f := range v.found {
		s.log.Error("a verification has found damage", "id", id, "node", f.Node, "what", f.What, "repaired", f.IsRepaired)
	}
	if err = errors.Join(errs...); r != nil && (err == nil || v.hasDiffered) {
		err = errors.Join(err, s.store.Verifier.Note(ctx, id, v.hasDiffered))
	}
	return v.found, err
}

func (v *verification) image(ctx context.Context) error {
	missed, err := v.service.store.Verifier.Image(ctx, v.id, paceOf(v.slowly))
	if missed > 0 {
		v.hasDiffered = true
		v.found = append(v.found, protocol.Finding{Node: v.service.node, What: fmt.Sprintf("%s of its image differ from its last snapshot, though no write to them was tracked; the next snapshot takes them, and the earlier ones have what was there", volume.Human(missed)), IsRepaired: true})
	}
	return err
}

// verifySnapshots reads this node's snapshots of a volume, and replaces the damaged ones from other nodes.
func (s *Service) verifySnapshots(ctx context.Context, id string, slowly bool) (found []protocol.Finding, _ error) {
	damage, err := s.store.Verifier.Snapshots(ctx, id, paceOf(slowly))
	if len(damage) == 0 {
		return nil, err
	}
	_ = s.history.Follow(ctx, id) // What counts is whether they are sound afterwards.
	isRepaired := !slices.ContainsFunc(s.store.Snapshots.Records(id), func(rec *state.Snapshot) bool { return !s.store.Snapshots.IsSound(rec) })
	for _, what := range damage {
		found = append(found, protocol.Finding{Node: s.node, What: what, IsRepaired: isRepaired})
	}
	return found, err
}

func (v *verification) snapshotsOn(ctx context.Context, r *replica, node string) error {
	answer, err := r.ask(ctx, node, func(ctx context.Context, c homespb.HomesClient, from *homespb.Statement) (*homespb.Reply, error) {
		return c.VerifySnapshots(ctx, &homespb.VerifyRequest{From: from, Slowly: v.slowly})
	})
	for _, f := range answer.Findings {
		v.found = append(v.found, protocol.Finding{Node: node, What: f.What, IsRepaired: f.IsRepaired})
	}
	return err
}

// comparisonTries bounds the attempts at comparing a standby whose moment passes, or is not known to the primary.
const comparisonTries = 4

func (v *verification) standby(ctx context.Context, p *primary, node string) (err error) {
	for range comparisonTries {
		if err = v.compare(ctx, p, node); !errors.Is(err, volume.ErrPending) {
			return err
		}
		if err := p.sync(ctx, node, syncOptions{due: time.Now(), thorough: true}); err != nil && !errors.Is(err, volume.ErrPending) {
			return err
		}
	}
	return err
}

var errNoMoment = volume.ErrPending.Errorf("it has no moment to compare: try again")

func (v *verification) compare(ctx context.Context, p *primary, node string) error {
	before, err := p.replica.askBriefly(ctx, node, protocol.Exchange)
	if err != nil {
		return err
	} else if !before.Record.IsStandby() || before.Record.Replica.Role != ownership.Standby || len(before.Contents.Moments) == 0 {
		return errNoMoment
	}
	held, offered := before.Record.Replica.History.Last(), toCompare(before)
	if offered.Serial != held.Serial {
		return errNoMoment
	}
	difference, err := p.store.Verifier.Standby(ctx, v.id, held, p.checksumsOf(node, offered, v.slowly), paceOf(v.slowly))
	if err != nil || difference == nil {
		return err
	}
	rec, err := p.record()
	if err != nil || rec.Replica.View.Term != before.Record.Replica.View.Term {
		return errors.Join(err, errNoMoment)
	}
	if !p.store.Moments.IsTracked(rec) && difference.Blocks != nil {
		// The standby may have changed its image in place meanwhile.
		if after, err := p.replica.askBriefly(ctx, node, protocol.Exchange); err != nil || !slices.Contains(after.Contents.Moments, offered) && volume.IsFilesystemImage(rec) {
			return errors.Join(err, errNoMoment)
		}
	}
	v.repair(ctx, p, node, difference, moments.IsDraft(offered))
	return nil
}

// repair makes a standby's copy like the primary's. Unless the standby knows that its image has been changed, the damage
// may as well be the primary's, so the standby's copy is kept as a snapshot first.
func (v *verification) repair(ctx context.Context, p *primary, node string, d *home.Difference, wasChanged bool) {
	f := protocol.Finding{Node: node, What: "its copy differs from the primary's"}
	if d.Blocks != nil {
		f.What += " in " + volume.Human(d.Blocks.Bytes())
	}
	var err error
	if wasChanged {
		f.What += ", since its file has been changed there"
	} else {
		var answer protocol.Reply
		v.hasDiffered = true
		if answer, err = p.replica.ask(ctx, node, protocol.KeepCopy); err == nil {
			f.What += fmt.Sprintf(", and either may be the damaged one: snapshot %q has the standby's", answer.KeptAs)
		} else {
			err = fmt.Errorf("it could not be kept as a snapshot first: %w", err)
		}
	}
	if err == nil {
		err = p.store.Verifier.Resend(ctx, v.id, d)
	}
	if err == nil {
		err = p.syncFor(ctx, Change{Tell: func(Progress) {}}, node, time.Now())
	}
	if f.IsRepaired = err == nil; err != nil {
		f.What += "; " + err.Error()
	}
	v.found = append(v.found, f)
}

// verifyIfDue is a run of the queue of verifications.
func (r *replica) verifyIfDue(ctx context.Context) (time.Duration, error) {
	rec, notPrimary := r.primary.record()
	if notPrimary != nil || rec.Deleted != 0 || rec.Replica.OneStream || len(rec.Replica.View.Homes) == 1 {
		return queue.Never, nil //nolint:nilerr // A standby has none of its own.
	}
	interval := volume.ReplicationOf(rec).VerifyInterval
	if interval == 0 {
		return queue.Never, nil
	}
	// A time that a wrong clock has left in the future does not put it off.
	if since := time.Since(time.Unix(0, max(rec.Replica.Verified, rec.Begun()))); since >= 0 && since < interval {
		return min(interval-since, time.Hour), nil
	}
	_, err := r.service.verify(ctx, r.id, true)
	r.failures.note(verifying, err)
	return interval, err
}
