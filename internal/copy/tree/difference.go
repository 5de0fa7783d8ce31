package tree

import (
	"context"
	"errors"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// A Difference is a range in which two files are not known to hold the same bytes.
type Difference struct {
	Offset, Length int64
	// Zeros says that the newer file has no data there.
	Zeros bool
	// Uncertain says that addresses tell nothing here, as with compressed data. The bytes may well be the same.
	Uncertain bool
}

// Differences finds where newer may differ from older, without reading their data, and gives the ranges to visit in
// order. Elsewhere in newer's length, both have the same blocks or both read as zeros; so does older past its end.
//
// An address means nothing on another disk, so files on two disks differ everywhere, as do those whose filesystem gives
// no addresses. The answer holds only if neither changes meanwhile, except that visit may change what it has been given.
func Differences(ctx context.Context, older, newer *os.File, visit func(Difference) error) error {
	defer runtime.KeepAlive(older)
	defer runtime.KeepAlive(newer)
	img, old, err := imagesOf(newer, older)
	if err != nil || img.size == 0 {
		return err
	}
	was, is := &layout{fd: old.fd}, &layout{fd: img.fd}
	if err = is.readBatch(); errors.Is(err, errors.ErrUnsupported) || !onOneDisk(&old.stat, &img.stat) {
		return visit(Difference{Length: img.size, Uncertain: true})
	}
	if err != nil {
		return err
	}
	return differences(ctx, was, is, img.size, visit)
}

// onOneDisk also looks at the mount, since btrfs gives each subvolume a device number of its own.
func onOneDisk(a, b *unix.Statx_t) bool {
	return inodeOf(a).device == inodeOf(b).device || a.Mask&b.Mask&unix.STATX_MNT_ID != 0 && a.Mnt_id == b.Mnt_id
}

// differences gives no range that spans two extents of either file, so each is about as much work to clone.
func differences(ctx context.Context, older, newer *layout, size int64, visit func(Difference) error) error {
	for offset := int64(0); offset < size; {
		if err := ctx.Err(); err != nil {
			return err
		}
		was, err := older.at(offset)
		if err != nil {
			return err
		}
		is, err := newer.at(offset)
		if err != nil {
			return err
		}
		end := min(was.end, is.end, size)
		if was.shift != is.shift || is.shift == unknown {
			d := Difference{Offset: offset, Length: end - offset, Zeros: is.shift == unallocated, Uncertain: was.shift == unknown || is.shift == unknown}
			if err := visit(d); err != nil {
				return err
			}
		}
		offset = end
	}
	return nil
}
