package hostvol

import (
	"cmp"
	"context"
	"errors"
	"io"

	"github.com/hostpath-csi/hostpath-csi/internal/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// source is data to copy. It is a local volume or snapshot, pinned against delete, or else a stream.
// Its methods take nil as no source.
type source struct {
	described *Content // nil for an archive, which could hold anything

	storage Storage
	disk    string
	live    *volume // set for a volume, which may be changing
	fuzzy   bool

	enforced bool // of a volume: its size is a limit

	dataBytes *int64 // what a copy would write, once that has been measured

	unpin func()

	stream func(context.Context) (io.ReadCloser, error)
}

func (s *source) close() {
	if s != nil && s.unpin != nil {
		s.unpin()
	}
}

func (s *source) content() *Content {
	if s == nil {
		return nil
	}
	return s.described
}

func (s *source) diskName() string {
	if s == nil {
		return ""
	}
	return s.disk
}

func (m *Manager) openSource(ctx context.Context, from Source, archive io.Reader) (*source, error) {
	if archive != nil {
		return &source{stream: func(context.Context) (io.ReadCloser, error) { return io.NopCloser(archive), nil }}, nil
	}
	if from == (Source{}) {
		return nil, nil
	}
	if _, key, ok := ident.Split(from.Snapshot + from.Volume); ok && key != m.key && m.cfg.Remote != nil {
		content, err := m.cfg.Remote.Describe(ctx, from)
		if err != nil {
			return nil, err
		}
		return &source{described: &content, stream: func(ctx context.Context) (io.ReadCloser, error) { return m.cfg.Remote.Open(ctx, from) }}, nil
	}
	return m.pinSource(ctx, from)
}

func (m *Manager) pinSource(ctx context.Context, from Source) (*source, error) {
	if from.Snapshot != "" {
		s, err := m.findSnapshot(from.Snapshot)
		if err != nil {
			return nil, err
		}
		return m.pinSnapshot(s)
	}
	v, err := m.findVolume(from.Volume)
	if err != nil {
		return nil, err
	}
	// The caller may hold another volume's lock. That cannot deadlock: only a volume that is not yet made
	// waits like this, and none waits for such a volume.
	unlock, err := m.volumeLocks.Lock(ctx, v.record().Name)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if v.gone.Load() {
		return nil, notFound("volume", from.Volume)
	}
	if err := m.ready(m.ctx, v); err != nil {
		return nil, about("source volume", v.record().Name, err)
	}
	rec := v.record()
	content := &Content{
		Plugin: rec.Plugin, Image: rec.Kind != state.Directory, Filesystem: rec.Filesystem, Bytes: rec.Bytes, FilesystemBytes: rec.FilesystemBytes,
		LeastBytes: m.leastRequest(rec), SectorBytes: rec.SectorBytes, Advisory: !rec.Enforced,
	}
	if content.Image {
		// A plugin may have made more than the recorded size, and all of it must be copied.
		if content.Bytes, err = sizeOf(m.realPath(rec)); err != nil {
			return nil, about("source volume", rec.Name, err)
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return &source{described: content, storage: m.storage(rec), disk: rec.Disk, live: v,
		enforced: rec.Enforced, unpin: m.pin(&v.pins)}, nil
}

func (m *Manager) pinSnapshot(s *snapshot) (*source, error) {
	rec := s.record()
	if _, err := m.usableDisk(rec.Disk); err != nil {
		return nil, about("snapshot", rec.Name, err)
	}
	path := m.entryPath(rec.Disk, snapshotsDir, rec.ID)
	if _, err := kindAt(path); err != nil {
		return nil, ErrPrecondition.Errorf("the data of snapshot %q is gone (%w): bring it back, or delete the snapshot", rec.Name, err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if s.doomed || rec.Phase == state.Deleting {
		return nil, notFound("snapshot", ident.Join(rec.ID, m.key))
	}
	image := rec.Kind == state.Image
	return &source{
		described: &Content{
			Plugin: rec.Plugin, Image: image, Filesystem: rec.Filesystem, Bytes: rec.Bytes, FilesystemBytes: rec.FilesystemBytes,
			// A disk that compresses makes a tree larger than it measures.
			LeastBytes: rec.LeastBytes, SectorBytes: rec.SectorBytes, Advisory: !image,
		},
		storage: Storage{ID: rec.ID, Name: rec.Name, Path: path, Image: image, Filesystem: rec.Filesystem, Thin: true, SectorBytes: rec.SectorBytes},
		disk:    rec.Disk, unpin: m.pin(&s.pins),
	}, nil
}

// pin counts a reader, and returns what lets it go. Manager.mu is held.
func (m *Manager) pin(pins *int) func() {
	*pins++
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		*pins--
	}
}

var errPinned = ErrPrecondition.Errorf("it is being copied: delete it again when the snapshot, clone, restore or export has ended")

// shape gives a new record the size and the filesystem that its source calls for.
func (c *Content) shape(rec *state.Volume, size Range) error {
	raw := c.Image && c.Filesystem == ""
	switch {
	case raw && !rec.Block:
		return ErrInvalid.Errorf("its source is raw block, which cannot become a filesystem: ask for block access")
	case !raw && rec.Block:
		return ErrInvalid.Errorf("its source holds files, which cannot become raw block: ask for mount access")
	case c.Image && rec.Filesystem != "" && rec.Filesystem != c.Filesystem:
		return ErrInvalid.Errorf("its source's filesystem is %s, not %q: ask for %s or for no type", c.Filesystem, rec.Filesystem, c.Filesystem)
	}
	if c.Image {
		rec.Filesystem, rec.SectorBytes = c.Filesystem, c.SectorBytes
	}
	least := cmp.Or(c.LeastBytes, c.Bytes)
	if c.Bytes > 0 && (size.Max == 0 && (size.Min == 0 || size.Min >= least) || size.Max >= c.Bytes) {
		rec.Asked, rec.Requested = Range{max(size.Min, c.Bytes), size.Max}.bounds(defaultBytes), cmp.Or(size.Min, least)
	}
	return nil
}

// leastRequest returns a size that is enough to ask for in a copy of a volume, and no more than was asked for the
// volume itself: Kubernetes refuses to restore into a claim below a snapshot's size.
func (m *Manager) leastRequest(rec *state.Volume) int64 {
	if rec.Requested > 0 || rec.Plugin == staticPlugin {
		return min(rec.Requested, rec.Bytes)
	}
	// The record is older, and has only what the request was rounded to.
	if plugin, err := m.pluginOf(rec); err == nil && rec.Managed {
		if plan, err := m.plan(plugin, rec, Range{Min: 1}.bounds(0), false); err == nil && plan.Bytes >= rec.Asked.Min {
			return 1
		}
	}
	return max(rec.Asked.Min-mebibyte+1, 1)
}

// suits refuses a planned volume that cannot take the source.
func (s *source) suits(rec *state.Volume, plan Plan) error {
	switch c := s.content(); {
	case s == nil:
		return nil
	case plan.Borrowed:
		return ErrInvalid.Errorf("a registered directory cannot be filled from a source: leave out the parameter path")
	case c != nil && rec.Asked.Min < c.Bytes:
		return ErrOutOfRange.Errorf("its source takes %d bytes (%s), and %d were asked for: ask for at least the source's size", c.Bytes, human(c.Bytes), rec.Asked.Min)
	case plan.Image:
		return s.suitsKind(state.Image)
	case plan.Managed:
		return s.suitsKind(state.Directory)
	}
	return nil
}

func (s *source) suitsKind(kind state.Kind) error {
	switch c := s.content(); {
	case c == nil || c.Image == (kind != state.Directory):
		return nil
	case c.Image:
		return ErrInvalid.Errorf("its source is an image, which cannot become a directory: use the plugin image, or export and import the files")
	}
	return ErrInvalid.Errorf("its source is a directory, which cannot become an image: use a plugin that makes directories, or export and import the files")
}

// cloneNatively has the plugin make the volume as a clone, if the source is its own and it can.
func (m *Manager) cloneNatively(ctx context.Context, c *creation, to string) (bool, error) {
	cloner, ok := c.plugin.(Cloner)
	rec := c.volume.record()
	if !ok || c.source.diskName() != rec.Disk || c.source.described.Plugin != rec.Plugin {
		return false, nil
	}
	err := cloner.Clone(ctx, c.source.storage.Path, to)
	if errors.Is(err, errors.ErrUnsupported) {
		return false, nil
	}
	return err == nil, err
}
