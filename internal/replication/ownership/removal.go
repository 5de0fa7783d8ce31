package ownership

// Tombstone is the last Home of a node on which the volume was deleted. The node keeps it, and shows it to any other
// that asks for the volume.
type Tombstone Home

// Outranks reports whether the volume was deleted in a later term than that of a report. Its sender is then a primary
// that has been replaced, and must not be joined.
func (t Tombstone) Outranks(from Report) bool { return t.View.Term.Compare(from.View.Term) > 0 }

// Concerns reports whether a home's copy is of the volume that was deleted, and not of a later promotion, restore or undelete.
func (t Tombstone) Concerns(h Home) bool { return !h.View.Supersedes(t.View) }

// Leave makes a standby a former home, if the primary reports that it is no longer one. So the source of a move keeps
// its copy until the target has taken over.
func (h Home) Leave(from Report) Home {
	h = h.Learn(from)
	if h.Role != Standby || from.Role != Primary || h.View.Supersedes(from.View) || h.View.HasHome(h.Node) {
		return h
	}
	return h.dropCopyFor(from.History)
}

// Deleted takes in a tombstone. A primary of an earlier term is deposed, and a standby becomes a former home. Only a
// tombstone proves a delete: a primary that merely does not know the volume may have had its disk replaced.
func (h Home) Deleted(t Tombstone) Home {
	if !t.Concerns(h) {
		return h
	}
	if h = h.Learn(Report(t)); h.Role != Standby || h.IsGranted() {
		return h
	}
	if h = h.dropCopyFor(t.History); h.Role == Former && h.View.HasHome(h.Node) {
		h.History, h.Erased = t.History, t.Erased // Its own tombstone then tells others all that was deleted.
	}
	return h
}

// dropCopyFor makes a standby a former home if a history includes its moment. Otherwise it becomes Diverged, and must
// first save that moment as a snapshot.
func (h Home) dropCopyFor(history History) Home {
	if h.Role = Former; !h.isCoveredBy(history) {
		h.Role = Diverged
	}
	return h
}

// Abandon deletes a volume at a standby. The caller has made sure that no home has a copy.
func (h Home) Abandon() Home {
	if h.Role == Standby {
		h.Role, h.History = Former, nil
	}
	return h
}

// Revive makes a former home the only one, for a user who undeletes its copy when no node has the volume. The time
// serves as the generation, since the nodes that know the last one may be down.
func (h Home) Revive(now int64) Home {
	if h.Role == Former {
		term := h.View.Term.next(h)
		term.Generation, term.Promotions = max(now, term.Generation+1), term.Promotions+1
		h.Role, h.Erased, h.View = Primary, 0, View{Term: term, Origin: h.History, Homes: []string{h.Node}}
	}
	return h
}

// WentBack returns the home of a node whose storage has been put back to an earlier history, while its state has not.
// A primary loses its right to mount, as with a lost disk, since its standbys may have later writes.
func (h Home) WentBack(to History, copyID string) Home {
	switch {
	case h.Role == Primary && len(h.View.Homes) > 1:
		h.Role, h.Copy = Deposed, copyID
	case h.Role == Standby && h.Kept:
		h.Role = Diverged // Its snapshot may have been on the later disk only.
	}
	h.History, h.Kept = to, false
	return h
}
