// Package trash gets a tree out of the way at once, to be removed later.
package trash

import (
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/tree"
)

// Move removes path if it is a file or an empty directory, and otherwise moves it into dir, so that it
// takes the same time whatever path holds. It succeeds if path is absent.
func Move(path, dir string) error {
	err := os.Remove(path)
	if errors.Is(err, unix.ENOTEMPTY) {
		err = os.Rename(path, filepath.Join(dir, filepath.Base(path)+"."+rand.Text()[:8]))
	}
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		// A rename can need a block, which a full disk doesn't have.
		err = tree.Remove(context.Background(), path)
	}
	if err == nil {
		return nil
	}
	if _, statErr := os.Lstat(path); errors.Is(statErr, fs.ErrNotExist) {
		return nil
	}
	return err
}

// Purge removes all that is in dir. An entry that cannot be removed doesn't keep the others.
func Purge(ctx context.Context, dir string) error {
	entries, err := os.ReadDir(dir)
	errs := []error{err}
	for _, entry := range entries {
		errs = append(errs, tree.Remove(ctx, filepath.Join(dir, entry.Name())))
	}
	return errors.Join(errs...)
}
