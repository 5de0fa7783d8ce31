// Package undo tests the real binary's schedules, reverts, undeletes, groups, inline volumes and rules for room.
package undo

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

const mib = rig.MiB

func TestMain(m *testing.M) { rig.Main(m) }

// kind is a sort of volume, and the filesystem of the disk that it is on.
type kind struct {
	name, disk string
	spec       rig.Spec
}

var (
	directory  = kind{"mkdir", "ext4", rig.Spec{Bytes: 16 * mib}}
	executable = kind{"executable", "ext4", rig.Spec{Bytes: 16 * mib, Params: rig.Params{"plugin": "by-name"}}}
	copied     = kind{"image-on-ext4", "ext4", rig.Spec{Bytes: 32 * mib, Filesystem: "ext4", Params: rig.Params{"plugin": "image"}}}
	shared     = kind{"image-on-xfs", "xfs", copied.spec}
	xfsImage   = kind{"xfs-image-on-xfs", "xfs", rig.Spec{Bytes: 300 * mib, Filesystem: "xfs", Params: rig.Params{"plugin": "image", "thin": "true"}}}
	raw        = kind{"raw-on-xfs", "xfs", rig.Spec{Bytes: 16 * mib, Block: true}}
	device     = kind{"device", "ext4", rig.Spec{Bytes: 32 * mib, Filesystem: "ext4", Params: rig.Params{"plugin": "device"}}}
	rawDevice  = kind{"raw-device", "ext4", rig.Spec{Bytes: 16 * mib, Block: true, Params: rig.Params{"plugin": "device"}}}
)

func quotaOn(filesystem string) kind {
	return kind{"quota-on-" + filesystem, filesystem, rig.Spec{Bytes: 16 * mib, Params: rig.Params{"plugin": "quota"}}}
}

// allKinds are, under emulation, only those that no other kernel here can have.
func allKinds() (kinds []kind) {
	if !sandbox.InVM() {
		kinds = []kind{directory, executable, copied, shared, xfsImage, raw, device, rawDevice}
	}
	for _, filesystem := range sandbox.QuotaKinds() {
		kinds = append(kinds, quotaOn(filesystem))
	}
	return kinds
}

func each(t *testing.T, kinds []kind, test func(t *testing.T, k kind)) {
	t.Parallel()
	for _, k := range kinds {
		t.Run(k.name, func(t *testing.T) {
			t.Parallel()
			test(t, k)
		})
	}
}

// start runs a driver whose data directory is on a new disk.
func (k kind) start(t *testing.T, diskBytes int64, args ...string) *rig.Driver {
	t.Helper()
	makeDisk := func() string { return sandbox.Disk(t, k.disk, diskBytes) }
	if k.spec.Params["plugin"] == "quota" {
		makeDisk = func() string { return sandbox.QuotaDisk(t, k.disk, diskBytes) }
	}
	disk := makeDisk()
	d := rig.New(t, args...)
	d.DataDir = filepath.Join(disk, "data")
	d.Plugin("by-name", rig.ByName(""))
	d.Plugin("device", rig.DevicePlugin)
	return d.Start()
}

const roomy = 4 * rig.GiB

// named returns the spec, with more parameters as keys and values in turn.
func (k kind) named(name string, parameters ...string) rig.Spec {
	spec := k.spec
	spec.Name, spec.Params = name, maps.Collect(maps.All(spec.Params))
	for pair := range slices.Chunk(parameters, 2) {
		spec.Params[pair[0]] = pair[1]
	}
	return spec
}

func dataPath(v rig.Volume) string {
	if v.Block {
		return v.Target()
	}
	return v.Target() + "/file"
}

const textBytes = 32

// put writes a text to a mounted volume and syncs it.
func put(v rig.Volume, text string) error {
	file, err := os.OpenFile(dataPath(v), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(file, "%-*s", textBytes, text)
	return errors.Join(err, file.Sync(), file.Close())
}

// store is put for a volume that is not mounted.
func store(t *testing.T, v rig.Volume, text string) rig.Volume {
	t.Helper()
	v.Mount()
	rig.Check(t, put(v, text))
	v.Unmount()
	return v
}

// load returns the text of a volume that is not mounted.
func load(t *testing.T, v rig.Volume) string {
	t.Helper()
	v.Mount()
	defer v.Unmount()
	file, err := os.Open(dataPath(v))
	rig.Check(t, err)
	text := make([]byte, textBytes)
	_, err = io.ReadFull(file, text)
	rig.Check(t, errors.Join(err, file.Close()))
	return strings.TrimSpace(string(text))
}

func wantText(t *testing.T, v rig.Volume, want string) {
	t.Helper()
	if got := load(t, v); got != want {
		t.Fatalf("volume %s holds %q, want %q", v.Name, got, want)
	}
}

// loadSnapshot returns the text in a snapshot of a volume.
func loadSnapshot(t *testing.T, of rig.Volume, id string) string {
	t.Helper()
	spec := of.Spec
	spec.Name, spec.FromSnapshot, spec.Bytes = "restored-"+rand.Text(), id, 0
	spec.Params = maps.Clone(spec.Params)
	delete(spec.Params, "snapshot-schedule")
	v := of.Driver.Create(spec)
	text := load(t, v)
	rig.Check(t, v.Delete())
	return text
}

func snapshot(t *testing.T, v rig.Volume, name string) string {
	t.Helper()
	id, err := v.Snapshot(name, nil)
	rig.Check(t, err)
	return id
}

// keepWriting writes the numbers from 1 to each of some mounted volumes in turn, until the result is called.
func keepWriting(t *testing.T, volumes ...rig.Volume) (stop func()) {
	t.Helper()
	round := func(n int) (err error) {
		for _, v := range volumes {
			err = errors.Join(err, put(v, strconv.Itoa(n)))
		}
		return err
	}
	rig.Check(t, round(1))
	var stopping atomic.Bool
	var writer sync.WaitGroup
	writer.Go(func() {
		for n := 2; !stopping.Load(); n++ {
			if err := round(n); err != nil {
				t.Error("the workload failed:", err)
				return
			}
		}
	})
	stop = func() {
		stopping.Store(true)
		writer.Wait()
	}
	t.Cleanup(stop)
	return stop
}

func wantEqual[T comparable](t *testing.T, what string, got []T, want ...T) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

var ports atomic.Int32

// metricsAddress is free, since the tests have a network to themselves.
func metricsAddress() string { return fmt.Sprint("127.0.0.1:", 9000+ports.Add(1)) }
