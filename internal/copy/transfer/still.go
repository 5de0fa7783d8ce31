package transfer

import (
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
)

// This file detects that a mounted image is not being written, so that a sync can skip the freeze. A thaw writes to the
// filesystem, so a volume that was frozen for every sync would never be found unchanged.

// stillTime is how long an image must not have been written to count as still. It is less than the shortest interval of syncs.
const stillTime = 500 * time.Millisecond

// isStill reports whether nothing has written to an image lately. Only the cost of a copy depends on it.
func isStill(path string) bool {
	var st unix.Stat_t
	return unix.Stat(path, &st) == nil && time.Since(time.Unix(st.Ctim.Unix())) > stillTime
}

// stillPatience is how long AwaitStill waits for a workload's writes to end.
const stillPatience = 3 * time.Second

// AwaitStill flushes a mounted image, and returns a function that tells whether it is still unchanged since. It returns
// tree.ErrChanged for an image that goes on being written.
func (c *Copier) AwaitStill(ctx context.Context, src *Source) (isUnchanged func() bool, _ error) {
	if err := c.Flush(ctx, src); err != nil {
		return nil, err
	}
	path := src.Storage.Path
	for began := time.Now(); ctx.Err() == nil; time.Sleep(stillTime / 10) {
		var before unix.Stat_t
		if err := unix.Stat(path, &before); err != nil {
			return nil, &os.PathError{Op: "stat", Path: path, Err: err}
		}
		// Any later write then gets another time.
		if time.Since(time.Unix(before.Ctim.Unix())) > stillTime {
			return func() bool {
				var now unix.Stat_t
				return unix.Stat(path, &now) == nil && now.Ino == before.Ino && now.Ctim == before.Ctim
			}, nil
		}
		if time.Since(began) > stillPatience {
			return nil, tree.ErrChanged
		}
	}
	return nil, ctx.Err()
}

// IsUnchanged reports whether a clone is known to have all that was written to a mounted image before the call. It
// freezes nothing, and reads no data.
func (c *Copier) IsUnchanged(ctx context.Context, src *Source, clonePath string) (bool, error) {
	if !c.IsInUse(src) || !isStill(src.Storage.Path) {
		return false, nil
	}
	if err := c.Flush(ctx, src); err != nil {
		return false, err
	}
	err := withFile(clonePath, os.O_RDONLY, func(clone *os.File) error {
		return withFile(src.Storage.Path, os.O_RDONLY, func(image *os.File) error {
			return tree.Differences(ctx, clone, image, func(tree.Difference) error { return tree.ErrChanged })
		})
	})
	if errors.Is(err, tree.ErrChanged) {
		return false, nil
	}
	was, errOfClone := fspath.Size(clonePath)
	is, errOfImage := fspath.Size(src.Storage.Path)
	err = errors.Join(err, errOfClone, errOfImage)
	return err == nil && was == is, err
}
