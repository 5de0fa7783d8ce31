// Package homes reads a volume's homes from the answers of nodes, and merges those answers.
// Each home answers for a volume, and they need not agree: one may have been down during a handover or a promotion.
// The node in a volume's ID is only the one on which it was created.
package homes

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Parameter returns one of the driver's parameters, in whichever form a volume of a built-in plugin has it.
func Parameter(v *adminpb.Volume, name string) string {
	return cmp.Or(v.GetParameters()["hostpath.csi.local/"+name], v.GetParameters()[name])
}

// NeverReplicated reports whether a volume has never had another home than the node in its ID.
func NeverReplicated(v *adminpb.Volume) bool { return v.GetRole() == "" }

// IsFromPrimary reports whether an answer comes from a node that takes itself for the primary.
func IsFromPrimary(v *adminpb.Volume) bool {
	return NeverReplicated(v) || v.GetRole() == string(ownership.Primary)
}

// IsFormer reports whether an answer is about the copy on a node that is no home any more.
func IsFormer(v *adminpb.Volume) bool { return v.GetRole() == string(ownership.Former) }

// Reporter returns the node that an answer comes from.
func Reporter(v *adminpb.Volume) string { return cmp.Or(v.GetNode(), ident.Node(v.GetId())) }

// Of returns a volume's homes, the primary first. There is always one.
func Of(v *adminpb.Volume) []*adminpb.Home {
	if len(v.GetHomes()) > 0 {
		return v.GetHomes()
	}
	return []*adminpb.Home{{Node: Reporter(v), Role: string(volume.PrimaryHome)}}
}

// Primary returns the node of a volume's primary.
func Primary(v *adminpb.Volume) string { return Of(v)[0].GetNode() }

// On returns the volume's home on a node, or nil.
func On(v *adminpb.Volume, node string) *adminpb.Home {
	for _, home := range Of(v) {
		if home.GetNode() == node {
			return home
		}
	}
	return nil
}

// WithRole returns the homes that have one of some roles.
func WithRole(v *adminpb.Volume, roles ...volume.HomeRole) []*adminpb.Home {
	return slices.DeleteFunc(slices.Clone(Of(v)), func(home *adminpb.Home) bool {
		return !slices.Contains(roles, volume.HomeRole(home.GetRole()))
	})
}

// Nodes returns the node of each home.
func Nodes(homes []*adminpb.Home) []string {
	nodes := make([]string, len(homes))
	for i, home := range homes {
		nodes[i] = home.GetNode()
	}
	return nodes
}

// byAuthority puts the best answer for a volume first: that of the latest term, and within it the primary's.
func byAuthority(a, b *adminpb.Volume) int {
	rank := func(v *adminpb.Volume) int {
		if IsFromPrimary(v) {
			return 0
		}
		return 1
	}
	return cmp.Or(cmp.Compare(b.GetPromotions(), a.GetPromotions()), cmp.Compare(b.GetEpoch(), a.GetEpoch()), cmp.Compare(rank(a), rank(b)))
}

// Merge returns each volume once, in the order of the IDs. It adds to the best answer what only the others know.
func Merge(answers []*adminpb.Volume) (volumes []*adminpb.Volume) {
	slices.SortStableFunc(answers, func(a, b *adminpb.Volume) int {
		return cmp.Or(strings.Compare(a.GetId(), b.GetId()), byAuthority(a, b))
	})
	for _, answer := range answers {
		if len(volumes) > 0 && volumes[len(volumes)-1].GetId() == answer.GetId() {
			mergeInto(volumes[len(volumes)-1], answer)
			continue
		}
		volumes = append(volumes, answer)
		if answer.GetDeleted() != 0 && !NeverReplicated(answer) {
			answer.Homes = []*adminpb.Home{deletedCopyOf(answer)}
		}
	}
	return volumes
}

// mergeInto adds to the best answer for a volume what another home knows only of itself.
func mergeInto(best, other *adminpb.Volume) {
	node := Reporter(other)
	if other.GetDeleted() != 0 {
		best.Homes = append(Of(best), deletedCopyOf(other))
	} else if home := On(best, node); home != nil && node != Primary(best) && other.GetRole() == string(ownership.Standby) {
		// Standbys do not know the age of each other's copies, and that decides which to promote.
		if own := On(other, node); own.GetAsOf() == 0 {
			home.AsOf, home.Error = 0, cmp.Or(home.GetError(), own.GetError())
		} else {
			home.AsOf = max(home.GetAsOf(), own.GetAsOf())
		}
	}
	if areTwoPrimaries(best, other) {
		best.Problems = append(best.Problems, &wire.Problem{
			Reason: string(volume.TwoPrimaries),
			Message: fmt.Sprintf("nodes %s and %s both take themselves for its primary: stop the workload on one of them, and let the two reach each other, after which what only one of them has is kept in a snapshot",
				Reporter(best), node),
		})
	}
	// These are not marked as unusable, since none of them stops the primary.
	for _, p := range other.GetProblems() {
		best.Problems = append(best.Problems, &wire.Problem{Reason: p.GetReason(), Message: "on node " + node + ": " + p.GetMessage()})
	}
}

// areTwoPrimaries reports whether two answers show that two nodes may mount a volume. Answers from before and after a
// handover do not.
func areTwoPrimaries(a, b *adminpb.Volume) bool {
	mayBeHandover := a.GetPromotions() == b.GetPromotions() && a.GetEpoch() != b.GetEpoch()
	return IsFromPrimary(a) && IsFromPrimary(b) && Reporter(a) != Reporter(b) && b.GetDeleted() == 0 && !mayBeHandover
}

// deletedCopyOf describes the node that keeps a copy of a deleted volume. These are all the homes that such a volume has.
func deletedCopyOf(v *adminpb.Volume) *adminpb.Home {
	return &adminpb.Home{Node: Reporter(v), Role: cmp.Or(v.GetRole(), string(volume.PrimaryHome))}
}

// UsableNodes returns the nodes that an orchestrator's record of a volume must name, sorted.
func UsableNodes(v *adminpb.Volume) []string {
	return slices.Sorted(slices.Values(Nodes(WithRole(v, volume.PrimaryHome, volume.StandbyHome))))
}

// MarkSilent records that some nodes have just failed to answer, which the other homes may not have noticed yet.
func MarkSilent(volumes []*adminpb.Volume, silent []string) []*adminpb.Volume {
	for _, v := range volumes {
		for _, home := range v.GetHomes() {
			if home.GetError() == "" && slices.Contains(silent, home.GetNode()) {
				home.Error = "it does not answer"
			}
		}
		isTold := slices.ContainsFunc(v.GetProblems(), func(p *wire.Problem) bool { return p.GetReason() == string(volume.PrimarySilent) })
		if !isTold && slices.Contains(silent, Primary(v)) && !IsFromPrimary(v) && v.GetDeleted() == 0 {
			v.Problems = append(v.Problems, &wire.Problem{
				Reason:  string(volume.PrimarySilent),
				Message: fmt.Sprintf("its primary %s does not answer, and \"hostpath-csi node list\" says why: bring that node back or upgrade it, or if it is gone, see \"hostpath-csi volume promote --help\"", Primary(v)),
			})
		}
	}
	return volumes
}

// NodesToPurge returns the nodes that must be told to purge a deleted volume. Standbys follow their primary.
func NodesToPurge(v *adminpb.Volume) []string {
	if IsFromPrimary(v) {
		return Nodes(WithRole(v, volume.PrimaryHome, volume.HomeRole(ownership.Former)))
	}
	return Nodes(Of(v))
}

// StandbyNodes returns the nodes that a volume's parameter standby-nodes names.
func StandbyNodes(v *adminpb.Volume) []string {
	return strings.Fields(strings.ReplaceAll(Parameter(v, volume.StandbyNodesKey), ",", " "))
}

// Remnant says of a deleted volume that is only the old storage of another what has left it. It is empty for any other.
func Remnant(v *adminpb.Volume) string {
	switch {
	case v.GetLeftBy() == string(state.Convert):
		return "the directory from before a conversion"
	case v.GetLeftBy() != "" || IsFormer(v):
		return "the old copy from before a move"
	}
	return ""
}
