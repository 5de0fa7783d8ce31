package admin

import (
	"context"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/operatorpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/fencing"
	"github.com/hostpath-csi/hostpath-csi/internal/schedule/queue"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const (
	// A volume is looked at when the engine announces a change, and by the clock, since problems come unannounced.
	plainLook, replicatedLook, firstCopyLook = 30 * time.Second, 5 * time.Second, time.Second
	looksAtOnce                              = 4
	// The lists of volumes and snapshots are compared every two seconds, unless that takes more than this share of the time.
	sweepInterval, sweepShare = 2 * time.Second, 200
	// reportLength keeps a report far below gRPC's limit.
	reportLength = 200
)

// watch is one operator's view of this node. Reports are sent apart from all looking, so that a disk that hangs does not
// make the node seem silent.
type watch struct {
	local *local
	looks *queue.Queue[string]
	news  chan struct{}

	mu                  sync.Mutex
	volumes             map[string]*operatorpb.Volume // as last looked at
	snapshots           map[string]bool
	unsent              map[string]proto.Message // by ID; nil for what has gone
	unseen              map[string]bool          // the volumes that a sweep has found, and that have not been looked at since
	isSwept, isComplete bool
}

func (o *Operated) Watch(stream operatorpb.Driver_WatchServer) error {
	ctx, cancel := context.WithCancel(stream.Context())
	defer cancel()
	w := &watch{
		local: &o.local, news: make(chan struct{}, 1),
		volumes: map[string]*operatorpb.Volume{}, snapshots: map[string]bool{}, unsent: map[string]proto.Message{}, unseen: map[string]bool{},
	}
	w.looks = queue.New(queue.Config[string]{Run: w.look, Limit: looksAtOnce, Group: w.diskOf})
	o.mu.Lock()
	o.watches[w] = true
	o.mu.Unlock()
	defer func() {
		o.mu.Lock()
		defer o.mu.Unlock()
		delete(o.watches, w)
	}()
	w.looks.Start(ctx)
	go w.sweepUntil(ctx)
	go func() {
		defer cancel()
		o.receive(stream)
	}()

	beat := time.NewTicker(time.Second)
	defer beat.Stop()
	for {
		report := w.nextReport()
		stamp, token := o.local.Replicas.Leases().Ask()
		report.Stamp, report.Token, report.Forgotten = &operatorpb.Stamp{Run: stamp.Run, Nanoseconds: int64(stamp.At)}, token, o.forgotten()
		if err := stream.Send(report); err != nil {
			return err
		}
		select {
		case <-w.news:
		case <-beat.C:
		case <-ctx.Done():
			return nil
		case <-o.stopping.Done():
			return nil
		}
	}
}

func (o *Operated) receive(stream operatorpb.Driver_WatchServer) {
	for {
		renewal, err := stream.Recv()
		if err != nil {
			return
		}
		if findings := renewal.GetFindings(); findings != nil {
			o.mu.Lock()
			o.findings = findings.GetAll()
			o.mu.Unlock()
		}
		o.local.Replicas.Leases().Renew(fencing.Renewal{
			Asked: decodeStamp(renewal.GetStamp()), Token: renewal.GetToken(), Since: renewal.GetSince(), Doubts: renewal.GetDoubts(), DoubtsAll: renewal.GetDoubtsAll(),
		})
	}
}

func (w *watch) nextReport() *operatorpb.Report {
	w.mu.Lock()
	defer w.mu.Unlock()
	report := new(operatorpb.Report)
	for id, news := range w.unsent {
		switch news := news.(type) {
		case *operatorpb.Volume:
			report.Volumes = append(report.Volumes, news)
		case *adminpb.Snapshot:
			report.Snapshots = append(report.Snapshots, news)
		default:
			report.Gone = append(report.Gone, id)
		}
		if delete(w.unsent, id); len(report.Volumes)+len(report.Snapshots)+len(report.Gone) == reportLength {
			w.wake()
			return report
		}
	}
	report.Complete = w.isComplete
	return report
}

func (w *watch) wake() {
	select {
	case w.news <- struct{}{}:
	default:
	}
}

// note queues a report of something that has changed. w.mu is held.
func (w *watch) note(id string, news proto.Message) {
	w.unsent[id] = news
	w.wake()
}

func (w *watch) diskOf(id string) string {
	if rec := w.local.Homes.Records.Record(id); rec != nil {
		return rec.Disk
	}
	return ""
}

// look reports a volume if it has changed, and returns when to look again.
func (w *watch) look(_ context.Context, id string) (time.Duration, error) {
	described, next := w.local.describeForOperator(id)
	w.mu.Lock()
	defer w.mu.Unlock()
	defer w.noteIfComplete(id)
	switch last, isKnown := w.volumes[id]; {
	case described == nil && isKnown:
		delete(w.volumes, id)
		w.note(id, nil)
	case described != nil && !proto.Equal(described, last):
		w.volumes[id] = described
		w.note(id, described)
	}
	return next, nil
}

// describeForOperator returns nil for a volume that this node does not have.
func (l *local) describeForOperator(id string) (_ *operatorpb.Volume, next time.Duration) {
	found, isLive := l.Homes.Records.Describe(id)
	if !isLive {
		deleted := l.listDeleted(&adminpb.ListRequest{Match: id, Standbys: true}).GetVolumes()
		if len(deleted) == 0 {
			return nil, queue.Never
		}
		return &operatorpb.Volume{Volume: deleted[0]}, queue.Never
	}
	v, next := l.addHomes(describeVolume(found)), plainLook
	l.addStatus(v)
	v.Usage, v.Traffic, v.Problems = nil, nil, append(v.Problems, wire.EncodeProblems(l.Tenants.Problems(found))...)
	described := &operatorpb.Volume{Volume: v, WantedBytes: l.Growth.WantedBytes(id)}
	if len(v.GetHomes()) > 1 {
		next, described.Fault = replicatedLook, wire.ErrorText(l.Homes.Health.StorageFault(id))
		described.Fenced, described.Doubted = l.Replicas.Leases().Describe(id)
	}
	for _, home := range v.GetHomes() {
		if home.AsOf = min(home.GetAsOf(), 1); home.GetAsOf() == 0 && home.GetNode() == v.GetNode() && home.GetRole() != string(volume.PrimaryHome) {
			next = firstCopyLook
		}
	}
	return described, next
}

func (w *watch) sweepUntil(ctx context.Context) {
	for {
		began := time.Now()
		w.sweep()
		select {
		case <-ctx.Done():
			return
		case <-time.After(max(sweepInterval, time.Since(began)*sweepShare)):
		}
	}
}

// sweep finds the volumes and snapshots that have come or gone.
func (w *watch) sweep() {
	engine := w.local.Engine
	volumes, snapshots := map[string]bool{}, map[string]volume.Snapshot{}
	for v := range engine.Volumes().AfterWithStandbys("") {
		volumes[v.ID] = true
	}
	for _, v := range engine.Deleted().ListWithStandbys("") {
		volumes[v.ID] = true
	}
	for s := range engine.Snapshots().After("") {
		snapshots[s.ID] = s
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	for id := range volumes {
		if w.volumes[id] == nil {
			w.unseen[id] = true
			w.looks.RunNow(id)
		}
	}
	for id := range w.volumes {
		if !volumes[id] {
			w.looks.RunNow(id)
		}
	}
	for id, s := range snapshots {
		if !w.snapshots[id] {
			w.snapshots[id] = true
			w.note(id, w.local.describeSnapshot(s))
		}
	}
	for id := range w.snapshots {
		if _, exists := snapshots[id]; !exists {
			delete(w.snapshots, id)
			w.note(id, nil)
		}
	}
	w.isSwept = true
	w.noteIfComplete("")
}

// noteIfComplete follows a look at a volume. w.mu is held.
func (w *watch) noteIfComplete(id string) {
	if delete(w.unseen, id); w.isSwept && len(w.unseen) == 0 && !w.isComplete {
		w.isComplete = true
		w.wake()
	}
}
