//go:build e2e

package bench

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func startOn(b *testing.B, disk string) *rig.Driver {
	d := rig.New(b)
	d.DataDir = filepath.Join(disk, "data")
	return d.Start()
}

func BenchmarkImageSnapshot(b *testing.B) {
	d := startOn(b, sandbox.Disk(b, "xfs", 8*rig.GiB))
	snapshotOfFull := func(bytes int64) side {
		v := d.Create(rig.Spec{Name: rand.Text(), Bytes: bytes, Params: rig.Params{"plugin": "image"}})
		// It ends with an error, when the volume is full.
		_ = exec.Command("dd", "if=/dev/urandom", "of="+v.Mount()+"/data", "bs=1M").Run()
		return func() float64 {
			var id string
			var err error
			unix.Sync()
			took := milliseconds(func() { id, err = v.Snapshot("s", nil) })
			rig.Check(b, errors.Join(err, d.DeleteSnapshot(id)))
			return took
		}
	}
	compare("Time to snapshot a full image, 2 GiB against 64 MiB", "ms", snapshotOfFull(2*rig.GiB), snapshotOfFull(64*rig.MiB))
}

const files = 50_000

// writeFiles fills a directory with that many files of random bytes.
func writeFiles(b *testing.B, root string, bytes int) {
	const perDirectory = 250
	content := make([]byte, bytes)
	for i := range files {
		dir := filepath.Join(root, fmt.Sprint(i/perDirectory))
		_, _ = rand.Read(content) // It never fails.
		rig.Check(b, os.MkdirAll(dir, 0o755))
		rig.Check(b, os.WriteFile(filepath.Join(dir, fmt.Sprint(i)), content, 0o644))
	}
}

func BenchmarkManyFiles(b *testing.B) {
	d := rig.Start(b)
	source := d.Create(rig.Spec{Name: "source"})
	writeFiles(b, source.Path(), 1024)
	// Nothing is removed until all is copied: ext4 is slow to reuse inodes that were freed just now.
	var clones []rig.Volume
	speed := func(copyAll func()) side {
		return func() float64 {
			unix.Sync()
			return files * 1000 / milliseconds(copyAll)
		}
	}
	compare("Clone of 50,000 small files, against cp -a and a sync", "files a second",
		speed(func() { clones = append(clones, d.Create(rig.Spec{Name: rand.Text(), FromVolume: source.ID})) }),
		speed(func() {
			sandbox.Run(b, "cp", "-a", source.Path(), filepath.Join(d.Dir, rand.Text()))
			sandbox.Run(b, "sync", "-f", d.Dir)
		}))

	deletion := func(next func() rig.Volume) side {
		return func() float64 {
			v := next()
			sandbox.Await(b, "the trash is empty", func() bool { return len(d.Entries("trash")) == 0 })
			unix.Sync()
			return milliseconds(func() { rig.Check(b, v.Delete()) })
		}
	}
	compare("Time to delete that volume, against an empty one", "ms",
		deletion(func() (v rig.Volume) { v, clones = clones[0], clones[1:]; return v }),
		deletion(func() rig.Volume { return d.Create(rig.Spec{Name: "empty"}) }))
}

type fioJob struct {
	name string
	args []string
}

var fioJobs = []fioJob{
	{"sequential writes", []string{"--rw=write", "--bs=1M", "--end_fsync=1"}},
	{"random 4 KiB reads", []string{"--rw=randread", "--bs=4k", "--runtime=1"}},
	{"synced 4 KiB writes", []string{"--rw=randwrite", "--bs=4k", "--fdatasync=1", "--runtime=1"}},
}

func (job fioJob) in(b *testing.B, dir string) side {
	return func() float64 {
		args := append([]string{"--name=job", "--directory=" + dir, "--size=256M", "--direct=1", "--output-format=json"}, job.args...)
		out, err := exec.Command("fio", args...).Output()
		rig.Check(b, err)
		var result struct {
			Jobs []struct{ Read, Write struct{ IOPS float64 } }
		}
		rig.Check(b, json.Unmarshal(out, &result))
		return result.Jobs[0].Read.IOPS + result.Jobs[0].Write.IOPS
	}
}

// BenchmarkDataPath compares each kind of volume with a plain directory on the same disk.
func BenchmarkDataPath(b *testing.B) {
	sandbox.NeedRoot(b)
	sandbox.NeedTools(b, "fio")
	btrfs := sandbox.Disk(b, "btrfs", 6*rig.GiB)
	sandbox.Run(b, "btrfs", "quota", "enable", btrfs)
	plain := sandbox.Dir(b)
	drivers := map[string]*rig.Driver{plain: startOn(b, plain), btrfs: startOn(b, btrfs)}
	for _, kind := range []struct{ plugin, filesystem, disk string }{
		{"mkdir", "", plain}, {"quota", "btrfs", btrfs}, {"image", "ext4", plain}, {"image", "xfs", plain},
	} {
		v := drivers[kind.disk].Create(rig.Spec{Name: rand.Text(), Bytes: 2 * rig.GiB, Filesystem: kind.filesystem, Params: rig.Params{"plugin": kind.plugin}})
		for _, job := range fioJobs {
			compare(fmt.Sprintf("%s %s: %s, against the disk", kind.plugin, kind.filesystem, job.name), "a second", job.in(b, v.Mount()), job.in(b, kind.disk))
		}
		v.Unmount()
		rig.Check(b, v.Delete())
	}
}
