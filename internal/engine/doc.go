// Package engine is the life cycle of one node's volumes and snapshots. This package opens the state, wires the parts
// together, and does what is due at the start and at intervals. The parts are its subpackages, from the lowest up:
//
//	work       runs changes apart from their callers, and interrupts background work
//	live       the records with their locks, and the subscription to changes
//	room       what is promised about room on each disk
//	snapshots  the operations on snapshots and on groups of them
//	volumes    the operations on volumes
//	views      a volume as it was at one instant, for an export or a backup
//	health     what is wrong, and how full each volume is
//
// Schedules, replication and backups stand on the engine, and are built from its Handle. The engine calls them only
// through live.Volumes.Subscribe and health.Reporter, and as the source of a new volume.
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
// Every phase but Ready is recorded before the work that it names, so the next start knows what to finish:
//
//	A start finds        For a volume it                               For a snapshot it
//	Creating             begins anew; or rolls back, if the source     removes it
//	                     is gone or it was to have its old ID
//	Ready                replays it, and finishes its intent           does nothing
//	Deleting, Abandoned  judges the storage again, and removes it      removes it
//
// A Creating snapshot that its disk's record log has as Ready is kept, since the state is then an old copy.
//
// The start does this work in the background, four at a time for each plugin and disk. A rollback or a delete that fails
// keeps its record and its name, and is tried again every 30 seconds. A failed expansion or replay deletes nothing.
//
// An empty directory is the one volume whose Creating stays in memory: see storage/backing/strays.go. A deleted volume or
// snapshot that is kept for an undelete stays Ready, and so does a standby in all its roles.
//
// # Lock order
//
//  1. The lock of a name, for a create. It lets one creation of that name run at a time. Or the lock of a volume's
//     moments, for work on those.
//  2. The lock of a record, for any change to it or its storage. A volume that is being made may also take its
//     source's, just long enough to pin that. This cannot deadlock, since a source is Ready and waits for no other.
//     A volume's lock comes before those of its snapshots, which live.LockAll takes in one order. A schedule that
//     gives up its oldest snapshot waits only briefly for that one's.
//  3. A volume's freeze lock (transfer), the lock for measuring a volume's headroom, or a disk's lock for
//     allocating (disk).
//  4. The attacher's lock of a volume, and then of a target.
//  5. The leftovers' lock, or a record log's, and then the short ones that guard maps and counts. Those are never held
//     during a system call: the paths' before a table's, and the disks' promises last.
//
// An unmount takes only the locks of 4, so it waits for no plugin, copy or commit.
package engine
