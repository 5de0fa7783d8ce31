package hostvol

import (
	"context"
	"errors"
	"io"
	"os"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/tree"
)

// Describe tells another node what a source on this one holds.
func (m *Manager) Describe(from Source) (Content, error) {
	src, err := m.pinSource(m.ctx, from)
	if err != nil {
		return Content{}, err
	}
	defer src.close()
	// The other node can do without this figure, so a large tree is not waited for.
	ctx, cancel := context.WithTimeout(m.ctx, time.Second)
	defer cancel()
	content := *src.described
	content.DataBytes, _ = src.measure(ctx)
	return content, nil
}

// Send writes a source as a tar stream: of its files, or of its one image.
func (m *Manager) Send(ctx context.Context, from Source, w io.Writer) error {
	return m.withStill(ctx, from, false, func(src *source) error { return pack(ctx, src, w) })
}

// Export writes a volume's files as a tar stream, or for raw block its one image. Unless fuzzy, it fails
// if it cannot get them as they were at one instant.
func (m *Manager) Export(ctx context.Context, volumeID string, fuzzy bool, w io.Writer) error {
	return m.export(ctx, Source{Volume: volumeID}, fuzzy, w)
}

// ExportSnapshot is Export for a snapshot.
func (m *Manager) ExportSnapshot(ctx context.Context, id string, w io.Writer) error {
	return m.export(ctx, Source{Snapshot: id}, false, w)
}

func (m *Manager) export(ctx context.Context, from Source, fuzzy bool, w io.Writer) error {
	return m.withStill(ctx, from, fuzzy, func(src *source) error {
		if src.storage.Filesystem == "" {
			return pack(ctx, src, w)
		}
		packRoot := func(root string) error { return tree.Pack(ctx, root, w, tree.Options{Fuzzy: src.fuzzy}) }
		if from.Snapshot == "" {
			return m.cfg.Attacher.Visit(ctx, src.storage, packRoot)
		}
		// Even a read-only mount replays the journal, and a snapshot must not change. So a copy is mounted.
		return m.withCopy(ctx, src, false, func(copied *source) error { return m.cfg.Attacher.Visit(ctx, copied.storage, packRoot) })
	})
}

func pack(ctx context.Context, src *source, w io.Writer) error {
	opts := tree.Options{Fuzzy: src.fuzzy}
	if !src.described.Image {
		return tree.Pack(ctx, src.storage.Path, w, opts)
	}
	return withFile(src.storage.Path, os.O_RDONLY, func(image *os.File) error { return tree.PackImage(ctx, image, w, opts) })
}

// withStill runs fn on a source. A stream is as slow as its reader, so a volume in use is read through a
// passing snapshot where it can be held still for one.
func (m *Manager) withStill(ctx context.Context, from Source, fuzzy bool, fn func(*source) error) error {
	src, err := m.pinSource(ctx, from)
	if err != nil {
		return err
	}
	defer src.close()
	src.fuzzy = fuzzy
	plugin, _ := m.plugins.lookup(src.described.Plugin)
	_, clones := plugin.(Cloner)
	if src.live == nil || fuzzy || !src.described.Image && !clones || len(m.cfg.Attacher.Mounts(src.storage.ID)) == 0 {
		return explainCopy(fn(src))
	}

	copied := false
	err = m.withCopy(ctx, src, !src.described.Image, func(still *source) error {
		copied = true
		return fn(still)
	})
	if !copied && errors.Is(err, errors.ErrUnsupported) {
		return explainCopy(fn(src))
	}
	return err
}

// withCopy runs fn on a temporary snapshot of a source.
func (m *Manager) withCopy(ctx context.Context, src *source, nativeOnly bool, fn func(*source) error) error {
	s, err := m.capture(ctx, "", src, nativeOnly)
	if err != nil {
		return err
	}
	defer m.abandonSnapshot(s)
	still, err := m.pinSnapshot(s)
	if err != nil {
		return err
	}
	defer still.close()
	return explainCopy(fn(still))
}
