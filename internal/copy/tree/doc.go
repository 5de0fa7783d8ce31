// Package tree copies, measures, removes and streams directory trees and disk images.
//
// A workload may be changing a tree meanwhile, so every step is taken from an open directory, one name at
// a time, and never through a link or into a mount. Nothing written is synced: that is left to the caller.
//
// Removal follows the same rule: it follows no link, and fails at a mount. It lifts what "chattr" has set.
//
// To keep a freeze short, an image on XFS is cloned in small pieces while it is in use. Under the freeze, only the
// ranges whose addresses differ by then are cloned again, since a shared block is never written in place; see Clone.
package tree
