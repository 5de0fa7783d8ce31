package delta

import (
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
)

const (
	// smallestMove is the size below which a file that has moved is simply sent again.
	smallestMove = 16 << 10
	// mostMoves bounds the memory for paths. Further files that have moved are sent again.
	mostMoves = 1 << 14
)

// moves has the paths in the base of files that have moved, by their inode number.
type moves map[uint64]*tree.Place

// findMoves finds the regular files that the receiver can rename, and gives each to visit.
//
// A move must be harmless when it is applied again after any part of the rest. So only a file whose old name is gone
// for good can move: if the receiver still has that name, the move is due, and if not, it has been made.
func (t *trees) findMoves(visit func(source, destination *tree.Place) error) (moves, error) {
	gone, moved := moves{}, moves{}
	if t.base == nil {
		return moved, nil
	}
	err := t.movable(t.base, t.target, func(was, is *tree.Node) error {
		if is == nil && len(gone) < mostMoves {
			gone[was.ID().Number] = was.Place()
		}
		return nil
	})
	if err != nil || len(gone) == 0 {
		return moved, err
	}
	return moved, t.movable(t.target, t.base, func(is, was *tree.Node) error {
		source, found := gone[is.ID().Number]
		// A directory in the way may hold files that have yet to move.
		if !found || was.IsDir() {
			return nil
		}
		moved[is.ID().Number] = source
		return visit(source, is.Place())
	})
}

// movable gives visit each file below dir that could take part in a move, with the file of the same path below other.
func (t *trees) movable(dir, other *tree.Node, visit func(file, counterpart *tree.Node) error) error {
	return t.children(dir, other, func() {}, func(_ string, child, counterpart *tree.Node) error {
		switch {
		case child.IsDir():
			return t.movable(child, counterpart, visit)
		case child.IsRegular() && child.Names() == 1 && child.Size() >= smallestMove && t.inRoot(child):
			return visit(child, counterpart)
		default:
			return nil
		}
	})
}

func putMove(out output, source, destination *tree.Place) error {
	names := source.Names()
	if err := putPath(out, slices.Concat(names, destination.Names())); err != nil {
		return err
	}
	return out.put(record{kind: move, number: int64(len(names))})
}
