package storm_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// homePoints are the fault points of standbys, moves and snapshots.
var homePoints = func() []string {
	points := []string{
		"replica.captured", "replica.applied", "replica.granted", "replica.materialised", "replica.retired", "replica.compare", "move.copied",
		"stage.written", "stage.gathered", "apply.before", "apply.after", "apply.renamed", "read.round", "tracking.unmounted",
		"layer.compare", "layer.written", "layer.named", "layer.drop", "merge.written", "merge.replaced",
		"relocate.copied", "copy.cloned", "revert.layers.written", "snapshot.delete.data",
	}
	for _, commit := range []string{
		"replica.home", "replica.join", "replica.capture", "replica.receive", "replica.handover", "replica.takeover", "replica.promote", "replica.keep",
		"move.intent", "move.record", "tracking.save", "merge.base", "copy.intent", "copy.ready", "relocate.intent", "relocate.record", "relocate.end",
		"snapshot.copy", "snapshot.delete.intent", "revert.intent", "revert.record",
	} {
		points = append(points, commit+".before", commit+".after")
	}
	return points
}()

// scenario is an operation on a new volume that is mounted on n1, and that has changed since its last sync.
type scenario struct {
	name  string
	homes int
	kinds []kind // of which a short run takes the first
	// points begin the names of those that a short run crashes at. It fails if one is never reached.
	points []string
	// prepare returns the operation.
	prepare func(c *cluster, v *volume) func() error
}

var (
	withStandbys = []kind{rawImage, ext4Image, subvolume}
	scenarios    = []scenario{
		{"handover", 2, withStandbys, []string{"replica.capture", "replica.applied", "replica.receive", "replica.handover", "replica.granted", "replica.materialised", "replica.takeover", "replica.retired"},
			func(c *cluster, v *volume) func() error { return func() error { return v.mount(c.nodes[1]) } }},
		{"sync", 3, withStandbys, nil, func(_ *cluster, v *volume) func() error { return v.sync }},
		{"sync-tracked", 2, []kind{ext4Image}, []string{"stage.gathered", "apply.after"}, func(_ *cluster, v *volume) func() error { return v.sync }},
		{"snapshot", 2, withStandbys, nil, withSnapshots(1, func(v *volume) error { return v.takeSnapshot(0) })},
		{"delete-first-snapshot", 2, withStandbys, nil, withSnapshots(2, func(v *volume) error { return v.deleteSnapshot(v.snapshots[0]) })},
		{"delete-middle-snapshot", 2, []kind{ext4Image}, nil, withSnapshots(3, func(v *volume) error { return v.deleteSnapshot(v.snapshots[1]) })},
		{"revert", 2, withStandbys, nil, withSnapshots(1, func(v *volume) error { return v.revert(v.snapshots[0], true) })},
		{"move-layers", 2, []kind{ext4Image}, nil, withSnapshots(2, func(v *volume) error {
			return inTurn(v.unmount, func() error { return v.move(v.homes[0], otherDisk) })
		})},
		{"add", 2, []kind{subvolume, rawImage}, []string{"replica.join", "replica.home"},
			func(c *cluster, v *volume) func() error { return func() error { return v.addStandby(c.nodes[2]) } }},
		{"remove", 3, withStandbys, nil, func(c *cluster, v *volume) func() error { return func() error { return v.removeStandby(c.nodes[2]) } }},
		{"move", 2, withStandbys, nil, moveTo(2, mainDisk)},
		{"move-whole", 1, []kind{directory, loneImage}, []string{"replica.handover", "replica.takeover"}, moveTo(2, otherDisk)},
		{"move-disk", 1, []kind{directory, loneImage}, []string{"move.intent", "move.copied", "move.record"}, moveTo(0, otherDisk)},
		{"promote", 2, []kind{ext4Image, rawImage, subvolume}, []string{"replica.promote", "replica.keep"}, preparePromotion},
		{"delete", 3, withStandbys, nil, func(_ *cluster, v *volume) func() error { return v.delete }},
	}
)

func moveTo(node int, disk string) func(*cluster, *volume) func() error {
	return func(c *cluster, v *volume) func() error {
		return func() error { return inTurn(v.unmount, func() error { return v.move(c.nodes[node], disk) }) }
	}
}

// withSnapshots gives both homes some snapshots first. A sync follows the operation, so that the standby has its part in it.
func withSnapshots(count int, operation func(*volume) error) func(*cluster, *volume) func() error {
	return func(c *cluster, v *volume) func() error {
		for range count {
			c.do(func() error { return inTurn(func() error { return v.takeSnapshot(0) }, v.write) })
		}
		c.do(v.sync)
		return func() error { return inTurn(func() error { return operation(v) }, v.sync) }
	}
}

func preparePromotion(c *cluster, v *volume) func() error {
	c.nodes[0].isolate(refused)
	f := v.giveUpPrimary(c.nodes[1])
	return func() error { return inTurn(f.promote, c.nodes[0].heal, f.reunite, v.sync) }
}

func TestPowerCutAtEveryStep(t *testing.T) {
	t.Parallel()
	for _, s := range scenarios {
		for i, k := range s.kinds {
			if !*everyStep && (i > 0 || s.points == nil) {
				continue
			}
			t.Run(s.name+"-"+k.name, func(t *testing.T) {
				t.Parallel()
				storage := rig.OnXFS
				if k == subvolume {
					storage = rig.OnBtrfs
				} else if k.isTracked() {
					storage = rig.OnPlain
				}
				s.crashIn(newCluster(t, storage), k)
			})
		}
	}
}

// pass is one time that a node passes a fault point.
type pass struct {
	node    *node
	point   string
	earlier int
}

// crashIn crashes a node at each pass that an undisturbed run of the scenario shows.
func (s scenario) crashIn(c *cluster, k kind) {
	var crashed []string
	for _, p := range s.run(c, k, pass{}, false) {
		isWanted := slices.ContainsFunc(s.points, func(prefix string) bool { return strings.HasPrefix(p.point, prefix) })
		// A crash before a commit differs little from one at the point before.
		if !*everyStep && (!isWanted || strings.HasSuffix(p.point, ".before") || slices.Contains(crashed, p.point)) {
			continue
		}
		// A power cut takes more away than a kill, but a kill leaves mounts and unsynced data behind.
		ways := []bool{len(crashed)%2 == 0}
		if *everyStep {
			ways = []bool{true, false}
		}
		for _, cuts := range ways {
			if s.run(c, k, p, cuts) == nil {
				crashed = append(crashed, p.point)
			}
		}
	}
	for _, prefix := range s.points {
		if !slices.ContainsFunc(crashed, func(point string) bool { return strings.HasPrefix(point, prefix) }) {
			c.t.Errorf("no driver has died at %s", prefix)
		}
	}
	c.t.Logf("%d crashes", len(crashed))
}

// run takes a volume through the scenario, with a crash at a pass, if any. It returns nil after that crash, and
// otherwise all passes. Work in the background does not always pass the same points.
func (s scenario) run(c *cluster, k kind, at pass, cuts bool) (passes []pass) {
	c.note("NEXT: %s, with a crash at %v, power cut: %t", s.name, at, cuts)
	v := c.newVolume(k, fmt.Sprint(k.name, "-", c.acknowledged.Load()), rand.New(rand.NewPCG(*seed, 0)))
	c.volumes = []*volume{v}
	c.do(func() error { return v.fill("1h", c.nodes[:s.homes]...) })
	if !k.isAlone {
		c.do(v.sync)
	}
	c.do(v.write)
	operation := s.prepare(c, v)
	var traces []func() []string
	for _, n := range c.nodes {
		traces = append(traces, n.Trace())
	}
	if at.node != nil {
		at.node.Arm(at.point, fmt.Sprint("kill ", at.earlier))
	}
	job, hasCrashed := c.begin(func() error { return inTurn(operation, c.audit) }), false
	revive := func() {
		if at.node != nil && !at.node.Running() {
			if c.noteFault("FAULT: %s has died", at.node); cuts {
				at.node.cutPower()
			}
			at.node.Start()
			hasCrashed = true
		}
	}
	c.await(func() bool { revive(); return job.isDone() })
	for i, n := range c.nodes {
		if n == at.node {
			n.Disarm(at.point)
		}
		passes = append(passes, passesOf(n, traces[i]())...)
	}
	job = c.begin(func() error {
		if len(v.homes) == 0 {
			c.volumes = nil
		}
		return inTurn(v.restoreAll, c.finish)
	})
	c.await(func() bool { revive(); return job.isDone() })
	if hasCrashed {
		return nil
	}
	return passes
}

// restoreAll reads each snapshot on each home.
func (v *volume) restoreAll() error {
	for _, s := range v.snapshots {
		for _, n := range v.homes {
			found, err := v.restore(n, s)
			if err != nil {
				return err
			}
			if err := s.check(found); err != nil {
				return fmt.Errorf("on %s: %w", n, err)
			}
		}
	}
	return nil
}

func passesOf(n *node, points []string) (passes []pass) {
	earlier := map[string]int{}
	for _, point := range points {
		// These fall into any operation by chance.
		if point != "call" && point != "trash.purge" && point != "holders.scan" {
			passes = append(passes, pass{n, point, earlier[point]})
			earlier[point]++
		}
	}
	return passes
}
