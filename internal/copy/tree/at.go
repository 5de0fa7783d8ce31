package tree

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// MaxDepth bounds the descriptors that one tree can make the driver hold. Remove has no such limit.
const MaxDepth = 4096

var errTooDeep = fmt.Errorf("directories are nested more than %d deep", MaxDepth)

// openAt opens one name in a directory. A mount gives EXDEV, and a link ELOOP unless flags has O_PATH.
func openAt(dir int, name string, flags int, mode uint32) (int, error) {
	how := unix.OpenHow{
		Flags:   uint64(flags | unix.O_NOFOLLOW | unix.O_CLOEXEC),
		Mode:    uint64(mode),
		Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	}
	for {
		if fd, err := unix.Openat2(dir, name, &how); !errors.Is(err, unix.EINTR) {
			return fd, err
		}
	}
}

// openBeneath returns an O_PATH descriptor for the directory that names lead to from root.
func openBeneath(root int, names []string) (int, error) {
	dir, err := openAt(root, ".", unix.O_PATH|unix.O_DIRECTORY, 0)
	for _, name := range names {
		if err != nil {
			break
		}
		parent := dir
		dir, err = openAt(parent, name, unix.O_PATH|unix.O_DIRECTORY, 0)
		closeFD(parent)
	}
	return dir, err
}

func openRoot(path string, flags int) (int, error) {
	fd, err := unix.Open(path, flags|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, fmt.Errorf("open directory %q: %w", path, err)
	}
	return fd, nil
}

var procFDs = sync.OnceValues(func() (int, error) { return openRoot("/proc/self/fd", unix.O_PATH) })

// reopen opens the very inode behind an O_PATH descriptor. Opening its name again could meet
// a device or a FIFO that has taken its place.
func reopen(fd, access int) (int, error) {
	proc, err := procFDs()
	if err != nil {
		return -1, fmt.Errorf("/proc must be mounted: %s", err.Error()) // Not ENOENT, which means "vanished".
	}
	return openQuietly(proc, strconv.Itoa(fd), access)
}

// openQuietly opens a name, leaving the access time alone if we may.
func openQuietly(dir int, name string, access int) (int, error) {
	fd, err := unix.Openat(dir, name, access|unix.O_CLOEXEC|unix.O_NOATIME, 0)
	if errors.Is(err, unix.EPERM) {
		return unix.Openat(dir, name, access|unix.O_CLOEXEC, 0)
	}
	return fd, err
}

// procPath names an O_PATH descriptor's inode, even a link's, to calls that refuse such descriptors.
func procPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

func closeFD(fd int) { _ = unix.Close(fd) }

// statAt describes a name in a directory, or the descriptor itself if name is empty.
func statAt(dir int, name string, st *unix.Statx_t) error {
	const flags = unix.AT_EMPTY_PATH | unix.AT_SYMLINK_NOFOLLOW | unix.AT_NO_AUTOMOUNT
	return unix.Statx(dir, name, flags, unix.STATX_BASIC_STATS|unix.STATX_BTIME|unix.STATX_MNT_ID, st)
}

func kindOf(st *unix.Statx_t) uint32 { return uint32(st.Mode) & unix.S_IFMT }

// inode identifies a file. The birth time tells it from a later one that was given the same number.
type inode struct {
	device, number uint64
	born           int64
}

func inodeOf(st *unix.Statx_t) inode {
	return inode{unix.Mkdev(st.Dev_major, st.Dev_minor), st.Ino, nanos(st.Btime)}
}

func nanos(t unix.StatxTimestamp) int64 { return t.Sec*1e9 + int64(t.Nsec) }

// Listed is a name in a directory, with what the directory says about its file.
type Listed struct {
	Name   string
	Number uint64 // of the inode
	IsDir  bool   // Only a hint: the filesystem may not say, and the entry may be replaced.
}

// readDir returns the next few entries of a directory, and none at its end.
func readDir(dir int) ([]Listed, error) {
	const lengthAt, typeAt, nameAt = 16, 18, 19 // struct linux_dirent64
	buffer := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buffer)
	var entries []Listed
	for len(entries) == 0 {
		n, err := unix.Getdents(dir, buffer[:8192])
		if n <= 0 {
			return nil, err
		}
		for rest := buffer[:n]; len(rest) > 0; {
			length := binary.NativeEndian.Uint16(rest[lengthAt:])
			if name := unix.ByteSliceToString(rest[nameAt:length]); name != "." && name != ".." {
				entries = append(entries, Listed{name, binary.NativeEndian.Uint64(rest), rest[typeAt] == unix.DT_DIR})
			}
			rest = rest[length:]
		}
	}
	return entries, nil
}

// A Place is a path from a tree's root, which is nil. Sharing parents keeps deep trees cheap.
type Place struct {
	parent *Place
	name   string
}

// Names returns the steps from the root.
func (p *Place) Names() []string {
	var names []string
	for ; p != nil; p = p.parent {
		names = append(names, p.name)
	}
	slices.Reverse(names)
	return names
}

func (p *Place) String() string {
	if p == nil {
		return "."
	}
	return strings.Join(p.Names(), "/")
}

// Failed adds the path to an error, if there is one.
func (p *Place) Failed(err error) error {
	if err == nil {
		return nil
	}
	return failedAt(p.String(), err)
}

// failedAt adds a path to an error, quoted and cut to a length that a message can carry.
func failedAt(path string, err error) error {
	if err == nil {
		return nil
	}
	if len(path) > 500 {
		path = path[:200] + "..." + path[len(path)-300:]
	}
	return fmt.Errorf("%q: %w", path, err)
}
