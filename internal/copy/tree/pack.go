package tree

import (
	"context"
	"io"
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree/internal/pax"
)

// imageName is the one entry in an image's archive.
const imageName = "volume.img"

// Pack writes what Copy would copy as a tar archive. After a failure the archive has no end marker.
func Pack(ctx context.Context, from string, w io.Writer, options Options) (err error) {
	defer annotate(&err, "pack", from)
	p := &packer{reader: newReader(ctx, options), archive: pax.NewWriter(w)}
	if err := p.walk(from, walker{opens: true}, p); err != nil {
		return err
	}
	return p.archive.Finish()
}

type packer struct {
	*reader
	archive *pax.Writer
	links   Links[*Place]
}

func (p *packer) directory(e *entry, descend func(visitor) error) error {
	if err := p.file(e); err != nil {
		return err
	}
	return descend(p)
}

func (p *packer) file(e *entry) error {
	if err := p.watch.note(e); err != nil {
		return err
	}
	if first, again := p.links.meet(e, e.place); again {
		h := headerOf(&e.stat)
		h.Name, h.Kind, h.Link, h.Size = e.place.String(), pax.HardLink, first.String(), 0
		return p.archive.WriteHeader(h)
	}
	return p.read(e, func(h *pax.Header, fd int) error {
		h.Name = e.place.String()
		return packFile(p.ctx, p.archive, h, fd)
	})
}

func packFile(ctx context.Context, archive *pax.Writer, h *pax.Header, fd int) error {
	if err := archive.WriteHeader(h); err != nil {
		return err
	}
	return pump(ctx, h.Extents, readFrom(fd), func(_ int64, data []byte) error { return archive.WriteData(data) })
}

// PackImage writes a regular file or a block device as a tar archive with the one sparse entry volume.img.
// The limit is on the image's full size. After a failure the archive has no end marker.
func PackImage(ctx context.Context, from *os.File, w io.Writer, options Options) (err error) {
	defer runtime.KeepAlive(from)
	defer annotate(&err, "pack image", from.Name())
	source, err := imageOf(from)
	if err != nil {
		return err
	}
	if err := (&budget{limit: options.Limit}).spendData(source.size); err != nil {
		return err
	}
	verify, err := watchImage(ctx, source, options)
	if err != nil {
		return err
	}
	h := &pax.Header{
		Name: imageName, Kind: unix.S_IFREG, Mode: 0o600, Size: source.size, Modified: headerOf(&source.stat).Modified,
	}
	if h.Extents, err = source.extents(ctx); err != nil {
		return err
	}
	if source.device {
		// The map of holes goes before the data, and a device shows its holes only when read.
		var list extentList
		if err := pump(ctx, h.Extents, readFrom(source.fd), skipZeros(func(offset int64, data []byte) error {
			list.add(pax.Extent{Offset: offset, Length: int64(len(data))})
			return nil
		})); err != nil {
			return err
		}
		h.Extents = list.extents
	}
	archive := pax.NewWriter(w)
	if err := packFile(ctx, archive, h, source.fd); err != nil {
		return err
	}
	if err := verify(); err != nil {
		return err
	}
	return archive.Finish()
}
