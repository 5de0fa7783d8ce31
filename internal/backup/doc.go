// Package backup keeps volumes' backups in a restic repository, which any number of nodes may share. It decides what is
// saved, restored and removed, and when. Package restic runs the program. Package local implements [Storage], which reads
// and makes this node's volumes. Users' requests arrive at CreateBackup and RestoreBackup in api/admin.
//
// # What is stored
//
// Each restic snapshot that the driver writes is an entry, and its tags hold all that a list needs (tags.go).
//
//   - A backup is two entries. The first has the data. The second, the seal, has the volume's record, and is written only
//     once the data is known to be complete and to show one instant. restic also saves a snapshot when it could not read
//     everything, and a driver can be killed before it has checked for changes. So data without a seal is no backup.
//   - A note is a seal without data. It says that a volume has been deleted, or has come to another node, since its last
//     backup. A node that has lost its disk knows only from the repository which volumes to bring back.
//
// A catalog is the list of entries at one time (catalog.go). The store reads it, caches it and adds to it (store.go).
// A volume that is restored under its old ID is a new incarnation, with backups and notes of its own (incarnations.go).
//
// The node itself keeps only restic's cache, the name of the repository that it has seen, and the ledger: a file with the
// work and the failures that must outlast a restart (ledger.go).
//
// # One backup
//
// A user's request comes to [Service.Create], and a schedule's to backUpIfDue (schedules.go). Both go on in create.go:
//
//  1. create waits until no other backup of the volume is running, for a free slot, and for any prune to end.
//  2. run.save loads the catalog, and initialises the repository if this is its first backup.
//  3. [Storage.Read] provides a consistent view of the volume, usually a temporary snapshot, and calls run.saveData.
//     That measures the files (inventory.go) and has restic save them. If the volume has changed meanwhile, Read may
//     call it again on a copy.
//  4. run.save writes the seal. From then on the backup exists.
//  5. The outcome goes into the ledger, where [Service.Status] finds it. What an interrupted backup has uploaded is kept
//     for the next attempt (resume.go).
//
// # One restore
//
// The engine makes the volume, and calls back into this package for the data (restore.go):
//
//  1. [Service.RestoreAs] makes a volume with a new name, and [Service.Reinstate] a lost one under its old ID (lost.go).
//     Both read the volume's record from the seal, and pass it to the node's Storage. A CSI CreateVolume whose source
//     is a backup begins at the next step.
//  2. The engine's Sources.OpenBackup calls [Service.Find], which checks that the backup still exists. The engine then
//     allocates the volume.
//  3. The engine's transfer.Copier calls [Service.RestoreFiles], or [Service.RestoreImage] for raw block, which has
//     restic write the data.
//
// # In the background
//
// Work queues run the scheduled backups (schedules.go), the trial restores that verify them (verify.go), and the
// maintenance, which writes notes, removes expired backups and prunes the repository (maintenance.go).
package backup
