package safety

import (
	"cmp"
	"errors"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

const (
	reserveBytes = 32 * rig.MiB
	sourceBytes  = 40 * rig.MiB
)

// tightDisk is a driver with a source of sourceBytes, and a snapshot and an archive of it.
type tightDisk struct {
	*rig.Driver
	disk     string
	spec     rig.Spec
	source   rig.Volume
	snapshot string
}

func newTightDisk(t *testing.T, k kind) tightDisk {
	disk := sandbox.Disk(t, "ext4", 256*rig.MiB, "-m", "0")
	d := newDriver(t, "--reserve", "32MiB", "--overcommit", "100")
	d.DataDir, k.spec.Bytes = disk+"/data", 64*rig.MiB
	source := d.Start().Create(k.named("source"))
	put(t, fileIn(source, source.Mount()), strings.Repeat("x", sourceBytes))
	source.Unmount()
	snapshot, err := source.Snapshot("snapshot", nil)
	rig.Check(t, err)
	d.Run("volume", "export", "source", d.Dir+"/archive.tar")
	return tightDisk{d, disk, k.named("copy"), source, snapshot}
}

func (d tightDisk) free() int64 {
	usage, _ := volume.StatFilesystem(d.disk)
	return usage.AvailableBytes
}

// tighten leaves room for half the source above the reserve.
func (d tightDisk) tighten(t *testing.T) {
	file, err := os.Create(d.disk + "/neighbour")
	rig.Check(t, err)
	rig.Check(t, sandbox.Append(file, d.free()-reserveBytes-sourceBytes/2))
	rig.Check(t, file.Close())
}

// lowest watches the free space until the returned function is called.
func (d tightDisk) lowest() func() int64 {
	var done atomic.Bool
	result := make(chan int64)
	go func() {
		least := d.free()
		for !done.Load() {
			least = min(least, d.free())
		}
		result <- least
	}()
	return func() int64 {
		done.Store(true)
		return <-result
	}
}

func (d tightDisk) copies() map[string]func() error {
	create := func(change func(*rig.Spec)) func() error {
		return func() error {
			spec := d.spec
			change(&spec)
			_, err := d.TryCreate(spec)
			return err
		}
	}
	return map[string]func() error{
		"restore": create(func(spec *rig.Spec) { spec.FromSnapshot = d.snapshot }),
		"clone":   create(func(spec *rig.Spec) { spec.FromVolume = d.source.ID }),
		"snapshot": func() error {
			_, err := d.source.Snapshot("another", nil)
			return err
		},
	}
}

var copiedKinds = []kind{plainDir, byID, ext4Image, rawImage}

func TestACopyThatDoesNotFitIsRefusedBeforeItBegins(t *testing.T) {
	t.Parallel()
	eachKind(t, copiedKinds, func(t *testing.T, k kind) {
		d := newTightDisk(t, k)
		d.tighten(t)
		for name, try := range d.copies() {
			passed := d.Trace()
			rig.WantError(t, try(), codes.ResourceExhausted, "reserve")
			if slices.Contains(passed(), "create.copy.before") || slices.Contains(passed(), "snapshot.copy.before") {
				t.Errorf("the %s was begun", name)
			}
		}
	})
}

func TestACopyStopsAtTheReserveIfTheDiskFillsMeanwhile(t *testing.T) {
	t.Parallel()
	eachKind(t, copiedKinds, func(t *testing.T, k kind) {
		d := newTightDisk(t, k)
		for name, point := range map[string]string{"restore": "create.copy.before", "snapshot": "snapshot.copy.before"} {
			release := d.Hold(point, d.copies()[name])
			d.tighten(t)
			rig.WantError(t, release(), codes.ResourceExhausted, "reserve")
			rig.Check(t, os.Remove(d.disk+"/neighbour"))
			sandbox.Await(t, "the trash is empty", func() bool { return len(d.Entries("trash")) == 0 })
		}
	})
}

func TestAnImportStopsAtTheReserve(t *testing.T) {
	t.Parallel()
	eachKind(t, copiedKinds, func(t *testing.T, k kind) {
		d := newTightDisk(t, k)
		d.tighten(t)
		args := []string{"volume", "import", "copy", d.Dir + "/archive.tar", "--size", "64MiB"}
		for key, value := range k.spec.Params {
			args = append(args, "--param", key+"="+value)
		}
		if k.spec.Block {
			args = append(args, "--block")
		}
		lowest := d.lowest()
		out, err := d.TryRun(args...)
		// The filesystem's own blocks for extents and the like are not counted in advance.
		if least := lowest(); err == nil || !strings.Contains(out, "reserve") || least < reserveBytes-rig.MiB {
			t.Errorf("the disk was down to %d bytes, and the import gave %v: %s", least, err, out)
		}
	})
}

func TestACopyThatSharesItsBlocksNeedsNoRoomForThem(t *testing.T) {
	t.Parallel()
	disk := sandbox.Disk(t, "xfs", 400*rig.MiB)
	d := tightDisk{Driver: newDriver(t, "--reserve", "32MiB"), disk: disk}
	d.DataDir = disk + "/data"
	source := d.Start().Create(plainDir.named("source"))
	rig.Write(t, source.Path()+"/file", strings.Repeat("x", 2*sourceBytes))
	d.tighten(t)
	d.Create(rig.Spec{Name: "copy", FromVolume: source.ID})
}

func TestThickCopiesThatAreAdmittedSideBySideLeaveTheReserve(t *testing.T) {
	t.Parallel()
	d := newTightDisk(t, rawImage)
	file, err := os.Create(d.disk + "/neighbour")
	rig.Check(t, err)
	rig.Check(t, errors.Join(sandbox.Append(file, d.free()-reserveBytes-100*rig.MiB), file.Close()))
	passed, results := d.Trace(), make(chan error)
	d.Arm("create.intent.before", "hold")
	for _, name := range []string{"first", "second"} {
		go func() {
			_, err := d.TryCreate(rig.Spec{Name: name, Block: true, FromSnapshot: d.snapshot})
			results <- err
		}()
	}
	sandbox.Await(t, "both are admitted", func() bool { return strings.Count(strings.Join(passed(), " "), "create.intent.before") == 2 })
	d.Disarm("create.intent.before")
	firstErr, secondErr := <-results, <-results
	rig.WantError(t, cmp.Or(firstErr, secondErr), codes.ResourceExhausted, "reserve")
	if len(d.List()) != 2 || d.free() < reserveBytes {
		t.Errorf("the volumes are %q, and %d bytes are free", d.List(), d.free())
	}
}
