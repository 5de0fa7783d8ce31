package fsquota

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/ioctl"
)

var errNoSubvolume = errors.New("it is a plain directory, which btrfs cannot limit: " +
	"move it aside, run \"btrfs subvolume create\" on its path, and copy the files in")

// ErrSimple means that btrfs charges data only to the subvolume that wrote it.
var ErrSimple = errors.New("btrfs has simple quotas, under which a restored or cloned volume can hold more than its size")

// Recount has btrfs count its qgroups anew if it has given up on them, as it does after deleting a large
// snapshot. Until then it enforces no limit. The count runs in the background; elsewhere this does nothing.
func Recount(dir string) error {
	return onDir(dir, func(d disk) error {
		flags, err := d.qgroupStatus()
		if flags&(statusInconsistent|statusRescanning) == statusInconsistent {
			if err = ioctl.Sized(d.dir, iocQuotaRescan, new([8]uint64)); errors.Is(err, unix.EINPROGRESS) {
				return nil
			}
		}
		return failed("recount the qgroups of", dir, err)
	})
}

// IsRecounting reports whether the usage of a directory's filesystem may be wrong until btrfs has counted it anew.
func IsRecounting(dir string) bool {
	var flags uint64
	err := onDir(dir, func(d disk) (err error) {
		flags, err = d.qgroupStatus()
		return err
	})
	return err == nil && flags&(statusInconsistent|statusRescanning) != 0
}

// qgroupStatus returns no flags if quotas are off, or on another filesystem than btrfs.
func (d disk) qgroupStatus() (flags uint64, _ error) {
	if d.kind != Btrfs {
		return 0, nil
	}
	status, found, err := d.quotaItem(qgroupStatusKey, 0)
	if !found {
		return 0, err
	}
	return status.word(statusFlagsWord), err
}

// quotaItem finds nothing if quotas are off.
func (d disk) quotaItem(kind uint32, id uint64) (item, bool, error) {
	it, found, err := search(d.dir, quotaTree, 0, kind, id, id)
	if errors.Is(err, unix.ENOENT) {
		err = nil
	}
	return it, found, err
}

func (d disk) checkQgroups() error {
	status, on, err := d.quotaItem(qgroupStatusKey, 0)
	if on && status.word(statusFlagsWord)&statusSimple != 0 {
		return fmt.Errorf("%w: run \"btrfs quota disable %[2]s\", then \"btrfs quota enable %[2]s\" without --simple, and restart the driver", ErrSimple, d.dir.Name())
	}
	if err == nil && !on {
		return fmt.Errorf("btrfs quotas are off: run \"btrfs quota enable %s\"", d.dir.Name())
	}
	return err
}

// IsSubvolume reports whether path is the root of a btrfs subvolume.
func IsSubvolume(path string) bool {
	var stat unix.Stat_t
	var disk unix.Statfs_t
	return unix.Lstat(path, &stat) == nil && stat.Ino == subvolumeInode && stat.Mode&unix.S_IFMT == unix.S_IFDIR &&
		unix.Statfs(path, &disk) == nil && uint32(disk.Type) == unix.BTRFS_SUPER_MAGIC
}

// IsPlainOnBtrfs reports whether a path is a directory on btrfs that is no subvolume, and so can have no limit. A restore
// from an archive turns every subvolume into one.
func IsPlainOnBtrfs(path string) bool {
	var fs unix.Statfs_t
	info, err := os.Lstat(path)
	return err == nil && info.IsDir() && unix.Statfs(path, &fs) == nil && uint32(fs.Type) == unix.BTRFS_SUPER_MAGIC && !IsSubvolume(path)
}

// subvolumeID is also the ID of the subvolume's qgroup.
func subvolumeID(entry *os.File) (uint64, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(int(entry.Fd()), &stat); err != nil {
		return 0, err
	}
	if stat.Ino != subvolumeInode {
		return 0, errNoSubvolume // the lookup would name the subvolume that holds all volumes
	}
	args := inodeLookupArgs{object: subvolumeInode}
	err := ioctl.Sized(entry, iocInodeLookup, &args)
	return args.tree, err
}

func (d disk) makeSubvolume(name string) error {
	return ioctl.Sized(d.dir, iocSubvolCreate, named(name))
}

// commit makes changes to subvolumes durable. Unlike syncfs, it doesn't wait for other volumes' dirty data.
func (d disk) commit() error {
	var transaction uint64
	if err := ioctl.Sized(d.dir, iocStartSync, &transaction); err != nil {
		return err
	}
	return ioctl.Sized(d.dir, iocWaitSync, &transaction)
}

func (d disk) qgroupLimit(id uint64) (bytes uint64, hasQgroup bool, err error) {
	limit, found, err := d.quotaItem(qgroupLimitKey, id)
	if found && limit.word(limitFlagsWord)&limitReferenced != 0 {
		bytes = limit.word(limitReferencedWord)
	}
	return bytes, found, err
}

func (d disk) limitSubvolume(entry *os.File, bytes uint64, exact bool) error {
	id, err := subvolumeID(entry)
	if err != nil {
		return err
	}
	now, hasQgroup, err := d.qgroupLimit(id)
	if err != nil || !exact && now >= bytes {
		return err
	}
	if !hasQgroup {
		// A new qgroup knows nothing of the data that is there.
		if err = ioctl.Sized(d.dir, iocQgroupCreate, &qgroupCreateArgs{create: 1, id: id}); err == nil {
			err = ioctl.Sized(d.dir, iocQuotaRescan, new([8]uint64))
		}
		if err != nil && !errors.Is(err, unix.EINPROGRESS) {
			return fmt.Errorf("make qgroup 0/%d: %w", id, err)
		}
	}
	// The request goes through the parent directory, since it would fail if charged to a full subvolume.
	if err := ioctl.Sized(d.dir, iocQgroupLimit, &qgroupLimitArgs{id: id, flags: limitReferenced, referenced: bytes}); err != nil {
		return fmt.Errorf("limit qgroup 0/%d: %w", id, err)
	}
	return d.commit()
}

func (d disk) measureSubvolume(entry *os.File) (Usage, error) {
	id, err := subvolumeID(entry)
	if err != nil {
		return Usage{}, err
	}
	limit, _, limitErr := d.qgroupLimit(id)
	info, found, infoErr := d.quotaItem(qgroupInfoKey, id)
	if err := errors.Join(limitErr, infoErr); err != nil {
		return Usage{}, err
	}
	if !found {
		return Usage{}, errors.Join(errors.New("it has no qgroup"), d.check())
	}
	used := int64(info.word(infoReferencedWord))
	return Usage{LimitBytes: int64(limit), UsedBytes: used, SharedBytes: max(used-int64(info.word(infoExclusiveWord)), 0)}, nil
}

// firstNested returns one of the subvolumes that lie in a subvolume.
func firstNested(file *os.File, id uint64) (uint64, bool, error) {
	ref, found, err := search(file, rootTree, id, rootRefKey, 0, math.MaxUint64)
	return ref.offset, found, err
}

func (d disk) destroySubvolume(entry *os.File) error {
	id, err := subvolumeID(entry)
	if errors.Is(err, errNoSubvolume) {
		return nil
	} else if err != nil {
		return err
	}
	// The kernel frees the space only once nothing in the subvolume is open.
	if err := errors.Join(entry.Close(), d.destroy(id)); err != nil {
		return err
	}
	return d.commit()
}

func (d disk) destroy(id uint64) error {
	for {
		nested, found, err := firstNested(d.dir, id)
		if err != nil {
			return err
		} else if !found {
			break
		}
		if err := d.destroy(nested); err != nil {
			return err
		}
	}
	args := volumeArgs{flags: subvolumeByID}
	binary.NativeEndian.PutUint64(args.name[:], id)
	if err := ioctl.Sized(d.dir, iocSubvolDestroy, &args); err != nil {
		// Not wrapped: ENOENT here does not mean that the volume is gone.
		return fmt.Errorf("delete subvolume %d: %s", id, err.Error())
	}
	// Newer kernels refuse this and remove the qgroup themselves, once they have freed the space.
	_ = ioctl.Sized(d.dir, iocQgroupCreate, &qgroupCreateArgs{id: id})
	return nil
}

func (d disk) snapshotSubvolume(source *os.File, name string) error {
	id, err := subvolumeID(source)
	if errors.Is(err, errNoSubvolume) {
		return errors.ErrUnsupported
	} else if err != nil {
		return err
	}
	whole := func() error {
		_, nested, err := firstNested(source, id)
		if nested {
			return errors.ErrUnsupported
		}
		return err
	}
	if err := whole(); err != nil {
		return err
	}
	args := named(name)
	args.fd = int64(source.Fd())
	// This flushes the source and commits.
	if err := ioctl.Sized(d.dir, iocSnapshotCreate, args); errors.Is(err, unix.EXDEV) {
		return errors.ErrUnsupported
	} else if err != nil {
		return err
	}
	wholeErr := whole() // the workload may have made one meanwhile
	if wholeErr == nil {
		return nil
	}
	if err := d.onEntry(name, disk.destroySubvolume); err != nil {
		return err
	}
	return wholeErr
}
