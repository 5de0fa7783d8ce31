package placement

import (
	"cmp"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// rank orders nodes for a volume: the preferred ones, the source's, then by rendezvous hash of the name.
// Every instance gets the same order, so creates of one name meet on one node whichever way they come.
//
// The members of a set such as db[0] and db[1] are replicas, which must not share a node. They share one order,
// each begins it one node further on, and their source's node is not preferred.
func rank(keys []string, spec volume.Spec, preferred []string) []string {
	name := spec.Name
	member, isMember := ident.ParseMember(name)
	if isMember {
		name = member.Sibling(0)
	} else if _, key, ok := ident.Split(spec.Source.Snapshot + spec.Source.Volume); ok {
		preferred = append(slices.Clone(preferred), key)
	}
	order := ident.Rendezvous(keys, name)
	first := member.Index % max(len(order), 1)
	order = slices.Concat(order[first:], order[:first])
	turns := turnsOf(preferred)
	slices.SortStableFunc(order, func(a, b string) int { return cmp.Compare(turns[a], turns[b]) })
	return order
}

// turnsOf numbers the preferred nodes in their order, below 0, which is what any other node gets.
func turnsOf(preferred []string) map[string]int {
	turns := make(map[string]int, len(preferred))
	for i, key := range slices.Backward(preferred) {
		turns[key] = i - len(preferred)
	}
	return turns
}

// siblings returns the other names of a set that are to be placed on other nodes than this one.
func siblings(name string, nodes int) (names []string) {
	if member, ok := ident.ParseMember(name); ok {
		for i := max(member.Index-nodes+1, 0); i < member.Index+nodes; i++ {
			if i != member.Index {
				names = append(names, member.Sibling(i))
			}
		}
	}
	return names
}

// spread moves the nodes that have siblings behind those that have fewer. A sibling is off its turn if its own node
// had no room, or if there were other nodes when it was made.
func spread(ranked, preferred []string, siblingsOn map[string]int32) {
	turns := turnsOf(preferred)
	crowd := func(key string) int32 {
		if turns[key] < 0 {
			return 0
		}
		return siblingsOn[key]
	}
	slices.SortStableFunc(ranked, func(a, b string) int { return cmp.Compare(crowd(a), crowd(b)) })
}
