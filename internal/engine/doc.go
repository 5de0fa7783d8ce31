// Package engine runs the operations on a node's volumes and snapshots. Each has a file, which says how it runs and
// how it resumes after a crash. The operations keep no state of their own. That belongs to the parts below them:
//
//	records   the records, their locks and every commit
//	backing   the storage behind a volume, and whether it is ours to delete
//	disk      the disks, their room and their record logs
//	plugins   the plugins and their health
//	transfer  copies, and the freezes that they take
//	moments   the clones that a volume's homes compare
//	attach    mounts and loop devices, behind volume.Attacher
//
// # The life of a record
//
// Volumes and snapshots go through the same phases. The table that allows just these is in records/transitions.go.
//
//	           create            the storage is durable           delete
//	(none) ───────────▶ Creating ──────────────────────▶ Ready ───────────▶ Deleting
//	                     │    │                          │  ▲                   │
//	    it failed, and   │    │ it failed, and           └──┘ an intent,        │ the storage
//	    made nothing, or │    │ what it made is ours     │    such as Expand    │ is gone
//	    left a leftover  │    ▼                          │                      │
//	                     │  Abandoned ── storage gone ─┐ │ forget               │
//	                     ▼                             ▼ ▼                      ▼
//	                   (none)                         (none)                  (none)
//
// Every phase but Ready is recorded before the work that it names, so the next start knows what to finish: see
// Volumes.reconcile and Snapshots.reconcile. The one exception is a bare volume, whose Creating stays in memory:
// see backing/strays.go.
//
// A deleted volume that is kept for an undelete stays Ready: see deleted.go. So does a standby, in all its roles:
// see replicas.go.
//
// # Lock order
//
//  1. The lock of a name, for a create. It lets one creation of that name run at a time. Or the lock of a volume's
//     moments, for work on those.
//  2. The lock of a record, for any change to it or its storage. A volume that is being made may also take its
//     source's, just long enough to pin that. This cannot deadlock, since a source is Ready and waits for no other.
//     A volume's lock comes before those of its snapshots, which lockAll takes in one order. A schedule that
//     gives up its oldest snapshot waits only briefly for that one's.
//  3. A volume's freeze lock (transfer), the lock for measuring a volume's headroom, or a disk's lock for
//     allocating (disk).
//  4. The attacher's lock of a volume, and then of a target.
//  5. The leftovers' lock, or a record log's, and then the short ones that guard maps and counts. Those are never held
//     during a system call: the paths' before a table's, and the disks' promises last.
//
// An unmount takes only the locks of 4, so it waits for no plugin, copy or commit.
package engine
