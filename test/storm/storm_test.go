package storm_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// layout is a main disk, with the volumes that a storm keeps on it.
type layout struct {
	storage rig.Storage
	kinds   []kind
}

var (
	onExt4 = layout{rig.OnPlain, []kind{ext4Image, ext4Image, ext4Image, directory}}
	// The storms take turns with these, so most have tracked images on disks that share no blocks.
	layouts = []layout{
		onExt4,
		{rig.OnBtrfs, []kind{subvolume, subvolume, ext4Image, directory}},
		onExt4,
		{rig.OnXFS, []kind{rawImage, ext4Image, loneImage, directory}},
		onExt4,
		{rig.OnPool, []kind{ext4Image, rawImage, rawImage, loneImage}},
		onExt4,
	}
)

// mostPerStorm keeps the drivers' logs, which are read at each start, short.
const mostPerStorm = 84

// faultsPerRound is how many faults come before all is checked.
const faultsPerRound = 12

func TestStorm(t *testing.T) {
	t.Parallel()
	count := max((*faults-1)/mostPerStorm+1, 4)
	for i := range count {
		l := layouts[i%len(layouts)]
		t.Run(fmt.Sprint(i, "-", l.storage), func(t *testing.T) {
			t.Parallel()
			s := &storm{cluster: newCluster(t, l.storage), random: rand.New(rand.NewPCG(*seed, uint64(i))), struck: map[fault]int{}}
			s.run(l.kinds, (*faults+i)/count, i)
		})
	}
}

type fault string

const (
	kill      fault = "kills"
	powerCut  fault = "power cuts"
	partition fault = "partitions"
	oldState  fault = "restores of an older state"
)

// mixes are the faults that the rounds draw from, in turn. A round of kills alone shows whether tracking outlasts them.
var (
	anyFault = []fault{kill, kill, powerCut, powerCut, powerCut, powerCut, partition, partition, partition, oldState}
	mixes    = [][]fault{anyFault, anyFault, {kill}, anyFault, anyFault}
)

// comparing is what a driver logs when it does not know which blocks a standby lacks.
const comparing = "comparing checksums"

// storm has a workload and an operator at work on each volume, while one node after another is hit.
type storm struct {
	*cluster
	random *rand.Rand

	struck               map[fault]int
	atPoints, promotions int
	// These count only in the rounds that have no other fault than kills.
	loneKills, comparisonsAfterKills int
}

func (s *storm) total() (sum int) {
	for _, count := range s.struck {
		sum += count
	}
	return sum
}

func (s *storm) run(kinds []kind, faults, firstMix int) {
	for i, k := range kinds {
		v := s.newVolume(k, fmt.Sprint(k.name, "-", i), rand.New(rand.NewPCG(s.random.Uint64(), 0)))
		homes := []*node{s.nodes[i%3], s.nodes[(i+1)%3], s.nodes[(i+2)%3]}[:2+i%2]
		if k.isAlone {
			homes = homes[:1]
		}
		s.volumes = append(s.volumes, v)
		s.do(func() error { return v.fill(syncInterval, homes...) })
	}
	for round := 0; s.total() < faults; round++ {
		mix, struck, comparisons := mixes[(firstMix+round/2)%len(mixes)], s.total(), s.logged(comparing)
		if round%2 == 0 {
			s.disturb(min(s.total()+faultsPerRound, faults-1), mix)
		} else {
			s.failOver(s.total()+3 <= faults)
		}
		s.do(s.each((*volume).catchUp)...)
		s.do(s.audit)
		if round%2 == 0 && len(mix) == 1 {
			s.loneKills += s.total() - struck
			s.comparisonsAfterKills += s.logged(comparing) - comparisons
			s.note("ROUND: it had only kills, and %d comparisons of checksums", s.logged(comparing)-comparisons)
		}
		// Few snapshots last until the end, so a wrong copy would mostly be deleted unseen.
		if round%2 == 0 && faults > faultsPerRound {
			s.compareAll()
			s.do(s.each((*volume).ensureMounted)...)
		}
	}
	s.do(s.each((*volume).prepareComparison)...)
	s.compareAll()
	s.do(s.finish)
	summary := fmt.Sprintf("seed %d:", *seed)
	for _, f := range slices.Sorted(maps.Keys(s.struck)) {
		summary += fmt.Sprintf(" %d %s,", s.struck[f], f)
	}
	s.t.Logf("%s %d of them at a fault point; %d promotions; %d requests and writes acknowledged, %d errors retried",
		summary, s.atPoints, s.promotions, s.acknowledged.Load(), s.retried.Load())
	s.t.Logf("%d snapshots, %d reverts, %d verifications; %d standbys and %d copies of snapshots compared",
		s.snapshots.Load(), s.reverts.Load(), s.verifications.Load(), s.comparedCopies.Load(), s.comparedSnapshots.Load())
	s.t.Logf("%q was logged %d times, %d of them in rounds with only kills, which had %d", comparing, s.logged(comparing), s.comparisonsAfterKills, s.loneKills)
}

// syncInterval has syncs run in the background of all else.
const syncInterval = "1s"

// prepareComparison sees to it that a volume ends with a standby and a snapshot, if it can have them.
func (v *volume) prepareComparison() error {
	if v.isAlone {
		return nil
	}
	if len(v.homes) == 1 {
		if err := v.addStandby(pick(v.random, without(v.c.nodes, v.homes...))); err != nil {
			return err
		}
	}
	return inTurn(func() error { return v.takeSnapshot(2) }, v.write)
}

// disturb keeps all volumes busy until the storm has had so many faults.
func (s *storm) disturb(until int, mix []fault) {
	for _, n := range s.nodes {
		n.saveState()
	}
	var isOver atomic.Bool
	workloads := s.begin(s.each(func(v *volume) (err error) {
		for err == nil && !isOver.Load() && s.ctx.Err() == nil {
			err = v.step()
		}
		return err
	})...)
	for s.total() < until {
		goal := s.acknowledged.Load() + int64(2+s.random.IntN(10))
		s.await(func() bool { return s.acknowledged.Load() >= goal })
		n := pick(s.random, s.nodes)
		heal := s.strike(n, pick(s.random, mix), false)
		// The time is no wait for anything. It lets the others run into the fault.
		time.Sleep(time.Duration(s.random.IntN(200)) * time.Millisecond)
		if s.total() < until && s.random.IntN(4) == 0 {
			second := kill
			if slices.Contains(mix, powerCut) {
				second = pick(s.random, []fault{kill, powerCut})
			}
			s.strike(pick(s.random, without(s.nodes, n)), second, false)()
		}
		heal()
	}
	isOver.Store(true)
	s.await(workloads.isDone)
}

// strike hits a node, and returns what ends the fault. With isTotal, no other node hears from it until then.
func (s *storm) strike(n *node, f fault, isTotal bool) (heal func()) {
	s.struck[f]++
	if f == partition {
		fate, other := pick(s.random, []string{dropped, refused}), pick(s.random, without(s.nodes, n))
		switch choice := s.random.IntN(4); {
		case isTotal || choice < 2:
			s.noteFault("FAULT: %s is isolated: %s", n, fate)
			n.isolate(fate)
		case choice == 2:
			s.noteFault("FAULT: %s is muted", n)
			n.mute()
		default:
			s.noteFault("FAULT: %s cannot call %s: %s", n, other, fate)
			n.block(other, fate)
		}
		return func() {
			rig.Check(s.t, n.heal())
			s.noteFault("HEALED: %s", n)
		}
	}
	if !isTotal && s.random.IntN(2) == 0 {
		s.killAtAPoint(n)
	}
	if s.noteFault("FAULT: one of the %s, on %s", f, n); f == powerCut {
		n.cutPower()
	}
	if n.Kill(); f == oldState {
		n.restoreState()
	}
	return func() {
		n.Start()
		s.noteFault("HEALED: %s", n)
	}
}

// killAtAPoint has a node die at one of a few fault points, if it gets to any soon. A kill at a random instant
// would seldom fall between two commits.
func (s *storm) killAtAPoint(n *node) {
	var armed []string
	for range 16 {
		armed = append(armed, pick(s.random, homePoints))
		n.Arm(armed[len(armed)-1], "kill")
	}
	began, enough := time.Now(), s.acknowledged.Load()+30
	s.await(func() bool { return !n.Running() || s.acknowledged.Load() > enough || time.Since(began) > time.Second })
	for _, point := range armed {
		n.Disarm(point)
	}
	if !n.Running() {
		s.atPoints++
		s.noteFault("FAULT: %s has died at one of %q", n, armed)
	}
}

// failOver gives up one node, promotes the standbys of its volumes, and brings it back. With more, the nodes may be
// hit again while they promote and reunite.
func (s *storm) failOver(more bool) {
	lost := s.volumes[0].homes[0]
	var failovers []*failover
	s.do(s.each(func(v *volume) error {
		if v.isAlone || v.homes[0] != lost {
			return nil
		}
		if len(v.homes) == 1 {
			if err := v.addStandby(pick(v.random, without(s.nodes, lost))); err != nil {
				return err
			}
		}
		return inTurn(v.write, v.sync, v.write)
	})...)
	heal := s.strike(lost, pick(s.random, []fault{kill, powerCut, partition}), true)
	var promotions, reunions []func() error
	for _, v := range s.volumes {
		if !v.isAlone && v.homes[0] == lost {
			f := v.giveUpPrimary(pick(s.random, v.homes[1:]))
			failovers, promotions, reunions = append(failovers, f), append(promotions, f.promote), append(reunions, f.reunite)
		}
	}
	s.promotions += len(failovers)
	for _, phase := range []struct {
		work   []func() error
		victim *node
	}{{promotions, failovers[0].heir}, {reunions, lost}} {
		job := s.begin(phase.work...)
		if more && s.random.IntN(2) == 0 {
			s.strike(phase.victim, pick(s.random, []fault{kill, powerCut}), false)()
		}
		s.await(job.isDone)
		heal()
		heal = func() {}
	}
}
