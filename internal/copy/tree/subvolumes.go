package tree

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/ioctl"
)

// mostSuspects keeps the list of suspects to 2 MiB. All inodes after those are suspects too.
const mostSuspects = 1 << 18

// Suspects lists the inodes in which two btrfs subvolumes may differ. Any other inode has in both the same attributes
// but for its access time, the same extents, the same one name in the same directory inode, and as a directory the same
// entries. The zero value suspects every inode.
type Suspects struct {
	numbers []uint64 // in order
	known   uint64   // nothing is known of this number and those above it
}

// Has reports whether an inode may differ.
func (s Suspects) Has(number uint64) bool {
	_, found := slices.BinarySearch(s.numbers, number)
	return found || number >= s.known
}

// None reports that the subvolumes are the same throughout.
func (s Suspects) None() bool { return len(s.numbers) == 0 && s.known == math.MaxUint64 }

// Known reports whether any inode is known to be the same in both.
func (s Suspects) Known() bool { return s.known > 0 }

// FindSuspects compares, byte for byte, all that btrfs records about two subvolumes. It opens no file, and trusts no
// time stamp, which a write through a memory mapping or within one tick of the clock may leave as it was.
//
// It does not see what is still only in memory, of which a new snapshot has nothing. It suspects every inode if the two
// are not subvolumes of one filesystem, or if it lacks CAP_SYS_ADMIN.
func FindSuspects(ctx context.Context, a, b *Node) (Suspects, error) {
	if !a.isSubvolume() || !b.isSubvolume() || !onOneDisk(&a.stat, &b.stat) {
		return Suspects{}, nil
	}
	s, err := findSuspects(ctx, newItems(a.fd), newItems(b.fd), mostSuspects)
	if errors.Is(err, unix.EPERM) {
		return Suspects{}, nil
	}
	return s, err
}

func findSuspects(ctx context.Context, a, b *items, most int) (Suspects, error) {
	var s Suspects
	for len(s.numbers) < most {
		if err := errors.Join(a.fill(ctx), b.fill(ctx)); err != nil {
			return Suspects{}, err
		}
		first, second := a.peek(), b.peek()
		number := min(first.inode, second.inode)
		if number == math.MaxUint64 {
			s.known = number
			return s, nil
		}
		// Two items of one inode that do not match make it a suspect, so it matters no more which of them comes first.
		if first.inode == number {
			a.skip()
		}
		if second.inode == number {
			b.skip()
		}
		same := first.equals(second) && first.provesEquality()
		if n := len(s.numbers); !same && (n == 0 || s.numbers[n-1] != number) {
			s.numbers = append(s.numbers, number)
		}
	}
	s.known = s.numbers[len(s.numbers)-1]
	return s, nil
}

func (n *Node) isSubvolume() bool {
	var fs unix.Statfs_t
	return n.IsDir() && n.stat.Ino == firstInode && unix.Fstatfs(n.fd, &fs) == nil && uint32(fs.Type) == unix.BTRFS_SUPER_MAGIC
}

// From linux/btrfs.h and linux/btrfs_tree.h.
const (
	ioctlTreeSearch = 0xc0709411 // BTRFS_IOC_TREE_SEARCH_V2

	firstInode = 256 // the number of a subvolume's root
	lastInode  = math.MaxUint64 - 255

	inodeItem = 1
	indexItem = 96 // an entry of a directory
	rootItem  = 132

	itemHeaderSize = 32 // struct btrfs_ioctl_search_header
	indexKindAt    = 8  // in struct btrfs_dir_item

	// Places in struct btrfs_inode_item. The access time lies between the last two.
	inodeTransactionAt = 8
	inodeSizeAt        = 16
	inodeLinksAt       = 40
	inodeSequenceAt    = 72
	inodeChangedAt     = 124
)

// key orders the items in a subvolume's B-tree.
type key struct {
	inode  uint64
	kind   uint32
	offset uint64
}

// item is one fact about an inode: its attributes, a name, an extended attribute, an extent or a directory's entry.
type item struct {
	key
	data []byte
}

// equals passes over what changes in an inode when its file is only read.
func (i item) equals(other item) bool {
	if i.key != other.key || i.kind != inodeItem {
		return i.key == other.key && bytes.Equal(i.data, other.data)
	}
	same := func(from, to int) bool { return bytes.Equal(i.data[from:to], other.data[from:to]) }
	return same(0, inodeTransactionAt) && same(inodeSizeAt, inodeSequenceAt) && same(inodeChangedAt, len(i.data))
}

// provesEquality is false for an item that can be equal in both subvolumes although the files differ. The other names
// of a file may lie in a directory that has moved, and a nested subvolume has a B-tree of its own.
func (i item) provesEquality() bool {
	switch i.kind {
	case inodeItem:
		return binary.LittleEndian.Uint32(i.data[inodeLinksAt:]) <= 1
	case indexItem:
		return i.data[indexKindAt] != rootItem
	default:
		return true
	}
}

// treeSearch is struct btrfs_ioctl_search_args_v2. Its buffer holds the largest item, which is under 64 KiB.
type treeSearch struct {
	_                    uint64 // the tree, of which 0 is that of the descriptor
	minInode, maxInode   uint64
	minOffset, maxOffset uint64
	_, maxTransaction    uint64
	minKind, maxKind     uint32
	count, _             uint32
	_                    [4]uint64
	size                 uint64
	buffer               [128 << 10]byte
}

// items reads a subvolume's B-tree in order.
type items struct {
	fd     int
	search *treeSearch
	next   key    // where the next search begins
	rest   []byte // what the last one found, and has not been skipped
	left   uint32 // the number of items in rest
	ended  bool
}

func newItems(fd int) *items {
	return &items{fd: fd, search: new(treeSearch), next: key{inode: firstInode}}
}

// fill makes sure that peek has an item, unless there are no more.
func (l *items) fill(ctx context.Context) error {
	if l.left > 0 || l.ended {
		return nil
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	s := l.search
	s.minInode, s.minKind, s.minOffset = l.next.inode, l.next.kind, l.next.offset
	s.maxInode, s.maxKind, s.maxOffset, s.maxTransaction = lastInode, math.MaxUint8, math.MaxUint64, math.MaxUint64
	s.count, s.size = math.MaxUint32, uint64(len(s.buffer))
	if err := ioctl.Do(l.fd, ioctlTreeSearch, s); err != nil {
		return fmt.Errorf("search the subvolume's B-tree: %w", err)
	}
	l.rest, l.left, l.ended = s.buffer[:], s.count, s.count == 0
	return nil
}

// peek returns the next item, or at the end one of the highest inode number.
func (l *items) peek() item {
	if l.ended {
		return item{key: key{inode: math.MaxUint64}}
	}
	native := binary.NativeEndian
	k := key{inode: native.Uint64(l.rest[8:]), offset: native.Uint64(l.rest[16:]), kind: native.Uint32(l.rest[24:])}
	return item{k, l.rest[itemHeaderSize:][:native.Uint32(l.rest[28:])]}
}

func (l *items) skip() {
	i := l.peek()
	l.rest, l.left, l.next = l.rest[itemHeaderSize+len(i.data):], l.left-1, i.key
	// No kind is the highest, so the inode's number need not carry.
	if l.next.offset++; l.next.offset == 0 {
		l.next.kind++
	}
}
