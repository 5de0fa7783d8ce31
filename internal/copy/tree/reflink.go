package tree

import "golang.org/x/sys/unix"

// ioctlCloneRange is the kernel's FICLONERANGE. Tests replace it with an older kernel's.
var ioctlCloneRange = unix.IoctlFileCloneRange

// cloneRange makes a range of one file share the blocks of the same range of another, holes included. After an error,
// a part of the range may have been cloned.
//
// The kernel reads a length of 0 as "to the end", and then does not check how far the clone got. In kernels from before
// December 2024, XFS drops the error of a clone that fails halfway, so that would be taken for success.
// With a length, a short clone gives EINVAL.
func cloneRange(from, to int, offset, length int64) error {
	if length == 0 {
		return nil
	}
	return ioctlCloneRange(to, &unix.FileCloneRange{Src_fd: int64(from), Src_offset: uint64(offset), Src_length: uint64(length), Dest_offset: uint64(offset)})
}

// cloneFile makes the start of one file share all the blocks of another, as that is at one instant.
func cloneFile(from, to int) error {
	for {
		var before, after unix.Stat_t
		if err := unix.Fstat(from, &before); err != nil {
			return err
		}
		cloneErr := cloneRange(from, to, 0, before.Size)
		if err := unix.Fstat(from, &after); err != nil {
			return err
		}
		// If the source has been expanded meanwhile, the clone may lack its end.
		if after.Size == before.Size {
			return cloneErr
		}
	}
}
