package tree_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

const (
	page = 4096
	mib  = 1 << 20
)

func onDisksThatShare(t *testing.T, test func(t *testing.T, dir string)) {
	for _, disk := range []struct{ name, filesystem, options string }{
		{"xfs", "xfs", ""}, {"btrfs", "btrfs", ""}, {"compressed btrfs", "btrfs", "compress-force=zlib"},
	} {
		t.Run(disk.name, func(t *testing.T) {
			dir := sandbox.Disk(t, disk.filesystem, 1024*mib)
			if disk.options != "" {
				sandbox.Run(t, "mount", "-o", "remount,"+disk.options, dir)
			}
			test(t, dir)
		})
	}
}

// scribbler changes an image in each way that a loop device and the driver do, and keeps what it should hold.
type scribbler struct {
	file, direct *os.File
	buffer       []byte // aligned for direct I/O
	random       *rand.Rand
	want         []byte
}

func newScribbler(t *testing.T, path string, size int) *scribbler {
	t.Helper()
	seed := rand.Uint64()
	t.Log("seed", seed)
	s := &scribbler{file: open(t, path), random: rand.New(rand.NewPCG(seed, 0)), want: make([]byte, size)}
	var err error
	s.direct, err = os.OpenFile(path, os.O_RDWR|unix.O_DIRECT, 0)
	must(t, err)
	s.buffer, err = unix.Mmap(-1, 0, 8*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	must(t, err, s.file.Truncate(int64(size)), unix.Fallocate(int(s.file.Fd()), 0, 0, int64(size/2)))
	t.Cleanup(func() { must(t, s.direct.Close(), unix.Munmap(s.buffer)) })
	return s
}

func (s *scribbler) change() error {
	unit := []int{512, page, page}[s.random.IntN(3)]
	length := unit * (1 + s.random.IntN(8))
	offset := unit * s.random.IntN((len(s.want)-length)/unit+1)
	if s.random.IntN(50) == 0 {
		offset = len(s.want) - length
	}
	switch kind, fd := s.random.IntN(100), int(s.file.Fd()); {
	case kind < 10:
		clear(s.want[offset : offset+length])
		return unix.Fallocate(fd, unix.FALLOC_FL_KEEP_SIZE|unix.FALLOC_FL_PUNCH_HOLE, int64(offset), int64(length))
	case kind < 15:
		clear(s.want[offset : offset+length])
		return unix.Fallocate(fd, unix.FALLOC_FL_KEEP_SIZE|unix.FALLOC_FL_ZERO_RANGE, int64(offset), int64(length))
	case kind < 20:
		return unix.Fallocate(fd, unix.FALLOC_FL_KEEP_SIZE, int64(offset), int64(length))
	case kind < 21:
		s.want = append(s.want, make([]byte, length)...)
		return s.file.Truncate(int64(len(s.want)))
	default:
		// The text repeats, so that btrfs compresses it.
		data, text := s.buffer[:length], s.random.Uint64()
		for i := range data {
			data[i] = byte(text >> (i % 7 * 8))
		}
		copy(s.want[offset:], data)
		file := s.file
		if kind < 40 && offset%512 == 0 {
			file = s.direct
		}
		_, err := file.WriteAt(data, int64(offset))
		return err
	}
}

func (s *scribbler) changeOften(t *testing.T, times int) {
	t.Helper()
	for range times {
		must(t, s.change())
	}
}

// repeatedly runs step in the background, at least once, until stop is called.
func repeatedly(t *testing.T, step func() error) (stop func()) {
	var stopped atomic.Bool
	var running sync.WaitGroup
	running.Go(func() {
		for last := false; !last; last = stopped.Load() {
			if err := step(); err != nil {
				t.Error(err)
				return
			}
		}
	})
	stop = func() { stopped.Store(true); running.Wait() }
	t.Cleanup(stop)
	return stop
}

func wantBytes(t *testing.T, got, want []byte) {
	t.Helper()
	if bytes.Equal(got, want) {
		return
	}
	at := 0
	for at < min(len(got), len(want)) && got[at] == want[at] {
		at++
	}
	t.Fatalf("got %d bytes and want %d, which first differ at %d", len(got), len(want), at)
}

func catchUp(t *testing.T, clone *tree.Clone) int {
	t.Helper()
	extents, err := clone.CatchUp(t.Context())
	must(t, err)
	return extents
}

func TestACloneMadeDuringWritesEqualsItsSource(t *testing.T) {
	onDisksThatShare(t, func(t *testing.T, dir string) {
		source := newScribbler(t, dir+"/image", 16*mib)
		source.changeOften(t, 1000)
		var earlier *os.File
		var earlierWant []byte
		for round := range 6 {
			to, err := os.CreateTemp(dir, "clone")
			must(t, err)
			stop := repeatedly(t, source.change)
			clone, err := tree.NewClone(source.file, to)
			must(t, err)
			for range round % 3 {
				catchUp(t, clone)
			}
			stop()
			if earlier != nil {
				// Its blocks become free, for the writes that follow to take.
				wantBytes(t, contents(t, earlier), earlierWant)
				must(t, earlier.Close(), os.Remove(earlier.Name()), unix.Syncfs(int(to.Fd())))
			}
			// Some of these are still only in memory when the clone is finished.
			source.changeOften(t, 100)
			must(t, clone.Finish(t.Context()))
			wantBytes(t, contents(t, to), source.want)
			wantBytes(t, contents(t, source.file), source.want)
			earlier, earlierWant = to, slices.Clone(source.want)
		}
		must(t, earlier.Close())
	})
}

// striped returns an image in which every other page is an extent.
func striped(t *testing.T, path string, extents int) *os.File {
	t.Helper()
	file := open(t, path)
	must(t, file.Truncate(int64(2*extents*page)))
	for i := range extents {
		_, err := file.WriteAt(bytes.Repeat([]byte{1}, page), int64(2*i*page))
		must(t, err)
	}
	return file
}

func TestACloneCatchesUpWithOnlyWhatChanged(t *testing.T) {
	const extents = 2048
	dir := sandbox.Disk(t, "xfs", 512*mib)
	from := striped(t, dir+"/image", extents)
	clone, err := tree.NewClone(from, open(t, dir+"/clone"))
	must(t, err)
	if first, second := catchUp(t, clone), catchUp(t, clone); first < extents-16 || second != 0 {
		t.Errorf("it cloned %d of %d extents, and then %d with nothing changed", first, extents, second)
	}
	for _, at := range []int64{0, 701 * page, 4000 * page} {
		_, err := from.WriteAt([]byte("new"), at)
		must(t, err)
	}
	if got := catchUp(t, clone); got != 3 {
		t.Errorf("it cloned %d extents after 3 writes", got)
	}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if err := clone.Finish(ended); !errors.Is(err, context.Canceled) {
		t.Errorf("after its context has ended: %v", err)
	}
}

func TestACloneShowsOneInstantThoughItsSourceDoesNotHoldStill(t *testing.T) {
	const extents = 2048
	onDisksThatShare(t, func(t *testing.T, dir string) {
		from, to := striped(t, dir+"/image", extents), open(t, dir+"/clone")
		clone, err := tree.NewClone(from, to)
		must(t, err)
		catchUp(t, clone)
		// This gives Finish enough to do for writes to fall between its pieces.
		striped(t, from.Name(), extents)
		const first, last = page, (2*extents - 1) * page
		var count byte
		stop := repeatedly(t, func() error {
			count++
			_, err := from.WriteAt([]byte{count}, first)
			_, lastErr := from.WriteAt([]byte{count}, last)
			return cmp.Or(err, lastErr)
		})
		must(t, clone.Finish(t.Context()))
		stop()
		if got := contents(t, to); got[first]-got[last] > 1 {
			t.Errorf("the clone has write %d at its start and write %d at its end", got[first], got[last])
		}
	})
}

func TestACloneReplacesTheStartOfALongerFile(t *testing.T) {
	onDisksThatShare(t, func(t *testing.T, dir string) {
		from, to := sparseImage(t, dir, 2*mib), usedImage(t, dir, 3*mib)
		clone, err := tree.NewClone(from, to)
		must(t, err)
		catchUp(t, clone)
		must(t, clone.Finish(t.Context()))
		wantBytes(t, contents(t, to), append(contents(t, from), bytes.Repeat([]byte{0xee}, mib)...))
	})
}

func TestFilesThatCannotShareAreLeftAlone(t *testing.T) {
	xfs, ext4 := sandbox.Disk(t, "xfs", 512*mib), sandbox.Disk(t, "ext4", 32*mib)
	for name, c := range map[string]struct {
		from, to string
		size     int64
	}{
		"no reflinks":           {ext4, ext4, mib},
		"two disks":             {ext4, xfs, mib},
		"a partly filled block": {xfs, xfs, mib + 512},
	} {
		t.Run(name, func(t *testing.T) {
			to := usedImage(t, c.to, 2*mib)
			if _, err := tree.NewClone(sparseImage(t, c.from, c.size), to); !errors.Is(err, errors.ErrUnsupported) {
				t.Errorf("got %v", err)
			}
			wantBytes(t, contents(t, to), bytes.Repeat([]byte{0xee}, 2*mib))
		})
	}
}
