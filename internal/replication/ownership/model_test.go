package ownership_test

import (
	"fmt"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
)

// This file has the moves of the model: what the driver does with the real steps, and what befalls it.

// bounds says what is explored. Crashes, restores of the state file and deliveries have no bound.
type bounds struct {
	nodes, homes int
	// isNew starts before any standby has joined, and not with all homes in step.
	isNew bool
	tally
}

// flaw is a mistake that is built into the model on purpose, to show that the exploration finds it.
type flaw int

const (
	noFlaw flaw = iota
	grantIgnoresCopy
	actsBeforeLog
	trustsStateFile
	reusesBranch
	handsOverUnsent
	handsOverMounted
	takesOverLeftover
	demotesUncaptured
	keepsNoSnapshot
	takesUnknownForDeleted
	trustsOlderDisk
	// These break only the promises about progress.
	neverSettles
	asksOnlyHomes
	primaryIgnoresTombstone
	joinsDespiteTombstone
	restoreKeepsGeneration
)

type action string

const (
	mounts       action = "mounts"
	writes       action = "writes"
	unmounts     action = "unmounts"
	captures     action = "takes a moment"
	adds         action = "adds a home"
	removes      action = "removes a home"
	handsOver    action = "hands over"
	takesOver    action = "takes over"
	isPromoted   action = "is promoted"
	joins        action = "joins"
	hears        action = "gets a report"
	receives     action = "gets a transfer"
	demotes      action = "demotes"
	keeps        action = "keeps a snapshot"
	drops        action = "drops its copy"
	deletes      action = "deletes the volume"
	restores     action = "restores the volume under its ID"
	hearsDeleted action = "hears of the deletion"
	hearsUnknown action = "hears that its primary does not know the volume"
	crashes      action = "crashes"
	isRestored   action = "has an older state file restored"
	losesDisk    action = "gets an empty disk"
	isImaged     action = "has an image of its machine taken"
	isPutBack    action = "is put back to that image"
	getsOldDisk  action = "gets the disk of that image, and keeps its state"
)

// move is what leads from one world to the next.
type move struct {
	node    int
	action  action
	message recordID
	// cut is what befalls the node after the action is in its state file, and before it is in its record log.
	cut action
}

type model struct {
	bounds
	catalog
	flaw      flaw
	reactions map[[2]recordID]reaction
	deletes   map[[2]recordID]recordID // what a home becomes through a tombstone
	steps     map[stepKey]recordID
	// visit is called with each world that the moves lead to.
	visit func(move, world)
}

func newModel(b bounds, f flaw) *model {
	return &model{bounds: b, catalog: newCatalog(), flaw: f, reactions: map[[2]recordID]reaction{}, deletes: map[[2]recordID]recordID{}, steps: map[stepKey]recordID{}}
}

// reaction is what a home would become through a message. Each is the home itself if nothing changes.
type reaction struct{ toReport, toTransfer, byHandOver recordID }

func (m *model) react(own, message recordID) reaction {
	r, ok := m.reactions[[2]recordID{own, message}]
	if ok {
		return r
	}
	h, from := m.records[own], m.records[message]
	r.toReport = m.idOf(record{Home: h.Leave(from.Home), Content: h.Content})
	received, err := h.Receive(from.Home)
	if r.toTransfer = m.idOf(record{Home: received, Content: h.Content}); err == nil {
		r.toTransfer = m.idOf(record{Home: received, Content: from.Content})
	}
	given, _ := h.HandOver(from.Home)
	r.byHandOver = m.idOf(record{Home: given, Content: h.Content})
	m.reactions[[2]recordID{own, message}] = r
	return r
}

// stepKey names a step and all that it depends on, so that each is computed once.
type stepKey struct {
	from   recordID
	action action
	x, y   uint8
}

// step returns the record after a step that leaves the content alone.
func (m *model) step(key stepKey, next func(ownership.Home) ownership.Home) recordID {
	return m.once(key, func(r record) record { return record{Home: next(r.Home), Content: r.Content} })
}

func (m *model) once(key stepKey, next func(record) record) recordID {
	id, ok := m.steps[key]
	if !ok {
		id = m.idOf(next(m.records[key.from]))
		m.steps[key] = id
	}
	return id
}

// orSame drops a step's refusal, with which the home comes back as it was.
func orSame(h ownership.Home, _ error) ownership.Home { return h }

func (m *model) home(w *world, i int) *record { return &m.records[w.nodes[i].file] }

func (m *model) named(w *world, name string) *record { return m.home(w, slices.Index(names[:], name)) }

func isPrimary(h *record) bool { return h.Role == ownership.Primary }

// start returns the first world.
func (m *model) start() world {
	var w world
	h := ownership.First(names[0], names[0]+"0", 0)
	for _, name := range names[1:m.homes] {
		h = orSame(h.Add(name, false))
	}
	w.nodes[0].file = m.idOf(record{Home: h})
	if w = m.logged(w, 0); !m.isNew {
		w = m.deliverAll(w)
	}
	w.spent.tally = tally{}
	return w
}

// expand visits all that can follow a world.
func (m *model) expand(w world) {
	for i := range m.nodes {
		m.use(w, i)
		m.act(w, i)
		m.choose(w, i)
		for _, message := range m.mails[w.sent] {
			m.deliver(w, i, message)
		}
		m.fail(w, i)
	}
}

// logged completes a commit: the record log has what the state file has, so others may be told.
func (m *model) logged(w world, i int) world {
	n := &w.nodes[i]
	n.log, w.sent = n.file, m.post(w.sent, n.file)
	if role := m.home(&w, i).Role; role != ownership.Primary && role != ownership.Deposed {
		n.isOnBranch = false
	}
	return w
}

// started is a start of the driver, after the state file has been left alone or replaced by an older one.
func (m *model) started(w world, i int, isFileOlder bool) world {
	n := &w.nodes[i]
	if n.isMounted, n.isOnBranch = false, false; isFileOlder {
		n.file = n.log
	}
	return m.logged(w, i)
}

// commit visits the ways in which storing a record can end. The world w has the step's changes to the storage.
func (m *model) commit(before, w world, mv move, next recordID) {
	i := mv.node
	if next == w.nodes[i].file {
		return
	}
	if w.nodes[i].file = next; m.flaw == actsBeforeLog {
		w.sent = m.post(w.sent, next)
		m.visit(mv, w)
	}
	m.visit(mv, m.logged(w, i))
	mv.cut = crashes
	m.visit(mv, m.started(w, i, false))
	// Nobody has seen the step, so it counts towards no bound.
	mv.cut, w.spent, w.doomed, w.deletion = isRestored, before.spent, before.doomed, before.deletion
	m.visit(mv, m.started(w, i, true))
}

// use has the moves of a workload. A mount that can write nothing more only keeps other moves from happening, so
// it is left out.
func (m *model) use(w world, i int) {
	switch n := &w.nodes[i]; {
	case n.isMounted:
		written := w
		written.nodes[i].live |= 1 << w.spent.writes
		if written.spent.writes++; written.spent.writes == m.writes {
			for j := range written.nodes {
				written.nodes[j].isMounted = false
			}
		}
		m.visit(move{node: i, action: writes}, written)
		n.isMounted = false
		m.visit(move{node: i, action: unmounts}, w)
	case m.home(&w, i).MayMount() && w.spent.writes < m.writes:
		n.isMounted = true
		m.visit(move{node: i, action: mounts}, w)
	}
}

// isCaptured reports whether the last moment has all that was written.
func (m *model) isCaptured(w *world, i int) bool {
	h := m.home(w, i)
	return len(h.History) > 0 && h.Content == w.nodes[i].live
}

func (m *model) capture(before world, i int) {
	w := before
	n := &w.nodes[i]
	if !n.isOnBranch && m.flaw != reusesBranch {
		w.spent.branches[i]++
	}
	n.isOnBranch = true
	w.spent.moments++
	branch, live := w.spent.branches[i], n.live
	m.commit(before, w, move{node: i, action: captures}, m.once(stepKey{n.file, captures, branch, uint8(live)}, func(r record) record {
		return record{Home: orSame(r.Capture(fmt.Sprint(r.Node, ".", branch))), Content: live}
	}))
}

// act has what a node does of its own accord.
func (m *model) act(before world, i int) {
	w := before
	n, h := &w.nodes[i], m.home(&w, i)
	switch h.Role {
	case ownership.Primary:
		if w.spent.moments < m.moments {
			m.capture(w, i)
		}
	case ownership.Deposed:
		switch {
		case n.isMounted || m.flaw == neverSettles:
		case !m.isCaptured(&w, i) && m.flaw != demotesUncaptured:
			m.capture(w, i)
		default:
			m.commit(before, w, move{node: i, action: demotes}, m.step(stepKey{from: n.file, action: demotes}, ownership.Home.Demote))
		}
	case ownership.Diverged:
		if m.flaw != keepsNoSnapshot {
			n.kept |= h.Content
		}
		m.commit(before, w, move{node: i, action: keeps}, m.step(stepKey{from: n.file, action: keeps}, ownership.Home.Keep))
	case ownership.Standby:
		if m.flaw != takesOverLeftover {
			n.live = h.Content
		}
		m.commit(before, w, move{node: i, action: takesOver}, m.step(stepKey{from: n.file, action: takesOver}, func(h ownership.Home) ownership.Home {
			if m.flaw == grantIgnoresCopy && h.View.Term.Primary == h.Node {
				h.Copy = h.View.Term.Copy
			}
			return orSame(h.TakeOver())
		}))
	case ownership.Former:
		m.commit(before, w, move{node: i, action: drops}, m.bury(n.file))
	}
}

// bury returns the tombstone that a record leaves. A node that is still among the homes goes only for a deletion.
func (m *model) bury(own recordID) recordID {
	return m.once(stepKey{from: own, action: drops}, func(r record) record {
		if r.View.HasHome(r.Node) {
			return record{Home: ownership.Home{Node: r.Node}, Tombstone: deleted, Last: ownership.Tombstone(r.Home)}
		}
		return record{Home: ownership.Home{Node: r.Node}, Tombstone: moved}
	})
}

// choose has what a user may ask of a node.
func (m *model) choose(before world, i int) {
	own := before.nodes[i].file
	h := m.records[own]
	if w := before; h.Role == ownership.Standby && w.spent.promotions < m.promotions {
		w.spent.promotions++
		m.commit(before, w, move{node: i, action: isPromoted}, m.step(stepKey{from: own, action: isPromoted}, func(h ownership.Home) ownership.Home { return orSame(h.Promote()) }))
	}
	if w := before; h.Role == "" && w.spent.restores < m.restores {
		m.restore(w, i)
	}
	if h.Role != ownership.Primary {
		return
	}
	if w := before; w.spent.deletions < m.deletions && !w.nodes[i].isMounted {
		w.spent.deletions++
		w.doomed, w.deletion = w.doomed|w.nodes[i].live, m.bury(own)
		m.commit(before, w, move{node: i, action: deletes}, m.bury(own))
	}
	w := before
	if w.spent.changes++; w.spent.changes > m.changes {
		return
	}
	for j, name := range names[:m.nodes] {
		if j == i {
			continue
		}
		isHome := h.View.HasHome(name)
		if isHome {
			m.commit(before, w, move{node: i, action: removes}, m.step(stepKey{own, removes, uint8(j), 0}, func(h ownership.Home) ownership.Home { return orSame(h.Remove(name)) }))
		}
		for y, arriving := range []bool{false, true} {
			if !isHome || arriving != (h.View.Arriving == name) {
				m.commit(before, w, move{node: i, action: adds}, m.step(stepKey{own, adds, uint8(j), uint8(y)}, func(h ownership.Home) ownership.Home { return orSame(h.Add(name, arriving)) }))
			}
		}
	}
}

// restore makes the volume anew from a backup without any write. It may do so whatever the other nodes have, since
// they may all be down or forgotten.
func (m *model) restore(before world, i int) {
	w := before
	w.spent.restores++
	w.nodes[i].live = 0
	generation := int64(w.spent.restores)
	if m.flaw == restoreKeepsGeneration {
		generation = 0
	}
	m.commit(before, w, move{node: i, action: restores}, m.once(stepKey{0, restores, uint8(i), w.spent.restores}, func(record) record {
		return record{Home: ownership.First(names[i], fmt.Sprint(names[i], "r", w.spent.restores), generation)}
	}))
}

// deliver has what a node may do with a message.
func (m *model) deliver(before world, i int, message recordID) {
	w := before
	n, h, from := &w.nodes[i], m.home(&w, i), &m.records[message]
	switch {
	case from.Node == names[i]:
	case from.Tombstone != "":
		m.deliverTombstone(w, i, message)
	case h.Role == "":
		if w.spent.joins < m.joins {
			m.join(w, i, message)
		}
	default:
		r := m.react(n.file, message)
		m.commit(before, w, move{node: i, action: hears, message: message}, r.toReport)
		m.commit(before, w, move{node: i, action: receives, message: message}, r.toTransfer)
		isIdle, isSent := !n.isMounted || m.flaw == handsOverMounted, m.isCaptured(&w, i) || m.flaw == handsOverUnsent
		if w.spent.handovers++; r.byHandOver != n.file && isIdle && isSent && w.spent.handovers <= m.handovers {
			m.commit(before, w, move{node: i, action: handsOver, message: message}, r.byHandOver)
		}
	}
}

func (m *model) join(before world, i int, message recordID) {
	if _, err := ownership.Join(names[i], "", m.records[message].Home); err != nil {
		return
	}
	w := before
	if own := m.home(&w, i); own.Tombstone == deleted && own.Last.Outranks(m.records[message].Home) && m.flaw != joinsDespiteTombstone {
		return
	}
	w.spent.joins++
	w.spent.copies[i]++
	number := w.spent.copies[i]
	m.commit(before, w, move{node: i, action: joins, message: message}, m.once(stepKey{message, joins, uint8(i), number}, func(from record) record {
		return record{Home: orSame(ownership.Join(names[i], fmt.Sprint(names[i], number), from.Home))}
	}))
}

// deliverTombstone tells a home of a deletion on any node.
func (m *model) deliverTombstone(w world, i int, message recordID) {
	h := m.home(&w, i)
	if h.Role == "" || m.records[message].Tombstone != deleted || isPrimary(h) && m.flaw == primaryIgnoresTombstone {
		return
	}
	own := w.nodes[i].file
	next, ok := m.deletes[[2]recordID{own, message}]
	if !ok {
		next = m.idOf(record{Home: h.Deleted(m.records[message].Last), Content: h.Content})
		m.deletes[[2]recordID{own, message}] = next
	}
	m.commit(w, w, move{node: i, action: hearsDeleted, message: message}, next)
}

// fail has the faults that come between commits.
func (m *model) fail(before world, i int) {
	m.visit(move{node: i, action: crashes}, m.started(before, i, false))
	// Whichever older version is restored, the log's is the later.
	m.visit(move{node: i, action: isRestored}, m.started(before, i, true))
	for _, older := range m.mails[before.sent] {
		if w := before; m.flaw == trustsStateFile && m.records[older].Node == names[i] {
			w.nodes[i].file = older
			m.visit(move{node: i, action: isRestored, message: older}, m.started(w, i, false))
		}
	}
	if primary := m.home(&before, i).View.Term.Primary; m.flaw == takesUnknownForDeleted && primary != "" && m.named(&before, primary).Node == "" {
		m.commit(before, before, move{node: i, action: hearsUnknown}, m.step(stepKey{from: before.nodes[i].file, action: hearsUnknown}, ownership.Home.Abandon))
	}
	if w := before; w.spent.newDisks < m.newDisks && w.nodes[i] != (machine{}) {
		w.spent.newDisks++
		w.doomed |= m.holds(&w, i)
		w.nodes[i] = machine{}
		m.visit(move{node: i, action: losesDisk}, w)
	}
	switch w := before; {
	case w.spent.rollbacks == m.rollbacks && w.spent.olderDisks == m.olderDisks:
	case w.imaged == 0:
		w.image, w.imaged = w.nodes[i], uint8(i+1)
		w.image.isMounted, w.image.isOnBranch = false, false
		m.visit(move{node: i, action: isImaged}, w)
	case int(w.imaged) != i+1:
	case w.spent.rollbacks < m.rollbacks:
		w.spent.rollbacks++
		w.doomed |= m.holds(&w, i)
		w.nodes[i], w.image = w.image, machine{}
		m.visit(move{node: i, action: isPutBack}, w)
	default:
		m.putDiskBack(w, i)
	}
}

// putDiskBack gives a node the disk of its image, and starts its driver with the state that it has.
func (m *model) putDiskBack(w world, i int) {
	state, logged := *m.home(&w, i), m.records[w.image.log]
	if logged.Role == "" || state.Role == "" && state.Tombstone != "" {
		return // The driver finds the data gone, or leaves it as a stray, which is as with an empty disk.
	}
	w.spent.olderDisks++
	w.doomed |= m.holds(&w, i)
	n := &w.nodes[i]
	if n.live, n.kept = w.image.live, w.image.kept; logged.Role != ownership.Primary && logged.Role != ownership.Deposed {
		n.live = logged.Content
	}
	switch {
	case state.Role == "":
		n.file = w.image.log
	case state.Role != ownership.Former && (state.History.Last() != logged.History.Last() || state.Kept && !logged.Kept) && m.flaw != trustsOlderDisk:
		n.file = m.idOf(record{Home: state.WentBack(logged.History, state.Copy+"'"), Content: logged.Content})
	}
	w.image = machine{}
	m.visit(move{node: i, action: getsOldDisk}, m.started(w, i, false))
}
