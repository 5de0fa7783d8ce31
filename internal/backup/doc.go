// Package backup keeps volumes' backups in a restic repository, which any number of nodes may share. It stores nothing
// on the node but restic's cache, that it has seen the repository, and a ledger of the work and the trouble that are pending.
//
// A backup is two of restic's snapshots. The first has the data. The second, its seal, has the volume's record, and is
// made only once the first is known to be whole and to show one instant. restic also saves a snapshot when it could not
// read everything, and a driver can be killed before it has looked for changes. So data without a seal is no backup.
//
// A note is a seal without data. It says that a volume has been deleted, or has come to another node, since its last
// backup. A node that has lost its disk knows only from the repository which volumes to bring back.
//
// A volume that is restored under its old ID is a new incarnation, with backups and notes of its own.
//
// All that a list needs is in the tags.
package backup
