package ownership_test

import (
	"errors"
	"fmt"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
)

// This file has what the protocol promises, as checks of the model's worlds.

var (
	errTwoMayMount = errors.New("two nodes may mount at once")
	errLacksWrite  = errors.New("a node may mount without every write")
	errDiverged    = errors.New("a home has diverged without a cause")
	errDiscarded   = errors.New("a write is discarded")
	errStuck       = errors.New("reliable delivery does not bring the homes into step")
	errUndeleted   = errors.New("a deleted volume is back, and nobody has promoted or restored it")
	errOutranked   = errors.New("a copy from before a restore has won")
)

// holds returns the writes that a user can get from a node.
func (m *model) holds(w *world, i int) content {
	switch n, h := &w.nodes[i], m.home(w, i); h.Role {
	case ownership.Primary, ownership.Deposed:
		return n.kept | n.live
	case ownership.Standby, ownership.Diverged:
		return n.kept | h.Content
	default:
		return n.kept
	}
}

func (m *model) allHold(w *world) (all content) {
	for i := range m.nodes {
		all |= m.holds(w, i)
	}
	return all
}

// checkWorld has the promises that hold until someone promotes a standby, restores the volume, or puts a whole machine back.
func (m *model) checkWorld(w *world) error {
	if w.spent.promotions > 0 || w.spent.restores > 0 || w.spent.rollbacks > 0 {
		return nil
	}
	// That includes the writes that are lost with a disk, so nobody may mount then. Of a disk that has gone back, the
	// driver can know only what another copy has.
	wanted := w.allWrites()
	if w.spent.olderDisks > 0 {
		wanted = m.allHold(w)
	}
	users := 0
	for i := range m.nodes {
		h := m.home(w, i)
		if (h.Role == ownership.Diverged || h.Role == ownership.Deposed) && w.spent.olderDisks == 0 {
			return errDiverged
		}
		if !h.MayMount() && !w.nodes[i].isMounted {
			continue
		}
		if users++; users > 1 {
			return errTwoMayMount
		}
		if w.nodes[i].live != wanted {
			return errLacksWrite
		}
	}
	return nil
}

// checkMove has the promise that always holds: no node gives up the last copy of a write, unless a user has deleted
// the volume with that very write in it.
func (m *model) checkMove(before *world, mv move, after *world) error {
	lost := m.allHold(before) &^ m.allHold(after)
	switch {
	case lost == 0, mv.action == losesDisk, mv.action == isPutBack, mv.action == getsOldDisk, mv.action == deletes:
		return nil
	case after.spent.rollbacks > 0 && int(after.imaged) == mv.node+1:
		// Only the other nodes are held to it.
		return nil
	case (mv.action == hears || mv.action == hearsDeleted) && m.home(after, mv.node).Role == ownership.Former && lost&^after.doomed == 0:
		// The primary had these writes when it deleted the volume. Or it had them when it removed this home, and has
		// lost them while its report was on the way.
		return nil
	}
	return fmt.Errorf("%w: %v", errDiscarded, lost)
}

// checkProgress has the promise that no world is a dead end, and that a deletion or a restore is the last word.
func (m *model) checkProgress(w world) error {
	w = m.deliverAll(w)
	for range m.nodes {
		if m.find(&w, isPrimary) < 0 && w.hasLostStorage() {
			w = m.followAdvice(w)
		}
	}
	primary := m.find(&w, isPrimary)
	for i := range m.nodes {
		isGone := m.home(&w, i).Role == "" && (w.spent.deletions > 0 || w.hasLostStorage())
		if primary < 0 && !isGone || primary >= 0 && !m.isInStep(&w, i, primary) {
			return fmt.Errorf("%w, but to this:\n%s", errStuck, m.describe(w))
		}
	}
	if primary < 0 || w.hasLostStorage() {
		return nil // The only record of a deletion or a restore may have gone with the storage.
	}
	switch h := m.home(&w, primary); {
	case w.deletion != 0 && m.records[w.deletion].Last.Concerns(h.Home):
		return fmt.Errorf("%w:\n%s", errUndeleted, m.describe(w))
	case h.View.Term.Generation != int64(w.spent.restores):
		return fmt.Errorf("%w:\n%s", errOutranked, m.describe(w))
	}
	return nil
}

// followAdvice does what the driver advises when the right to mount has gone with a disk: it promotes the newest copy,
// or without any, deletes the volume.
func (m *model) followAdvice(w world) world {
	heir := -1
	for i := range m.nodes {
		if h := m.home(&w, i); h.Role == ownership.Standby && (heir < 0 || h.IsAheadOf(m.home(&w, heir).Home)) {
			heir = i
		}
	}
	if heir < 0 {
		return w
	}
	h := *m.home(&w, heir)
	if promoted, err := h.Promote(); err == nil {
		h.Home = promoted
	} else {
		h.Home = h.Abandon()
	}
	w.nodes[heir].file = m.idOf(h)
	return m.deliverAll(m.logged(w, heir))
}

// isInStep reports whether a node is the primary, a standby that has all of it, or no home and without the volume.
func (m *model) isInStep(w *world, i, primary int) bool {
	h, want := m.home(w, i), m.home(w, primary)
	if !want.View.HasHome(names[i]) {
		return h.Role == ""
	}
	return (h.Role == ownership.Standby || i == primary) && !h.Kept && h.Content == w.nodes[primary].live &&
		h.View.Term == want.View.Term && h.View.Version == want.View.Version && slices.Equal(h.History, want.History)
}

// hasStandbyAhead reports whether a standby has gone further along a primary's history than the primary itself, whose
// machine has then been put back. The primary takes a new moment even if nothing has changed.
func (m *model) hasStandbyAhead(w *world, primary int) bool {
	own := m.home(w, primary)
	return m.find(w, func(h *record) bool { return h.Role == ownership.Standby && h.IsAheadOf(own.Home) }) >= 0
}

func (m *model) find(w *world, matches func(*record) bool) int {
	for i := range m.nodes {
		if matches(m.home(w, i)) {
			return i
		}
	}
	return -1
}

// deliverAll stops the workloads and the faults, and lets the nodes act and exchange what they now have until
// nothing changes.
func (m *model) deliverAll(w world) world {
	defer func(visit func(move, world)) { m.visit = visit }(m.visit)
	m.visit = func(mv move, next world) {
		if mv.cut == "" {
			w = next
		}
	}
	for i := range w.nodes {
		w.nodes[i].isMounted = false
	}
	// Homes that go on changing are as stuck as those that stop too soon.
	for range 20 {
		before := w
		for i := range m.nodes {
			if m.home(&w, i).Role != ownership.Primary {
				m.act(w, i)
			} else if !m.isCaptured(&w, i) || m.hasStandbyAhead(&w, i) {
				m.capture(w, i)
			}
			for j := range m.nodes {
				switch message := w.nodes[j].file; {
				case j == i || message == 0:
				case m.flaw == asksOnlyHomes && !m.home(&w, i).View.HasHome(names[j]) && !m.records[message].View.HasHome(names[i]):
				case m.records[message].Tombstone != "":
					m.deliverTombstone(w, i, message)
				case m.home(&w, i).Role == "":
					m.join(w, i, message)
				default:
					m.commit(w, w, move{node: i}, m.react(w.nodes[i].file, message).toReport)
					if m.records[message].View.HasHome(names[i]) {
						m.commit(w, w, move{node: i}, m.react(w.nodes[i].file, message).toTransfer)
					}
				}
			}
		}
		if w == before {
			break
		}
	}
	return w
}
