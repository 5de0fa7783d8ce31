package cli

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
)

// Each of a volume's homes answers for it when asked, and they need not agree: one may have been down during a
// handover or a promotion. The node in a volume's ID is only where it was born.

// isSedentary reports whether a volume has never had another home than the node in its ID.
func isSedentary(v *adminpb.Volume) bool { return v.GetRole() == "" }

// isFromPrimary reports whether an answer comes from a node that takes itself for the primary.
func isFromPrimary(v *adminpb.Volume) bool {
	return isSedentary(v) || v.GetRole() == string(ownership.Primary)
}

// isFormer reports whether an answer is about the copy on a node that is no home any more.
func isFormer(v *adminpb.Volume) bool { return v.GetRole() == string(ownership.Former) }

// answererOf returns the node that an answer comes from.
func answererOf(v *adminpb.Volume) string { return cmp.Or(v.GetNode(), ident.Node(v.GetId())) }

// homesOf returns a volume's homes, the primary first. There is always one.
func homesOf(v *adminpb.Volume) []*adminpb.Home {
	if len(v.GetHomes()) > 0 {
		return v.GetHomes()
	}
	return []*adminpb.Home{{Node: answererOf(v), Role: string(volume.PrimaryHome)}}
}

func primaryOf(v *adminpb.Volume) string { return homesOf(v)[0].GetNode() }

// homeOn returns nil if the node is no home of the volume.
func homeOn(v *adminpb.Volume, node string) *adminpb.Home {
	for _, home := range homesOf(v) {
		if home.GetNode() == node {
			return home
		}
	}
	return nil
}

// homesAs returns the homes that have one of some roles.
func homesAs(v *adminpb.Volume, roles ...volume.HomeRole) []*adminpb.Home {
	return slices.DeleteFunc(slices.Clone(homesOf(v)), func(home *adminpb.Home) bool {
		return !slices.Contains(roles, volume.HomeRole(home.GetRole()))
	})
}

func nodesOf(homes []*adminpb.Home) []string {
	nodes := make([]string, len(homes))
	for i, home := range homes {
		nodes[i] = home.GetNode()
	}
	return nodes
}

// byMerit puts the best answer for a volume first: that of the latest term, and within it the primary's.
func byMerit(a, b *adminpb.Volume) int {
	rank := func(v *adminpb.Volume) int {
		if isFromPrimary(v) {
			return 0
		}
		return 1
	}
	return cmp.Or(cmp.Compare(b.GetPromotions(), a.GetPromotions()), cmp.Compare(b.GetEpoch(), a.GetEpoch()), cmp.Compare(rank(a), rank(b)))
}

// bestAnswers returns each volume once, in the order of the IDs. It adds to the best answer what only the others know.
func bestAnswers(answers []*adminpb.Volume) (volumes []*adminpb.Volume) {
	slices.SortStableFunc(answers, func(a, b *adminpb.Volume) int {
		return cmp.Or(strings.Compare(a.GetId(), b.GetId()), byMerit(a, b))
	})
	for _, answer := range answers {
		if len(volumes) > 0 && volumes[len(volumes)-1].GetId() == answer.GetId() {
			supplement(volumes[len(volumes)-1], answer)
			continue
		}
		if volumes = append(volumes, answer); answer.GetDeleted() != 0 && !isSedentary(answer) {
			answer.Homes = []*adminpb.Home{keeperOf(answer)}
		}
	}
	return volumes
}

// supplement adds to the best answer for a volume what another home knows only of itself.
func supplement(best, other *adminpb.Volume) {
	node := answererOf(other)
	if other.GetDeleted() != 0 {
		best.Homes = append(homesOf(best), keeperOf(other))
	} else if home := homeOn(best, node); home != nil && node != primaryOf(best) && other.GetRole() == string(ownership.Standby) {
		// Standbys do not know the age of each other's copies, and that decides which to promote.
		if own := homeOn(other, node); own.GetAsOf() == 0 {
			home.AsOf, home.Error = 0, cmp.Or(home.GetError(), own.GetError())
		} else {
			home.AsOf = max(home.GetAsOf(), own.GetAsOf())
		}
	}
	if areTwoPrimaries(best, other) {
		best.Problems = append(best.Problems, &wire.Problem{
			Reason: string(volume.TwoPrimaries),
			Message: fmt.Sprintf("nodes %s and %s both take themselves for its primary: stop the workload on one of them, and let the two reach each other, after which what only one of them has is kept in a snapshot",
				answererOf(best), node),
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
	return isFromPrimary(a) && isFromPrimary(b) && answererOf(a) != answererOf(b) && b.GetDeleted() == 0 && !mayBeHandover
}

// keeperOf describes the node that keeps a copy of a deleted volume. These are all the homes that such a volume has.
func keeperOf(v *adminpb.Volume) *adminpb.Home {
	return &adminpb.Home{Node: answererOf(v), Role: cmp.Or(v.GetRole(), string(volume.PrimaryHome))}
}

// usableOn returns the nodes that an orchestrator's record of a volume must name, sorted.
func usableOn(v *adminpb.Volume) []string {
	return slices.Sorted(slices.Values(nodesOf(homesAs(v, volume.PrimaryHome, volume.StandbyHome))))
}

// markSilentHomes adds what gather has just seen, which the homes that have answered may not have noticed yet.
func markSilentHomes(volumes []*adminpb.Volume, silence error) []*adminpb.Volume {
	for _, v := range volumes {
		for _, home := range v.GetHomes() {
			if home.GetError() == "" && isAmongSilent(home.GetNode(), silence) {
				home.Error = "it does not answer"
			}
		}
		isTold := slices.ContainsFunc(v.GetProblems(), func(p *wire.Problem) bool { return p.GetReason() == string(volume.PrimarySilent) })
		if !isTold && isAmongSilent(primaryOf(v), silence) && !isFromPrimary(v) && v.GetDeleted() == 0 {
			v.Problems = append(v.Problems, &wire.Problem{
				Reason:  string(volume.PrimarySilent),
				Message: fmt.Sprintf("its primary %s does not answer: bring that node back, or if it is gone, see \"hostpath-csi volume promote --help\"", primaryOf(v)),
			})
		}
	}
	return volumes
}

// keepersToPurge returns the nodes that must be told to purge a deleted volume. Standbys follow their primary.
func keepersToPurge(v *adminpb.Volume) []string {
	if isFromPrimary(v) {
		return nodesOf(homesAs(v, volume.PrimaryHome, volume.HomeRole(ownership.Former)))
	}
	return nodesOf(homesOf(v))
}
