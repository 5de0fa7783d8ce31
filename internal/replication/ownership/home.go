package ownership

import "errors"

// Role is what a home does with its copy.
type Role string

// The roles.
const (
	// Primary is the one role that may mount.
	Primary Role = "primary"
	// Standby holds one moment, or none yet, and takes later ones from the primary.
	Standby Role = "standby"
	// Deposed was the primary until it learnt of a later term, or its storage went back in time. That storage may
	// hold writes that are in no moment, and may still be mounted.
	Deposed Role = "deposed"
	// Diverged holds a moment that the primary's history lacks, and must keep that as a snapshot before all else.
	Diverged Role = "diverged"
	// Former is no home any more. What it still has is kept only as a deleted volume is.
	Former Role = "former"
)

// Home is what one node durably knows of a volume.
type Home struct {
	Node string `json:"node"`
	// Copy is random, and new whenever the node begins to keep the volume.
	Copy string `json:"copy"`
	Role Role   `json:"role"`
	View View   `json:"view"`
	// History leads to the moment that a standby holds, or that the primary has taken last.
	History History `json:"history,omitempty"`
	// Kept says that the moment is also in a snapshot, so that any other may replace it.
	Kept bool `json:"kept,omitempty"`
	// Erased is when a user deleted the volume with its data in it, in Unix nanoseconds. The scheduled snapshots from
	// before that time go with it. It stays 0 if the data was lost by then, since they may be all that is left.
	Erased int64 `json:"erased,omitempty"`
}

// Report is a Home as another node was told of it, at some time.
type Report = Home

// The refusals of the steps.
var (
	ErrNotPrimary = errors.New("this node is not its primary")
	ErrNotStandby = errors.New("this node is not ready as a standby")
	ErrOtherTerm  = errors.New("the two nodes do not agree on its primary")
	ErrNotHome    = errors.New("the node is not one of its homes")
	ErrBehind     = errors.New("the standby does not have the last changes")
	ErrStale      = errors.New("the standby has later changes already")
	ErrNoCopy     = errors.New("this node has no whole copy of it yet")
)

// First returns the home of a volume that has been on one node alone so far. generation is 0 unless the volume has
// been restored under an old ID.
func First(node, copyID string, generation int64) Home {
	return Home{Node: node, Copy: copyID, Role: Primary, View: View{Term: Term{Generation: generation, Primary: node, Copy: copyID}, Homes: []string{node}}}
}

// Join returns the home of a node that knows nothing of a volume, and that its primary has made a standby.
func Join(node, copyID string, from Report) (Home, error) {
	switch {
	case from.Role != Primary:
		return Home{}, ErrNotPrimary
	case !from.View.HasHome(node) || from.Node == node:
		return Home{}, ErrNotHome
	}
	return Home{Node: node, Copy: copyID, Role: Standby, View: from.View}, nil
}

// MayMount reports whether the node may give the volume to a workload.
func (h Home) MayMount() bool { return h.Role == Primary }

// Learn takes the view of another home, of whatever role, if that is later.
func (h Home) Learn(from Report) Home {
	if h.Role == Former || !from.View.Supersedes(h.View) {
		return h
	}
	isNewTerm := from.View.Term != h.View.Term
	switch h.View = from.View; {
	case isNewTerm && h.Role == Primary:
		h.Role = Deposed
	case isNewTerm && h.Role == Standby && !h.isCoveredBy(h.View.Origin):
		h.Role = Diverged
	}
	return h
}

// isCoveredBy reports whether the home's moment can be replaced without loss: the history includes it, or a snapshot has it.
func (h Home) isCoveredBy(history History) bool { return h.Kept || history.Includes(h.History.Last()) }
