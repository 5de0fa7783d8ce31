package tree

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree/internal/pax"
)

// Unpack extracts a tar archive into the empty directory to, and writes nothing outside it. It reads r to
// its end. After a failure, what was extracted so far is the caller's to remove.
func Unpack(ctx context.Context, r io.Reader, to string, options Options) error {
	root, err := openRoot(to, unix.O_RDONLY)
	if err != nil {
		return err
	}
	u := &unpacker{ctx: ctx, archive: pax.NewReader(r), budget: budget{limit: options.Limit, dataOnly: options.DataOnly}, open: []openDir{{fd: root}}}
	defer func() {
		for _, dir := range u.open {
			closeFD(dir.fd)
		}
	}()
	u.guard = newGuard(options.Floor, root)
	if u.open[0].savedACL, err = takeDefaultACL(root); err != nil {
		return err
	}
	for {
		h, err := nextHeader(ctx, u.archive)
		if err != nil {
			return err
		}
		if h == nil {
			return u.leave(0)
		}
		if err := u.extract(h); err != nil {
			return fmt.Errorf("unpack %w", failedAt(h.Name, markBadArchive(err)))
		}
	}
}

// nextHeader returns nil at the proper end of the archive.
func nextHeader(ctx context.Context, archive *pax.Reader) (*pax.Header, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	h, err := archive.Next()
	return h, markBadArchive(err)
}

// markBadArchive marks the errors that only the archive's own content can have caused.
func markBadArchive(err error) error {
	if errors.As(err, new(pax.FormatError)) || errors.Is(err, errTooDeep) || errors.Is(err, unix.ENAMETOOLONG) {
		return fmt.Errorf("%w: %w", ErrBadArchive, err)
	}
	return err
}

type unpacker struct {
	ctx     context.Context
	archive *pax.Reader
	budget  budget
	guard   *guard
	// open is the way from the root to the latest entry. A directory gets its attributes when it is left,
	// so memory does not grow with the archive.
	open []openDir
}

type openDir struct {
	fd     int
	name   string
	header *pax.Header // nil to leave the attributes alone
	// savedACL is the default ACL that it had. New entries would inherit that, so it is off until the directory is left.
	savedACL []pax.Xattr
	held     int64 // the memory that the headers of this directory and its ancestors take
}

const maxHeld = 64 << 20

// splitName returns the steps from the root to an entry.
func splitName(name string) ([]string, error) {
	if name == "" || name[0] == '/' || strings.ContainsRune(name, 0) {
		return nil, fmt.Errorf("%w: a name must be a relative path", ErrBadArchive)
	}
	names := slices.DeleteFunc(strings.Split(name, "/"), func(s string) bool { return s == "" || s == "." })
	if slices.Contains(names, "..") {
		return nil, fmt.Errorf(`%w: a name may not contain ".."`, ErrBadArchive)
	}
	return names, nil
}

func (u *unpacker) extract(h *pax.Header) error {
	names, err := splitName(h.Name)
	if err != nil {
		return err
	}
	if err := u.charge(h); err != nil {
		return err
	}
	if h.Kind == unix.S_IFDIR {
		return u.extractDir(names, h)
	}
	if len(names) == 0 {
		return fmt.Errorf("%w: the root must be a directory", ErrBadArchive)
	}
	last := len(names) - 1
	dir, err := u.moveTo(names[:last])
	if err != nil {
		return err
	}
	if err = u.create(dir.fd, names, h); !errors.Is(err, unix.EEXIST) {
		return err
	}
	// As in tar, a later entry replaces an earlier one.
	if unix.Unlinkat(dir.fd, names[last], 0) != nil && unix.Unlinkat(dir.fd, names[last], unix.AT_REMOVEDIR) != nil {
		return fmt.Errorf("%w: a directory already has this name", ErrBadArchive)
	}
	return u.create(dir.fd, names, h)
}

func (u *unpacker) charge(h *pax.Header) error {
	cost := overhead(h)
	// However short a piece of a sparse file is, it takes up a block.
	for _, e := range h.Extents[min(1, len(h.Extents)):] {
		cost += max(0, blockSize-e.Length)
	}
	if err := u.chargeEntry(cost); err != nil {
		return err
	}
	return u.budget.spendData(h.DataBytes())
}

func (u *unpacker) chargeEntry(overhead int64) error {
	if err := u.budget.spendOverhead(overhead); err != nil {
		return err
	}
	return u.guard.allowEntry()
}

func (u *unpacker) extractDir(names []string, h *pax.Header) error {
	if len(names) == 0 {
		u.open[0].header, u.open[0].savedACL = h, nil
		return dropACLs(u.open[0].fd)
	}
	last := len(names) - 1
	parent, err := u.moveTo(names[:last])
	if err != nil {
		return err
	}
	// As in tar, a directory replaces an earlier entry of another kind. A directory is not unlinked.
	_ = unix.Unlinkat(parent.fd, names[last], 0)
	_, err = u.enter(names[last], h)
	return err
}

func (u *unpacker) create(dir int, names []string, h *pax.Header) error {
	name := names[len(names)-1]
	switch h.Kind {
	case unix.S_IFREG:
		return createFile(dir, name, h, func(fd int) error {
			if err := pump(u.ctx, h.Extents, readArchive(u.archive), u.guard.writeTo(fd)); err != nil {
				return err
			}
			return extendOverHole(fd, h.Extents, h.Size)
		})
	case pax.HardLink:
		target, err := splitName(h.Link)
		if err != nil {
			return fmt.Errorf("hard link: %w", err)
		}
		err = unix.EPERM
		if len(target) > 0 {
			err = createLink(dir, name, u.open[0].fd, target)
		}
		if errors.Is(err, unix.EEXIST) && slices.Equal(target, names) {
			return nil // This is how tar stores a file that it was given twice.
		}
		if isNotDirectory(err) || errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EPERM) {
			return fmt.Errorf("%w: a hard link must lead to an earlier file of the archive", ErrBadArchive)
		}
		return err
	default:
		return createNode(dir, name, h)
	}
}

// isNotDirectory reports that a component of a path was a link, a file or a mount.
func isNotDirectory(err error) bool {
	return errors.Is(err, unix.ELOOP) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.EXDEV)
}

// moveTo opens a directory, making those on the way that the archive did not list.
func (u *unpacker) moveTo(names []string) (openDir, error) {
	shared := 0
	for shared < len(names) && shared+1 < len(u.open) && u.open[shared+1].name == names[shared] {
		shared++
	}
	if err := u.leave(shared + 1); err != nil {
		return openDir{}, err
	}
	for _, name := range names[shared:] {
		isNew, err := u.enter(name, nil)
		if err == nil && isNew {
			err = u.chargeEntry(blockSize)
		}
		if err != nil {
			return openDir{}, err
		}
	}
	return u.open[len(u.open)-1], nil
}

// enter goes one directory down. Without a header, one that exists keeps its attributes.
func (u *unpacker) enter(name string, h *pax.Header) (isNew bool, err error) {
	if len(u.open) > MaxDepth {
		return false, errTooDeep
	}
	parent := u.open[len(u.open)-1]
	held := parent.held
	if h != nil {
		h.Name, h.Link = "", "" // These would keep the whole extended header in memory.
		if held += overhead(h); held > maxHeld {
			return false, fmt.Errorf("%w: its directories have too many extended attributes", ErrBadArchive)
		}
	}
	fd, isNew, err := createDir(parent.fd, name)
	if isNotDirectory(err) {
		return false, fmt.Errorf("%w: the path leads through a link or a file", ErrBadArchive)
	}
	if err != nil {
		return false, err
	}
	u.open = append(u.open, openDir{fd: fd, name: strings.Clone(name), header: h, held: held})
	if h != nil && isNew {
		return true, nil
	}
	var st unix.Statx_t
	if err := statAt(fd, "", &st); err != nil {
		return false, err
	}
	if st.Mode&0o700 != 0o700 {
		if err := unix.Fchmod(fd, uint32(st.Mode)&0o7777|0o700); err != nil {
			return false, err
		}
	}
	if h != nil {
		return false, dropACLs(fd) // A later entry replaces all that an earlier one has set.
	}
	dir := &u.open[len(u.open)-1]
	dir.header = headerOf(&st)
	if isNew {
		dir.header.Mode = 0o755
		return true, nil
	}
	dir.savedACL, err = takeDefaultACL(fd)
	return false, err
}

// leave finishes open directories until only keep remain.
func (u *unpacker) leave(keep int) error {
	for len(u.open) > keep {
		dir := u.open[len(u.open)-1]
		if err := dir.finish(); err != nil {
			var at *Place
			for _, step := range u.open[1:] {
				at = &Place{at, step.name}
			}
			return fmt.Errorf("unpack %w", at.Failed(err))
		}
		closeFD(dir.fd)
		u.open = u.open[:len(u.open)-1]
	}
	return nil
}

func (d openDir) finish() error {
	open := handle{d.fd, unix.S_IFDIR}
	for _, acl := range d.savedACL {
		if err := open.setXattr(acl); err != nil {
			return fmt.Errorf("put its default ACL back: %w", err)
		}
	}
	if d.header == nil {
		return nil
	}
	return open.apply(d.header)
}

func readArchive(archive *pax.Reader) sink {
	return func(_ int64, data []byte) error { return archive.ReadData(data) }
}

// UnpackImage is CopyImage from an archive with the one file volume.img. The limit is on its full size.
func UnpackImage(ctx context.Context, r io.Reader, to *os.File, options Options) error {
	defer runtime.KeepAlive(to)
	target, err := imageOf(to)
	if err != nil {
		return err
	}
	archive := pax.NewReader(r)
	for found := false; ; {
		h, err := nextHeader(ctx, archive)
		if err != nil || h == nil && found {
			return err
		}
		if h != nil && h.Kind == unix.S_IFDIR && path.Clean(h.Name) == "." {
			continue
		}
		if h == nil || found || h.Kind != unix.S_IFREG || strings.TrimPrefix(h.Name, "./") != imageName {
			return fmt.Errorf("%w: for a block volume it must hold the one file %s", ErrBadArchive, imageName)
		}
		found = true
		if err = (&budget{limit: options.Limit}).spendData(h.Size); err == nil {
			err = target.fill(ctx, h.Size, h.Extents, readArchive(archive), &budget{}, options.Floor)
		}
		if err != nil {
			return fmt.Errorf("unpack %s: %w", imageName, markBadArchive(err))
		}
	}
}

// ImageSize returns the size of the image in an archive that UnpackImage would take, reading only its headers.
// It is 0 for any other.
func ImageSize(r io.Reader) int64 {
	archive := pax.NewReader(r)
	h, err := archive.Next()
	if err == nil && h != nil && h.Kind == unix.S_IFDIR {
		h, err = archive.Next()
	}
	if err != nil || h == nil {
		return 0
	}
	return h.Size
}
