package replication

import (
	"maps"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// A node that was down or cut off may know none of a volume's present homes, and they need not know it. So each home
// surveys the other nodes: it asks each once after a start or a promotion, and again when one has been away. Whichever
// of the two has the earlier term then learns of the later, or finds its tombstone.

// surveyedAtOnce bounds the volumes that are surveyed side by side.
const surveyedAtOnce = 8

// sighting is what another node has last said of a volume.
type sighting struct {
	hasRecord bool
	held      heldCopy // zero unless the node is a standby with a usable copy
	diverged  []engine.Divergence
}

func (f *follower) sight(node string, said Statement) {
	seen := sighting{hasRecord: said.Record != nil || said.Fault != "", diverged: said.Diverged}
	if said.Record.IsStandby() && said.Fault == "" && !said.NoCopy {
		seen.held = heldCopy{said.Record.Replica.Home, said.AsOf}
	}
	rec, gone := f.record()
	if gone != nil {
		return
	}
	f.state.Lock()
	defer f.state.Unlock()
	f.enter(rec)
	f.others[node] = seen
}

func (f *follower) loseSightOf(node string) {
	f.state.Lock()
	defer f.state.Unlock()
	delete(f.others, node)
}

// unsurveyed returns those of the answering nodes that are no homes, and have yet to say that they have nothing of the volume.
func (f *follower) unsurveyed(rec *state.Volume, answering []string) []string {
	f.state.Lock()
	defer f.state.Unlock()
	f.enter(rec)
	maps.DeleteFunc(f.others, func(node string, _ sighting) bool { return !slices.Contains(answering, node) })
	return slices.DeleteFunc(slices.Clone(answering), func(node string) bool {
		seen, isSeen := f.others[node]
		return rec.Replica.View.HasHome(node) || isSeen && !seen.hasRecord && len(seen.diverged) == 0
	})
}

// keepSurveying has each primary survey the other nodes. A standby does so whenever its primary does not serve.
func (s *Service) keepSurveying() {
	for wait := firstRetry; ; wait = min(2*wait, usualAsking) {
		if ids := s.store.Records.IDs(); len(ids) > 0 {
			s.survey(ids, s.peers.Answering(s.lifetime))
		}
		if !pause(s.lifetime, wait) {
			return
		}
	}
}

func (s *Service) survey(ids, answering []string) {
	var all errgroup.Group
	all.SetLimit(surveyedAtOnce)
	for _, id := range ids {
		if rec := s.store.Records.Record(id); rec.IsHome() && !rec.IsStandby() {
			all.Go(func() error {
				f := s.follower(id)
				f.growTo(rec) // An expansion that has failed is tried again.
				f.askEach(s.lifetime, f.unsurveyed(rec, answering))
				return nil
			})
		}
	}
	_ = all.Wait() // A node that has not answered is asked in the next round.
}

// DivergedElsewhere implements engine.Follower.
func (s *Service) DivergedElsewhere(rec *state.Volume) (found []engine.Divergence) {
	if rec.IsStandby() {
		return nil
	}
	f := s.follower(wholeID(rec))
	f.state.Lock()
	defer f.state.Unlock()
	for _, node := range slices.Sorted(maps.Keys(f.others)) {
		if !rec.Replica.View.HasHome(node) {
			found = append(found, f.others[node].diverged...)
		}
	}
	return found
}
