package replication

import (
	"context"
	"io"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/home"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/homespb"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// mostSteps bounds the comparisons and drafts of one sync.
const mostSteps = 8

// approach brings the standby of a tracked volume so close that one capture can hold the rest. It returns what that is to
// build on, and the standby's last reply.
func (p *primary) approach(ctx context.Context, rec *state.Volume, node string, answer protocol.Reply, o syncOptions) (ownership.Moment, protocol.Reply, error) {
	var backlog home.Backlog
	for step, sent := 0, int64(0); ; step++ {
		theirs := answer.Contents
		backlog = p.store.Sender.Backlog(rec, theirs.Moments)
		var err error
		switch hasBase := backlog.Base != (ownership.Moment{}); {
		case hasBase && (!backlog.IsLong || step == mostSteps || sent > 0 && backlog.Bytes > sent*3/4):
			return backlog.Base, answer, nil
		case step == mostSteps:
			err = volume.ErrPending.Errorf("its changes have not been tracked for long enough to be sent: try again")
		case hasBase:
			sent = backlog.Bytes
			answer, err = p.shipDraft(ctx, node, o, home.Delta{Base: backlog.Base, Moment: moments.NewDraft(backlog.Base)})
		case len(theirs.Moments) > 0:
			m := toCompare(answer)
			p.replica.log.Info("comparing checksums with a standby", "name", rec.Name, "id", p.id, "standby", node)
			err = p.store.Sender.Compare(ctx, p.id, node, m, p.checksumsOf(node, m, false))
		case theirs.Position > 0 && moments.IsDraft(theirs.Partial):
			answer, err = p.shipDraft(ctx, node, o, home.Delta{Moment: theirs.Partial, Position: theirs.Position})
		default:
			answer, err = p.shipDraft(ctx, node, o, home.Delta{Moment: moments.NewDraft(ownership.Moment{})})
		}
		if err != nil {
			return backlog.Base, answer, err
		}
	}
}

// toCompare returns the one of a standby's moments that is an image. Any others are deltas on top of it, or older.
func toCompare(answer protocol.Reply) ownership.Moment {
	own := answer.Record.Replica.History.Last()
	if i := slices.IndexFunc(answer.Contents.Moments, func(m ownership.Moment) bool { return m.Serial == own.Serial }); i >= 0 {
		return answer.Contents.Moments[i]
	}
	return answer.Contents.Moments[0]
}

func (p *primary) shipDraft(ctx context.Context, node string, o syncOptions, d home.Delta) (protocol.Reply, error) {
	draft, err := p.store.Sender.Draft(ctx, p.id, node, d)
	if err != nil {
		return protocol.Reply{}, err
	}
	defer draft.Close()
	draft.IsRoutine = !o.idle && !o.thorough
	answer, err := p.ship(ctx, node, draft, d, "")
	if err == nil && (answer.Record == nil || !slices.Contains(answer.Contents.Moments, d.Moment)) {
		err = errNotKept(node, answer)
	}
	return answer, err
}

// checksumsOf returns the way to those of a standby's moment.
func (p *primary) checksumsOf(node string, m ownership.Moment, slowly bool) home.Checksums {
	return func(ctx context.Context, read func(io.Reader) error) error {
		req := &homespb.ChecksumsRequest{VolumeId: p.id, Moment: protocol.EncodeMoment(m), Slowly: slowly}
		return protocol.Download(ctx, p.replica.service.peers, node, homespb.HomesClient.Checksums, req, read)
	}
}
