//go:build e2e

package bench

import (
	"crypto/rand"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/postgres"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

var onlyScale = flag.Int("scale", 0, "the one size of pgbench's tables to measure, in units of 15 MiB")

// atEachScale measures a database that is about as large as PostgreSQL's buffers, and one that is six times that. The
// larger writes a whole page to its log for most commits.
func atEachScale(b *testing.B, measure func(b *testing.B, scale int)) {
	scales := []int{10, 50}
	if *onlyScale > 0 {
		scales = []int{*onlyScale}
	}
	for _, scale := range scales {
		b.Run(fmt.Sprint("scale-", scale), func(b *testing.B) {
			fmt.Printf("At pgbench's scale %d:\n", scale)
			measure(b, scale)
		})
	}
}

// pool is a driver with a pool on the disk of $TMPDIR.
type pool struct {
	*rig.Driver
	b   *testing.B
	dir string
}

func startPool(b *testing.B, size string) pool {
	d := rig.New(b)
	dir := d.AddPool("fast", size)
	return pool{d.Start(), b, dir}
}

func (p pool) image(bytes int64) rig.Volume {
	return p.Create(rig.Spec{Name: rand.Text(), Bytes: bytes, Params: rig.Params{"plugin": "image", "disk": "fast"}})
}

// database has PostgreSQL's default settings, so each commit waits for the disk.
func database(b *testing.B, dir string, scale int) *postgres.Server {
	db := postgres.New(b, dir, dir).Create(scale)
	unix.Sync()
	return db
}

func pgbench(db *postgres.Server, length time.Duration) side {
	return func() float64 { return db.Bench(length) }
}

// BenchmarkUndoSnapshots measures an image that has been through many snapshots under load, since each one leaves it in
// more extents, and their number is what a snapshot costs.
func BenchmarkUndoSnapshots(b *testing.B) { atEachScale(b, measureSnapshots) }

func measureSnapshots(b *testing.B, scale int) {
	const earlier, kept, period = 12, 3, 10 * time.Second
	p := startPool(b, "16GiB")
	v := p.image(4 * rig.GiB)
	dir := v.Mount()
	db, never := database(b, dir, scale), database(b, p.image(4*rig.GiB).Mount(), scale)
	var snapshots []string
	takeAndPrune := func() error {
		id, err := v.Snapshot(rand.Text(), nil)
		if snapshots = append(snapshots, id); err == nil && len(snapshots) > kept {
			err, snapshots = p.DeleteSnapshot(snapshots[0]), snapshots[1:]
		}
		return err
	}
	// Each snapshot comes after some seconds of load, so that it finds as much to write out as it would in use.
	underLoad := func(before time.Duration, measure side) side {
		return func() float64 {
			defer db.Load()()
			time.Sleep(before)
			return measure()
		}
	}
	for range earlier {
		underLoad(2*time.Second, func() float64 { rig.Check(b, takeAndPrune()); return 0 })()
	}

	compare("pgbench with a snapshot every 10 s, against none", "a second", func() float64 {
		var snapshot errgroup.Group
		snapshot.Go(takeAndPrune)
		defer func() { rig.Check(b, snapshot.Wait()) }()
		return db.Bench(period)
	}, pgbench(never, period))

	var pauses, lengths []float64
	compare("Longest write during a snapshot, against none", "ms", underLoad(3*time.Second, func() float64 {
		pauses = append(pauses, longestWrite(b, dir, func() {
			lengths = append(lengths, milliseconds(func() { rig.Check(b, takeAndPrune()) }))
		}))
		return pauses[len(pauses)-1]
	}), underLoad(0, func() float64 { return longestWrite(b, dir, func() { time.Sleep(2 * time.Second) }) }))
	stat := sandbox.Run(b, "xfs_io", "-r", "-c", "stat", filepath.Join(p.dir, "volumes", v.UUID()))
	fmt.Printf("%-58s %6.0f ms (%.0f to %.0f)  in snapshots of %.0f ms, at %s extents\n", "Longest pause of a write during a snapshot",
		median(pauses), slices.Min(pauses), slices.Max(pauses), median(lengths), regexp.MustCompile(`nextents = (\d+)`).FindStringSubmatch(stat)[1])
}

// longestWrite writes and syncs 4 KiB in a directory every 2 ms while fn runs, and returns the most milliseconds that took.
func longestWrite(b *testing.B, dir string, fn func()) (longest float64) {
	file, err := os.OpenFile(filepath.Join(dir, "probe"), os.O_WRONLY|os.O_CREATE|unix.O_DSYNC, 0o600)
	rig.Check(b, err)
	defer func() { _ = file.Close() }()
	var writer errgroup.Group
	done, block := make(chan struct{}), make([]byte, 4096)
	writer.Go(func() (err error) {
		for err == nil {
			longest = max(longest, milliseconds(func() { _, err = file.WriteAt(block, 0) }))
			select {
			case <-done:
				return err
			case <-time.After(2 * time.Millisecond):
			}
		}
		return err
	})
	defer func() {
		close(done)
		rig.Check(b, writer.Wait())
	}()
	fn()
	return
}

func BenchmarkUndoRevert(b *testing.B) {
	p := startPool(b, "8GiB")
	// The call is timed without the command line, whose start would add the same to both sides.
	admin := adminpb.NewAdminClient(p.Conn)
	revertOfFull := func(bytes int64) side {
		v := p.image(bytes)
		// It ends with an error, when the volume is full.
		_ = exec.Command("dd", "if=/dev/urandom", "of="+v.Mount()+"/data", "bs=1M").Run()
		snapshot, err := v.Snapshot(rand.Text(), nil)
		rig.Check(b, err)
		v.Unmount()
		return func() float64 {
			// There is something to undo.
			sandbox.Run(b, "dd", "if=/dev/urandom", "of="+v.Mount()+"/data", "bs=1M", "count=16", "conv=notrunc")
			v.Unmount()
			unix.Sync()
			return milliseconds(func() {
				_, err := admin.Revert(p.Context(), &adminpb.RevertRequest{VolumeId: v.ID, SnapshotId: snapshot})
				rig.Check(b, err)
			})
		}
	}
	compare("Time to revert a full image, 2 GiB against 64 MiB", "ms", revertOfFull(2*rig.GiB), revertOfFull(64*rig.MiB))
}
