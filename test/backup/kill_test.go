//go:build e2e

package backup

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/restic"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// killAt runs a command that the driver dies in, and starts the driver again.
func killAt(t *testing.T, d *rig.Driver, point string, args ...string) {
	t.Helper()
	d.Arm(point, "kill")
	if out, err := d.TryRun(args...); err == nil {
		t.Fatalf("%q has not come to %s: %s", args, point, out)
	}
	d.Wait()
	d.Start()
}

func TestAKillDuringABackupLeavesAWholeOneOrNothing(t *testing.T) {
	d, r := start(t)
	v := d.Create(image("db")).Store("data")
	for _, point := range []string{"backup.data.before", "backup.data.after", "backup.seal.before"} {
		killAt(t, d, point, "backup", "create", "db")
		wantOnly(t, d, 1)
		sandbox.Await(t, "the half is removed", func() bool { return len(list(t, d)) == 0 && len(r.Files("snapshots")) == 0 })
	}
	killAt(t, d, "backup.seal.after", "backup", "create", "db")
	restoreAs(t, d, list(t, d)[0], v.Spec, "restored").WantStored("data")
}

// stopResticWithLock starts a backup, and stops its restic once that holds a lock.
func stopResticWithLock(t *testing.T, d *rig.Driver, r *restic.Repository) (interrupt func()) {
	t.Helper()
	cmd := d.Command("backup", "create", "db")
	rig.Check(t, cmd.Start())
	sandbox.Await(t, "restic holds a lock", func() bool {
		return slices.ContainsFunc(runsOf(d), func(dir string) bool {
			args, _ := os.ReadFile(dir + "/cmdline")
			pid, _ := strconv.Atoi(strings.TrimPrefix(dir, "/proc/"))
			isLocked := slices.ContainsFunc(r.Files("locks"), func(path string) bool { return !strings.Contains(path, "-tmp-") })
			return isLocked && strings.Contains(string(args), "kind=data") && syscall.Kill(pid, syscall.SIGSTOP) == nil
		})
	})
	return func() {
		_ = cmd.Process.Signal(os.Interrupt)
		_ = cmd.Wait()
	}
}

func TestAKillOrAnInterruptLeavesNoResticNoSnapshotAndNoLock(t *testing.T) {
	d, r := start(t)
	v := d.Create(image("db"))
	storeNoise(t, v, 8*mib)
	for _, end := range []func(){d.Kill, func() {}} {
		interrupt := stopResticWithLock(t, d, r)
		end()
		interrupt()
		if !d.Running() {
			sandbox.Await(t, "restic has gone", func() bool { return len(runsOf(d)) == 0 })
			d.Start()
		}
		wantOnly(t, d, 1)
		d.Run("backup", "delete", backUp(t, d, v.ID).ID) // That needs the repository to itself.
		sandbox.Await(t, "the repository is at rest", func() bool { return len(r.Files("data"))+len(r.Files("locks"))+len(runsOf(d)) == 0 })
	}
}

func TestABackupHoldsUpNoDeleteAndNoStop(t *testing.T) {
	d, r := start(t)
	for _, s := range []rig.Spec{image("db"), spec("db")} {
		v := d.Create(s)
		storeNoise(t, v, 8*mib)
		interrupt := stopResticWithLock(t, d, r)
		rig.Check(t, v.Delete())
		interrupt()
		wantOnly(t, d, 0)
		sandbox.Await(t, "the repository is at rest", func() bool { return len(r.Files("locks"))+len(runsOf(d)) == 0 })
	}
	storeNoise(t, d.Create(image("db")), 8*mib)
	defer stopResticWithLock(t, d, r)()
	d.Stop()
	sandbox.Await(t, "restic has gone", func() bool { return len(runsOf(d)) == 0 })
	wantOnly(t, d.Start(), 1)
}

func TestAKillDuringARestoreLeavesItToBeRunAgain(t *testing.T) {
	d, _ := start(t)
	v := d.Create(image("db")).Store("data")
	backUp(t, d, v.ID)
	_, err := v.Expand(2 * v.Bytes)
	rig.Check(t, err)
	rig.Check(t, os.Remove(v.Path()))
	for _, point := range []string{"restore.record.before", "restore.record.after", "create.intent.after", "restore.read.before", "create.ready.before"} {
		killAt(t, d, point, "backup", "restore", "--all")
		d.AwaitReplay()
		wantLost(t, d, "db")
	}
	d.Run("backup", "restore", "--all")
	v.WantStored("data")
	wantOnly(t, d, 1)
	if info, err := os.Stat(v.Path()); err != nil || info.Size() != 2*v.Bytes {
		t.Errorf("it has lost its expansion: %v, %v", info, err)
	}
}

func TestThreeNodesShareARepositoryThroughKills(t *testing.T) {
	eachPlace(t, func(t *testing.T, r *restic.Repository) {
		fleet, seed := rig.StartFleet(t, 3, rig.OnXFS, r.Prepare().Flags()...), rand.Uint64()
		t.Log("seed", seed)
		random := rand.New(rand.NewPCG(seed, 0))
		var volumes []rig.Volume
		users := map[listed]string{}
		for _, n := range fleet.Nodes {
			v := n.CreateOn(image("of-"+n.NodeID), n.NodeID)
			text := storeNoise(t, v, mib)
			users[backUp(t, n.Driver, v.ID)], volumes = text, append(volumes, v)
		}
		var firsts []listed
		for _, v := range volumes {
			rig.Check(t, v.Modify(rig.Params{"backup-schedule": "3s=2"}))
			sandbox.Await(t, "a scheduled backup is made", func() bool { return len(scheduled(t, v)) > 0 })
			firsts = append(firsts, scheduled(t, v)[0])
		}

		// Each kill meets a restic at some point of one kind of work.
		for _, work := range []string{"backup", "forget", "prune", "backup", "forget", "prune"} {
			storeNoise(t, volumes[random.IntN(3)], mib)
			var victim *rig.Node
			sandbox.Await(t, "a node runs restic "+work, func() bool {
				victim = fleet.Nodes[random.IntN(3)]
				return slices.ContainsFunc(runsOf(victim.Driver), func(dir string) bool {
					args, _ := os.ReadFile(dir + "/cmdline")
					return strings.Contains(string(args), "\x00"+work+"\x00")
				})
			})
			time.Sleep(time.Duration(random.IntN(400)) * time.Millisecond)
			victim.Restart()
		}

		for i, v := range volumes {
			sandbox.Await(t, fmt.Sprint("the first scheduled backup of ", v.Name, " is pruned"), func() bool { return !slices.Contains(scheduled(t, v), firsts[i]) })
			rig.Check(t, v.Modify(rig.Params{"backup-schedule": "none"}))
		}
		if out := r.Run("check", "--read-data"); !strings.Contains(out, "no errors were found") {
			t.Errorf("restic says:\n%s", out)
		}
		for b, text := range users {
			fleet.Nodes[0].CreateOn(from(b, spec(b.ID)), "n1").WantStored(text)
		}
	})
}

func TestNodesThatBeginAtOnceMakeOneRepository(t *testing.T) {
	eachPlace(t, func(t *testing.T, r *restic.Repository) {
		nodes := rig.StartFleet(t, 2, rig.OnPlain, r.Flags()...).Nodes
		var backups sync.WaitGroup
		for _, n := range nodes {
			v := n.CreateOn(spec("of-"+n.NodeID), n.NodeID)
			backups.Go(func() {
				if out, err := n.TryRun("backup", "create", v.ID); err != nil {
					t.Errorf("%v: %s", err, out)
				}
			})
		}
		if backups.Wait(); len(r.Files("keys")) != 1 || len(list(t, nodes[0].Driver)) != 2 {
			t.Errorf("it has the keys %q and the backups %v", r.Files("keys"), list(t, nodes[0].Driver))
		}
	})
}
