// Package ownership decides which of a volume's homes may mount it, and which copies may be replaced. It is a state
// machine without I/O: each step takes a Home and returns the next one, which the caller makes durable before it
// acts on it or tells anyone of it.
//
//	             TakeOver, once it is Granted or after Promote
//	         ┌──────────────────────────────────────────────────┐
//	         │                   HandOver                       ▼
//	  ┌─▶ Standby ◀───────────────────────────────────────── Primary
//	  │    │  │  ▲                                              │ Learn or Deleted, of a later term; WentBack
//	  │    │  │  └────────── Demote ───────┐                    ▼
//	  │    │  └─ Leave ─▶ Former           ├───────────────── Deposed
//	  │    ▼ Learn, Receive                │
//	  └─ Diverged ◀────────────────────────┘
//	Keep
//
// Nodes only ever send each other a Report or a Tombstone, and the primary sends copies. Any node may tell any other,
// and any message may be lost, late or repeated. No step waits for a clock.
//
// # The two safety rules
//
// The right to mount passes by HandOver, which in one step ends it at the old primary and names a copy that is known to
// hold everything. Otherwise it passes only by a promotion or a restore, which someone must choose.
//
// A standby's data is overwritten or dropped only if the primary's History contains it. Otherwise it is first saved as
// a snapshot.
//
// # Roles
//
//	Role      Has                                                   May
//	Primary   its storage, its last moment, each standby's base     mount, and change the volume or its homes
//	Standby   moments only, and no storage that could be mounted    receive later moments, and take over
//	Deposed   storage with unsent writes, perhaps still mounted     put those into a moment, once it is unmounted
//	Diverged  a moment that the primary's history lacks             save that as a snapshot
//	Former    what a move has left, as a deleted volume             be purged
//
// # Failures
//
//   - An old state file. A change of role or term is synced to the disk's record log before any node hears of it, and a
//     start takes the later of the two records.
//   - A replaced disk. A Term names a copy as well as a node, so a node that has lost its copy has lost its right.
//   - An older disk. If a disk's record log and its moments both lack the last moment of the state's record, the disk
//     has gone back in time. The record takes the disk's history, and a primary with standbys gives up its role.
//   - An older machine. A Moment has a branch that is new with each start and term, so two different contents never get
//     the same name.
//   - A delete while a home is away. The Tombstone carries the volume's last view. A home of that or an earlier term
//     that finds it gives up its copy, after saving as a snapshot what the deleted history lacks. If the data was still
//     there at the delete, the tombstone has that time too, and every node removes its scheduled snapshots from before it.
//   - A removal while a home is away. A standby drops its copy when the primary says that it is no home.
//   - A lost volume. A restore under the old ID, or the undelete of the copy that a move has left, begins a generation,
//     which outranks all earlier terms. Only the order of two generations depends on clocks.
//
// The section "Every state and its way out" of docs/standbys.md has the table of roles and events.
package ownership
