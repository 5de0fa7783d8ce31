package filesystem

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"time"

	"golang.org/x/sys/unix"
)

// e2fsck and resize2fs use no journal, and write even the superblock a few bytes at a time. Cut short, they
// leave a filesystem that doesn't mount. So while one runs, a copy of the superblock lies in the unused
// first KiB of the device, and a mount that finds it there repairs the filesystem first. The copy thus goes
// along with a snapshot, and depends on no other disk.

const (
	superblockBytes = 1024 // also its offset
	sectorBytes     = 512
)

// superblock is laid out as struct ext4_super_block in Linux.
type superblock []byte

func (s superblock) u16(at int) int64 { return int64(binary.LittleEndian.Uint16(s[at:])) }
func (s superblock) u32(at int) int64 { return int64(binary.LittleEndian.Uint32(s[at:])) }

func (s superblock) mountedAt() int64 { return s.u32(0x2c) }

// mounts counts those since the last check.
func (s superblock) mounts() int64 { return s.u16(0x34) }

func (s superblock) isCopyOf(live superblock) bool {
	return s.u16(0x38) == 0xef53 && bytes.Equal(s[0x68:0x78], live[0x68:0x78]) // the magic number and the UUID
}

// maxSafeSize returns the size up to which the filesystem has room for its group descriptors. Beyond that,
// resize2fs moves files out of their way, which the old superblock could not undo.
func (s superblock) maxSafeSize() int64 {
	const metaGroups, wide = 0x10, 0x80
	features, blockBytes, perGroup := s.u32(0x60), int64(1024)<<s.u32(0x18), s.u32(0x20)
	if features&metaGroups != 0 {
		return 1 << 62
	}
	blocks, descriptorBytes := s.u32(0x4), int64(32)
	if features&wide != 0 {
		blocks, descriptorBytes = blocks|s.u32(0x150)<<32, s.u16(0xfe)
	}
	covered := blockBytes / descriptorBytes * perGroup // by one block of descriptors
	inUse, reserved := (blocks-s.u32(0x14)+covered-1)/covered, s.u16(0xce)
	return (inUse + reserved) * covered * blockBytes
}

func readSuperblocks(path string) (saved, live superblock, err error) {
	device, err := os.Open(path)
	if err != nil {
		return nil, nil, err
	}
	defer func() { _ = device.Close() }()
	head := make([]byte, 2*superblockBytes)
	_, err = device.ReadAt(head, 0)
	return head[:superblockBytes], head[superblockBytes:], err
}

// isHalfGrown reports whether the ext4 on a device needs undoGrowth before it is mounted.
func isHalfGrown(path string) bool {
	saved, live, err := readSuperblocks(path)
	return err == nil && saved.isCopyOf(live)
}

// withUnmounted opens a device for synchronous writes, once nothing has it mounted or is working on it.
func withUnmounted(path string, fn func(device *os.File, saved, live superblock) error) error {
	// A killed tool has it until its last system call returns, and a child of ours keeps a mount until its exec.
	for deadline := time.Now().Add(5 * time.Second); IsClaimed(path); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			return fmt.Errorf("%s is still open, or mounted in another namespace: stop what uses it, then try again", path)
		}
	}
	device, err := os.OpenFile(path, os.O_RDWR|unix.O_DSYNC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = device.Close() }()
	saved, live, err := readSuperblocks(path)
	if err != nil {
		return err
	}
	return fn(device, saved, live)
}

// Only the write of one sector is atomic. So the first sector, which marks the copy as valid, is cleared first and
// written last.
func saveSuperblock(device *os.File, saved, live superblock) error {
	blank := make([]byte, sectorBytes)
	if !bytes.Equal(saved[:sectorBytes], blank) && !saved.isCopyOf(live) {
		return errors.New("its boot sector is in use, so it cannot be grown safely while unmounted: give the driver CAP_SYS_RESOURCE")
	}
	_, err := device.WriteAt(blank, 0)
	for at := superblockBytes - sectorBytes; at >= 0 && err == nil; at -= sectorBytes {
		_, err = device.WriteAt(live[at:at+sectorBytes], int64(at))
	}
	return err
}

func dropSuperblock(device *os.File, _, _ superblock) error {
	err := device.Sync()
	for at := 0; at < superblockBytes && err == nil; at += sectorBytes {
		_, err = device.WriteAt(make([]byte, sectorBytes), int64(at))
	}
	return err
}

// GrowUnmounted is for ext4 on kernels that refuse to grow it while it is mounted, and returns
// errors.ErrUnsupported for other types.
func (t Type) GrowUnmounted(device string) error {
	if t.Name != "ext4" {
		return errors.ErrUnsupported
	}
	err := withUnmounted(device, func(file *os.File, saved, live superblock) error {
		if size, err := file.Seek(0, io.SeekEnd); err != nil || size > live.maxSafeSize() {
			return errors.Join(err, fmt.Errorf("it can be grown safely to only %d bytes while unmounted: give the driver CAP_SYS_RESOURCE", live.maxSafeSize()))
		}
		return saveSuperblock(file, saved, live)
	})
	if err != nil {
		return err
	}
	if err := check(device, "-p"); err != nil {
		return errors.Join(err, undoGrowth(device))
	}
	if err := withUnmounted(device, saveSuperblock); err != nil {
		return err
	}
	if err := run(context.Background(), "resize2fs", device); err != nil {
		return errors.Join(err, undoGrowth(device))
	}
	return withUnmounted(device, dropSuperblock)
}

func check(device, mode string) error {
	const repaired = 1
	err := run(context.Background(), "e2fsck", "-f", mode, device)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == repaired {
		return nil
	}
	return err
}

// undoGrowth takes an ext4 whose growth was cut short back to its old size. It leaves any other alone.
func undoGrowth(device string) error {
	saved, live, err := readSuperblocks(device)
	// If someone has mounted it since, its files may lie beyond the old size.
	if err != nil || !saved.isCopyOf(live) || live.mountedAt() != saved.mountedAt() || live.mounts() > saved.mounts() {
		return err
	}
	err = withUnmounted(device, func(file *os.File, _, _ superblock) error {
		_, err := file.WriteAt(saved, superblockBytes)
		return err
	})
	// It had passed its check, so all that is wrong is what resize2fs did to bitmaps and descriptors.
	if err == nil && saved.mounts() == 0 {
		err = check(device, "-y")
	}
	if err == nil {
		err = withUnmounted(device, dropSuperblock)
	}
	if err != nil {
		return fmt.Errorf("undo an interrupted growth: %w", err)
	}
	return nil
}
