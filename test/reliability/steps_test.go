package reliability_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// scenario brings a client to just before an operation, and returns that. The client's first volume holds
// data, and its first snapshot is of that volume.
type scenario struct {
	name    string
	prepare func(c *client, source *volume) *call
	failsAt string // a point that is made to fail the first try
	// afterCrash, if set, checks more than an audit does.
	afterCrash func(c *client)
}

func ensurePublished(c *client, v *volume) *volume {
	if !v.published {
		c.do(v.publish())
	}
	return v
}

// used returns another volume that holds the source's data.
func used(c *client) *volume { return c.make(c.restore(c.snapshots[0])) }

var scenarios = []scenario{
	{name: "create", prepare: func(c *client, source *volume) *call { return c.create(source.kind) }},
	{name: "rollback", failsAt: "create.ready.before", prepare: func(c *client, source *volume) *call { return c.create(source.kind) }},
	{name: "restore", prepare: func(c *client, _ *volume) *call { return c.restore(c.snapshots[0]) }},
	{name: "clone", prepare: func(c *client, source *volume) *call { return c.clone(ensurePublished(c, source)) }},
	{name: "snapshot", prepare: func(c *client, source *volume) *call { return c.snapshot(ensurePublished(c, source)) }},
	{name: "delete-snapshot", prepare: func(c *client, source *volume) *call {
		c.do(c.snapshot(source))
		return c.deleteSnapshot(c.snapshots[1])
	}},
	{name: "delete", prepare: func(c *client, _ *volume) *call { return c.delete(used(c)) }},
	{name: "expand", prepare: func(c *client, _ *volume) *call { return ensurePublished(c, used(c)).expand() }},
	{name: "expand-on-node", prepare: func(c *client, _ *volume) *call {
		v := used(c)
		if v.kind.growsWhileMounted() {
			c.do(v.publish())
		}
		return v.expandOnNode(v.kind.step)
	}},
	{name: "stage", prepare: func(c *client, _ *volume) *call { return used(c).stage() }},
	{name: "publish", prepare: func(c *client, _ *volume) *call {
		v := used(c)
		c.do(v.stage())
		return v.publish()
	}},
	{name: "unpublish", prepare: func(c *client, _ *volume) *call { return ensurePublished(c, used(c)).unpublish() }},
	{name: "unstage", prepare: func(c *client, _ *volume) *call {
		v := used(c)
		c.do(v.stage())
		return v.unstage()
	}},
}

var undoScenarios = []scenario{
	{name: "revert", prepare: prepareRevert, afterCrash: wantOldOrNew},
	{name: "group", prepare: func(c *client, source *volume) *call {
		return c.group(ensurePublished(c, source), ensurePublished(c, used(c)))
	}},
	{name: "delete-group", prepare: func(c *client, source *volume) *call {
		c.do(c.group(source, used(c)))
		return c.deleteSnapshot(c.snapshots[1])
	}},
	{name: "undelete", prepare: func(c *client, _ *volume) *call { return used(c).deleteAndUndelete() }},
	{name: "schedule", prepare: func(c *client, _ *volume) *call { return ensurePublished(c, used(c)).schedule() }},
	{name: "purge", prepare: func(c *client, _ *volume) *call {
		v := used(c)
		c.do(v.schedule())
		return c.delete(v)
	}},
}

// undoCases are the kinds whose undoing differs. Each names the scenarios that a short run kills it in, and those that
// it cuts the power in. With -cut-at-steps, both happen in all of these.
var undoCases = []struct {
	kind      *kind
	layout    layout
	kill, cut []string
}{
	{plainDir, layout{"ext4", "xfs"}, []string{"group", "delete-group", "undelete", "schedule", "purge"}, []string{"revert"}},
	{ext4Image, layout{"ext4", inPool}, []string{"group"}, []string{"revert", "group", "delete-group", "undelete", "schedule", "purge"}},
	{pluginDir, layout{"ext4", "xfs"}, []string{"undelete", "purge"}, []string{"revert"}},
	{pluginDevice, layout{"ext4", "xfs"}, nil, []string{"revert"}},
	{rawImage, layout{"xfs", "ext4"}, []string{"revert"}, nil},
	{quotaDir, layout{"ext4", "btrfs"}, []string{"revert", "group"}, nil},
}

func TestCrashAtEveryStepOfUndoing(t *testing.T) {
	t.Parallel()
	for _, test := range undoCases {
		run := func(name string, only []string, whileDown func(*machine)) {
			if *cutAtSteps {
				only = slices.Concat(test.kill, test.cut)
			}
			if len(only) == 0 {
				return
			}
			t.Run(test.kind.name+"-"+name, func(t *testing.T) {
				t.Parallel()
				need(t, test.kind)
				m := newMachine(t, test.layout)
				m.keepDeleted()
				m.crashIn(t, undoScenarios, only, test.kind, whileDown)
			})
		}
		run("kill", test.kill, func(*machine) {})
		run("power-cut", test.cut, func(m *machine) { m.cutPower(); m.reboot() })
	}
}

// onlyScenarios narrows the kinds that differ from an ext4 image or a plain directory in no other operation.
var onlyScenarios = map[*kind][]string{
	xfsImage: {"snapshot", "expand-on-node"},
	quotaDir: {"create", "restore", "snapshot", "delete-snapshot", "delete", "expand"},
	rawImage: {"restore", "expand-on-node", "stage", "publish", "unpublish", "unstage"},
}

func TestKillAtEveryStep(t *testing.T) {
	t.Parallel()
	for _, k := range allKinds {
		t.Run(k.name, func(t *testing.T) { crashAtEveryStep(t, k, layout{}, func(*machine) {}) })
	}
	t.Run(quotaDir.name, func(t *testing.T) { crashAtEveryStep(t, quotaDir, layout{state: "btrfs"}, func(*machine) {}) })
}

func TestPowerCutAtEveryStep(t *testing.T) {
	t.Parallel()
	kinds := []*kind{plainDir}
	if *cutAtSteps {
		kinds = allKinds
	}
	for _, k := range kinds {
		// On one filesystem, each commit of the state would flush the volumes' directories too.
		t.Run(k.name, func(t *testing.T) {
			crashAtEveryStep(t, k, layout{"ext4", "xfs"}, func(m *machine) { m.cutPower(); m.reboot() })
		})
	}
}

func crashAtEveryStep(t *testing.T, k *kind, l layout, whileDown func(*machine)) {
	t.Parallel()
	need(t, k)
	newMachine(t, l).crashIn(t, scenarios, onlyScenarios[k], k, whileDown)
}

// crashIn kills the driver at each pass of each fault point that an undisturbed run of a scenario shows, and
// calls whileDown before it is started again.
func (m *machine) crashIn(t *testing.T, scenarios []scenario, only []string, k *kind, whileDown func(*machine)) {
	m.Binary = rig.BinaryWithoutRace()
	c := m.newClient()
	source := ensurePublished(c, c.make(c.create(k)))
	for slot := range source.data {
		c.do(c.write(source, slot))
	}
	c.do(c.snapshot(source))

	var at string
	defer func() {
		if t.Failed() {
			t.Log("it failed in", at)
		}
	}()
	crashes := 0
	for _, s := range scenarios {
		if only != nil && !slices.Contains(only, s.name) {
			continue
		}
		at = s.name
		points := s.trace(c)
		for i, point := range points {
			if s.failsAt != "" && i <= slices.Index(points, s.failsAt) {
				continue // The scenario without the failure has been there.
			}
			earlier := len(slices.DeleteFunc(slices.Clone(points[:i]), func(p string) bool { return p != point }))
			at = fmt.Sprintf("%s, at pass %d of %s", s.name, earlier+1, point)
			call := s.begin(c)
			m.Arm(point, fmt.Sprint("kill ", earlier))
			if c.try(call) == nil {
				t.Fatal("the driver was not killed")
			}
			m.Wait()
			whileDown(m)
			m.Start()
			if s.afterCrash != nil {
				s.afterCrash(c)
			}
			m.audit() // An orchestrator may never retry.
			c.do(call)
			m.audit()
			c.readBack(1, 1)
			c.trim(1, 1)
			crashes++
		}
	}
	at = "the end"
	m.finish()
	t.Logf("%d crashes", crashes)
}

func (s scenario) begin(c *client) *call {
	call := s.prepare(c, c.volumes[0])
	if s.failsAt != "" {
		c.m.Arm(s.failsAt, "error")
	}
	return call
}

// trace returns the points that the operation passes, in order.
func (s scenario) trace(c *client) []string {
	t := c.m.t
	call := s.begin(c)
	passed := c.m.Trace()
	if err := c.try(call); (err != nil) != (s.failsAt != "") {
		t.Fatalf("undisturbed, it gave %v", err)
	}
	// The trash is purged in the background, so its points fall into any operation by chance.
	points := slices.DeleteFunc(passed(), func(point string) bool { return point == "trash.purge" || point == "holders.scan" })
	// The BPF program is built once more in a driver's first use of it, and a copy takes as many rounds as its time allows.
	// It also counts the writes for as long as some are in flight.
	for _, point := range []string{"tracking.mark", "read.round", "tracking.count"} {
		if after := slices.Index(points, point) + 1; after > 0 {
			points = append(points[:after], slices.DeleteFunc(points[after:], func(p string) bool { return p == point })...)
		}
	}
	if len(points) == 0 {
		t.Fatal("it passes no fault point")
	}
	// How often an operation asks whether it is done is chance too.
	points = append(points[:1], slices.DeleteFunc(points[1:], func(point string) bool { return point == "call" })...)
	c.pending = nil
	c.trim(1, 1)
	return points
}
