package pools_test

import (
	"os"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestARecoverySeesTheVolumesInAPool(t *testing.T) {
	for name, c := range map[string]struct {
		stop    func(*node)
		lost    []string
		restore bool
	}{
		"rebuild, mounted":          {stop: func(n *node) { n.Stop() }, lost: []string{"state.db"}},
		"rebuild, not mounted":      {stop: (*node).halt, lost: []string{"state.db"}},
		"rebuild, without a marker": {stop: (*node).halt, lost: []string{"state.db", "hostpath-csi.disk", "hostpath-csi.pool.fast"}},
		"restore, mounted":          {stop: func(n *node) { n.Stop() }, lost: []string{"state.db"}, restore: true},
		"restore, not mounted":      {stop: (*node).halt, lost: []string{"state.db"}, restore: true},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t).start()
			older := n.volumeInUse("older")
			n.Run("state", "backup", n.Dir+"/backup")
			newer := n.volumeInUse("newer")
			c.stop(n)
			for _, file := range c.lost {
				rig.Check(t, os.Remove(n.DataDir+"/"+file))
			}
			wantWords(t, n.refusal(), "has been used")

			command := []string{"state", "rebuild"}
			if c.restore {
				command = []string{"state", "restore", n.Dir + "/backup"}
			}
			n.with("fast=400Mi", "second=320Mi")
			wantWords(t, n.Run(command...), "volumes: 2", "mounted at "+n.pool, "not made yet")
			if got := names(n.DataDir + "/pools"); len(got) != 2 || stat(t, n.file()).Size != 320*rig.MiB {
				t.Fatalf("the recovery has made or grown a pool: %q", got)
			}
			n.start()
			wantData(t, older)
			wantData(t, newer)
			n.Create(rig.Spec{Name: "in the new pool", Params: rig.Params{"disk": "second"}})
		})
	}
}

func TestARebuildTellsOfAPoolThatItWasNotGiven(t *testing.T) {
	n := newNode(t).start()
	v := n.volumeInUse("db")
	n.halt()
	rig.Check(t, os.Remove(n.DataDir+"/state.db"))
	wantWords(t, n.with().Run("state", "rebuild"), "volumes: 0", "run this again with its --pool")
	wantWords(t, n.with("fast=320Mi").Run("state", "rebuild"), "volumes: 1")
	n.start()
	wantData(t, v)
}

func TestChecksOfAStoppedNodeTellOfItsPoolAndChangeNothing(t *testing.T) {
	n := newNode(t)
	check := func(passes bool, words ...string) {
		t.Helper()
		before := listing(t, n.disk)
		for _, command := range [][]string{{"state", "check"}, {"doctor"}} {
			out, err := n.TryRun(command...)
			if wantWords(t, out, words...); passes != (err == nil) {
				t.Fatalf("%s gives %v:\n%s", command, err, out)
			}
		}
		if after := listing(t, n.disk); after != before {
			t.Fatalf("the disk has changed from\n%s\nto\n%s", before, after)
		}
	}
	wantWords(t, n.Run("doctor"), "needs of pools")
	n.with().start().Stop()
	n.with("fast=320Mi")
	check(true, "not made yet")

	v := n.start().Create(inPool("db"))
	n.Stop()
	check(true, "mounted at "+n.pool, "volumes: 1")
	image := n.pool + "/volumes/" + v.UUID()
	sandbox.Run(t, "mv", image, n.pool+"/volumes/stray")
	check(false, `the data of "db" is not there`, "volumes/stray has no record")
	n.halt()
	check(true, "is not mounted", "volumes: 1")
	rig.Check(t, os.Truncate(n.file(), 310*rig.MiB))
	check(false, "is cut short")
	rig.Check(t, os.Remove(n.file()))
	check(false, "fast.img is missing")
}
