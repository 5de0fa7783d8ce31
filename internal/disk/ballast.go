package disk

import (
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const (
	ballastBytes = 2 << 20
	ballastSlice = ballastBytes / 8
)

// Ballast is a file beside the state whose blocks are given up when the disk is full, so that volumes
// can still be deleted, and mounted to be cleaned out.
type Ballast struct {
	path  string
	mu    sync.Mutex
	whole bool
}

// Spend runs fn, and for as long as that fails for lack of space, frees a slice and runs it again.
// Slices leave some for the next call if a workload takes what was freed.
func (b *Ballast) Spend(fn func() error) error {
	for {
		if err := fn(); !volume.IsFull(err) || !b.shrink() {
			return err
		}
	}
}

func (b *Ballast) shrink() bool {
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

// Refill takes back as much as there is room for.
func (b *Ballast) Refill() {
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
