package ownership_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
)

// This file has the states of the model. They are small and comparable, so that millions fit into a map.

const mostNodes = 3

var names = [mostNodes]string{"a", "b", "c"}

// content is a set of writes, one bit each.
type content uint8

// record is a Home with the content of its last moment. It is what a node stores, and also what it sends: a report
// is the Home alone, and a transfer is both.
type record struct {
	ownership.Home
	Content content
	// Tombstone is set, with only the node's name beside it, once a node has dropped the volume.
	Tombstone tombstone
	// Last is what the tombstone of a deletion carries.
	Last ownership.Tombstone
}

type tombstone string

const (
	deleted tombstone = "deleted"
	moved   tombstone = "moved"
)

// recordID stands for a record in a catalog. Zero is a node that does not know the volume.
type recordID uint32

// machine is all that one node has.
type machine struct {
	file, log recordID // in the state file, and in the disk's record log
	live      content  // counts only for a primary or a deposed one, and is left over otherwise
	kept      content  // in divergence snapshots
	isMounted bool
	// isOnBranch says that a moment has been taken since the last start or takeover. A branch gets its name only
	// then, so that states do not differ in names that nothing uses.
	isOnBranch bool
}

// tally counts the events that are bounded.
type tally struct {
	writes, moments, handovers, promotions, changes, joins, deletions, restores, newDisks, olderDisks, rollbacks uint8
}

// spent is what has been used up: events, and the names that stand for random ones.
type spent struct {
	tally
	branches, copies [mostNodes]uint8
}

// world is one state of the model.
type world struct {
	nodes [mostNodes]machine
	sent  mailID
	spent spent
	// doomed are the writes that were on a disk when it was lost, put back, or had the volume deleted.
	doomed content
	// deletion is the tombstone of the last deletion.
	deletion recordID
	// image is the earlier time that machine number imaged-1, or only its disk, may be put back to.
	image  machine
	imaged uint8
}

func (w world) allWrites() content { return 1<<w.spent.writes - 1 }

// hasLostStorage reports whether a disk or a machine has been replaced or put back, and has taken what it knew along.
func (w world) hasLostStorage() bool {
	return w.spent.newDisks+w.spent.olderDisks+w.spent.rollbacks > 0
}

// mailID stands for a set of records in a catalog: all that were ever sent. Any of them may arrive at any node at
// any time, or never, which covers messages that are lost, late, reordered and repeated.
type mailID uint32

// catalog gives equal records, and equal sets of them, one number.
type catalog struct {
	records   []record
	recordIDs map[string]recordID
	mails     [][]recordID
	mailIDs   map[string]mailID
	posted    map[posting]mailID
}

type posting struct {
	mail   mailID
	record recordID
}

func newCatalog() catalog {
	return catalog{records: []record{{}}, recordIDs: map[string]recordID{}, mails: [][]recordID{nil}, mailIDs: map[string]mailID{}, posted: map[posting]mailID{}}
}

func (c *catalog) idOf(r record) recordID {
	key, err := json.Marshal(r)
	if err != nil {
		panic(err)
	}
	id, ok := c.recordIDs[string(key)]
	if !ok {
		id = recordID(len(c.records))
		c.records, c.recordIDs[string(key)] = append(c.records, r), id
	}
	return id
}

// post returns the set with one more record.
func (c *catalog) post(mail mailID, r recordID) mailID {
	at, isThere := slices.BinarySearch(c.mails[mail], r)
	if isThere || r == 0 {
		return mail
	}
	id, ok := c.posted[posting{mail, r}]
	if ok {
		return id
	}
	set := slices.Insert(slices.Clone(c.mails[mail]), at, r)
	key := make([]byte, 0, 3*len(set))
	for _, r := range set {
		key = append(key, byte(r), byte(r>>8), byte(r>>16))
	}
	if id, ok = c.mailIDs[string(key)]; !ok {
		id = mailID(len(c.mails))
		c.mails, c.mailIDs[string(key)] = append(c.mails, set), id
	}
	c.posted[posting{mail, r}] = id
	return id
}

func (c content) String() string {
	var writes []string
	for i := range 8 {
		if c&(1<<i) != 0 {
			writes = append(writes, fmt.Sprint("w", i+1))
		}
	}
	return "{" + strings.Join(writes, " ") + "}"
}

func (r record) String() string {
	switch {
	case r.Node == "":
		return "nothing"
	case r.Tombstone != "":
		return fmt.Sprintf("%s's tombstone, %s in term %v", r.Node, r.Tombstone, r.Last.View.Term)
	}
	text := fmt.Sprintf("%s %s, term %v from %v, version %d of %v", r.Copy, r.Role, r.View.Term, r.View.Origin, r.View.Version, r.View.Homes)
	if r.View.Arriving != "" {
		text += " with " + r.View.Arriving + " arriving"
	}
	if text += fmt.Sprintf(", history %v = %v", r.History, r.Content); r.Kept {
		text += ", kept"
	}
	return text
}
