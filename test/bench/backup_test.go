//go:build e2e

package bench

import (
	"crypto/rand"
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/restic"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// BenchmarkBackup gives each first backup a new repository, with restic's usual key. Every turn reads from the disk.
func BenchmarkBackup(b *testing.B) {
	sandbox.NeedTools(b, "restic")
	const fileBytes = 32 << 10
	d, ours := rig.New(b), restic.InDirectory(b, sandbox.Dir(b))
	d.Args = append(ours.Flags(), "--disk", "btrfs="+sandbox.QuotaDisk(b, "btrfs", 6*rig.GiB))
	d.AddPool("pool", "8GiB")
	spec := rig.Spec{Name: "source", Bytes: 2 * rig.GiB, Params: rig.Params{"plugin": "image", "disk": "pool"}}
	v := d.Start().Create(spec)
	writeFiles(b, v.Mount(), fileBytes)
	timed := func(work func()) float64 {
		unix.Sync()
		rig.Check(b, os.WriteFile("/proc/sys/vm/drop_caches", []byte("3"), 0))
		return milliseconds(work)
	}
	speed := func(milliseconds float64) float64 { return files * fileBytes / rig.MiB / milliseconds * 1000 }
	renew := func(r *restic.Repository) {
		rig.Check(b, os.RemoveAll(r.Dir))
		r.Run("init")
	}

	var id string
	var most float64
	command := func(args ...string) (took float64, out string) {
		memory := watchMemory(b, &rig.Node{Driver: d})
		took = timed(func() { out = d.Run(args...) })
		most = max(most, memory())
		return took, out
	}
	backUp := func() float64 {
		took, out := command("backup", "create", v.ID)
		id = strings.TrimSpace(out[strings.LastIndex(out, " "):])
		return took
	}
	first := func() float64 {
		d.Stop()
		renew(ours)
		d.Start().Run("backup", "list")
		return backUp()
	}
	alone := restic.InDirectory(b, sandbox.Dir(b))
	compareIn(slowRounds, "Speed of a first backup, against restic alone", "MiB/s", func() float64 { return speed(first()) }, func() float64 {
		renew(alone)
		return speed(timed(func() { alone.Run("backup", "--quiet", v.Target()) }))
	})
	compareIn(slowRounds, "Time of a second backup, against the first", "ms", backUp, first)

	onPool := v
	v = d.Create(rig.Spec{Name: "subvolume", Bytes: 3 * rig.GiB, Params: rig.Params{"plugin": "quota", "disk": "btrfs"}})
	writeFiles(b, v.Mount(), fileBytes)
	compareIn(slowRounds, "Time of a second backup on btrfs, against the first", "ms", backUp, first)
	v.Unmount()
	rig.Check(b, v.Delete())
	v = onPool
	first()

	compareIn(slowRounds, "Speed of a restore, against restic alone", "MiB/s", func() float64 {
		took, _ := command("backup", "restore", id, "--as", "restored")
		d.Run("volume", "delete", "restored")
		return speed(took)
	}, func() float64 {
		spec.Name = rand.Text()
		empty := d.Create(spec)
		target := empty.Mount()
		defer func() { empty.Unmount(); rig.Check(b, empty.Delete()) }()
		return speed(timed(func() {
			alone.Run("restore", "--quiet", "--sparse", "--verify", "--target", target, "latest:"+v.Target())
			sandbox.Run(b, "sync", "-f", target)
		}))
	})
	fmt.Printf("%-58s %6.1f MiB more\n", "The driver's most memory during any of those", most)
}
