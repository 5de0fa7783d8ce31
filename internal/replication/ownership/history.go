package ownership

import "slices"

// Moment names a volume's content at one instant. The zero value stands for no content.
type Moment struct {
	// Branch is random, and new whenever a driver starts or takes the volume over. So no two contents get one name,
	// even on a machine that was put back to an earlier time.
	Branch string `json:"branch"`
	// Serial counts the moments of a history, across its branches.
	Serial uint64 `json:"serial"`
}

// History is the line of moments that has led to one: the last moment of each branch, oldest first. It is never
// changed in place.
type History []Moment

// mostBranches bounds a History. A copy from before its oldest branch is taken for diverged, which costs a snapshot.
const mostBranches = 16

// Last returns the moment that the history has led to, which is zero for an empty one.
func (h History) Last() Moment {
	if len(h) == 0 {
		return Moment{}
	}
	return h[len(h)-1]
}

// Includes reports whether all that was written up to a moment is part of the history.
func (h History) Includes(m Moment) bool {
	return m == Moment{} || slices.ContainsFunc(h, func(last Moment) bool { return last.Branch == m.Branch && last.Serial >= m.Serial })
}

// Next returns the history with one more moment, on a branch.
func (h History) Next(branch string) History {
	next := Moment{branch, h.Last().Serial + 1}
	if h.Last().Branch == branch {
		h = h[:len(h)-1]
	}
	return append(slices.Clone(h[max(len(h)+1-mostBranches, 0):]), next)
}
