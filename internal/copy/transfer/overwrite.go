package transfer

import (
	"context"
	"os"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
)

// Overwrite makes a device or an image hold a snapshot's image and nothing else.
func (c *Copier) Overwrite(ctx context.Context, src *Source, device string) error {
	if err := c.FillImage(ctx, src, device, nil); err != nil || src.Content.Filesystem != "" {
		return err
	}
	// A workload sees all of raw block, so what an expansion has added since the snapshot must not keep later data.
	return withFile(device, os.O_RDWR, func(to *os.File) error { return tree.EraseFrom(ctx, to, src.Content.Bytes) })
}
