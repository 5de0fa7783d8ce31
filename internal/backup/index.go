package backup

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/backup/restic"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/support/keylock"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// index is this node's copy of the catalog. Each run of restic takes most of a second, so the copy is read again only
// where what other nodes have done matters.
type index struct {
	restic   *restic.Repository
	location string
	// seenPath names the repository that this node has seen. If that is gone, it is not mounted or has been lost, and a
	// new one would hide that.
	seenPath string

	reading keylock.Set
	readAt  time.Time // when the last reading began; guarded by reading

	mu      sync.Mutex // is held for a change of current
	current atomic.Pointer[catalog]
	added   []entry // since the last reading began
}

func newIndex(r *restic.Repository, cfg restic.Config, dataDir string) *index {
	return &index{restic: r, location: cfg.String(), seenPath: filepath.Join(dataDir, "backup-repository")}
}

var emptyCatalog = newCatalog(nil)

// known returns the catalog as it was last read, or an empty one.
func (x *index) known() *catalog {
	if c := x.current.Load(); c != nil {
		return c
	}
	return emptyCatalog
}

// loaded is known, but reads the catalog if that has never been done.
func (x *index) loaded(ctx context.Context) (*catalog, error) { return x.since(ctx, time.Time{}) }

// fresh returns the catalog as it is now.
func (x *index) fresh(ctx context.Context) (*catalog, error) { return x.since(ctx, time.Now()) }

// complete is fresh, but reads again if a snapshot could not be read, since another node may have been removing that.
func (x *index) complete(ctx context.Context) (*catalog, error) {
	c, err := x.fresh(ctx)
	if err == nil && c.unreadable() != nil {
		return x.fresh(ctx)
	}
	return c, err
}

func (x *index) since(ctx context.Context, t time.Time) (*catalog, error) {
	if c := x.current.Load(); c != nil && t.IsZero() {
		return c, nil
	}
	unlock, err := x.reading.Lock(ctx, "")
	if err != nil {
		return nil, err
	}
	defer unlock()
	if x.readAt.After(t) {
		return x.current.Load(), nil
	}
	began := time.Now()
	x.mu.Lock()
	x.added = nil
	x.mu.Unlock()
	entries, exists, err := x.read(ctx)
	if err != nil {
		return nil, err
	}
	if exists {
		x.noteSeen()
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	x.readAt = began
	return x.store(entries, x.added), nil
}

func (x *index) read(ctx context.Context) (entries []entry, exists bool, _ error) {
	snapshots, err := x.restic.Snapshots(ctx, ownTag)
	switch {
	case errors.Is(err, restic.ErrNoRepository):
		return nil, false, x.checkNeverSeen()
	case errors.Is(err, restic.ErrPartialList):
		entries = append(entries, entry{kind: unknownKind, unreadable: err.Error()})
	case err != nil:
		return nil, false, err
	}
	for _, s := range snapshots {
		e, ok := parseEntry(s)
		if !ok {
			e = entry{kind: unknownKind}
		}
		entries = append(entries, e)
	}
	return entries, true, nil
}

func (x *index) silence() error {
	return volume.ErrUnavailable.Errorf("the repository %s does not answer: see that it can be reached", x.location)
}

func (x *index) hasSeen() bool {
	text, _ := os.ReadFile(x.seenPath)
	return string(text) == x.location
}

func (x *index) noteSeen() {
	if !x.hasSeen() {
		// On a full disk, a backup matters more than this.
		_ = durable.Replace(x.seenPath, func(temporary string) error { return os.WriteFile(temporary, []byte(x.location), 0o600) })
	}
}

func (x *index) checkNeverSeen() error {
	if x.hasSeen() {
		return volume.ErrPrecondition.Errorf("the repository %s is gone: mount its disk; if it is lost for good, remove %s on each node to have a new one made", x.location, x.seenPath)
	}
	return nil
}

// add puts what this node has just saved into the catalog, which has been loaded.
func (x *index) add(entries ...entry) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.added = append(x.added, entries...)
	x.store(slices.Clone(x.known().entries), entries)
}

// drop takes what this node has just removed out of the catalog.
func (x *index) drop(snapshots []string) {
	x.mu.Lock()
	defer x.mu.Unlock()
	slices.Sort(snapshots)
	x.store(slices.DeleteFunc(slices.Clone(x.known().entries), func(e entry) bool {
		_, isGone := slices.BinarySearch(snapshots, e.snapshot)
		return isGone
	}), nil)
}

func (x *index) store(entries, more []entry) *catalog {
	for _, e := range more {
		if !slices.ContainsFunc(entries, func(other entry) bool { return other.snapshot == e.snapshot }) {
			entries = append(entries, e)
		}
	}
	c := newCatalog(entries)
	x.current.Store(c)
	return c
}
