package undo

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// keepOverwriting writes a file over and over until the test ends, and returns the count of its rounds.
func keepOverwriting(t *testing.T, path string, size int64) *atomic.Int64 {
	var rounds atomic.Int64
	var writer sync.WaitGroup
	t.Cleanup(writer.Wait)
	writer.Go(func() {
		for ; t.Context().Err() == nil; rounds.Add(1) {
			file, err := os.OpenFile(path, os.O_WRONLY, 0)
			if err == nil {
				err = errors.Join(sandbox.Append(file, size), file.Close())
			}
			if err != nil {
				t.Error("the workload has failed:", err)
				return
			}
		}
	})
	return &rounds
}

func TestAQuotaThatIsOverwrittenWithinItsHeadroomIsNotShortOfRoom(t *testing.T) {
	t.Parallel()
	fleet := rig.NewFleet(t)
	primary := fleet.Add(rig.OnBtrfs, "--reserve", "64Mi")
	fleet.Add(rig.OnBtrfs)
	fleet.Start()
	spec := quotaOn("btrfs").named("db", "standbys", "1", "sync-interval", "1h")
	spec.Bytes = 200 * mib
	v := primary.CreateOn(spec, "n1")
	take(t, v.Mount()+"/table", 80*mib)
	rig.Check(t, syncNow(v))
	settle(t, primary.Driver)
	leave(t, primary.Driver, 400*mib)
	takeAllOnOffer(t, primary.Driver)
	rounds := keepOverwriting(t, v.Target()+"/table", 80*mib)
	sandbox.Await(t, "the file has been overwritten many times", func() bool {
		if problems := v.Problems(); strings.Contains(problems, "RoomShort") {
			t.Fatalf("its problems are %q", problems)
		}
		return rounds.Load() >= 12 || t.Failed()
	})
	if strings.Contains(primary.Log(), "gave up what the next sync would have built on") {
		t.Fatal("its next sync is a copy of the whole")
	}
}

func TestAQuotaThatIsOverwrittenHoldsUpNoCreateThatFits(t *testing.T) {
	t.Parallel()
	k := quotaOn("btrfs")
	d, spec := k.start(t, rig.GiB, "--reserve", "64MiB"), k.named("db")
	spec.Bytes = 300 * mib
	v := d.Create(spec)
	take(t, v.Mount()+"/table", 100*mib)
	settle(t, d)
	// The disk has room for 533 MiB beside the reserve and all of the quota.
	other := raw.named("other", "plugin", "image")
	other.Bytes = 480 * mib
	keepOverwriting(t, v.Target()+"/table", 100*mib)
	for range 5 {
		rig.Check(t, d.Create(other).Delete())
	}
}

func TestAThickCopyOfAThinImageOnBtrfsIsOverwrittenWithoutMoreRoom(t *testing.T) {
	t.Parallel()
	k := kind{"raw-on-btrfs", "btrfs", raw.spec}
	d := k.start(t, 512*mib)
	thin := d.Create(k.named("thin", "plugin", "image", "thin", "true"))
	thin.Mount()
	take(t, dataPath(thin), 16*mib)
	rig.Check(t, put(thin, "from the thin one"))
	clone, restored := k.named("clone"), k.named("restored")
	clone.FromVolume, restored.FromSnapshot = thin.ID, snapshot(t, thin, "snapshot")
	copies := []rig.Volume{d.Create(clone), d.Create(restored)}
	for _, v := range copies {
		wantText(t, v, "from the thin one")
		v.Mount()
	}
	rig.Check(t, durable.SyncFilesystem(d.DataDir))
	leave(t, d, 2*mib)
	for _, v := range copies {
		take(t, dataPath(v), 16*mib)
	}
}

func TestAThickImageThatBtrfsCopiesOnWriteKeepsItsRoom(t *testing.T) {
	t.Parallel()
	const size = 96 * mib
	k := kind{"raw-on-btrfs", "btrfs", rig.Spec{Bytes: size, Block: true}}
	d := k.start(t, 512*mib, "--reserve", "16MiB")
	v := d.Create(k.named("old"))
	v.Mount()
	take(t, dataPath(v), size)
	v.Unmount()
	d.Stop()
	// A plain copy is not written in place, and neither is an image of the last release.
	image := filepath.Join(d.DataDir, "volumes", v.UUID())
	sandbox.Run(t, "cp", "--reflink=never", "--sparse=never", image, image+".copy")
	rig.Check(t, os.Rename(image+".copy", image))
	d.Start()
	clone := k.named("clone")
	clone.FromVolume = v.ID
	inPlace, thin := d.Create(clone), d.Create(k.named("thin", "plugin", "image", "thin", "true"))
	const named = " is a thick image that takes new room"
	if out, _ := d.TryRun("doctor"); !strings.Contains(out, "old"+named) || strings.Count(out, named) != 1 {
		t.Fatalf("doctor should name just the old image:\n%s", out)
	}
	rig.Check(t, errors.Join(inPlace.Delete(), thin.Delete()))
	takeAllOnOffer(t, d)
	v.Mount()
	// With a part of each old extent left, btrfs frees none of them.
	file, err := os.OpenFile(dataPath(v), os.O_WRONLY, 0)
	rig.Check(t, err)
	for offset := int64(0); offset < size && err == nil; offset += mib {
		_, err = file.WriteAt(bytes.Repeat([]byte{1}, int(mib/2)), offset)
	}
	rig.Check(t, errors.Join(err, file.Sync(), file.Close()))
}
