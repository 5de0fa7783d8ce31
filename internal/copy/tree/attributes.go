package tree

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree/internal/pax"
)

const (
	accessACL  = "system.posix_acl_access"
	defaultACL = "system.posix_acl_default"
	// xattrMax is the kernel's limit both on a value and on a list of names.
	xattrMax = 64 << 10
)

// describe reads all about an entry but its name and data. For a regular file, fd must be readable.
func describe(e *entry, fd int) (*pax.Header, error) {
	h := headerOf(&e.stat)
	if e.mount {
		return h, nil
	}
	buffer := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buffer)
	if h.Kind == unix.S_IFLNK {
		n, err := unix.Readlinkat(fd, "", buffer[:unix.PathMax])
		if err != nil {
			return nil, fmt.Errorf("read link: %w", err)
		}
		h.Link = string(buffer[:n])
	}
	var err error
	h.Xattrs, err = handle{fd, h.Kind}.xattrs(buffer[:xattrMax])
	return h, err
}

func headerOf(st *unix.Statx_t) *pax.Header {
	h := &pax.Header{
		Kind: kindOf(st), Mode: uint32(st.Mode) &^ unix.S_IFMT, UID: st.Uid, GID: st.Gid,
		Major: st.Rdev_major, Minor: st.Rdev_minor,
		Accessed: time.Unix(st.Atime.Sec, int64(st.Atime.Nsec)),
		Modified: time.Unix(st.Mtime.Sec, int64(st.Mtime.Nsec)),
	}
	if h.Kind == unix.S_IFREG {
		h.Size = int64(st.Size)
	}
	return h
}

// overhead estimates what an entry takes up besides its data.
func overhead(h *pax.Header) int64 {
	bytes := inodeSize
	switch h.Kind {
	case unix.S_IFDIR:
		bytes = blockSize
	case unix.S_IFLNK:
		bytes += len(h.Link)
	}
	for _, x := range h.Xattrs {
		bytes += xattrSize + len(x.Name) + len(x.Value)
	}
	return int64(bytes)
}

// handle is an open file. Only directories and regular files are really open; the rest are O_PATH.
type handle struct {
	fd   int
	kind uint32
}

func (f handle) isOpen() bool { return f.kind == unix.S_IFREG || f.kind == unix.S_IFDIR }

func (f handle) listXattrs(buffer []byte) (int, error) {
	if f.isOpen() {
		return unix.Flistxattr(f.fd, buffer)
	}
	return unix.Listxattr(procPath(f.fd), buffer)
}

func (f handle) getXattr(name string, buffer []byte) (int, error) {
	if f.isOpen() {
		return unix.Fgetxattr(f.fd, name, buffer)
	}
	return unix.Getxattr(procPath(f.fd), name, buffer)
}

func (f handle) setXattr(x pax.Xattr) error {
	if f.isOpen() {
		return unix.Fsetxattr(f.fd, x.Name, []byte(x.Value), 0)
	}
	return unix.Setxattr(procPath(f.fd), x.Name, []byte(x.Value), 0)
}

func (f handle) removeXattr(name string) error {
	if f.isOpen() {
		return unix.Fremovexattr(f.fd, name)
	}
	return unix.Removexattr(procPath(f.fd), name)
}

func (f handle) chmod(mode uint32) error {
	if f.isOpen() {
		return unix.Fchmod(f.fd, mode)
	}
	return unix.Chmod(procPath(f.fd), mode)
}

func (f handle) xattrs(buffer []byte) ([]pax.Xattr, error) {
	// The kernel allocates as much as it is offered, and most files have no attributes.
	n, err := f.listXattrs(nil)
	if err == nil && n > 0 {
		n, err = f.listXattrs(buffer)
	}
	if errors.Is(err, unix.ENOTSUP) || err == nil && n == 0 {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("list extended attributes: %w", err)
	}
	var xattrs []pax.Xattr
	for _, name := range slices.Sorted(strings.SplitSeq(string(buffer[:n-1]), "\x00")) {
		if strings.HasPrefix(name, "trusted.SGI_ACL_") {
			continue // XFS shows its ACLs a second time, in its own format.
		}
		n, err := f.getXattr(name, buffer)
		if errors.Is(err, unix.ENODATA) {
			continue
		}
		if err != nil {
			return nil, fmt.Errorf("read extended attribute %q: %w", name, err)
		}
		xattrs = append(xattrs, pax.Xattr{Name: name, Value: string(buffer[:n])})
	}
	return xattrs, nil
}

// apply gives a finished file its attributes. The order matters: a change of owner clears set-ID bits
// and capabilities, and an ACL changes the mode.
func (f handle) apply(h *pax.Header) error {
	var now unix.Stat_t
	if err := unix.Fstat(f.fd, &now); err != nil {
		return err
	}
	if now.Mode&unix.S_IFMT != f.kind {
		return errors.New("the copy was replaced while it was being made")
	}
	mode := h.Mode
	if now.Uid != h.UID || now.Gid != h.GID {
		err := unix.Fchownat(f.fd, "", int(h.UID), int(h.GID), unix.AT_EMPTY_PATH)
		switch {
		case errors.Is(err, unix.EINVAL), errors.Is(err, unix.EPERM) && os.Geteuid() != 0:
			// Without real root, the file stays owned by the driver's user, so it must not keep its set-ID bits.
			mode &^= unix.S_ISUID | unix.S_ISGID
		case err != nil:
			return fmt.Errorf("set owner %d:%d: %w", h.UID, h.GID, err)
		}
	}
	for _, x := range h.Xattrs {
		if err := f.setXattr(x); err != nil && !isOptionalXattr(x.Name, err) {
			return fmt.Errorf("set extended attribute %q: %w", x.Name, err)
		}
		// The ACL has just set the permission bits, and they must stand. The group's are its mask, and an archive
		// may have other bits there: bsdtar stores those of the owning group, which would widen the mask.
		if x.Name == accessACL {
			if err := unix.Fstat(f.fd, &now); err != nil {
				return err
			}
			mode = mode&^0o777 | now.Mode&0o777
		}
	}
	if f.kind != unix.S_IFLNK && (now.Mode&^unix.S_IFMT != mode || mode > 0o777 || len(h.Xattrs) > 0) {
		if err := f.chmod(mode); err != nil {
			return fmt.Errorf("set mode: %w", err)
		}
	}
	times := []unix.Timespec{timespec(h.Accessed), timespec(h.Modified)}
	if err := unix.UtimesNanoAt(f.fd, "", times, unix.AT_EMPTY_PATH); err != nil {
		return fmt.Errorf("set times: %w", err)
	}
	return nil
}

// replace is apply for a file that may have other extended attributes, from its past or from its directory.
func (f handle) replace(h *pax.Header) error {
	buffer := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buffer)
	present, err := f.xattrs(buffer[:xattrMax])
	if err != nil {
		return err
	}
	for _, old := range present {
		if slices.ContainsFunc(h.Xattrs, func(x pax.Xattr) bool { return x.Name == old.Name }) {
			continue
		}
		if err := f.removeXattr(old.Name); err != nil && !isOptionalXattr(old.Name, err) {
			return fmt.Errorf("remove extended attribute %q: %w", old.Name, err)
		}
	}
	return f.apply(h)
}

// isOptionalXattr reports whether a copy may go without an extended attribute that was refused. Users' own attributes
// and ACLs are required. The others belong to one filesystem, security module or privilege.
func isOptionalXattr(name string, err error) bool {
	if strings.HasPrefix(name, "user.") || name == accessACL || name == defaultACL {
		return false
	}
	return errors.Is(err, unix.ENOTSUP) || errors.Is(err, unix.EPERM) || errors.Is(err, unix.EACCES) ||
		errors.Is(err, unix.EINVAL)
}

func timespec(t time.Time) unix.Timespec {
	ts, err := unix.TimeToTimespec(t)
	if err != nil || t.IsZero() {
		return unix.Timespec{Nsec: unix.UTIME_OMIT}
	}
	return ts
}

// dropACLs takes from a destination's root what it inherited, and would hand down to every copy.
func dropACLs(root int) error {
	for _, name := range []string{accessACL, defaultACL} {
		if _, err := unix.Fgetxattr(root, name, nil); err != nil {
			continue
		}
		if err := unix.Fremovexattr(root, name); err != nil {
			return fmt.Errorf("remove the inherited ACL: %w", err)
		}
	}
	return nil
}

// takeDefaultACL removes a directory's default ACL, if it has one, and returns it.
func takeDefaultACL(dir int) ([]pax.Xattr, error) {
	size, err := unix.Fgetxattr(dir, defaultACL, nil)
	if err != nil {
		return nil, nil //nolint:nilerr // It has none, or its filesystem knows no ACLs.
	}
	value := make([]byte, size)
	if _, err = unix.Fgetxattr(dir, defaultACL, value); err == nil {
		err = unix.Fremovexattr(dir, defaultACL)
	}
	if err != nil {
		return nil, fmt.Errorf("set its default ACL aside: %w", err)
	}
	return []pax.Xattr{{Name: defaultACL, Value: string(value)}}, nil
}
