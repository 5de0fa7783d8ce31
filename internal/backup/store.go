package backup

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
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
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const (
	// recordName is the one file of a seal or a note.
	recordName = "volume.json"
	// sealHost is the host of seals and notes. The host of data is its volume's ID.
	sealHost = "hostpath-csi"
)

// store reads and writes the driver's entries, and caches the catalog. Each run of restic takes most of a second, so the
// catalog is read again only where other nodes' changes matter.
type store struct {
	restic   repository
	location string
	// seenPath is a file with the location of the repository that this node has seen. If that repository is missing, it
	// is unmounted or lost, and making a new one would hide the problem.
	seenPath string

	reading keylock.Set
	readAt  time.Time // when the last reading began; guarded by reading

	mu      sync.Mutex // is held for a change of current
	current atomic.Pointer[catalog]
	added   []entry // since the last reading began
}

func newStore(r repository, cfg restic.Config, dataDir string) *store {
	return &store{restic: r, location: cfg.String(), seenPath: filepath.Join(dataDir, "backup-repository")}
}

var emptyCatalog = newCatalog(nil)

// cached returns the catalog as it was last read, or an empty one.
func (s *store) cached() *catalog { return cmp.Or(s.current.Load(), emptyCatalog) }

// loaded is cached, but reads the catalog if that has never been done.
func (s *store) loaded(ctx context.Context) (*catalog, error) { return s.since(ctx, time.Time{}) }

// fresh returns the catalog as it is now.
func (s *store) fresh(ctx context.Context) (*catalog, error) { return s.since(ctx, time.Now()) }

// complete is fresh, but reads again if a snapshot could not be read, since another node may have been removing that.
func (s *store) complete(ctx context.Context) (*catalog, error) {
	c, err := s.fresh(ctx)
	if err == nil && c.unreadable() != nil {
		return s.fresh(ctx)
	}
	return c, err
}

// since returns a catalog whose reading began after t.
func (s *store) since(ctx context.Context, t time.Time) (*catalog, error) {
	if c := s.current.Load(); c != nil && t.IsZero() {
		return c, nil
	}
	unlock, err := s.reading.Lock(ctx, "")
	if err != nil {
		return nil, err
	}
	defer unlock()
	if s.readAt.After(t) {
		return s.current.Load(), nil
	}
	began := time.Now()
	s.mu.Lock()
	s.added = nil
	s.mu.Unlock()
	entries, exists, err := s.read(ctx)
	if err != nil {
		return nil, err
	}
	if exists {
		s.markSeen()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.readAt = began
	return s.replace(entries, s.added), nil
}

func (s *store) read(ctx context.Context) (entries []entry, exists bool, _ error) {
	snapshots, err := s.restic.Snapshots(ctx, ownTag)
	switch {
	case errors.Is(err, restic.ErrNoRepository):
		return nil, false, s.checkNeverSeen()
	case errors.Is(err, restic.ErrPartialList):
		entries = append(entries, entry{kind: unknownKind, unreadable: err.Error()})
	case err != nil:
		return nil, false, err
	}
	for _, snapshot := range snapshots {
		e, ok := parseEntry(snapshot)
		if !ok {
			e = entry{kind: unknownKind}
		}
		entries = append(entries, e)
	}
	return entries, true, nil
}

func (s *store) hasSeen() bool {
	text, _ := os.ReadFile(s.seenPath)
	return string(text) == s.location
}

func (s *store) markSeen() {
	if !s.hasSeen() {
		// On a full disk, a backup matters more than this.
		_ = durable.WriteFile(s.seenPath, []byte(s.location))
	}
}

func (s *store) checkNeverSeen() error {
	if s.hasSeen() {
		return volume.ErrPrecondition.Errorf("the repository %s is gone: mount its disk; if it is lost for good, remove %s on each node to have a new one made", s.location, s.seenPath)
	}
	return nil
}

// add puts what this node has just saved into the catalog, which has been loaded.
func (s *store) add(entries ...entry) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.added = append(s.added, entries...)
	s.replace(slices.Clone(s.cached().entries), entries)
}

// drop takes what this node has just removed out of the catalog.
func (s *store) drop(snapshots []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	slices.Sort(snapshots)
	s.replace(slices.DeleteFunc(slices.Clone(s.cached().entries), func(e entry) bool {
		_, isGone := slices.BinarySearch(snapshots, e.snapshot)
		return isGone
	}), nil)
}

// replace makes a new catalog the current one. s.mu is held.
func (s *store) replace(entries, more []entry) *catalog {
	for _, e := range more {
		if !slices.ContainsFunc(entries, func(other entry) bool { return other.snapshot == e.snapshot }) {
			entries = append(entries, e)
		}
	}
	c := newCatalog(entries)
	s.current.Store(c)
	return c
}

// saveRecord saves a seal or a note, and gives it its serial and its ID in restic.
func (s *store) saveRecord(ctx context.Context, e *entry, record *state.Volume) error {
	dir, err := os.MkdirTemp("", "hostpath-csi-seal")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	text, _ := json.MarshalIndent(record, "", "  ") // Records always encode.
	path := filepath.Join(dir, recordName)
	if err := os.WriteFile(path, text, 0o600); err != nil {
		return err
	}
	e.serial = max(s.cached().nextSerial(e.VolumeID), e.incarnation)
	e.snapshot, _, err = s.restic.Save(ctx, restic.Saving{Path: path, Host: sealHost, Tags: e.tags(), FollowsSuccess: e.kind == sealKind})
	return err
}

// describe looks for a backup in the cached catalog first.
func (s *store) describe(ctx context.Context, id string) (entry, error) {
	if e, isKnown := s.cached().backups[id]; isKnown {
		return e, nil
	}
	return s.find(ctx, id, time.Now())
}

// find looks for a backup in a catalog that is no older than since.
func (s *store) find(ctx context.Context, id string, since time.Time) (entry, error) {
	c, err := s.since(ctx, since)
	if err != nil {
		return entry{}, err
	}
	if e, isKnown := c.backups[id]; isKnown {
		return e, nil
	}
	return entry{}, volume.NotFound("backup", id)
}

// isRemoved reports whether a backup could not be read because another node has removed it.
func (s *store) isRemoved(ctx context.Context, id string) bool {
	_, err := s.find(ctx, id, time.Now())
	return errors.Is(err, volume.ErrNotFound)
}

// record returns the volume's record from a backup's seal.
func (s *store) record(ctx context.Context, e entry, how restic.Reading) (record state.Volume, _ error) {
	id := e.ID
	text, err := s.restic.ReadFile(ctx, e.snapshot, recordName, how)
	if err == nil {
		err = json.Unmarshal(text, &record)
	}
	switch {
	case err != nil && s.isRemoved(ctx, id):
		return record, volume.NotFound("backup", id)
	case volume.HasKind(err):
		return record, err
	case err != nil:
		return record, fmt.Errorf("the record in backup %s cannot be read, so use \"hostpath-csi volume create --from\": %w", id, err)
	case record.Format > state.Format() || record.WholeID() != e.VolumeID:
		return record, volume.ErrPrecondition.Errorf("backup %s is of a later release, or has been tampered with: upgrade the driver, or use \"hostpath-csi volume create --from\"", id)
	}
	return record, nil
}
