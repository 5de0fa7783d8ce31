package ownership

import (
	"cmp"
	"slices"
)

// Term is a span in which one copy has the right to be mounted.
type Term struct {
	// Generation is 0 at first, and rises when a volume that was lost or deleted is brought back under its ID. It
	// outranks the rest, so that no copy from before that time can take the volume over.
	Generation int64 `json:"generation,omitempty"`
	// Promotions counts the terms that began without the consent of the last primary. It outranks Epoch, so that a
	// promotion also wins over handovers that went on behind a partition.
	Promotions uint64 `json:"promotions,omitempty"`
	// Epoch counts how often the right to mount has passed.
	Epoch uint64 `json:"epoch,omitempty"`
	// Primary is the key of the node that has the right, and Copy names its copy. A node that has lost its disk has
	// lost the right with it.
	Primary string `json:"primary"`
	Copy    string `json:"copy"`
}

// Compare orders terms. Of two promotions that did not know of each other, every home takes the same for the later.
func (t Term) Compare(other Term) int {
	return cmp.Or(cmp.Compare(t.Generation, other.Generation), cmp.Compare(t.Promotions, other.Promotions), cmp.Compare(t.Epoch, other.Epoch), cmp.Compare(t.Primary, other.Primary), cmp.Compare(t.Copy, other.Copy))
}

// next returns the term in which the right to mount has passed to a home's copy.
func (t Term) next(to Home) Term {
	t.Epoch, t.Primary, t.Copy = t.Epoch+1, to.Node, to.Copy
	return t
}

// Continues reports whether only handovers can lie between two terms, so that both have the same history.
func (t Term) Continues(other Term) bool {
	return t.Generation == other.Generation && t.Promotions == other.Promotions
}

// View is what all of a volume's homes come to agree on. Only the primary changes it, and a promotion.
type View struct {
	Term Term `json:"term"`
	// Origin is the history that the term began with.
	Origin History `json:"origin,omitempty"`
	// Version counts the primary's changes to the homes and to the volume's settings.
	Version uint64 `json:"version,omitempty"`
	// Homes are the keys of the nodes that keep a copy, sorted. They include the primary and Arriving.
	Homes []string `json:"homes"`
	// Arriving is the target of a move. When it takes over, the primary ceases to be a home.
	Arriving string `json:"arriving,omitempty"`
	// Leaving is a standby that a newer one is to replace. It stays until someone removes it, once that has its copy.
	Leaving string `json:"leaving,omitempty"`
}

// Supersedes reports whether a view is later than another.
func (v View) Supersedes(other View) bool {
	return cmp.Or(v.Term.Compare(other.Term), cmp.Compare(v.Version, other.Version)) > 0
}

// HasHome reports whether a node is among the homes.
func (v View) HasHome(node string) bool { return slices.Contains(v.Homes, node) }

// Others returns the homes but one.
func (v View) Others(node string) []string {
	return slices.DeleteFunc(slices.Clone(v.Homes), func(home string) bool { return home == node })
}

func (v View) with(node string) []string {
	return slices.Sorted(slices.Values(append(v.Others(node), node)))
}

// Standbys counts the homes but for the primary and the target of a move.
func (v View) Standbys() int {
	if v.Arriving != "" {
		return len(v.Homes) - 2
	}
	return len(v.Homes) - 1
}
