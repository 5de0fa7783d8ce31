package filesystem

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"slices"

	"github.com/google/uuid"
)

// XFS returns that type.
func XFS() Type {
	t, _ := Lookup("xfs")
	return t
}

// ReflinkXFS returns an XFS that is made with this UUID, and with reflinks whatever the defaults of mkfs are.
func ReflinkXFS(id uuid.UUID) Type {
	t := XFS()
	t.mkfsArgs = append(slices.Clone(t.mkfsArgs), "-m", "reflink=1,uuid="+id.String())
	return t
}

// Superblock is what an XFS says of itself in its first sector.
type Superblock struct {
	UUID        uuid.UUID
	Bytes       int64
	SectorBytes int
}

// ErrNoSuperblock means that the first sector is not that of an XFS, or fails its checksum.
var ErrNoSuperblock = errors.New("has no intact XFS superblock")

// Where the fields of a version 5 superblock are, from xfs_format.h. All but the checksum are big-endian.
const (
	blockSizeAt  = 4
	blockCountAt = 8
	uuidAt       = 32
	sectorSizeAt = 102
	checksumAt   = 224
)

// ReadSuperblock reads an XFS without mounting it.
func ReadSuperblock(image io.ReaderAt) (Superblock, error) {
	head := make([]byte, LargeSector)
	if _, err := image.ReadAt(head, 0); errors.Is(err, io.EOF) {
		return Superblock{}, ErrNoSuperblock
	} else if err != nil {
		return Superblock{}, err
	}
	sector, stored := int(binary.BigEndian.Uint16(head[sectorSizeAt:])), binary.LittleEndian.Uint32(head[checksumAt:])
	clear(head[checksumAt : checksumAt+crc32.Size])
	if magic := XFS().magic; string(head[:len(magic)]) != magic || sector < SmallSector || sector > LargeSector ||
		crc32.Checksum(head[:sector], crc32.MakeTable(crc32.Castagnoli)) != stored {
		return Superblock{}, ErrNoSuperblock
	}
	return Superblock{
		UUID:        uuid.UUID(head[uuidAt:]),
		Bytes:       int64(binary.BigEndian.Uint64(head[blockCountAt:])) * int64(binary.BigEndian.Uint32(head[blockSizeAt:])),
		SectorBytes: sector,
	}, nil
}
