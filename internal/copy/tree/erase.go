package tree

import (
	"context"
	"os"
	"runtime"
)

// EraseFrom makes an image or a device read as zeros from an offset to its end.
func EraseFrom(ctx context.Context, file *os.File, offset int64) error {
	defer runtime.KeepAlive(file)
	img, err := imageOf(file)
	if err != nil {
		return err
	}
	return img.erase(ctx, offset, img.size)
}
