// Package replication keeps copies of volumes on other nodes. It syncs standbys, hands volumes over, promotes standbys
// and moves volumes. A node that keeps a volume is one of its homes: its primary, or a standby. docs/standbys.md says
// what users see.
//
// The work has three layers. This package decides when to talk to which node, and stores nothing. The package ownership
// decides what may follow from a message. The package home commits those steps, and keeps the storage in line with them.
// This package reaches home through the interfaces in [Store], such as the Sender and the Receiver named below.
//
// # The parts
//
//	Service   the entry points: CSI calls (csi.go), users' commands (homes.go, move.go, promote.go), and the work queues
//	replica   one for each replicated volume, in replicas; its reconcile runs at each change of the record, and by the clock
//	primary   the primary's work: sync.go, handover.go, homes.go, move.go, verify.go
//	standby   a standby's work: standby.go, acquire.go, promote.go
//	tracker   what this run of the driver has observed of the other homes
//	server    the other end of the calls, of which the package protocol has the client
//
// Every request and every reply carries a statement: the sender's ownership.Home and the volume's definition. Both
// sides take it in before anything else (exchange.go), and the later view wins. So any one call that gets through makes
// up for all that were lost before it, and no call needs to be delivered reliably.
//
// # One sync
//
// A moment is the content of a volume at one instant, and a sync sends the delta between two moments. For a tracked
// volume, the primary keeps of a moment only a bookmark: the set of blocks that were written since. For any other it
// keeps a clone.
//
//  1. At each sync-interval, replica.reconcile on the primary queues a sync for each standby. A sync that fails is
//     retried with a backoff.
//  2. primary.sync exchanges statements with the standby. The reply lists the moments that the standby has.
//  3. Sender.Capture records a new moment, unless nothing has been written. It reads the changed blocks of a tracked
//     volume into a spool, and clones any other. Before that, primary.approach compares checksums with a
//     tracked standby that has no bookmark, and sends a long backlog ahead as drafts, so that the spool stays short.
//  4. chooseDelta finds the latest moment that both nodes have, and primary.ship streams the delta from that base.
//  5. On the standby, server.Receive passes the stream to Receiver.Receive. That stages the delta of a tracked volume
//     durably, records the moment, and then applies the delta in place. Any other delta is applied to a clone of the
//     base first. The package storage/moments has the files.
//  6. Each node holds, for each other home, the moments which that home may have, and prunes the rest.
//  7. If the two nodes have different snapshots, each fetches what it lacks; see the package history.
//
// A crash leaves the standby at its last moment. A first copy resumes from its last checkpoint, of which there is one
// for each 64 MiB.
//
// # One handover
//
//  1. A workload is started on the standby's node. Its stage or publish calls [Service.Acquire].
//  2. standby.tryToAcquire calls HandOver on the primary, and repeats that for a while if the volume is in use there.
//  3. primary.handOver syncs the idle volume, and asks the standby whether it is fit to take over.
//  4. Sender.HandOver records the next term. That one commit ends the primary's right to mount, and grants it to the
//     standby's copy. It fails if the volume has been used since step 3.
//  5. The reply's statement has the new term. The standby learns it, and Receiver.TakeOver makes its moment the
//     volume and records that it is the primary. The mount goes on.
//
// A crash before step 4 leaves the old primary in place. After it, any later call between the homes delivers the grant.
//
// # Promotions and moves
//
// In a promotion, a standby records a term that outranks all handovers, and takes over as in step 5. It first asks every
// node, and refuses if one serves the volume. When the old primary returns, it learns of that term and is deposed. Once
// it is unmounted, Receiver.Demote saves its unsent writes as a snapshot, and it becomes a standby.
//
// With failover=auto, the operator has a standby promoted once the primary's lease has run out; see the packages
// fencing and lease. Without an operator, a mount on a standby promotes it once the primary has been silent for a minute. No
// other change of role depends on a clock. A primary that runs another protocol version cannot be talked to, but is known
// to be running, and is never promoted over.
//
// In a move, the target joins as a standby, and a handover drops the source from the homes. Without instant snapshots on
// both nodes, the target makes the volume from one stream instead. Either way the source keeps its copy until the
// target has said that it is the primary.
//
// A node that was away may know none of a volume's present homes. survey.go says how it finds them.
//
// # Locks
//
// The primary holds locks of this package while it calls other nodes, in this order: Service.creating for a name,
// homesLock, handoverLock, the lock of one standby, captureLock. Each wait for them ends with its context. The Store's
// locks are held only within its methods, which for Receive and Arrive includes the reading of the stream.
package replication
