//go:build e2e

package bench

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// slowRounds is the number of rounds for a side that takes ten seconds or more.
const slowRounds = 3

// pair is two drivers that talk over loopback, each with a pool on the disk of $TMPDIR. They share that disk and the
// processors, as the two ends of the rsync do.
type pair struct {
	b             *testing.B
	first, second *rig.Node
}

func startPair(b *testing.B, poolSize string) pair {
	fleet := rig.NewFleet(b)
	for range 2 {
		n := fleet.Add(rig.OnPlain)
		n.DiskDir = n.AddPool("fast", poolSize)
	}
	fleet.Start()
	return pair{b, fleet.Nodes[0], fleet.Nodes[1]}
}

// replicated is a mounted image. It is synced only on request, or when its last user leaves.
type replicated struct {
	rig.Volume
	b                *testing.B
	primary, standby *rig.Node
}

func (p pair) image(bytes int64, standbys int) *replicated {
	spec := rig.Spec{Name: rand.Text(), Bytes: bytes, Params: rig.Params{
		"plugin": "image", "disk": "fast", "standbys": fmt.Sprint(standbys), "sync-interval": "1h",
	}}
	v := p.first.CreateOn(spec, []string{p.first.NodeID, p.second.NodeID}[:1+standbys]...)
	v.Mount()
	return &replicated{v, p.b, p.first, p.second}
}

// full returns a volume that is full of data, all of which its standby has.
func (p pair) full(bytes int64) (*replicated, dataset) {
	v := p.image(bytes, 1)
	data := fill(p.b, v.Target())
	rig.Check(p.b, v.sync())
	return v, data
}

// changeHomes has no deadline, since a first copy to a slow disk takes longer than the rig allows a call.
func (v *replicated) changeHomes(action adminpb.ChangeHomesRequest_Action, node string) error {
	_, err := v.primary.ChangeHomes(v.b.Context(), &adminpb.ChangeHomesRequest{VolumeId: v.ID, Action: action, Node: node})
	return err
}

func (v *replicated) sync() error { return v.changeHomes(adminpb.ChangeHomesRequest_SYNC, "") }

// handover changes so many bytes, and times the way from the primary to the standby. That begins with the unpublish,
// since the driver may start to send then.
func (v *replicated) handover(data dataset, bytes int64) side {
	return func() float64 {
		rig.Check(v.b, v.sync())
		verify := data.rewrite(v.Target(), bytes)
		took := milliseconds(func() {
			v.Unmount()
			v.Volume, v.primary, v.standby = v.On(v.standby), v.standby, v.primary
			v.Mount()
		})
		verify(v.Target())
		// What the drivers do afterwards must not run into the other side's turn.
		rig.Check(v.b, v.sync())
		unix.Sync()
		return took
	}
}

// rsync copies a directory on the bare disk, through pipes and without encryption, which is the best case for it.
func rsync(b *testing.B, from, to string) float64 {
	return milliseconds(func() {
		sandbox.Run(b, "rsync", "-aHAXS", "--inplace", "--no-whole-file", from+"/", to+"/")
		sandbox.Run(b, "sync", "--file-system", to)
	})
}

func BenchmarkStandbyHandover(b *testing.B) {
	const changed = 5 * rig.MiB
	sandbox.NeedTools(b, "rsync")
	p := startPair(b, "6GiB")
	large, largeData := p.full(4 * rig.GiB)
	small, smallData := p.full(64 * rig.MiB)
	compare("Handover with 5 MiB changed, 4 GiB against 64 MiB", "ms", large.handover(largeData, changed), small.handover(smallData, changed))

	from, to := largeData.copyOf(large.Target()), largeData.copyOf(large.Target())
	compareIn(slowRounds, "Time of rsync for that change, against the 4 GiB handover", "ms", func() float64 {
		verify := largeData.rewrite(from, changed)
		defer verify(to)
		return rsync(b, from, to)
	}, large.handover(largeData, changed))
}

// BenchmarkStandbyFirstCopy also measures memory, since no sync is larger. Both sides read from the disk.
func BenchmarkStandbyFirstCopy(b *testing.B) {
	sandbox.NeedTools(b, "rsync")
	p := startPair(b, "6GiB")
	v := p.image(4*rig.GiB, 0)
	data := fill(b, v.Target())
	from := data.copyOf(v.Target())
	speed := func(milliseconds float64) float64 { return float64(data.bytes()) / rig.MiB / milliseconds * 1000 }
	changeHomes := func(action adminpb.ChangeHomesRequest_Action) { rig.Check(b, v.changeHomes(action, p.second.NodeID)) }
	sender, receiver := watchMemory(b, p.first), watchMemory(b, p.second)
	compareIn(slowRounds, "Speed of a first copy of 4 GiB, against rsync", "MiB/s", func() float64 {
		took := milliseconds(func() { changeHomes(adminpb.ChangeHomesRequest_ADD_STANDBY) })
		changeHomes(adminpb.ChangeHomesRequest_REMOVE_STANDBY)
		sandbox.Await(b, "the standby has dropped its copy", func() bool {
			_, err := os.Stat(filepath.Join(p.second.DiskDir, "moments", v.UUID()))
			return os.IsNotExist(err)
		})
		unix.Sync()
		return speed(took)
	}, func() float64 {
		data.evict(from)
		to := sandbox.Dir(b)
		took := rsync(b, from, to)
		rig.Check(b, os.RemoveAll(to))
		unix.Sync()
		return speed(took)
	})
	fmt.Printf("%-58s %6.1f MiB more on the primary, %.1f on the standby\n", "Most memory during those copies", sender(), receiver())
}

func process(b *testing.B, n *rig.Node) procfs.Proc {
	p, err := procfs.NewProc(n.PID())
	rig.Check(b, err)
	return p
}

// watchMemory returns a function that tells by how many MiB a driver's resident memory has at most exceeded what it is now.
func watchMemory(b *testing.B, n *rig.Node) func() float64 {
	peak := func() float64 {
		status, err := process(b, n).NewStatus()
		rig.Check(b, err)
		return float64(status.VmHWM) / rig.MiB
	}
	const resetPeak = "5"
	rig.Check(b, os.WriteFile(fmt.Sprintf("/proc/%d/clear_refs", n.PID()), []byte(resetPeak), 0))
	before := peak()
	return func() float64 { return peak() - before }
}

// BenchmarkStandbyBytes counts all that the drivers read and write, on files and sockets alike, so it errs on the high side.
func BenchmarkStandbyBytes(b *testing.B) {
	v, data := startPair(b, "3GiB").full(rig.GiB)
	duringSync := func(n *rig.Node) (read, written float64) {
		before, err := process(b, n).IO()
		rig.Check(b, err)
		rig.Check(b, v.sync())
		after, err := process(b, n).IO()
		rig.Check(b, err)
		return float64(after.RChar-before.RChar) / 1024, float64(after.WChar-before.WChar) / 1024
	}
	changed := data.bytes() / 100 / page * page
	compare("Bytes sent for 1% in scattered pages, against those", "KiB", func() float64 {
		data.rewrite(v.Target(), changed)
		received, _ := duringSync(v.standby)
		return received
	}, func() float64 { return float64(changed) / 1024 })

	var most float64
	for range *rounds {
		read, written := duringSync(v.primary)
		most = max(most, read+written)
	}
	fmt.Printf("%-58s %6.0f KiB at most\n", "Read and sent in a sync of a mounted, unchanged volume", most)
}

func BenchmarkStandbyDatabase(b *testing.B) { atEachScale(b, measureStandbyDatabase) }

// measureStandbyDatabase begins each turn with a sync of all that the last turn wrote. A timer would let a part of that
// work fall into the other side's turn.
func measureStandbyDatabase(b *testing.B, scale int) {
	const period = 10 * time.Second
	p := startPair(b, "10GiB")
	v := p.image(3*rig.GiB, 1)
	db, alone := database(b, v.Target(), scale), database(b, p.image(3*rig.GiB, 0).Target(), scale)
	rig.Check(b, v.sync())
	db.Bench(period)
	compareIn(slowRounds, "pgbench with a standby synced every 10 s, against none", "a second", func() float64 {
		var sync errgroup.Group
		sync.Go(v.sync)
		defer func() { rig.Check(b, sync.Wait()) }()
		return db.Bench(period)
	}, pgbench(alone, period))
}
