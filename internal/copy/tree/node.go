package tree

import (
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree/internal/pax"
)

type (
	// Attributes is all about a file but its name and data.
	Attributes = pax.Header
	// Xattr is an extended attribute.
	Xattr = pax.Xattr
)

// A Node is an open file of any kind in a tree, for callers that do their own walk, such as one through two trees side
// by side. A nil Node is a file that does not exist: it is of no kind, has no children, and can be closed. A name
// given to a Node or an Editor must be one component: not "." or "..", and without a slash.
type Node struct {
	entry
	depth int
	file  *os.File // owns the descriptor of a directory, or of a regular file that has been opened
}

// OpenTree opens a directory, which must not be a link.
func OpenTree(path string) (*Node, error) {
	fd, err := openRoot(path, unix.O_PATH|unix.O_NOFOLLOW)
	if err != nil {
		return nil, err
	}
	return newNode(fd, nil, 0)
}

func newNode(fd int, at *Place, depth int) (*Node, error) {
	n := &Node{entry: entry{place: at, fd: fd}, depth: depth}
	err := statAt(fd, "", &n.stat)
	if err == nil && n.IsDir() {
		if _, err = n.Open(os.O_RDONLY); err == nil && depth > MaxDepth {
			err = errTooDeep
		}
	}
	if err != nil {
		n.Close()
		return nil, err
	}
	return n, nil
}

// Child opens a name in a directory. It returns nil if there is no such name, or no such directory.
func (n *Node) Child(name string) (*Node, error) {
	if !n.IsDir() {
		return nil, nil
	}
	fd, err := openAt(n.fd, name, unix.O_PATH, 0)
	if errors.Is(err, unix.EXDEV) {
		err = errMounted
	}
	if err != nil {
		return nil, unlessVanished(err)
	}
	return newNode(fd, &Place{n.place, name}, n.depth+1)
}

// Find is Child for a path of one name or more.
func (n *Node) Find(names []string) (*Node, error) {
	found, err := n.Child(names[0])
	for _, name := range names[1:] {
		if err != nil {
			break
		}
		parent := found
		found, err = parent.Child(name)
		parent.Close()
	}
	return found, err
}

// List gives visit the names in a directory, in an order that stays the same while the directory does.
func (n *Node) List(visit func(Listed) error) error {
	if _, err := unix.Seek(n.fd, 0, io.SeekStart); err != nil {
		return err
	}
	for {
		entries, err := readDir(n.fd)
		if len(entries) == 0 {
			return err
		}
		for _, d := range entries {
			if err := visit(d); err != nil {
				return err
			}
		}
	}
}

// Open returns a regular file or a directory as a file, which the node goes on owning. The first call decides between
// os.O_RDONLY and os.O_RDWR.
func (n *Node) Open(access int) (*os.File, error) {
	if n.file != nil {
		return n.file, nil
	}
	if !n.IsRegular() && !n.IsDir() {
		return nil, errors.New("not a regular file or a directory")
	}
	fd, err := reopen(n.fd, access)
	if err != nil {
		return nil, fmt.Errorf("open: %w", err)
	}
	closeFD(n.fd)
	name := "."
	if n.place != nil {
		name = n.place.name
	}
	n.fd, n.file = fd, os.NewFile(uintptr(fd), name)
	return n.file, nil
}

// Attributes reads the file's attributes.
func (n *Node) Attributes() (*Attributes, error) {
	if n.IsRegular() {
		if _, err := n.Open(os.O_RDONLY); err != nil {
			return nil, err
		}
	}
	return describe(&n.entry, n.fd)
}

// Close reports no error, so what was written must be synced.
func (n *Node) Close() {
	switch {
	case n == nil:
	case n.file != nil:
		_ = n.file.Close()
	default:
		closeFD(n.fd)
	}
}

// IsDir reports whether this is a directory.
func (n *Node) IsDir() bool { return n != nil && n.kind() == unix.S_IFDIR }

// IsRegular reports whether this is a regular file.
func (n *Node) IsRegular() bool { return n != nil && n.kind() == unix.S_IFREG }

// Place returns the path by which the file was opened.
func (n *Node) Place() *Place { return n.place }

// Size returns the length that a regular file had when it was found.
func (n *Node) Size() int64 { return int64(n.stat.Size) }

// Names returns how many hard links the file has.
func (n *Node) Names() int { return int(n.stat.Nlink) }

// ID identifies a file among those that exist at one time.
type ID struct{ Device, Number uint64 }

// ID is the same for all names of a file.
func (n *Node) ID() ID { return ID{inodeOf(&n.stat).device, n.stat.Ino} }
