package disk

import (
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const (
	ballastBytes = 2 << 20
	ballastSlice = ballastBytes / 8
	// firstSlice is what Spend frees at first. It doubles up to ballastSlice.
	firstSlice = 16 << 10
	// stateAhead is how much the state file is given beyond its length, which is enough for about a thousand records.
	stateAhead = 1 << 20
)

// Ballast is a file beside the state whose blocks are given up when the disk is full, so that volumes
// can still be deleted, and mounted to be cleaned out.
type Ballast struct {
	path, statePath string
	mu              sync.Mutex
	whole           bool
}

// Spend runs fn, and for as long as that fails for lack of space, frees a slice and runs it again.
// Slices leave some for the next call if a workload takes what was freed.
func (b *Ballast) Spend(fn func() error) error {
	for slice := int64(firstSlice); ; slice = min(2*slice, ballastSlice) {
		if err := fn(); !volume.IsFull(err) || !b.shrink(slice) {
			return err
		}
	}
}

func (b *Ballast) shrink(slice int64) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.whole = false
	info, err := os.Stat(b.path)
	if err != nil || info.Size() == 0 || os.Truncate(b.path, max(info.Size()-slice, 0)) != nil {
		return false
	}
	// Journalling filesystems hand freed blocks out only after a commit.
	_ = durable.Sync(b.path)
	return true
}

// Refill takes back as much as there is room for, and then gives the state file the blocks that it will grow into.
func (b *Ballast) Refill() {
	if !b.refill() {
		return
	}
	file, err := os.OpenFile(b.statePath, os.O_WRONLY, 0)
	if err != nil {
		return
	}
	defer func() { _ = file.Close() }()
	if info, err := file.Stat(); err == nil && info.Sys().(*syscall.Stat_t).Blocks*512 < info.Size()+stateAhead {
		_ = filesystem.FillHoles(file, info.Size()+stateAhead) // The next call tries again.
	}
}

func (b *Ballast) refill() (isWhole bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.whole {
		return true
	}
	file, err := os.OpenFile(b.path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return false
	}
	defer func() { _ = file.Close() }()
	for offset := int64(0); offset < ballastBytes; offset += ballastSlice {
		if unix.Fallocate(int(file.Fd()), 0, offset, ballastSlice) != nil {
			return false
		}
	}
	b.whole = true
	return true
}
