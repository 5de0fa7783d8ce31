package undo

import (
	"cmp"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/internal/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/sandbox"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// take writes a file of a size, in place if it is there, with data that no copy can take for a hole.
func take(t *testing.T, path string, bytes int64) {
	t.Helper()
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	rig.Check(t, err)
	rig.Check(t, errors.Join(sandbox.Append(file, bytes), file.Close()))
}

// leave takes all but some bytes of the free space of the data directory's disk, and returns the file that has them.
func leave(t *testing.T, d *rig.Driver, bytes int64) string {
	t.Helper()
	var fs unix.Statfs_t
	rig.Check(t, unix.Statfs(d.DataDir, &fs))
	file, err := os.CreateTemp(filepath.Dir(d.DataDir), "hog")
	rig.Check(t, err)
	rig.Check(t, errors.Join(unix.Fallocate(int(file.Fd()), 0, 0, int64(fs.Bavail)*fs.Frsize-bytes), file.Close()))
	return file.Name()
}

func TestARequestGetsTheRoomOfTheOldestDeletedVolumesAndNoMore(t *testing.T) {
	each(t, []kind{copied, shared}, func(t *testing.T, k kind) {
		address := metricsAddress()
		d := k.start(t, rig.GiB, "--keep-deleted", "1h", "--reserve", "20Mi", "--http-listen", address)
		room := func() int64 {
			resp, err := d.Controller.GetCapacity(d.Context(), &csi.GetCapacityRequest{Parameters: k.spec.Params})
			rig.Check(t, err)
			return resp.GetMaximumVolumeSize().GetValue()
		}
		sized := func(name string, bytes int64) rig.Spec {
			spec := k.named(name)
			spec.Bytes = bytes
			return spec
		}
		whole := room()
		for _, name := range []string{"c", "a", "b", "d"} {
			rig.Check(t, d.Create(sized(name, 200*mib)).Delete())
		}
		if now := room(); now < whole-8*mib {
			t.Errorf("a scheduler is told of %d bytes, and was told of %d", now, whole)
		}
		_, err := d.TryCreate(sized("hopeless", 2*rig.GiB))
		rig.WantError(t, err, codes.ResourceExhausted)
		wantEqual(t, "deleted volumes", d.Deleted(), "a", "b", "c", "d")

		v := d.Create(sized("new", whole-700*mib))
		wantEqual(t, "deleted volumes", d.Deleted(), "a", "b", "d")
		_, err = v.Expand(whole - 500*mib)
		rig.Check(t, err)
		wantEqual(t, "deleted volumes", d.Deleted(), "b", "d")
		rig.AwaitMetric(t, address, `given_up_total\{disk="default",kind="deleted_volume"\} 2`)
		rig.AwaitMetric(t, address, `deleted_volumes\{disk="default"\} 2`)
	})
}

func TestADiskAtItsReserveGivesUpDeletedVolumesThenOldScheduledSnapshots(t *testing.T) {
	each(t, []kind{directory, shared, quotaOn("btrfs")}, func(t *testing.T, k kind) {
		const piece = 40 * mib
		address := metricsAddress()
		d := k.start(t, 2*rig.GiB, "--keep-deleted", "1h", "--reserve", "300Mi", "--http-listen", address)
		spec := k.named("deleted")
		spec.Bytes = piece + 20*mib
		deleted := d.Create(spec)
		take(t, deleted.Mount()+"/bulk", piece)
		deleted.Unmount()
		rig.Check(t, deleted.Delete())

		// Each snapshot holds a piece that nothing else has.
		spec.Name, spec.Bytes = "db", 3*piece
		v := d.Create(spec)
		v.Mount()
		take(t, v.Target()+"/bulk", piece)
		users := snapshot(t, v, "users")
		for n := 1; n <= 3; n++ {
			take(t, v.Target()+"/bulk", piece)
			takeScheduled(t, v)
		}
		take(t, v.Target()+"/bulk", piece)
		all := v.Snapshots()
		settle(t, d)

		leave(t, d, 300*mib-piece/2)
		sandbox.Await(t, "the deleted volume is given up", func() bool { return len(d.Deleted()) == 0 })
		awaitFree(t, d, 300*mib+piece/3)
		wantEqual(t, "snapshots", v.Snapshots(), all...)

		leave(t, d, 300*mib-piece/2)
		sandbox.Await(t, "a snapshot is given up", func() bool { return len(v.Snapshots()) < len(all) })
		awaitFree(t, d, 300*mib+piece/3)
		wantEqual(t, "snapshots", v.Snapshots(), users, all[2], all[3])
		rig.AwaitMetric(t, address, `given_up_total\{disk="default",kind="snapshot"\} 1`)
		if v.Problems() != "SnapshotsGivenUp" || !strings.Contains(d.Log(), "gave up a scheduled snapshot") {
			t.Errorf("its problems are %q, or the log says nothing", v.Problems())
		}

		// Now nothing is enough. The snapshot fails, and the workload goes on.
		leave(t, d, 300*mib-3*piece)
		sandbox.Await(t, "all that may go is given up", func() bool { return len(v.Snapshots()) == 2 })
		_, err := v.Snapshot("refused", nil)
		rig.WantError(t, err, codes.ResourceExhausted, "reserve")
		rig.Check(t, v.Schedule("1s=10"))
		sandbox.Await(t, "the schedule fails", func() bool { return strings.Contains(v.Problems(), "ScheduleFailing") })
		rig.Check(t, put(v, "still writing"))
		wantEqual(t, "snapshots", v.Snapshots(), users, all[3])
	})
}

// takeScheduled has a volume's schedule take exactly one snapshot, and prune none.
func takeScheduled(t *testing.T, v rig.Volume) {
	t.Helper()
	before := len(v.Snapshots())
	finish := v.Driver.Hold("snapshot.intent.before", func() error { return v.Schedule("1s=10") })
	rig.Check(t, cmp.Or(v.Schedule("none"), finish()))
	sandbox.Await(t, "the snapshot is there", func() bool { return len(v.Snapshots()) == before+1 })
}

// settle has the filesystem count its free space exactly.
func settle(t *testing.T, d *rig.Driver) {
	t.Helper()
	rig.Check(t, cmp.Or(durable.SyncFilesystem(d.DataDir), filesystem.FlushFrees(d.DataDir)))
}

func awaitFree(t *testing.T, d *rig.Driver, bytes int64) {
	t.Helper()
	sandbox.Await(t, "the room is free", func() bool {
		settle(t, d)
		usage, err := volume.StatFilesystem(d.DataDir)
		return err == nil && usage.AvailableBytes > bytes && len(d.Entries("trash")) == 0
	})
}

func TestAWorkloadInAPoolOutlivesItsSnapshotsRoom(t *testing.T) {
	t.Parallel()
	d := rig.New(t)
	d.AddPool("pool", "500Mi")
	spec := shared.named("db", "disk", "pool", "snapshot-schedule", "1s=1000")
	spec.Bytes = 100 * mib
	v := d.Start().Create(spec)
	file, err := os.Create(v.Mount() + "/table")
	rig.Check(t, err)
	defer func() { rig.Check(t, file.Close()) }()
	// Kept whole, these rewrites would take more than the pool has, and each is more than its reserve.
	for range 10 {
		last := v.Snapshots()
		_, err := file.Seek(0, io.SeekStart)
		rig.Check(t, cmp.Or(err, sandbox.Append(file, 70*mib)))
		sandbox.Await(t, "there is a new snapshot", func() bool {
			now := v.Snapshots()
			return len(now) > 0 && !slices.Contains(last, now[len(now)-1])
		})
	}
	if !strings.Contains(v.Problems(), "SnapshotsGivenUp") {
		t.Errorf("its problems are %q", v.Problems())
	}
}

func TestAPluginsDeletedVolumeIsGivenUpOnlyIfThatFreesTheDisk(t *testing.T) {
	t.Parallel()
	d := directory.start(t, 256*mib, "--keep-deleted", "1h", "--reserve", "20Mi")
	d.Example("tmpfs")
	d.Plugin("on-disk", rig.Script("", ""))
	for _, plugin := range []string{"tmpfs", "by-name", "on-disk", "device"} {
		v := d.Create(rig.Spec{Name: plugin, Bytes: 48 * mib, Params: rig.Params{"plugin": plugin}})
		take(t, v.Mount()+"/bulk", 30*mib)
		v.Unmount()
		rig.Check(t, v.Delete())
	}
	leave(t, d, 30*mib)
	d.Create(rig.Spec{Name: "needs-both", Bytes: 60 * mib, Block: true})
	wantEqual(t, "deleted volumes", d.Deleted(), "by-name", "tmpfs")
}

func TestADeletedVolumeIsNotGivenUpForRoomThatItsSnapshotKeeps(t *testing.T) {
	t.Parallel()
	d := shared.start(t, rig.GiB, "--keep-deleted", "1h", "--reserve", "20Mi")
	spec := shared.named("deleted")
	spec.Bytes = 150 * mib
	v := d.Create(spec)
	take(t, v.Mount()+"/bulk", 110*mib)
	v.Unmount()
	kept := snapshot(t, v, "kept")
	rig.Check(t, v.Delete())
	leave(t, d, 40*mib)
	wanted := rig.Spec{Name: "new", Bytes: 100 * mib, Block: true}
	_, err := d.TryCreate(wanted)
	rig.WantError(t, err, codes.ResourceExhausted)
	wantEqual(t, "deleted volumes", d.Deleted(), "deleted")
	rig.Check(t, d.DeleteSnapshot(kept))
	d.Create(wanted)
}
