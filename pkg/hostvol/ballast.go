package hostvol

import (
	"errors"
	"os"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/durable"
)

const (
	ballastBytes = 2 << 20
	ballastSlice = ballastBytes / 8
)

// ballast is a file beside the state whose blocks are given up when the disk is full, so that volumes
// can still be deleted, and mounted to be cleaned out.
type ballast struct {
	path  string
	mu    sync.Mutex
	whole bool
}

// spend runs fn, and for as long as that fails for lack of space, frees a slice and runs it again.
// Slices leave some for the next call if a workload takes what was freed.
func (b *ballast) spend(fn func() error) error {
	for {
		if err := fn(); !isFull(err) || !b.shrink() {
			return err
		}
	}
}

func (b *ballast) shrink() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.whole = false
	info, err := os.Stat(b.path)
	if err != nil || info.Size() == 0 || os.Truncate(b.path, max(info.Size()-ballastSlice, 0)) != nil {
		return false
	}
	// Journalling filesystems hand freed blocks out only after a commit.
	_ = durable.Sync(b.path)
	return true
}

// refill takes back as much as there is room for.
func (b *ballast) refill() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.whole {
		return
	}
	file, err := os.OpenFile(b.path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return
	}
	defer func() { _ = file.Close() }()
	for offset := int64(0); offset < ballastBytes; offset += ballastSlice {
		if unix.Fallocate(int(file.Fd()), 0, offset, ballastSlice) != nil {
			return
		}
	}
	b.whole = true
}

func isFull(err error) bool {
	// bbolt reports a failure to grow its file as text alone.
	return err != nil && (errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) ||
		strings.HasSuffix(err.Error(), unix.ENOSPC.Error()))
}

// asNoRoom gives an error from a full disk its kind and its cure.
func asNoRoom(err error) error {
	if isFull(err) && !errors.Is(err, ErrNoRoom) {
		return ErrNoRoom.Errorf("%w: free some space, or delete a volume or snapshot", err)
	}
	return err
}
