package tree

import (
	"context"
	"fmt"

	"golang.org/x/sys/unix"
)

// Usage is what a tree takes up on its disk.
type Usage struct{ Bytes, Inodes int64 }

// Measure adds up the allocated bytes and the inodes of dir and all under it but mounts. A file with
// several names counts once. The tree may change meanwhile.
func Measure(ctx context.Context, dir string) (Usage, error) {
	root, err := openRoot(dir, unix.O_PATH)
	if err != nil {
		return Usage{}, err
	}
	defer closeFD(root)
	var usage Usage
	var seen Links[struct{}]
	err = walker{}.walk(ctx, root, inspector(func(e *entry) error {
		if _, again := seen.meet(e, struct{}{}); !again && !e.mount {
			usage.Bytes += int64(e.stat.Blocks) * 512
			usage.Inodes++
		}
		return nil
	}))
	if err != nil {
		return Usage{}, fmt.Errorf("measure %q: %w", dir, err)
	}
	return usage, nil
}
