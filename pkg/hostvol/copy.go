package hostvol

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/tree"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// explainCopy gives the errors of a copy their kind and their cure.
func explainCopy(err error) error {
	switch {
	case errors.Is(err, ErrPrecondition), errors.Is(err, ErrNoRoom), errors.Is(err, ErrOutOfRange):
		return err // It has been explained already.
	case errors.Is(err, tree.ErrChanged):
		return ErrPrecondition.Errorf("%w: pause the workload, use a btrfs quota volume or an image on a reflink disk, or accept a copy that may be inconsistent: a snapshot with consistency=fuzzy, or --fuzzy on the command line", err)
	case errors.Is(err, tree.ErrBelowFloor):
		return ErrNoRoom.Errorf("%w: free some space, delete a volume or snapshot, or use another disk", err)
	case errors.Is(err, tree.ErrTooLarge):
		return ErrOutOfRange.Errorf("%w: ask for a larger volume", err)
	case errors.Is(err, tree.ErrBadArchive):
		// A stream's own error, such as its sender being down, says more.
		if kind := ErrorKind(""); !errors.As(err, &kind) {
			return ErrInvalid.Errorf("%w", err)
		}
	}
	return asNoRoom(err)
}

// fillTree copies a source's files into the empty directory dir.
func (m *Manager) fillTree(ctx context.Context, src *source, dir string, rec *state.Volume) error {
	d := m.diskTakenBy(rec)
	opts := tree.Options{Limit: rec.Bytes, Floor: d.reserveFloor()}
	if d != nil && !rec.Managed {
		// It was not known until now which disk the plugin would use.
		room, err := m.measure(d)
		if err == nil {
			err = m.checkRoomForCopy(ctx, src, room)
		}
		if err != nil {
			return err
		}
	}
	fault.Point("create.copy.before")
	defer fault.Point("create.copy.after")
	// What a volume holds fits in its copy, on any node, though it may be over its size or have many entries.
	if content := src.content(); content != nil {
		if opts.DataOnly = true; !rec.Enforced && (src.stream == nil || content.Advisory) {
			opts.Limit = 0
		}
	}
	var err error
	if src.stream != nil {
		err = src.read(ctx, func(r io.Reader) error { return tree.Unpack(ctx, r, dir, opts) })
	} else {
		err = src.copyTree(ctx, dir, opts)
	}
	return m.explainFull(err, dir, rec)
}

// explainFull tells a new volume that is too small from a disk that is full, which a copy reports alike.
func (m *Manager) explainFull(err error, dir string, rec *state.Volume) error {
	if !isFull(err) || !rec.Enforced {
		return err
	}
	// A filesystem of its own is full by itself, and so is a quota on a disk that has room.
	if d := m.diskTakenBy(rec); d != nil {
		if s, diskErr := m.measure(d); diskErr != nil || diskProblem(s, nil) != nil {
			return err
		}
	}
	if u, _ := StatFilesystem(dir); u.TotalInodes > 0 && u.AvailableInodes == 0 {
		return ErrOutOfRange.Errorf("its filesystem of %s has only %d inodes, and the source has more files than that: ask for a larger volume, which has more inodes, or for xfs",
			human(rec.Bytes), u.TotalInodes)
	}
	return ErrOutOfRange.Errorf("the data does not fit in %s, of which the filesystem's own structures take a part: ask for a larger volume", human(rec.Bytes))
}

// fillImage copies a source's bytes over a volume's image or device.
func (m *Manager) fillImage(ctx context.Context, src *source, rec *state.Volume) error {
	fault.Point("create.copy.before")
	defer fault.Point("create.copy.after")
	path := m.realPath(rec)
	size, err := sizeOf(path)
	if err != nil {
		return err
	}
	floor := m.diskTakenBy(rec).reserveFloor()
	return withFile(path, os.O_RDWR, func(to *os.File) error {
		if src.stream != nil {
			return src.read(ctx, func(r io.Reader) error { return tree.UnpackImage(ctx, r, to, tree.Options{Limit: size, Floor: floor}) })
		}
		if err := m.copyImage(ctx, src, to, floor); err != nil {
			return err
		}
		if copied, err := sizeOf(path); err != nil || copied > size {
			return errors.Join(err, ErrOutOfRange.Errorf("its source was expanded during the copy: try again with the new size"))
		}
		return nil
	})
}

// read gives fn the stream, and then reads it to its end, where a sender's checksum is verified.
func (s *source) read(ctx context.Context, fn func(io.Reader) error) error {
	stream, err := s.stream(ctx)
	if err != nil {
		return err
	}
	defer func() { _ = stream.Close() }()
	if err := fn(stream); err != nil {
		return explainCopy(err)
	}
	// tar pads an archive to a whole record, which is 10 KiB unless it is told otherwise.
	const mostPadding = 16 * mebibyte
	if _, err := io.CopyN(io.Discard, stream, mostPadding); !errors.Is(err, io.EOF) {
		return cmp.Or(err, ErrInvalid.Errorf("data goes on after the end of the archive: give one tar archive"))
	}
	return nil
}

// copyTree copies a local directory into the empty directory to.
func (s *source) copyTree(ctx context.Context, to string, opts tree.Options) error {
	began := time.Now()
	opts.Fuzzy = s.fuzzy
	err := explainCopy(tree.Copy(ctx, s.storage.Path, to, opts))
	s.copyEnded(err, time.Since(began) >= costlyCopy)
	return err
}

func withFile(path string, flag int, fn func(*os.File) error) error {
	file, err := os.OpenFile(path, flag, 0o600)
	if err != nil {
		return err
	}
	err = fn(file)
	return cmp.Or(err, file.Close())
}
