// Package trash gets a tree out of the way at once, and removes it later, when nothing holds it any more.
package trash

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fsquota"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/holders"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
)

// ErrHeld marks a tree that was kept because a mount or a process still reaches it.
var ErrHeld = errors.New("its files are kept until that has gone")

// Move removes path if it is a file or an empty directory, and otherwise moves it into dir, so that it
// takes the same time whatever path holds. It succeeds if path is absent.
func Move(path, dir string) error {
	err := move(path, dir)
	if errors.Is(err, unix.EPERM) || errors.Is(err, unix.EROFS) {
		tree.Unlock(path)
		err = move(path, dir)
	}
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		// A rename can need a block, which a full disk doesn't have.
		var scan *holders.Scan
		if scan, err = holders.All(); err == nil {
			err = remove(context.Background(), path, scan)
		}
	}
	if err == nil {
		return nil
	}
	if _, statErr := os.Lstat(path); errors.Is(statErr, fs.ErrNotExist) {
		return nil
	}
	return err
}

func move(path, dir string) error {
	// An empty subvolume could be removed here, but its qgroup would stay.
	if !fsquota.IsSubvolume(path) {
		if err := os.Remove(path); !errors.Is(err, unix.ENOTEMPTY) {
			return err
		}
	}
	return os.Rename(path, filepath.Join(dir, filepath.Base(path)+"."+rand.Text()[:8]))
}

// Purge removes all that is in dir and is not held. An entry that cannot be removed doesn't keep the others.
// It also returns how long the search for holders took, which grows with the machine's mounts and processes.
func Purge(ctx context.Context, dir string) (searched time.Duration, err error) {
	entries, err := os.ReadDir(dir)
	if len(entries) == 0 {
		return 0, err
	}
	fault.Point("trash.purge")
	began := time.Now()
	scan, err := holders.All()
	searched = time.Since(began)
	if err != nil {
		return searched, err
	}
	var errs []error
	for _, entry := range entries {
		errs = append(errs, remove(ctx, filepath.Join(dir, entry.Name()), scan))
	}
	return searched, errors.Join(errs...)
}

func remove(ctx context.Context, path string, scan *holders.Scan) error {
	if holder := scan.OfDirectory(path); holder != nil {
		return fmt.Errorf("%q is still %s, and %w", path, holder, ErrHeld)
	}
	if fsquota.IsSubvolume(path) && fsquota.Release(path) == nil {
		return nil
	}
	return tree.Remove(ctx, path)
}
