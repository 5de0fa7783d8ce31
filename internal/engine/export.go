package engine

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Exports are the operations that stream volumes and snapshots, to users and to other nodes. They end with their
// callers. A temporary snapshot that a crash leaves behind is not Ready, so the next start removes it.
type Exports struct {
	*parts
	sources     *sources
	snapshotOps *Snapshots
}

// Describe tells another node what a source on this one holds.
func (x *Exports) Describe(from volume.Source) (volume.Content, error) {
	src, err := x.sources.pin(x.work.ctx, from)
	if err != nil {
		return volume.Content{}, err
	}
	defer src.Close()
	content := *src.Content
	content.ChargedBytes = x.charge(src, false)
	// The other node can do without this figure, so a large tree is not waited for.
	ctx, cancel := context.WithTimeout(x.work.ctx, time.Second)
	defer cancel()
	content.DataBytes, _ = src.Measure(ctx)
	return content, nil
}

// Send writes a source as a tar stream for another node: of its files, or of its one image.
func (x *Exports) Send(ctx context.Context, from volume.Source, w io.Writer) error {
	return x.withStill(ctx, from, false, func(src *transfer.Source) error { return src.Pack(ctx, w) })
}

// Export writes the files of a volume or a snapshot as a tar stream, or for raw block its one image. Unless fuzzy,
// it fails if it cannot get them as they were at one instant.
func (x *Exports) Export(ctx context.Context, from volume.Source, fuzzy bool, w io.Writer) error {
	return x.withStill(ctx, from, fuzzy, func(src *transfer.Source) error {
		pack := func(root string) error { return tree.Pack(ctx, root, w, tree.Options{Fuzzy: src.Fuzzy}) }
		switch {
		case src.Storage.Filesystem == "":
			return src.Pack(ctx, w)
		case from.Snapshot != "":
			return x.visitSnapshot(ctx, src, pack)
		}
		return x.attacher.Visit(ctx, src.Storage, pack)
	})
}

// visitSnapshot runs fn on the files of a snapshot with a filesystem, and leaves the snapshot as it is. That needs no
// room, unless the filesystem's journal must be replayed: then a temporary copy is mounted.
func (x *Exports) visitSnapshot(ctx context.Context, src *transfer.Source, fn func(root string) error) error {
	if viewer, ok := x.attacher.(volume.Viewer); ok {
		if err := viewer.View(src.Storage, src.WasFrozen, fn); !errors.Is(err, volume.ErrNotClean) {
			return err
		}
	}
	return x.withTemporarySnapshot(ctx, src, func(copied *transfer.Source) error { return x.attacher.Visit(ctx, copied.Storage, fn) })
}

// withStill runs fn on a source. A stream is as slow as its reader, so a volume in use is read through a temporary
// snapshot where it can be held still for one.
func (x *Exports) withStill(ctx context.Context, from volume.Source, fuzzy bool, fn func(*transfer.Source) error) error {
	src, err := x.sources.pin(ctx, from)
	if err != nil {
		return err
	}
	defer src.Close()
	src.Fuzzy = fuzzy
	if v := x.volumes.ByID(src.Storage.ID); v != nil && src.Storage.Filesystem != "" {
		v.touch() // To mount a filesystem writes to it.
	}
	if !fuzzy && (src.Content.Image || x.plugins.Cloner(src.Content.Plugin) != nil) && x.copier.IsInUse(src) {
		copied := false
		err = x.withTemporarySnapshot(ctx, src, func(still *transfer.Source) error {
			copied = true
			return fn(still)
		})
		if !copied && errors.Is(err, volume.ErrNoRoom) {
			return x.withoutRoom(ctx, src, err, fn)
		}
		if copied || !errors.Is(err, errors.ErrUnsupported) {
			return err
		}
	}
	return transfer.Explain(fn(src))
}

// withoutRoom runs fn on a volume in use, for which a temporary snapshot has been refused. That fails if it changes.
func (x *Exports) withoutRoom(ctx context.Context, src *transfer.Source, refusal error, fn func(*transfer.Source) error) error {
	if err := x.copier.Flush(ctx, src); err != nil {
		return err
	}
	err := fn(src)
	if errors.Is(err, tree.ErrChanged) {
		return volume.ErrPrecondition.Errorf("%w, and there is no room for a temporary snapshot to read instead: pause the workload, or make room (%s)", err, refusal.Error())
	}
	return transfer.Explain(err)
}

func (x *Exports) withTemporarySnapshot(ctx context.Context, src *transfer.Source, fn func(*transfer.Source) error) error {
	c := &capture{Snapshots: x.snapshotOps, source: src, nativeOnly: true}
	return c.run(ctx, "", state.Driver, func() error { return transfer.Explain(fn(snapshotSource(c.disk, &c.rec))) })
}
