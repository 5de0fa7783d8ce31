package tree

import (
	"errors"
	"fmt"
	"sync/atomic"
)

// Options control a copy or a transfer.
type Options struct {
	// Limit is the most bytes of data, not counting holes, to write. Zero means no limit.
	Limit int64
	// DataOnly lets a tree have any number of entries, whatever the limit.
	DataOnly bool
	// Fuzzy accepts a source that changes meanwhile.
	Fuzzy bool
	// Floor, if set, stops a copy before it leaves too little of the destination's disk free.
	Floor *Floor
}

var (
	// ErrChanged means that the result would not show the source at one point in time.
	ErrChanged = errors.New("the source changed while it was being copied")
	// ErrTooLarge means that the source exceeds Options.Limit or the destination device.
	ErrTooLarge = errors.New("the data does not fit")
	// ErrBadArchive means that a stream is damaged, cut off or unsafe to unpack.
	ErrBadArchive = errors.New("bad archive")
)

const (
	blockSize = 4096
	inodeSize = 256
	xattrSize = 32
	// spareOverhead lets a tiny limit hold a few directories.
	spareOverhead = 1 << 20
)

// budget enforces Options.Limit. What entries cost beyond their data has an allowance of its own, so that
// data of exactly the limit fits, and yet endless empty entries do not.
type budget struct {
	limit          int64
	dataOnly       bool
	data, overhead atomic.Int64
}

func (b *budget) spendData(bytes int64) error {
	if b.limit > 0 && (bytes > b.limit || b.data.Add(bytes) > b.limit) {
		return fmt.Errorf("%w: there are more than %d bytes", ErrTooLarge, b.limit)
	}
	return nil
}

func (b *budget) spendOverhead(bytes int64) error {
	if b.limit > 0 && !b.dataOnly && b.overhead.Add(bytes)-spareOverhead > b.limit {
		return fmt.Errorf("%w: there are too many files for %d bytes", ErrTooLarge, b.limit)
	}
	return nil
}

// annotate is deferred to add to a function's error, if it has one, what was being done and to which path.
func annotate(err *error, verb, path string) {
	if *err != nil {
		*err = fmt.Errorf("%s %q: %w", verb, path, *err)
	}
}
