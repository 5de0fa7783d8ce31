package replication

import (
	"context"
	"io"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/home"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/homespb"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const (
	// mostSteps bounds the comparisons and drafts of one sync.
	mostSteps = 8
	// A standby is quick if it takes quickSpeed bytes a second. It gets a draft of any backlog above shortBacklog, which
	// costs the primary far less than a spool. A slower one does not, since it would get many blocks twice.
	quickSpeed, shortBacklog = 64 << 20, 16 << 20
)

// link is what the last syncs have shown of the way to a standby.
type link struct {
	isQuick bool
	// Until tightUntil, the standby counts as having room for a block only once, so not in a draft and again after it.
	tightUntil time.Time
	// hasCaptureFailed is about the last sync. No draft is applied without a capture, so more would only pile up.
	hasCaptureFailed bool
}

// noteFull takes in that the standby has lacked room. It reports whether a sync without drafts is now worth a try.
func (l *link) noteFull() bool {
	wasDrafting := l.takesDrafts()
	l.tightUntil = time.Now().Add(time.Hour)
	return wasDrafting
}

func (l *link) takesDrafts() bool {
	return l.isQuick && !l.hasCaptureFailed && !time.Now().Before(l.tightUntil)
}

// note takes in that a delta of so many bytes, before compression, has been delivered.
func (l *link) note(d home.Delta, bytes int64, took time.Duration) {
	// The time of a delta that follows a draft includes the applying of both.
	if bytes > shortBacklog && !moments.IsDraft(d.Base) {
		l.isQuick = float64(bytes) >= quickSpeed*took.Seconds()
	}
}

func (l *link) needsDraft(b home.Backlog) bool {
	return b.IsLong || l.takesDrafts() && b.IsMounted && b.Bytes > shortBacklog
}

// approach brings the standby of a tracked volume so close that one capture can hold the rest. It returns what that is to
// build on, and the standby's last reply.
func (p *primary) approach(ctx context.Context, rec *state.Volume, node string, answer protocol.Reply) (ownership.Moment, protocol.Reply, error) {
	var backlog home.Backlog
	for step, sent := 0, int64(0); ; step++ {
		theirs := answer.Contents
		backlog = p.store.Sender.Backlog(rec, theirs.Moments)
		isLong := backlog.IsLong
		p.tracker.ifContact(node, func(c *contact) { isLong = c.link.needsDraft(backlog) })
		var err error
		switch hasBase := backlog.Base != (ownership.Moment{}); {
		case hasBase && (!isLong || step == mostSteps || sent > 0 && backlog.Bytes > sent*3/4):
			return backlog.Base, answer, nil
		case step == mostSteps:
			err = volume.ErrPending.Errorf("its changes have not been tracked for long enough to be sent: try again")
		case hasBase:
			sent = backlog.Bytes
			answer, err = p.shipDraft(ctx, node, home.Delta{Base: backlog.Base, Moment: moments.NewDraft(backlog.Base)})
		case len(theirs.Moments) > 0:
			m := toCompare(answer)
			p.replica.log.Info("comparing checksums with a standby", "name", rec.Name, "id", p.id, "standby", node)
			err = p.store.Sender.Compare(ctx, p.id, node, m, p.checksumsOf(node, m, false))
		case theirs.Position > 0 && moments.IsDraft(theirs.Partial):
			answer, err = p.shipDraft(ctx, node, home.Delta{Moment: theirs.Partial, Position: theirs.Position})
		default:
			answer, err = p.shipDraft(ctx, node, home.Delta{Moment: moments.NewDraft(ownership.Moment{})})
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

func (p *primary) shipDraft(ctx context.Context, node string, d home.Delta) (protocol.Reply, error) {
	draft, err := p.store.Sender.Draft(ctx, p.id, node, d)
	if err != nil {
		return protocol.Reply{}, err
	}
	defer draft.Close()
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
