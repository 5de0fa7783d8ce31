//go:build e2e

package bench

import (
	"crypto/rand"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/sandbox"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// BenchmarkEachKind compares PostgreSQL on each kind of volume with PostgreSQL in a plain directory of the same disk.
func BenchmarkEachKind(b *testing.B) { atEachScale(b, measureEachKind) }

func measureEachKind(b *testing.B, scale int) {
	const length, size = 4 * time.Second, 4 * rig.GiB
	in := func(dir string) side { return pgbench(database(b, dir, scale), length) }
	on := func(d *rig.Driver, plugin, filesystem string) side {
		return in(d.Create(rig.Spec{Name: rand.Text(), Bytes: size, Filesystem: filesystem, Params: rig.Params{"plugin": plugin}}).Mount())
	}
	d := rig.Start(b)
	compareAll(*rounds, "a second", in(sandbox.Dir(b)), []subject{
		{"pgbench on mkdir, against the bare disk", on(d, "mkdir", "")},
		{"pgbench on an ext4 image, against the bare disk", on(d, "image", "ext4")},
		{"pgbench on an XFS image, against the bare disk", on(d, "image", "xfs")},
		{"pgbench on an ext4 image in a pool, against the bare disk", in(startPool(b, "6GiB").image(size).Mount())},
	})
	btrfs := sandbox.QuotaDisk(b, "btrfs", 4*size)
	compareIn(3, "pgbench on quota, against the bare btrfs", "a second", on(startOn(b, btrfs), "quota", ""), in(btrfs))
}
