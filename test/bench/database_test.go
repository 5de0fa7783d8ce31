//go:build e2e

package bench

import (
	"crypto/rand"
	"os"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

const databaseBytes = 4 * rig.GiB

func pgbenchIn(b *testing.B, dir string, scale int) side {
	return pgbench(database(b, dir, scale), 4*time.Second)
}

func mountNew(d *rig.Driver, plugin, filesystem string) string {
	return d.Create(rig.Spec{Name: rand.Text(), Bytes: databaseBytes, Filesystem: filesystem, Params: rig.Params{"plugin": plugin}}).Mount()
}

// BenchmarkEachKind compares PostgreSQL on each kind of volume with PostgreSQL in a plain directory of the same disk.
func BenchmarkEachKind(b *testing.B) {
	atEachScale(b, func(b *testing.B, scale int) {
		d := rig.Start(b)
		compareAll(*rounds, "a second", pgbenchIn(b, sandbox.Dir(b), scale), []subject{
			{"pgbench on mkdir, against the bare disk", pgbenchIn(b, mountNew(d, "mkdir", ""), scale)},
			{"pgbench on an ext4 image, against the bare disk", pgbenchIn(b, mountNew(d, "image", "ext4"), scale)},
			{"pgbench on an XFS image, against the bare disk", pgbenchIn(b, mountNew(d, "image", "xfs"), scale)},
			{"pgbench on an ext4 image in a pool, against the bare disk", pgbenchIn(b, startPool(b, "6GiB").image(databaseBytes).Mount(), scale)},
		})
	})
}

// BenchmarkEachKindOnBtrfs does the same for the kind that needs a disk of its own.
func BenchmarkEachKindOnBtrfs(b *testing.B) {
	atEachScale(b, func(b *testing.B, scale int) {
		btrfs := sandbox.QuotaDisk(b, "btrfs", 4*databaseBytes)
		rig.Check(b, os.Mkdir(btrfs+"/plain", 0o755))
		compareIn(3, "pgbench on quota, against the bare btrfs", "a second",
			pgbenchIn(b, mountNew(startOn(b, btrfs), "quota", ""), scale), pgbenchIn(b, btrfs+"/plain", scale))
	})
}
