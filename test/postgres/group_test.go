//go:build e2e

package postgres

import (
	"fmt"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/postgres"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// pagesAheadOfWAL finds data that was taken later than the WAL, which the balances seldom show. It has to be the first
// query, since even one that only reads may add to the WAL.
const pagesAheadOfWAL = `SELECT count(*)
	FROM generate_series(0, (pg_relation_size('pgbench_accounts') / 8192)::int - 1) AS page
	WHERE (page_header(get_raw_page('pgbench_accounts', page))).lsn > (SELECT pg_current_wal_insert_lsn())`

func TestEachGroupSnapshotOfDataAndWALIsConsistent(t *testing.T) {
	const count = 20
	type group struct {
		Snapshots []snapshot `json:"snapshots"`
		// These are the commits just before the snapshot began, and just after it ended.
		before, after int
	}
	n := startNode(t)
	db := postgres.New(t, n.create("data", "--size", "256MiB"), n.create("wal", "--size", "256MiB"), settings...).Create(2)
	db.Query("CREATE EXTENSION pageinspect")
	stop := db.Load()
	var groups []group
	var commits int
	for i := range count {
		var before int
		sandbox.Await(t, "pgbench commits more", func() bool { before = db.Commits(); return before >= commits+100 })
		g := rig.JSON[group](n.Driver, "snapshot", "group", fmt.Sprint("group-", i), "data", "wal")
		commits = db.Commits()
		g.before, g.after = before, commits
		groups = append(groups, g)
	}
	stop()
	db.WantBalanced()
	db.Kill()

	for i, g := range groups {
		t.Log("restoring group", i)
		dirs := map[string]string{}
		for _, s := range g.Snapshots {
			dirs[s.Volume] = n.create(fmt.Sprint(s.Volume, i), "--from", s.ID)
		}
		restored := postgres.New(t, dirs["data"], dirs["wal"], settings...).Start()
		if ahead := restored.Number(pagesAheadOfWAL); ahead > 0 {
			t.Errorf("%d pages of its data are newer than its WAL", ahead)
		}
		restored.WantBalanced()
		// Each client may have had one commit on the disk that could not be seen yet.
		if got := restored.Commits(); got < g.before || got > g.after+postgres.Clients {
			t.Errorf("it has %d commits, but was taken between %d and %d", got, g.before, g.after)
		}
		restored.Kill()
		for volume := range dirs {
			n.unmount(fmt.Sprint(volume, i))
			n.Run("volume", "delete", fmt.Sprint(volume, i))
		}
	}
}
