//go:build e2e

package postgres

import (
	"slices"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/postgres"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestARevertToAScheduledSnapshotBringsBackADroppedTable(t *testing.T) {
	const kept = 3
	n := startNode(t)
	dir := n.create("pg", "--size", "512MiB")
	db := postgres.New(t, dir, dir, settings...).Create(2)
	db.Query("CREATE TABLE orders AS SELECT generate_series(1, 1000) AS id")
	stop := db.Load()
	sandbox.Await(t, "pgbench commits", func() bool { return db.Commits() > 0 })
	committed := db.Commits()

	n.Run("volume", "modify", "pg", "--param", "snapshot-schedule=2s=3")
	list := func() []snapshot { return rig.JSON[[]snapshot](n.Driver, "snapshot", "list", "pg") }
	seen := map[string]bool{}
	var scheduled []snapshot
	sandbox.Await(t, "two more snapshots have been taken than are kept, and the oldest are pruned", func() bool {
		scheduled = list()
		for _, s := range scheduled {
			if seen[s.ID] = true; s.MadeBy != "schedule" {
				t.Fatalf("the schedule made %+v", s)
			}
		}
		return len(seen) >= kept+2 && len(scheduled) == kept
	})
	// Otherwise the snapshot to go back to would be pruned within seconds. One that is under way prunes nothing.
	n.Run("volume", "modify", "pg", "--param", "snapshot-schedule=none")
	scheduled = list()
	last := scheduled[len(scheduled)-1]

	db.Query("DROP TABLE orders")
	stop()
	db.Stop()
	n.unmount("pg")
	revert := func(to snapshot) {
		t.Helper()
		n.Run("volume", "revert", "pg", to.Name)
		n.mount("pg")
		db.Start().WantBalanced()
	}
	revert(last)
	if got := db.Number("SELECT count(*) FROM orders"); got != 1000 {
		t.Errorf("the table has %d of its 1000 rows", got)
	}
	if got := db.Commits(); got <= committed {
		t.Errorf("the last snapshot has %d commits, and there were %d before the first", got, committed)
	}

	// What the revert replaced is still there, so the revert can be undone too.
	db.Stop()
	n.unmount("pg")
	all := list()
	replaced := slices.IndexFunc(all, func(s snapshot) bool { return s.MadeBy == "revert" })
	if replaced < 0 {
		t.Fatalf("the revert kept nothing: %+v", all)
	}
	revert(all[replaced])
	if got := db.Query("SELECT to_regclass('orders')"); got != "" {
		t.Errorf("the table %s is in what the revert replaced", got)
	}
}
