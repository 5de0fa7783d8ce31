package ownership

// Receive returns the home with the last moment of the primary's report in place of its own. The caller stores that
// home only with the whole moment, and only if this still succeeds then. A home that is returned with an error is to
// be stored too: it may have become Diverged.
func (h Home) Receive(from Report) (Home, error) {
	switch h = h.Learn(from); {
	case from.Role != Primary || from.View.Term != h.View.Term:
		return h, ErrOtherTerm
	case h.Role != Standby:
		return h, ErrNotStandby
	case len(from.History) == 0:
		return h, ErrNoCopy
	case h.isCoveredBy(from.History):
		h.History, h.Kept = from.History, false
		return h, nil
	case h.History.Includes(from.History.Last()):
		return h, ErrStale
	}
	// The primary's whole machine was put back to an earlier time, and has gone on from there.
	h.Role = Diverged
	return h, ErrNotStandby
}

// Keep records that a diverged moment is in a snapshot now.
func (h Home) Keep() Home {
	if h.Role == Diverged {
		h.Role, h.Kept = Standby, true
	}
	return h
}

// IsGranted reports whether the right to mount has been given to this very copy, which has yet to take it up.
func (h Home) IsGranted() bool {
	term := h.View.Term
	return h.Role == Standby && term.Primary == h.Node && term.Copy == h.Copy && len(h.History) > 0 && h.History.Last() == h.View.Origin.Last()
}

// TakeOver makes a granted standby the primary. The caller has made its storage hold its moment.
func (h Home) TakeOver() (Home, error) {
	if !h.IsGranted() {
		return h, ErrNotStandby
	}
	h.Role, h.Kept = Primary, false
	return h, nil
}

// Promote grants the right to mount to a standby without the primary's consent. What that has not sent is not part of
// the new history.
func (h Home) Promote() (Home, error) {
	switch {
	case h.Role != Standby:
		return h, ErrNotStandby
	case len(h.History) == 0:
		return h, ErrNoCopy
	}
	next := View{Term: Term{h.View.Term.Promotions + 1, h.View.Term.Epoch + 1, h.Node, h.Copy}, Origin: h.History, Homes: h.View.with(h.Node)}
	if h.View.Arriving != h.Node {
		next.Arriving = h.View.Arriving
	}
	h.View = next
	return h, nil
}

// Leave makes a standby a former home, if the primary reports that it is no longer one, and has all that it holds.
// So the source of a move keeps its copy until the target has taken over.
func (h Home) Leave(from Report) Home {
	h = h.Learn(from)
	if h.Role == Standby && from.Role == Primary && from.View.Term == h.View.Term && !h.View.HasHome(h.Node) && h.isCoveredBy(from.History) {
		h.Role = Former
	}
	return h
}

// Deleted makes a standby a former home, on the news that the primary of a term has deleted the volume. A primary
// that merely does not know the volume is no such news: that is what a replaced disk looks like.
func (h Home) Deleted(in Term) Home {
	if h.Role == Standby && h.View.Term == in && !h.IsGranted() {
		h.Role = Former
	}
	return h
}

// Revive makes a former home the only one, for a user who undeletes its copy when no node has the volume.
func (h Home) Revive() Home {
	if h.Role == Former {
		h.Role = Primary
		h.View = View{Term: Term{h.View.Term.Promotions + 1, h.View.Term.Epoch + 1, h.Node, h.Copy}, Origin: h.History, Homes: []string{h.Node}}
	}
	return h
}
