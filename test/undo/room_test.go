package undo

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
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

// fill takes every block of a directory's filesystem that can be had.
func fill(t *testing.T, dir string) {
	t.Helper()
	hog := filepath.Join(dir, "hog")
	rig.Check(t, os.MkdirAll(hog, 0o700))
	for size := int64(64 * mib); size >= 4096; {
		file, err := os.CreateTemp(hog, "")
		if err == nil {
			err = errors.Join(unix.Fallocate(int(file.Fd()), 0, 0, size), file.Close())
		}
		if err != nil {
			size /= 4
		}
	}
}

// inPool starts a driver with a pool, and returns a spec for thick ext4 images in it.
func inPool(t *testing.T, size string, args ...string) (*rig.Driver, func(name string, bytes int64, parameters ...string) rig.Spec) {
	t.Helper()
	d := rig.New(t, args...)
	d.AddPool("pool", size)
	return d.Start(), func(name string, bytes int64, parameters ...string) rig.Spec {
		spec := shared.named(name, append(parameters, "disk", "pool")...)
		spec.Bytes = bytes
		return spec
	}
}

// resizePool restarts a driver with another size of its pool.
func resizePool(d *rig.Driver, size string) {
	d.Stop()
	d.Args[slices.Index(d.Args, "--pool")+1] = "pool=" + size
	d.Start()
}

// sizeNamedIn returns the size of a pool that a refusal advises.
func sizeNamedIn(t *testing.T, refusal error) string {
	t.Helper()
	size := regexp.MustCompile(`a size of (\w+)`).FindStringSubmatch(refusal.Error())
	if size == nil {
		t.Fatalf("%v names no size", refusal)
	}
	return size[1]
}

// takeAllOnOffer makes the largest thick volume that a node's default disk admits.
func takeAllOnOffer(t *testing.T, d *rig.Driver) {
	t.Helper()
	settle(t, d)
	spec := raw.named("neighbour", "plugin", "image")
	for spec.Bytes = rig.GiB; spec.Bytes > 0; spec.Bytes -= 16 * mib {
		req := spec.Request()
		req.AccessibilityRequirements = &csi.TopologyRequirement{Requisite: []*csi.Topology{{Segments: map[string]string{ident.TopologyKey: d.NodeID}}}}
		_, err := d.Controller.CreateVolume(d.Context(), req)
		if err == nil {
			return
		}
		rig.WantError(t, err, codes.ResourceExhausted)
	}
}

func TestAQuotaKeepsItsRoomWhenItsSnapshotHoldsRemovedFiles(t *testing.T) {
	t.Parallel()
	k := quotaOn("btrfs")
	d, spec := k.start(t, rig.GiB), k.named("db")
	spec.Bytes = 220 * mib
	v := d.Create(spec)
	take(t, v.Mount()+"/old", 170*mib)
	snapshot(t, v, "old")
	rig.Check(t, os.Remove(v.Target()+"/old"))
	takeAllOnOffer(t, d)
	take(t, v.Target()+"/new", 190*mib)
}

func TestNothingIsDeletedForARequestOrForADiskThatFills(t *testing.T) {
	each(t, []kind{copied, shared}, func(t *testing.T, k kind) {
		d := k.start(t, rig.GiB, "--keep-deleted", "1h", "--reserve", "20Mi")
		spec := k.named("db")
		spec.Bytes = 500 * mib
		old := store(t, d.Create(spec), "precious")
		rig.Check(t, old.Delete())
		resp, err := d.Controller.GetCapacity(d.Context(), &csi.GetCapacityRequest{Parameters: k.spec.Params})
		if rig.Check(t, err); resp.GetMaximumVolumeSize().GetValue() >= spec.Bytes {
			t.Errorf("a scheduler is told of room that a deleted volume has: %v", resp)
		}
		_, err = d.TryCreate(spec)
		rig.WantError(t, err, codes.ResourceExhausted, "volume purge", `"db"`)
		notes := store(t, d.Create(directory.named("notes")), "notes")
		_, err = d.Create(k.named("small")).Expand(spec.Bytes)
		rig.WantError(t, err, codes.OutOfRange, "volume purge", `"db"`)

		for range 3 {
			takeScheduled(t, notes)
		}
		all := notes.Snapshots()
		hog := leave(t, d, 4*mib)
		rig.Check(t, notes.Schedule("1s=10"))
		sandbox.Await(t, "the schedule fails", func() bool { return strings.Contains(notes.Problems(), "ScheduleFailing") })
		wantEqual(t, "snapshots", notes.Snapshots(), all...)
		wantEqual(t, "deleted volumes", d.Deleted(), "db")

		rig.Check(t, os.Remove(hog))
		rig.Check(t, old.Undelete("old"))
		wantText(t, old, "precious")
		rig.Check(t, old.Delete())
		rig.Check(t, old.Purge())
		d.Create(spec)
	})
}

func TestACreateThatFitsTakesNoSnapshots(t *testing.T) {
	t.Parallel()
	d, sized := inPool(t, "1Gi")
	v := d.Create(sized("notes", 256*mib, "snapshot-schedule", "1s=100"))
	v.Mount()
	stop := keepWriting(t, v)
	sandbox.Await(t, "there are snapshots", func() bool { return len(v.Snapshots()) >= 3 })
	before := v.Snapshots()
	d.Create(sized("second", 450*mib))
	sandbox.Await(t, "there are more", func() bool { return len(v.Snapshots()) >= len(before)+3 })
	stop()
	wantEqual(t, "the first snapshots", v.Snapshots()[:len(before)], before...)
}

func TestWhatWouldLeaveNoRoomToOverwriteIsRefusedWithASizeThatDoes(t *testing.T) {
	t.Parallel()
	d, sized := inPool(t, "512Mi", rig.Untracked)
	v := d.Create(sized("db", 300*mib))
	file := v.Mount() + "/table"
	rig.Check(t, d.DeleteSnapshot(snapshot(t, v, "empty"))) // The room goes by what is shared, not by the size.
	take(t, file, 200*mib)

	rig.WantError(t, v.Schedule("daily=7"), codes.ResourceExhausted, "overwrite")
	_, err := d.Group("group", v)
	rig.WantError(t, err, codes.ResourceExhausted, "overwrite")
	_, err = v.Snapshot("refused", nil)
	rig.WantError(t, err, codes.ResourceExhausted, "overwrite")
	d.Run("volume", "export", "db", d.Dir+"/quiet.tar")

	resizePool(d, sizeNamedIn(t, err))
	snapshot(t, v, "first")
	snapshot(t, v, "second") // The room is kept once for the volume.
	other := sized("other", 100*mib, "thin", "true")
	_, err = d.TryCreate(other)
	rig.WantError(t, err, codes.ResourceExhausted, "overwrite")
	resizePool(d, sizeNamedIn(t, err))
	d.Create(other)
	take(t, file, 250*mib)
	if problems := v.Problems(); problems != "" {
		t.Errorf("its problems are %q", problems)
	}
}

func TestAScheduleWhoseFirstLayerWouldNotFitIsRefusedWithASizeThatDoes(t *testing.T) {
	t.Parallel()
	d, sized := inPool(t, "512Mi", rig.Tracked)
	v := d.Create(sized("db", 300*mib))
	take(t, v.Mount()+"/table", 200*mib)
	err := v.Schedule("daily=7")
	rig.WantError(t, err, codes.ResourceExhausted, "the snapshot takes")
	resizePool(d, sizeNamedIn(t, err))
	rig.Check(t, v.Schedule("daily=7"))
	snapshot(t, v, "first")
	take(t, v.Target()+"/table", 250*mib)
}

func TestAScheduleDropsOnlyItsOwnOldestForItsNext(t *testing.T) {
	t.Parallel()
	address := metricsAddress()
	d, sized := inPool(t, "512Mi", "--http-listen", address, "--keep-deleted", "1h")
	rig.Check(t, d.Create(sized("deleted", 16*mib)).Delete())
	other := d.Create(sized("other", 16*mib))
	takeScheduled(t, other)
	takeScheduled(t, other)
	v := d.Create(sized("db", 100*mib))
	file := v.Mount() + "/table"
	// Kept whole, these rewrites would take more than the pool has.
	users := snapshot(t, v, "users")
	// The driver runs for just one snapshot after each, until its schedule must give one up.
	d.Arm("snapshot.ready.after", "kill")
	take(t, file, 60*mib)
	_ = v.Schedule("1s=100") // The driver may die before it answers.
	for d.Wait(); !strings.Contains(d.Log(), "gave up a scheduled snapshot"); d.Wait() {
		take(t, file, 60*mib)
		d.Arm("snapshot.ready.after", "kill")
		d.Launch()
	}
	take(t, file, 60*mib)
	d.Disarm("snapshot.ready.after")
	d.Start()
	sandbox.Await(t, "it is reported", func() bool { return v.Problems() == "SnapshotsGivenUp" })
	take(t, file, 60*mib)
	if all := v.Snapshots(); len(all) < 3 || all[0] != users || len(other.Snapshots()) != 2 {
		t.Errorf("it has the snapshots %q and the problems %q, and its neighbour has %q", all, v.Problems(), other.Snapshots())
	}
	wantEqual(t, "deleted volumes", d.Deleted(), "deleted")
	rig.AwaitMetric(t, address, `given_up_total\{disk="pool",kind="snapshot"\} [1-9]`)
}

func TestTheWayBackNeedsNoRoom(t *testing.T) {
	xfsCopied := kind{"xfs-image-on-ext4", "ext4", xfsImage.spec}
	each(t, []kind{directory, copied, xfsCopied, shared, xfsImage, raw, quotaOn("btrfs")}, func(t *testing.T, k kind) {
		d := k.start(t, rig.GiB, "--keep-deleted", "1h")
		v := d.Create(k.named("db"))
		v.Mount()
		rig.Check(t, put(v, "good"))
		good := snapshot(t, v, "good")
		rig.Check(t, put(v, "bad"))
		v.Unmount()
		spare := snapshot(t, v, "spare")
		store(t, v, "worse")
		other := d.Create(directory.named("other"))
		settle(t, d)
		fill(t, filepath.Dir(d.DataDir))

		archive := d.Dir + "/good.tar"
		d.Run("snapshot", "export", "good", archive)
		if data, err := os.ReadFile(archive); err != nil || !strings.Contains(string(data), "good    ") {
			t.Errorf("the export lacks the snapshot's content: %v", err)
		}
		if _, err := v.Revert(good); err != nil {
			rig.WantError(t, err, codes.ResourceExhausted, "--discard-current")
			d.Run("volume", "revert", "db", "good", "--discard-current")
		}
		rig.Check(t, d.DeleteSnapshot(spare))
		rig.Check(t, other.Delete())
		rig.Check(t, other.Purge())
		rig.Check(t, os.RemoveAll(filepath.Dir(d.DataDir)+"/hog"))
		wantText(t, v, "good")
	})
}

func TestARevertInPlaceIsFinishedAfterAKill(t *testing.T) {
	each(t, []kind{directory, copied}, func(t *testing.T, k kind) {
		d := k.start(t, 256*mib, "--reserve", "20Mi")
		v := store(t, d.Create(k.named("db")), "good")
		good := snapshot(t, v, "good")
		store(t, v, "bad")
		leave(t, d, 10*mib)
		d.Arm("revert.overwrite.before", "kill")
		if err := v.RevertDiscarding(good); err == nil {
			t.Fatal("the revert did not write over the volume")
		}
		d.Wait()
		d.Disarm("revert.overwrite.before")
		d.Start()
		wantText(t, v, "good")
		wantEqual(t, "snapshots", v.Snapshots(), good)
	})
}

func TestAFullDataDiskHarmsNoPool(t *testing.T) {
	t.Parallel()
	d := rig.New(t)
	d.DataDir = sandbox.Disk(t, "ext4", 600*mib, "-m", "0") + "/data"
	d.AddPool("pool", "400Mi")
	v := d.Start().Create(shared.named("db", "disk", "pool"))
	v.Mount()
	logs := d.Create(directory.named("logs")).Mount()
	for i := range 40 {
		fill(t, logs) // The workload takes whatever the driver frees.
		rig.Check(t, put(v, strconv.Itoa(i)))
		snapshot(t, v, strconv.Itoa(i))
	}
	d.Run("snapshot", "export", "3", d.Dir+"/3.tar")
	v.Unmount()
	_, err := v.Revert(v.Snapshots()[3])
	rig.Check(t, err)
	wantText(t, v, "3")
}

func TestAThickVolumeTakesItsRoomBeforeOthersFillItsDisk(t *testing.T) {
	t.Parallel()
	d := shared.start(t, rig.GiB, "--reserve", "100Mi")
	spec := shared.named("db")
	spec.Bytes = 150 * mib
	v := d.Create(spec)
	file := v.Mount() + "/table"
	rig.Check(t, put(v, "before"))
	take(t, file, 100*mib)
	saved := snapshot(t, v, "saved")
	leave(t, d, 140*mib)
	sandbox.Await(t, "its blocks are its own", func() bool { return strings.Contains(d.Log(), "copied the blocks") })
	fill(t, filepath.Dir(d.DataDir))
	take(t, file, 100*mib)
	wantEqual(t, "snapshots", v.Snapshots(), saved)
}

func TestADiskThatLacksHeadroomKeepsAllAndSaysSo(t *testing.T) {
	each(t, []kind{shared, quotaOn("btrfs")}, func(t *testing.T, k kind) {
		d := k.start(t, rig.GiB, "--reserve", "20Mi", rig.Untracked)
		spec := k.named("db")
		spec.Bytes = 200 * mib
		v := d.Create(spec)
		take(t, v.Mount()+"/table", 150*mib)
		takeScheduled(t, v)
		takeScheduled(t, v)
		all := v.Snapshots()
		d.Stop()
		hog := leave(t, d, 60*mib)
		d.Start()
		sandbox.Await(t, "the lack is reported", func() bool { return v.Problems() == "RoomShort" })
		if out, _ := d.TryRun("status"); strings.Contains(out, "No problems") {
			t.Errorf("status says:\n%s", out)
		}
		wantEqual(t, "snapshots", v.Snapshots(), all...)
		rig.Check(t, os.Remove(hog))
		sandbox.Await(t, "the problem is over", func() bool { return v.Problems() == "" })
	})
}

// takeScheduled has a volume's schedule take exactly one snapshot, and prune none.
func takeScheduled(t *testing.T, v rig.Volume) {
	t.Helper()
	before := v.Snapshots()
	finish := v.Driver.Hold("snapshot.intent.before", func() error { return v.Schedule("1s=10") })
	rig.Check(t, errors.Join(v.Schedule("none"), finish()))
	sandbox.Await(t, "the snapshot is there", func() bool {
		now := v.Snapshots()
		return len(now) > 0 && !slices.Contains(before, now[len(now)-1])
	})
}

// settle has the filesystem count its free space exactly.
func settle(t *testing.T, d *rig.Driver) {
	t.Helper()
	rig.Check(t, durable.SyncFilesystem(d.DataDir))
	rig.Check(t, filesystem.FlushFrees(d.DataDir))
}
