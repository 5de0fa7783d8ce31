package replication

import (
	"context"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// parts is what the packages fencing and history see of the service.
type parts struct{ service *Service }

func (p parts) MayPromise(id string) bool {
	r := p.service.replicas.homeOf(id)
	return r != nil && !r.tracker.isPrimaryFaulty()
}

func (p parts) Confirm(id string) { p.service.confirmations.Add(id) }

func (p parts) NoteHold(id string, err error) {
	if r := p.service.replicas.lookUp(id); r != nil {
		r.failures.note(holdingWrites, err)
	}
}

func (p parts) Record(id string) *state.Volume { return p.service.store.Records.Record(id) }

// CanFetch is false for a new standby, which gets its first copy before all else.
func (p parts) CanFetch(id string) bool {
	rec, health := p.Record(id), p.service.store.Health
	return rec.IsHome() && rec.Deleted == 0 && !rec.Replica.OneStream && health.CheckInstant(rec) == nil && (!rec.IsStandby() || !health.LacksData(rec))
}

func (p parts) Poll(ctx context.Context, id string, req protocol.Request, needed ...string) map[string]protocol.Reply {
	return p.service.poll(ctx, id, req, needed...)
}

func (p parts) HaveAllAnswered(ctx context.Context, replies map[string]protocol.Reply) bool {
	return p.service.haveAllAnswered(ctx, replies)
}

func (p parts) NoteHistory(id string, notFetched, notRemoved error) {
	if r := p.service.replicas.homeOf(id); r != nil {
		r.failures.note(copyingSnapshots, notFetched)
		r.failures.note(expiring, notRemoved)
	}
}
