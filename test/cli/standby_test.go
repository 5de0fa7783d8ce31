package cli_test

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestAVolumeFollowsItsMountsAndEveryCommandFollowsTheVolume(t *testing.T) {
	t.Parallel()
	_, nodes := startFleet(t, rig.OnXFS, rig.OnXFS, rig.OnXFS)
	n1, n2, n3 := nodes[0], nodes[1], nodes[2]
	db := n1.fill("db", "first", withStandby("n2")...)
	wantHomes(t, n1.housed("db").Homes, "n1:primary n2:standby")
	n1.ok("snapshot", "create", "db", "on-n1")
	write(t, n1.path("db/file"), "second")

	before := time.Now().Truncate(time.Millisecond)
	if synced := decode[housed](n3, "volume", "sync", "db"); synced.Homes[1].AsOf.Before(before) {
		t.Errorf("a sync that began at %v has left %+v", before, synced.Homes)
	}
	if list := n3.ok("volume", "list"); !regexp.MustCompile(`HOMES +ID\ndb .* ok +n1, n2 \(standby, \w+ old\) +\S+@n1\n$`).MatchString(list) {
		t.Errorf("list:\n%s", list)
	}
	contains(t, n2.ok("volume", "inspect", db.ID), "n1, primary", "n2, standby, as of", n1.path("db"))
	contains(t, n2.ok("volume", "unmount", "db"), "not mounted on this node")
	n3.fails(exitInvalid, "is on node n1 or n2", "volume", "mount", "db", "mnt")

	n1.ok("volume", "unmount", "db")
	n2.holds(db.ID, "second")
	if now := n1.housed("db"); now.Node != "n2" {
		t.Errorf("after a mount on its standby: %+v", now)
	}
	n3.fails(exitConflict, "already taken", "snapshot", "create", "db", "on-n1")
	n3.ok("snapshot", "create", "db", "on-n2")
	if list := n3.ok("snapshot", "list", "db"); !regexp.MustCompile(`\non-n1 +db .*@n1\non-n2 +db .*@n2\n$`).MatchString(list) {
		t.Errorf("snapshots:\n%s", list)
	}
	n3.create("clone", "--from", "db", "--node", "n3")
	n3.holds("clone", "second")
	n3.ok("volume", "revert", "db", "on-n1")
	n1.holds("db", "first")

	n3.ok("volume", "modify", "db", "--param", "failover=auto", "--param", "standby-nodes=n2,n3")
	contains(t, n3.ok("volume", "inspect", "db"), "failover=auto")
	if r := n1.run("volume", "standby", "add", "db", "n3"); r.code != 0 || !strings.Contains(r.stderr, "kubectl-hostpath and nomad-hostpath") {
		t.Errorf("a change of homes: %+v", r)
	}
	contains(t, n1.ok("volume", "manifest", "db", "--for", "kubernetes"), "values: [n1, n2, n3]")
	contains(t, n1.ok("__complete", "volume", "standby", "remove", "db", ""), "n2\nn3\n:")
	n1.ok("volume", "standby", "remove", "db", "n3")
	contains(t, n1.ok("volume", "standby", "remove", "db", "n3"), "was no home")

	n1.fails(exitInvalid, "NODE is missing", "volume", "move", "db")
	n1.fails(exitInvalid, "did you mean remove", "volume", "standby", "rm", "db", "n2")
	n1.fails(exitNotFound, "no volume", "volume", "sync", "nothing")
	n1.fails(exitUnavailable, "n9", "volume", "standby", "add", "db", "n9")
	n1.fails(exitConflict, "move", "volume", "standby", "remove", "db", "n1")
	n1.fails(exitConflict, "answers", "volume", "promote", "db", "n2")
	n1.fails(exitInvalid, "sync-interval", "volume", "modify", "db", "--param", "sync-interval=soon")
	n1.fails(exitInvalid, "standbys", "volume", "modify", "db", "--param", "standbys=3")
	wantHomes(t, n1.housed("db").Homes, "n1:primary n2:standby")

	n3.ok("volume", "delete", "db")
	if deleted := decode[[]volume](n3, "volume", "list", "--deleted"); len(deleted) != 1 || deleted[0].Node != "n1" {
		t.Errorf("deleted: %+v", deleted)
	}
	n3.ok("volume", "undelete", "db")
	n3.ok("volume", "sync", "db")
	n2.holds("db", "first")
}

func TestAPromotionSaysWhatItCostsAndTheUnsentWritesComeBack(t *testing.T) {
	t.Parallel()
	fleet, nodes := startFleet(t, rig.OnXFS, rig.OnXFS)
	n1, n2 := nodes[0], nodes[1]
	db := n1.fill("db", "sent", withStandby("n2")...)
	n1.ok("volume", "sync", "db")
	write(t, n1.path("db/file"), "unsent")
	series := fmt.Sprintf(`{id=%q,name="db",plugin="image"`, db.ID)
	contains(t, n1.get("/metrics", http.StatusOK), "volume_role"+series+`,role="primary"} 1`, "volume_standby_lag_seconds"+series+`,standby="n2"}`, "volume_sent_bytes_total"+series+`,to="n2"}`)
	contains(t, n1.run("doctor").stdout, "none lags")

	switchOff(fleet, n1)
	list := n2.fails(exitUnavailable, "PrimarySilent", "volume", "list")
	contains(t, list, "n1, n2 (standby, ")
	if lost := n2.housed(db.ID); lost.Node != "n1" || lost.Homes[0].Error == "" || lost.Homes[1].AsOf.IsZero() {
		t.Errorf("while its primary is down: %+v", lost)
	}
	contains(t, n2.run("doctor").stdout, "db: PrimarySilent", "volume promote")
	n2.fails(exitUnavailable, "volume promote "+db.ID+" n2", "node", "evacuate", "n1")
	promoted := n2.run("volume", "promote", "db", "n2")
	if promoted.code != 0 || promoted.stderr != "" || !regexp.MustCompile(`copy as of .*, \w+ ago.*n1 returns.*db-diverged-`).MatchString(promoted.stdout) {
		t.Errorf("promote: %+v", promoted)
	}
	contains(t, n2.ok("volume", "promote", "db", "n2"), "already")
	n2.holds("db", "sent")

	switchOn(fleet)
	sandbox.Await(t, "n1 hears of the promotion", func() bool {
		return strings.Contains(n2.ok("volume", "inspect", "db"), "on node n1: node n2 has been promoted")
	})
	contains(t, n1.run("doctor").stdout, "stop that workload")
	n1.ok("volume", "unmount", "db")
	type snapshot struct {
		Name   string
		MadeBy string `json:"made_by"`
	}
	var kept []snapshot
	sandbox.Await(t, "n1 keeps what it had", func() bool {
		kept = decode[[]snapshot](n2, "snapshot", "list", "db")
		return len(kept) == 1 && kept[0].MadeBy == "divergence"
	})
	contains(t, n2.ok("volume", "inspect", "db"), "HistoryDiverged", "on node n1")
	contains(t, n1.run("doctor").stdout, "HistoryDiverged")
	sandbox.Await(t, "n1's metrics tell of it", func() bool {
		return strings.Contains(n1.get("/metrics", http.StatusOK), "volume_diverged_snapshots"+series+"} 1")
	})
	n2.create("rescued", "--from", kept[0].Name, "--node", "n2")
	n2.holds("rescued", "unsent")
	n2.ok("snapshot", "delete", kept[0].Name)
	if report := n1.run("doctor").stdout; strings.Contains(report, "HistoryDiverged") {
		t.Errorf("after the snapshot's delete:\n%s", report)
	}
}

func TestAMoveWaitsForItsWorkloadAndLeavesAnOldCopyToPurge(t *testing.T) {
	t.Parallel()
	fleet, nodes := startFleet(t, rig.OnPlain, rig.OnPlain)
	n1, n2 := nodes[0], nodes[1]
	notes := n1.fill("notes", "hello")
	n1.ok("snapshot", "create", "notes", "first")
	tty, screen := terminal(t)
	move := n2.command("volume", "move", "notes", "n2")
	move.Stderr, move.Env = tty, append(move.Env, "TERM=xterm")
	rig.Check(t, move.Start())
	for shown := ""; !strings.Contains(shown, "Stop its workload"); {
		var err error
		shown, err = screen.ReadString('\r')
		rig.Check(t, err)
	}
	n1.ok("volume", "unmount", "notes")
	rig.Check(t, move.Wait())
	n2.holds("notes", "hello")
	if again := n1.run("volume", "move", notes.ID, "n2"); again.code != 0 || again.stderr != "" {
		t.Errorf("a move that is done: %+v", again)
	}
	contains(t, n1.ok("volume", "manifest", "notes", "--for", "nomad"), `= "n2" }`)
	if list := n1.ok("snapshot", "list"); !regexp.MustCompile(`\nfirst +notes `).MatchString(list) {
		t.Errorf("the snapshot that stayed behind:\n%s", list)
	}

	sandbox.Await(t, "the old copy is listed", func() bool { return strings.Contains(n2.ok("volume", "list", "--deleted"), "n1 (former)") })
	n2.fails(exitConflict, "lives on node n2", "volume", "undelete", "notes")
	contains(t, n2.ok("volume", "purge", "notes"), "old copy")
	n2.fails(exitNotFound, "no deleted volume", "volume", "purge", "notes")

	switchOff(fleet, n1)
	n2.ok("volume", "expand", notes.ID, "--size", "2GiB")
	n2.ok("snapshot", "create", notes.ID, "second")
	n2.create("clone", "--from", notes.ID, "--node", "n2")
	n2.holds(notes.ID, "hello")
	n2.ok("volume", "delete", notes.ID)
}

type step struct {
	Name, Action, Reason, To, Error string
	Homes                           []home
}

func TestAnEvacuationGoesOnPastWhatCannotMoveAndCanBeRunAgain(t *testing.T) {
	t.Parallel()
	fleet, nodes := startFleet(t, rig.OnXFS, rig.OnXFS, rig.OnXFS)
	n1, n2, n3 := nodes[0], nodes[1], nodes[2]
	n1.Kill()
	write(t, n1.path("media/film"), "")
	n1.Args = append(n1.Args, "--static", "media="+n1.path("media"))
	fleet.Start()
	n1.fill("busy", "hello")
	n1.create("primary", withStandby("n2")...)
	n2.create("standby", withStandby("n1")...)
	for _, name := range []string{"primary", "standby"} {
		n1.ok("volume", "modify", name, "--param", "standby-nodes=n1,n2,n3")
		n1.ok("volume", "sync", name)
	}
	n1.ok("snapshot", "create", "busy", "snap")

	n2.fails(exitInvalid, "--to", "node", "evacuate", "n1", "--to", "n1")
	n2.fails(exitUnavailable, "n9", "node", "evacuate", "n1", "--to", "n9")
	n2.fails(exitUnavailable, "n9", "node", "evacuate", "n9")
	var plan []string
	for _, s := range decode[[]step](n2, "node", "evacuate", "n1", "--dry-run") {
		plan = append(plan, s.Name+":"+s.Action)
	}
	if want := []string{"busy:move", "media:skip", "primary:move", "standby:replace-standby", "snap:skip"}; !slices.Equal(plan, want) {
		t.Errorf("the plan is %q, want %q", plan, want)
	}
	wantHomes(t, n2.housed("primary").Homes, "n1:primary n2:standby")

	contains(t, n2.fails(exitConflict, `Left volume "busy": it is in use`, "node", "evacuate", "n1", "--wait", "1s"),
		`Moved volume "primary" to n3`, `Replaced the standby of volume "standby" with n3`, `Left volume "media"`, `Left snapshot "snap"`, "kubectl-hostpath")
	wantHomes(t, n2.housed("primary").Homes, "n3:primary n2:standby")
	wantHomes(t, n2.housed("standby").Homes, "n2:primary n3:standby")
	n1.ok("volume", "unmount", "busy")
	again := decode[[]step](n2, "node", "evacuate", "n1", "--to", "n3")
	if len(again) != 3 || again[0].To != "n3" {
		t.Fatalf("the second run: %+v", again)
	}
	wantHomes(t, again[0].Homes, "n3:primary")

	// A standby that is gone is removed all the same. No node is free then, so each volume ends with one copy.
	n2.ok("volume", "standby", "add", "standby", "n1")
	switchOff(fleet, n1)
	n2.ok("volume", "modify", "standby", "--param", "failover=auto") // No other volume can have that name on n1.
	contains(t, n2.ok("node", "evacuate", "n1"), `Removed the standby of volume "standby"`)
	contains(t, n2.ok("node", "evacuate", "n2"), `Removed the standby of volume "primary"`, `Moved volume "standby" to n3`, "one copy fewer")
	for _, name := range []string{"busy", "primary", "standby"} {
		wantHomes(t, n3.housed(name).Homes, "n3:primary")
	}
	n3.holds("busy", "hello")
}
