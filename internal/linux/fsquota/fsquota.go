// Package fsquota limits the size of directories by the filesystem's own means: a subvolume with a qgroup
// on btrfs, a project quota on XFS and ext4. It keeps no state, and never turns quotas on.
package fsquota

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Kind is a type of filesystem that can enforce limits.
type Kind string

// The kinds of filesystem.
const (
	Btrfs Kind = "btrfs"
	XFS   Kind = "xfs"
	Ext4  Kind = "ext4"
)

// Usage is what a directory takes and may take. The inode figures are zero on btrfs, which counts none.
type Usage struct {
	LimitBytes     int64
	UsedBytes      int64
	SharedBytes    int64 // the part of UsedBytes that other subvolumes have too; only btrfs tells it
	AvailableBytes int64 // less than the rest of the limit if the disk is nearly full
	UsedInodes     int64
	FreeInodes     int64
}

// Probe returns the kind of a directory's filesystem if it can enforce limits, and otherwise says what to do.
func Probe(dir string) (Kind, error) {
	d, err := openDisk(dir)
	if err != nil {
		return "", err
	}
	defer d.close()
	return d.kind, d.check()
}

// Make makes a limited directory, or finishes making it, and sets its limit to exactly bytes.
func Make(path string, bytes int64) error {
	return failed("make", path, onDisk(path, func(d disk, name string) error {
		if err := d.check(); err != nil {
			return err
		}
		var err error
		if d.kind == Btrfs {
			err = d.makeSubvolume(name)
		} else {
			err = unix.Mkdirat(d.fd(), name, 0o700)
		}
		if err != nil && !errors.Is(err, unix.EEXIST) {
			return err
		}
		return d.limit(name, bytes, true)
	}))
}

// Raise gives an existing directory a limit of at least bytes, also if it has lost its limit.
func Raise(path string, bytes int64) error {
	return failed("limit", path, onDisk(path, func(d disk, name string) error {
		if err := d.check(); err != nil && !errors.Is(err, ErrSimple) {
			return err
		}
		return d.limit(name, bytes, false)
	}))
}

// Measure returns a limited directory's usage, without walking it.
func Measure(path string) (Usage, error) {
	var usage Usage
	err := onEntry(path, func(d disk, entry *os.File) (err error) {
		if d.kind == Btrfs {
			usage, err = d.measureSubvolume(entry)
		} else {
			usage, err = d.measureProject(entry)
		}
		usage.AvailableBytes = max(0, min(usage.LimitBytes-usage.UsedBytes, int64(d.stat.Bavail)*d.stat.Bsize))
		return err
	})
	return usage, failed("measure", path, err)
}

// Limit returns the limit that Make or Raise gave a directory, or 0 if there is none to be read.
func Limit(path string) int64 {
	usage, _ := Measure(path)
	return usage.LimitBytes
}

// Release frees a directory's qgroup or project. A subvolume goes with it, and so do those inside it; any
// other directory is left for the caller to remove. An absent one is no error.
func Release(path string) error {
	err := onEntry(path, func(d disk, entry *os.File) error {
		if d.kind == Btrfs {
			return d.destroySubvolume(entry)
		}
		return d.clearProject(entry)
	})
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) {
		return nil
	}
	return failed("release", path, err)
}

// Snapshot makes the absent path to a durable, writable copy of a btrfs subvolume. It returns
// errors.ErrUnsupported, having made nothing, for anything else, for another disk, and for a subvolume that
// holds subvolumes, which a snapshot would leave out.
func Snapshot(from, to string) error {
	return failed("snapshot", from, onEntry(from, func(source disk, entry *os.File) error {
		return onDisk(to, func(d disk, name string) error {
			if source.kind != Btrfs || d.kind != Btrfs {
				return errors.ErrUnsupported
			}
			return d.snapshotSubvolume(entry, name)
		})
	}))
}

func failed(verb, path string, err error) error {
	if err != nil {
		return fmt.Errorf("%s %s: %w", verb, path, err)
	}
	return nil
}

func onDir(dir string, do func(disk) error) error {
	d, err := openDisk(dir)
	if err != nil {
		return err
	}
	defer d.close()
	return do(d)
}

func onDisk(path string, do func(d disk, name string) error) error {
	return onDir(filepath.Dir(path), func(d disk) error { return do(d, filepath.Base(path)) })
}

func onEntry(path string, do func(d disk, entry *os.File) error) error {
	return onDisk(path, func(d disk, name string) error { return d.onEntry(name, do) })
}
