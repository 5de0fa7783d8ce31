// Package attach brings volumes to workloads: mounts, loop devices, filesystem growth and freezing. It also knows who
// uses a volume.
//
// # Mounts and stages
//
// Staging and publishing are the same act here: every target is a bind mount of the volume's root, and holds the
// filesystem by itself. So an early unstage harms no publish, and a publish needs no stage. Mounts never stack. A mount
// gets its flags before it is attached, because a remount does not propagate to the host's namespace.
//
// The kubelet never unstages while another mount shows what the staging path shows. So a directory that is a mount
// itself is staged as an empty tmpfs, the placeholder.
//
// # Teardown
//
// An unmount waits for no plugin, no state file and no storage that hangs. It also works for an unknown volume or a
// bare path, and removes only an empty target. A mount that a process has open gives an error, since detaching it
// lazily would let its data be deleted. The number of an image's raw device is never given out again until a reboot.
//
// # Growth
//
// A filesystem is grown while mounted if possible, even if no workload uses it, because only that is journalled. The
// package filesystem has the fallback for ext4.
//
// # Freezes
//
// A freeze lasts for volume.MostFrozen at most. A helper process, from the package thaw, thaws the filesystem if the
// driver dies or is a second late, and Freeze then fails, so that the copy is not kept. Each freeze has a marker file,
// by which every start thaws before it does anything else. Callers must run no tool on a filesystem that is frozen.
//
// # Who uses a volume
//
// Each target is put in the mount table before it is mounted, and the kernel is asked whether it still holds the
// volume. Where the table may be wrong, a scan by the package holders reads the mount tables and open files of every
// visible process. Its cost grows with the machine, so an ordinary delete of a built-in volume makes none. Beyond the
// mount table, Release checks:
//
//   - For a filesystem in an image or on a device: whether the kernel has the device mounted, in any namespace.
//   - For a raw image: a scan, if a loop device is still attached.
//   - For a built-in directory: a scan, if a mount has left its target without the driver's doing, or was not in the
//     table at the start. The purge of the trash always scans, and keeps what is held.
//   - For an executable plugin's directory or raw device: always a scan, since its delete removes the data at once.
//
// # Locks
//
// A volume's lock is taken before a target's. Only the volume's may be held during a call that can hang, and taking a
// mount off needs only the target's.
package attach
