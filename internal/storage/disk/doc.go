// Package disk looks after a node's disks and its data directory: whether they are really there, how much room they
// have, their trash and their record logs. It knows nothing of what a volume is used for.
//
// # Hangs
//
// Any disk may hang, and that must affect no other. No lock that disks share is held during a system call. Each probe
// of a disk goes through its watchdog, which gives up and holds one thread. A write cannot be given up on, so at most
// 32 run on a disk, and a disk on which none ends for 20 seconds counts as hung.
//
// # Missing disks
//
// A marker file tells a disk from its bare mount point. A known disk is never marked again: without its marker it is
// absent. With an identity file, a data directory whose disk failed to mount is not taken for a new install.
//
// # Headroom
//
// A disk keeps free its reserve, and the headroom of its volumes: what they can still take by writing within their
// size. Headroom is measured from an image's extents or from a qgroup, and is not stored. A copy claims it before it
// begins, and checks again at its end. For the figures to hold, XFS is told to copy single blocks on write, and btrfs
// to write thick images in place; see the package filesystem.
//
// # Removal
//
// A deleted volume is renamed into the trash, and purged in the background once no mount or process holds it. The
// purge follows no link and crosses no mount.
package disk
