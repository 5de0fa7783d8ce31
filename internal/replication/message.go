package replication

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Request says what a Message asks for beyond the receiver's Statement.
type Request string

// The requests.
const (
	askNothing  Request = ""
	askHandover Request = "handover" // of the primary, by a standby that is to mount
	askCheck    Request = "check"    // whether Join, or with Content a move of the whole, would succeed
	askJoin     Request = "join"
	askReceive  Request = "receive"  // the Shipment that follows
	askPrune    Request = "prune"    // of a standby that is in step: drop the moments that are not among Bases
	askFailover Request = "failover" // of a standby, by one with an older copy that failover=auto would have promoted
	askToAsk    Request = "ask"      // of a standby, by a primary that has deleted the volume: have it ask now
)

// Statement is what a node says of a volume, in a message or an answer.
type Statement struct {
	// Record is nil if the node has no home of it, or none that others may count on.
	Record *state.Volume `json:"record,omitempty"`
	// Fault is why the node cannot serve it, as when its disk has failed.
	Fault string `json:"fault,omitempty"`
	// AsOf is a time up to which the node's last moment has every write.
	AsOf time.Time `json:"as_of,omitzero"`
	// NoCopy says that the node is certain to have no data of it, whatever its record says.
	NoCopy bool `json:"no_copy,omitempty"`
	// Diverged are the node's divergence snapshots of it.
	Diverged []engine.Divergence `json:"diverged,omitempty"`
}

// Message is what one of a volume's homes sends to another. Releases meet, so fields may only be added.
type Message struct {
	ID      string  `json:"id"`
	Request Request `json:"request,omitempty"`
	Statement
	Disk     string           `json:"disk,omitempty"`
	Content  *volume.Content  `json:"content,omitempty"`
	Shipment *engine.Shipment `json:"shipment,omitempty"`
	// Bases are the moments that the primary keeps for its other standbys. One that takes over needs them too.
	Bases []ownership.Moment `json:"bases,omitempty"`
	// WantsFitness asks for Answer.Unfit, and WantsSnapshots for Answer.Snapshots.
	WantsFitness   bool `json:"wants_fitness,omitempty"`
	WantsSnapshots bool `json:"wants_snapshots,omitempty"`
}

// Answer is the answer to a Message.
type Answer struct {
	Statement
	Presence volume.Presence `json:"presence,omitempty"`
	// Tombstone is as in volume.Whereabouts.
	Tombstone *ownership.Tombstone `json:"tombstone,omitempty"`
	// Snapshots are the node's scheduled snapshots of the volume.
	Snapshots []engine.ScheduledSnapshot `json:"snapshots,omitempty"`
	moments.Contents
	// InUse is why a handover has been refused for now.
	InUse string `json:"in_use,omitempty"`
	// Unfit is why a standby could not take the volume over now.
	Unfit string `json:"unfit,omitempty"`
	// Stopping says that the node accepts no handover.
	Stopping bool `json:"stopping,omitempty"`
	// HearsPrimary says that a standby has heard from a primary that serves, within the time for a failover.
	HearsPrimary bool `json:"hears_primary,omitempty"`
}

// serves reports whether the sender is the primary, or is about to take that up, and can serve.
func (s Statement) serves() bool {
	return s.Record != nil && s.Fault == "" && (s.Record.Replica.Role == ownership.Primary || s.Record.Replica.IsGranted())
}

// check refuses a record that is not of the volume, since its ID becomes part of paths.
func (s Statement) check(id string) error {
	if rec := s.Record; rec != nil && (rec.Replica == nil || !ident.IsUUID(rec.ID) || wholeID(rec) != id || rec.Format > state.Format()) {
		return volume.ErrUnavailable.Errorf("the other node has described it in a way that this release cannot read: run the same release on both")
	}
	return nil
}

// statement returns what this node says of a volume now.
func (s *Service) statement(ctx context.Context, id string) Statement {
	rec, said := s.store.Records.Record(id), Statement{Diverged: s.store.Snapshots.Divergences(id)}
	if !rec.IsHome() {
		return said
	}
	f := s.follower(id)
	if err := s.store.Health.Fault(ctx, id); err != nil {
		said.Fault = err.Error()
	}
	if !s.store.Records.MayTell(rec) {
		said.Fault = cmp.Or(said.Fault, "its record is not yet on its disk")
		return said
	}
	said.Record, said.AsOf, said.NoCopy = rec, f.lastAsOf(rec), s.store.Health.LacksData(rec)
	if err := f.failure(takingOver); err != nil && rec.Replica.IsGranted() {
		said.Fault = cmp.Or(said.Fault, "it has failed to take the volume over: "+err.Error())
	}
	return said
}

// confer sends a message as it is.
func (s *Service) confer(ctx context.Context, node string, m Message, body func(io.Writer) error) (answer Answer, _ error) {
	message, err := json.Marshal(m)
	if err != nil {
		return answer, err
	}
	reply, err := s.peers.Confer(ctx, node, message, body)
	if err != nil {
		return answer, err
	}
	if err := json.Unmarshal(reply, &answer); err != nil {
		return answer, fmt.Errorf("read the answer of node %q: %w", node, err)
	}
	if answer.Record != nil && answer.Record.Replica != nil && answer.Record.Replica.Node != node {
		return answer, fmt.Errorf("node %q has answered with the record of node %q: give each node its own data directory", node, answer.Record.Replica.Node)
	}
	return answer, answer.check(m.ID)
}

// ask sends a message with this node's statement, unless it has one, and takes in the answer's.
func (f *follower) ask(ctx context.Context, node string, m Message, body func(io.Writer) error) (Answer, error) {
	if m.ID = f.id; m.Record == nil {
		m.Statement = f.statement(ctx, f.id)
	}
	answer, err := f.confer(ctx, node, m, body)
	if err != nil {
		f.loseSightOf(node)
		return answer, err
	}
	if err := f.hear(ctx, answer.Statement); err != nil {
		return answer, err
	}
	if answer.Tombstone != nil {
		if err := f.hearOfDelete(ctx, *answer.Tombstone); err != nil {
			return answer, err
		}
	}
	f.sight(node, answer.Statement)
	return answer, nil
}

// hearOfDelete takes in the tombstone of any node.
func (f *follower) hearOfDelete(ctx context.Context, tombstone ownership.Tombstone) error {
	err := f.store.Records.Leave(ctx, f.id, func(h ownership.Home) ownership.Home { return h.Deleted(tombstone) })
	if errors.Is(err, volume.ErrNotFound) {
		return nil // This node has just dropped its copy.
	}
	return err
}

// collect runs ask for nodes side by side, for a short while, and returns the answers that came.
func collect(ctx context.Context, nodes []string, ask func(ctx context.Context, node string) (Answer, error)) map[string]Answer {
	ctx, cancel := context.WithTimeout(ctx, shortWait)
	defer cancel()
	found := map[string]Answer{}
	nodes = slices.Compact(slices.Sorted(slices.Values(nodes)))
	answers, errs := transport.Each(nodes, func(node string) (Answer, error) { return ask(ctx, node) })
	for i, node := range nodes {
		if errs[i] == nil {
			found[node] = answers[i]
		}
	}
	return found
}

// askEach exchanges statements with nodes.
func (f *follower) askEach(ctx context.Context, nodes []string) map[string]Answer {
	return collect(ctx, nodes, func(ctx context.Context, node string) (Answer, error) { return f.ask(ctx, node, Message{}, nil) })
}

// askEveryNode is askEach for a volume whose homes may all be others by now.
func (f *follower) askEveryNode(ctx context.Context) map[string]Answer {
	nodes := f.peers.Answering(ctx)
	if rec, err := f.record(); err == nil {
		nodes = append(nodes, rec.Replica.View.Others(f.node)...)
	}
	return f.askEach(ctx, nodes)
}

// poll returns what each node that answers says of a volume, this one included. It changes nothing on any of them.
func (s *Service) poll(ctx context.Context, m Message) map[string]Answer {
	answers := collect(ctx, s.peers.Answering(ctx), func(ctx context.Context, node string) (Answer, error) { return s.confer(ctx, node, m, nil) })
	answers[s.node] = s.answer(ctx, m)
	return answers
}

// hear takes in what another home has said.
func (f *follower) hear(ctx context.Context, said Statement) error {
	if err := f.learn(ctx, said); !errors.Is(err, volume.ErrNotFound) { // This node may have just dropped its copy.
		return err
	}
	return nil
}

func (f *follower) learn(ctx context.Context, said Statement) error {
	if said.Record == nil {
		return nil
	}
	theirs := said.Record.Replica.Home
	if err := f.store.Records.Learn(ctx, f.id, said.Record); err != nil {
		return err
	}
	f.growTo(said.Record)
	if rec := f.store.Records.Record(f.id); rec != nil && rec.IsStandby() && said.serves() && theirs.View.Term == rec.Replica.View.Term {
		f.heardPrimary(theirs.History.Last(), said.AsOf)
		return f.store.Records.Leave(ctx, f.id, func(h ownership.Home) ownership.Home { return h.Leave(theirs) })
	}
	return nil
}
