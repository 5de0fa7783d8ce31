// Package pax writes POSIX tar archives, and reads those and GNU tar's.
//
// It exists because archive/tar cannot write a sparse file, reads one only by producing every zero of its
// holes, and takes an archive that was cut between two entries for a whole one.
package pax

import (
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// HardLink is the Kind of a further name for an earlier entry.
const HardLink = 1

// MaxExtents bounds the memory that one sparse file takes.
const MaxExtents = 1 << 20

// Header describes an entry.
type Header struct {
	Name string
	// Kind is one of the S_IF* file types, or HardLink.
	Kind uint32
	// Mode has the permission, set-ID and sticky bits.
	Mode         uint32
	UID, GID     uint32
	Major, Minor uint32
	Link         string
	// Accessed is zero if unknown.
	Accessed, Modified time.Time
	Xattrs             []Xattr
	// Size includes the holes between the Extents, whose data follows the header.
	Size    int64
	Extents []Extent
}

// Xattr is an extended attribute.
type Xattr struct{ Name, Value string }

// Extent is a part of a file that holds data.
type Extent struct{ Offset, Length int64 }

// End is the offset just after the extent.
func (e Extent) End() int64 { return e.Offset + e.Length }

// DataBytes is the size without the holes.
func (h *Header) DataBytes() int64 {
	var bytes int64
	for _, e := range h.Extents {
		bytes += e.Length
	}
	return bytes
}

// FormatError says what is wrong with an archive.
type FormatError string

func (e FormatError) Error() string { return string(e) }

const (
	blockSize = 512
	// maxRecords bounds an entry's extended header, and a long name.
	maxRecords = 4 << 20

	xattrPrefix = "SCHILY.xattr."
	// Tar has no type for a socket, so it is stored as a FIFO with this comment.
	socketComment = "socket"
)

type block [blockSize]byte

// field is a place in a header block.
type field struct{ offset, length int }

var (
	nameField     = field{0, 100}
	modeField     = field{100, 8}
	uidField      = field{108, 8}
	gidField      = field{116, 8}
	sizeField     = field{124, 12}
	mtimeField    = field{136, 12}
	checksumField = field{148, 8}
	linkField     = field{157, 100}
	magicField    = field{257, 8}
	majorField    = field{329, 8}
	minorField    = field{337, 8}
	prefixField   = field{345, 155}
)

const (
	typeOffset = 156
	ustarMagic = "ustar\x0000"
)

func (b *block) at(f field) []byte { return b[f.offset : f.offset+f.length] }

func (b *block) checksum() int64 {
	var sum int64
	for _, c := range b {
		sum += int64(c)
	}
	for _, c := range b.at(checksumField) {
		sum += ' ' - int64(c)
	}
	return sum
}

func padding(bytes int64) int64 { return -bytes & (blockSize - 1) }

var (
	typeOfKind = map[uint32]byte{
		unix.S_IFREG: '0', HardLink: '1', unix.S_IFLNK: '2', unix.S_IFCHR: '3', unix.S_IFBLK: '4',
		unix.S_IFDIR: '5', unix.S_IFIFO: '6', unix.S_IFSOCK: '6',
	}
	kindOfType = map[byte]uint32{
		0: unix.S_IFREG, '0': unix.S_IFREG, '7': unix.S_IFREG, 'S': unix.S_IFREG, '1': HardLink, '2': unix.S_IFLNK,
		'3': unix.S_IFCHR, '4': unix.S_IFBLK, '5': unix.S_IFDIR, 'D': unix.S_IFDIR, '6': unix.S_IFIFO,
	}

	// A record's key ends at the first "=".
	escapeKey   = strings.NewReplacer("%", "%25", "=", "%3D")
	unescapeKey = strings.NewReplacer("%25", "%", "%3D", "=")
)
