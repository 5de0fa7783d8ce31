package transfer

import (
	"context"
	"io"
	"os"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

var errTooSlow = volume.ErrPrecondition.Errorf("its disk did not answer within the %s that its workload may be frozen for: try again when the disk is less busy", volume.MostFrozen)

// intoFile is the plan for a whole copy, at the start of a file or a device that may hold anything.
func intoFile(to *os.File, floor *tree.Floor) Plan {
	return func(ctx context.Context, r *Read) (*blocks.Set, Destination, error) {
		out := blocks.NewOutput(ctx, to, tree.NewEditor(to, floor))
		out.Limit = r.Image.Size
		copied := fileCopy{out, to}
		return blocks.All(r.Image.Size()), copied, copied.lengthen(r.Image.Size())
	}
}

type fileCopy struct {
	*blocks.Output
	file *os.File
}

// Commit leaves the sync to the caller of the copy.
func (f fileCopy) Commit(r *Read) error {
	if err := f.Flush(); err != nil {
		return err
	}
	return f.lengthen(r.Size)
}

func (f fileCopy) lengthen(size int64) error {
	if length, err := f.file.Seek(0, io.SeekEnd); err != nil || length >= size {
		return err
	}
	return f.file.Truncate(size)
}

func (fileCopy) Close() {}
