//go:build e2e

package nomad

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

func TestDrainTakesADatabaseToItsStandbyAndBack(t *testing.T) {
	t.Parallel()
	c := newCluster(t, hardware{filesystem: "ext4"}, hardware{filesystem: "ext4"})
	db := c.startPostgres(t, shipped(t, "standby", accounts))
	from, to := c.sides(t)
	var runs []*load
	for round := range 2 {
		if round > 0 {
			c.followAsOperator(t, "node="+to.nodeID+"\n"+manual(t, "End the drain", "sh"))
			c.awaitPeers(t)
		}
		before := db.startLoad(t, len(runs))
		// A standby is normally one interval behind at most, which this one, being new or just back, need not be yet.
		c.followAsOperator(t, "nomad-hostpath volume sync "+accounts)
		before.awaitCommits(t, 50)

		began := time.Now()
		// The command follows the drain to its end, which the database does not wait for.
		c.followAsOperator(t, "node="+from.nodeID+"\n"+replace(t, manual(t, "Drain a client", "sh"), "-yes", "-yes -detach"))
		before.awaitEnd(t)
		db.await(t)
		after := db.startLoad(t, len(runs)+1)
		after.stop(t)
		runs = append(runs, before, after)

		if now, _ := c.sides(t); now != to {
			t.Fatalf("the database runs on %s", now.name)
		}
		for _, run := range runs {
			run.expectAllIn(t, db)
		}
		c.awaitDrained(t, from)
		c.expectNoFailedAllocation(t, postgresJob)
		leaving, arriving := from.workSince(t, began), to.workSince(t, began)
		t.Logf("from %s to %s with all %d commits: down for %s, of which the driver's share is %s: %v, and then %v",
			from.name, to.name, len(before.all()), downtime(before, after), driversShare(leaving, arriving), leaving, arriving)
		from, to = to, from
	}
}

// awaitDrained waits until the drain has stopped the machine's driver too.
func (c *cluster) awaitDrained(t testing.TB, m *machine) {
	t.Helper()
	await(t, func() error {
		var node struct{ Drain bool }
		var all []allocation
		if err := c.get("node/"+m.nodeID, &node); err != nil {
			return err
		}
		if err := c.get("job/"+driverJob+"/allocations", &all); err != nil {
			return err
		}
		if node.Drain || slices.ContainsFunc(all, func(a allocation) bool { return a.NodeName == m.name && a.ClientStatus == "running" }) {
			return fmt.Errorf("%s is still being drained: %+v", m.name, all)
		}
		return nil
	})
}

func (c *cluster) expectNoFailedAllocation(t testing.TB, job string) {
	t.Helper()
	var all []allocation
	rig.Check(t, c.get("job/"+job+"/allocations", &all))
	for _, a := range all {
		if a.ClientStatus == "failed" {
			t.Errorf("an allocation has failed: %+v", a)
		}
	}
}

var timedWork = regexp.MustCompile(`(?m)^(\S+) \[\w+] +(Node\w+Volume|handed a volume over)[^\n]* took="?([^" \n]+)`)

// work is a mount, an unmount or a handover in a driver's log.
type work struct {
	what  string
	took  time.Duration
	ended time.Time
}

func (w work) String() string { return fmt.Sprintf("%s %s", w.what, w.took.Round(time.Millisecond)) }

// workSince reads the logs of all the drivers that the machine has run.
func (m *machine) workSince(t testing.TB, since time.Time) (done []work) {
	t.Helper()
	logs, err := filepath.Glob(m.disk + "/opt/nomad/data/alloc/*/alloc/logs/driver.stderr.0")
	rig.Check(t, err)
	for _, log := range logs {
		for _, line := range timedWork.FindAllStringSubmatch(readFile(t, log), -1) {
			ended, err := time.Parse(time.RFC3339, line[1])
			rig.Check(t, err)
			took, err := time.ParseDuration(line[3])
			if rig.Check(t, err); ended.After(since) {
				done = append(done, work{line[2], took, ended})
			}
		}
	}
	if len(done) == 0 {
		t.Fatalf("the driver on %s has logged no work", m.name)
	}
	return done
}

// driversShare is the time from the start of the first unmount to the end of the last mount, with Nomad's pauses in between.
func driversShare(leaving, arriving []work) time.Duration {
	return (arriving[len(arriving)-1].ended.Sub(leaving[0].ended) + leaving[0].took).Round(time.Millisecond)
}
