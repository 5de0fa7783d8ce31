package tree

import (
	"context"
	"os"
	"runtime"

	"github.com/hostpath-csi/hostpath-csi/internal/tree/internal/pax"
)

// An Editor changes an image or a tree in place, and keeps its disk above a floor.
type Editor struct{ guard *guard }

// NewEditor returns an editor for an image or a tree's root, which must stay open while it is used. floor may be nil.
func NewEditor(top *os.File, floor *Floor) Editor { return Editor{newGuard(floor, int(top.Fd()))} }

// Write writes to a regular file.
func (e Editor) Write(file *os.File, offset int64, data []byte) error {
	defer runtime.KeepAlive(file)
	return e.guard.writeTo(int(file.Fd()))(offset, data)
}

// Zero makes a range of a regular file read as zeros: a hole, where its filesystem has them.
func (Editor) Zero(ctx context.Context, file *os.File, offset, length int64) error {
	defer runtime.KeepAlive(file)
	return (&image{fd: int(file.Fd())}).zero(ctx, pax.Extent{Offset: offset, Length: length})
}
