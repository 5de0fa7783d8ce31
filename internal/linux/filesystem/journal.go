package filesystem

import (
	"encoding/binary"
	"io"
)

// From the kernel's Documentation/filesystems/ext4. ext4 is little-endian, and its journal is big-endian.
const (
	superblockAt   = 1024
	blockShiftAt   = 0x18  // s_log_block_size
	journalMapAt   = 0x10c // s_jnl_blocks, a copy of the root of the journal's extent tree
	extentMagic    = 0xf30a
	journalMagic   = 0xc03b3998
	journalErrnoAt = 0x20 // s_errno
)

// IsJournalAborted reports whether the mounted ext4 on a device has given up on its journal, after which every write
// fails with EROFS. The mount's flags show that only after the next write, and on some kernels never.
//
// The kernel records the abort in the journal's superblock, and clears it at the next mount. The device must be read
// through the page cache, which has that record even if it could not be written. What cannot be read gives false.
func IsJournalAborted(device io.ReaderAt) bool {
	read := func(offset int64, length int) []byte {
		data := make([]byte, length)
		if _, err := device.ReadAt(data, offset); err != nil {
			clear(data)
		}
		return data
	}
	little := binary.LittleEndian
	blockBytes := int64(1024) << (little.Uint32(read(superblockAt+blockShiftAt, 4)) & 7)

	// A node of the extent tree is a header of 12 bytes and then its entries. The first entry leads to the journal's start.
	const nodeBytes, mostDepth = 24, 5
	node := read(superblockAt+journalMapAt, nodeBytes)
	for range mostDepth {
		if little.Uint16(node) != extentMagic {
			return false
		}
		entry := node[12:]
		if depth := little.Uint16(node[6:]); depth == 0 {
			block := int64(little.Uint16(entry[6:]))<<32 | int64(little.Uint32(entry[8:]))
			journal := read(block*blockBytes, journalErrnoAt+4)
			return binary.BigEndian.Uint32(journal) == journalMagic && binary.BigEndian.Uint32(journal[journalErrnoAt:]) != 0
		}
		child := int64(little.Uint16(entry[8:]))<<32 | int64(little.Uint32(entry[4:]))
		node = read(child*blockBytes, nodeBytes)
	}
	return false
}
