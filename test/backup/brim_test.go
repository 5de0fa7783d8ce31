//go:build e2e

package backup

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox/treetest"
)

var brimSeed = flag.Uint64("brim-seed", 0, "the seed for the volumes that are filled to the brim; 0 for a random one")

// filler makes files that take more room once they are restored.
type filler struct {
	random *rand.Rand
	noise  *rand.ChaCha8
	dir    string
	count  int
}

func (f *filler) create(fill func(*os.File) error) error {
	f.count++
	file, err := os.Create(filepath.Join(f.dir, fmt.Sprint(f.count)))
	if err != nil {
		return err
	}
	if err = errors.Join(fill(file), file.Close()); err != nil {
		// btrfs keeps the time of a write that has failed only in memory.
		_ = os.Chtimes(file.Name(), time.Now(), time.Now())
	}
	return err
}

func (f *filler) writeNoise(file *os.File, at int64, length int) error {
	data := make([]byte, length)
	_, _ = f.noise.Read(data)
	_, err := file.WriteAt(data, at)
	return err
}

func (f *filler) sparse(file *os.File) (err error) {
	stride := int64(64<<10) << f.random.IntN(6)
	for at := int64(0); at < 24*mib && err == nil; at += stride {
		err = f.writeNoise(file, at, 4096)
	}
	return err
}

func (f *filler) compressible(file *os.File) error {
	_ = unix.Fsetxattr(int(file.Fd()), "btrfs.compression", []byte("zstd"), 0) // Only btrfs compresses.
	_, err := file.Write(bytes.Repeat([]byte(fmt.Sprintln("line", f.count)), 100_000+f.random.IntN(400_000)))
	return err
}

// cloned makes a file, and clones of it where the filesystem can.
func (f *filler) cloned(file *os.File) error {
	err := f.writeNoise(file, 0, 2*mib)
	for n := 4 + f.random.IntN(8); n > 0 && err == nil; n-- {
		err = f.create(func(clone *os.File) error {
			_ = unix.IoctlFileClone(int(clone.Fd()), int(file.Fd()))
			return nil
		})
	}
	return err
}

func (f *filler) tiny(*os.File) (err error) {
	for n := 200 + f.random.IntN(600); n > 0 && err == nil; n-- {
		err = f.create(func(file *os.File) error { return f.writeNoise(file, 0, f.random.IntN(3)*20) })
	}
	return err
}

// fill makes files of each kind, and then fills the rest. A volume without a limit gets its size.
func (f *filler) fill(t *testing.T, size int64) {
	t.Helper()
	kinds := []func(*os.File) error{f.sparse, f.compressible, f.cloned, f.tiny, f.sparse, f.cloned}
	f.random.Shuffle(len(kinds), func(i, j int) { kinds[i], kinds[j] = kinds[j], kinds[i] })
	for _, kind := range kinds {
		if err := f.create(kind); !sandbox.Full(err) {
			rig.Check(t, err)
		}
	}
	// One block of noise is repeated, so that the repository stays small.
	block := make([]byte, mib)
	_, _ = f.noise.Read(block)
	err := f.create(func(file *os.File) (err error) {
		for written := int64(0); written < size && err == nil; written += mib {
			_, err = file.Write(block)
		}
		return err
	})
	if !sandbox.Full(err) {
		rig.Check(t, err)
	}
}

func TestVolumesThatAreFullToTheBrimComeBackEqual(t *testing.T) {
	seed := *brimSeed
	if seed == 0 {
		seed = rand.Uint64()
	}
	t.Log("-brim-seed", seed)
	t.Parallel()
	d := newNode(t, newRepository(t), sandbox.QuotaDisk(t, "btrfs", 6*rig.GiB)).Start()
	xfs := image("xfs")
	xfs.Filesystem, xfs.Bytes = "xfs", 300*mib
	var volumes []rig.Volume
	var wants []treetest.Survey
	for i, s := range []rig.Spec{spec("mkdir"), image("ext4"), xfs, spec("quota", "plugin", "quota"), spec("executable", "plugin", "by-id"), spec("device", "plugin", "device")} {
		f := &filler{random: rand.New(rand.NewPCG(seed, uint64(i))), noise: rand.NewChaCha8([32]byte{byte(seed), byte(i)})}
		if s.Filesystem != "xfs" {
			s.Bytes = 16 * mib
		}
		v := d.Create(s)
		grown := s.Bytes + int64(4+f.random.IntN(12))*mib
		_, err := v.Expand(grown)
		rig.Check(t, err)
		f.dir = v.Mount()
		f.fill(t, grown)
		volumes, wants = append(volumes, v), append(wants, treetest.Of(t, f.dir))
		v.Unmount()
		backUp(t, d, v.ID)
	}
	d.Run("backup", "verify", "ext4")

	d.Stop()
	sandbox.Release(d.Dir)
	d.DataDir = filepath.Join(sandbox.QuotaDisk(t, "btrfs", 6*rig.GiB), "data")
	d.Start().Run("backup", "restore", "--all")
	for i, v := range volumes {
		t.Logf("%s has %d files, and has come back with %d MiB", v.Name, len(wants[i]), v.Size()/mib)
		wantTree(t, v, wants[i])
	}
}

// An expanded ext4 keeps the many inodes of a small one, and a new one of its size has a quarter of them.
func TestAVolumeWithMoreFilesThanANewOneOfItsSizeComesBack(t *testing.T) {
	d, _ := start(t)
	v := d.Create(image("db", "thin", "true"))
	_, err := v.Expand(512 * mib)
	rig.Check(t, err)
	const files = 34_000
	root := v.Mount()
	for i := range files {
		rig.Check(t, unix.Mknod(fmt.Sprint(root, "/", i), unix.S_IFREG|0o600, 0))
	}
	restored := restoreAs(t, d, backUp(t, d, v.ID), v.Spec, "restored")
	if entries, err := os.ReadDir(restored.Mount()); len(entries) != files {
		t.Errorf("it has %d files: %v", len(entries), err)
	}
}

func TestARestoreGrowsOnlyIfItsFilesDoNotFit(t *testing.T) {
	d, _ := start(t)
	for _, c := range []struct {
		stride, length int64 // of a file with a little data at each stride
		isGrown        bool
	}{{2 * mib, 200 * mib, false}, {256 << 10, 100 * mib, true}} {
		v := d.Create(image(fmt.Sprint("stride-", c.stride)))
		file, err := os.Create(v.Mount() + "/sparse")
		for at := int64(0); at < c.length && err == nil; at += c.stride {
			_, err = file.WriteAt([]byte("data"), at)
		}
		rig.Check(t, errors.Join(err, file.Close()))
		want := treetest.Of(t, v.Target())
		restored := d.Create(from(backUp(t, d, v.ID), image("again-"+v.Name)))
		if wantTree(t, restored, want); restored.Size() > v.Size() != c.isGrown {
			t.Errorf("%s has %d MiB", restored.Name, restored.Size()/mib)
		}
	}
}
