// Package ownership decides which of a volume's homes may mount it, and which copies may be replaced. It is a state
// machine without I/O: each step takes a Home and returns the next one, which the caller makes durable before it
// acts on it or tells anyone of it.
//
//	             TakeOver, once it is Granted or after Promote
//	         ┌──────────────────────────────────────────────────┐
//	         │                   HandOver                       ▼
//	  ┌─▶ Standby ◀───────────────────────────────────────── Primary
//	  │    │  │  ▲                                              │ Learn or Deleted, of a later term; WentBack
//	  │    │  │  └────────── Settle ───────┐                    ▼
//	  │    │  └─ Leave ─▶ Former           ├───────────────── Deposed
//	  │    ▼ Learn, Receive                │
//	  └─ Diverged ◀────────────────────────┘
//	Keep
//
// Nodes only ever send each other a Report or a Tombstone, and the primary sends copies. Any node may tell any other,
// and any message may be lost, late or repeated. No step waits for a clock.
//
// Two rules give the safety. The right to mount passes only by HandOver, which ends it at the giver in the same step
// and names one copy that is known to hold everything; or by a promotion or a restore, which someone must choose. And a
// copy is replaced or dropped only for a History that includes it, or once it has been kept as a snapshot.
//
// The section "Every state and its way out" of docs/standbys.md has the table of roles and events.
package ownership
