package tree

import (
	"context"
	"os"
	"runtime"
)

// A Difference is a range in which two files are not known to hold the same bytes.
type Difference struct {
	Offset, Length int64
	// Zeros says that the newer file has no data there.
	Zeros bool
}

// Differences finds where newer may differ from older, without reading their data, and gives the ranges to visit in
// order. Elsewhere in newer's length, both have the same blocks or both read as zeros; so does older past its end.
//
// The files must be able to share blocks, since an address means nothing on another disk. The answer holds only if
// neither changes meanwhile, except that visit may change what it has been given.
func Differences(ctx context.Context, older, newer *os.File, visit func(Difference) error) error {
	defer runtime.KeepAlive(older)
	defer runtime.KeepAlive(newer)
	img, err := imageOf(newer)
	if err != nil {
		return err
	}
	return differences(ctx, &layout{fd: int(older.Fd())}, &layout{fd: img.fd}, img.size, visit)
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
			if err := visit(Difference{Offset: offset, Length: end - offset, Zeros: is.shift == nowhere}); err != nil {
				return err
			}
		}
		offset = end
	}
	return nil
}
