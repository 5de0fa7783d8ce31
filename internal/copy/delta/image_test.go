package delta

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestImagesFollowARandomHistoryInBothDirections(t *testing.T) {
	checkpointsEvery(t, 256*kib)
	for seed, kinds := range [][2]string{{"xfs", "btrfs"}, {"compressed", "xfs"}} {
		t.Run(kinds[0]+" and "+kinds[1], func(t *testing.T) {
			d := newDice(uint64(seed))
			here, there := disk(t, kinds[0]), disk(t, kinds[1])
			newImage(t, here+"/live", nil)
			newImage(t, there+"/0", d.bytes(mib))
			for generation := 1; generation <= 40; generation++ {
				older, newer := fmt.Sprint("/", generation-1), fmt.Sprint("/", generation)
				for range d.IntN(12) {
					d.scribble(t, here+"/live", []int64{1500, 3 * mib, 3 * mib, 3 * mib}[generation/4%4])
				}
				base := ""
				if generation > 1 {
					wantEqual(t, here+older, here+"/live", sameBytes(t, here+older, here+"/live"))
					if d.IntN(8) > 0 {
						base = here + older
					}
				}
				d.transferBadly(t, base, cloneImage(t, here+"/live", here+newer), cloneImage(t, there+older, there+newer))
				if !sameBytes(t, here+newer, there+newer) {
					t.Fatalf("generation %d differs", generation)
				}
				if d.IntN(3) == 0 {
					must(t, os.Remove(here+"/live"))
					here, there = there, here
					cloneImage(t, here+newer, here+"/live")
				}
			}
		})
	}
}

const page = 8 * kib

// rewritePages changes one page in each hundred, and returns how many bytes that is.
func (d dice) rewritePages(t testing.TB, path string, size int) (changed int) {
	t.Helper()
	for first := 0; first+100*page <= size; first += 100 * page {
		writeAt(t, path, d.bytes(page), int64(first+d.IntN(100)*page))
		changed += page
	}
	return changed
}

func TestImages(t *testing.T) {
	const size = 16 * mib
	onDisks(t, func(t *testing.T, dir string) {
		d := newDice(1)
		live := newImage(t, dir+"/live", d.bytes(size))
		base := cloneImage(t, live, dir+"/base")
		same := cloneImage(t, live, dir+"/same")
		changed := d.rewritePages(t, live, size)
		target := cloneImage(t, live, dir+"/target")

		t.Run("only changed pages are read and sent", func(t *testing.T) {
			var stream []byte
			wantAtMost(t, "read", bytesRead(t, func() { stream = streamOf(t, base, target, 0) }), changed*11/10)
			wantAtMost(t, "sent", len(stream), changed*11/10)
		})
		t.Run("nothing is read or sent of an image that has not changed", func(t *testing.T) {
			wantAtMost(t, "read", bytesRead(t, func() {
				wantAtMost(t, "sent", len(streamOf(t, base, same, 0)), 100)
				wantEqual(t, base, same, true)
			}), kib)
		})
		t.Run("the size is estimated without reading", func(t *testing.T) {
			for _, base := range []string{base, ""} {
				for _, from := range []int64{0, size / 2} {
					var estimated int64
					var err error
					wantAtMost(t, "read", bytesRead(t, func() { estimated, err = Size(t.Context(), base, target, from) }), kib)
					if sent := int64(len(streamOf(t, base, target, from))); err != nil || estimated < sent || estimated > sent*101/100 {
						t.Errorf("estimated %d bytes, %v; %d were sent", estimated, err, sent)
					}
				}
			}
		})
		t.Run("a whole over older content shares equal blocks", func(t *testing.T) {
			copied := cloneImage(t, base, dir+"/copy")
			transfer(t, "", target, copied)
			wantAtMost(t, "not shared", unshared(t, base, copied), changed)
			wantEqual(t, target, copied, true)
		})
		t.Run("zeros become holes", func(t *testing.T) {
			zeroed, copied := cloneImage(t, base, dir+"/zeroed"), cloneImage(t, base, dir+"/holes")
			writeAt(t, zeroed, make([]byte, size-mib), 0)
			must(t, os.Truncate(zeroed, 1<<40))
			wantAtMost(t, "sent", transfer(t, base, zeroed, copied), kib)
			wantAtMost(t, "allocated", allocated(t, copied), 2*mib)
			wantEqual(t, zeroed, copied, true)
		})
		t.Run("a first copy resumes", func(t *testing.T) {
			checkpointsEvery(t, mib)
			copied := newImage(t, dir+"/resumed", nil)
			from := interrupt(t, target, copied, size*3/4)
			rest := streamOf(t, "", target, from)
			wantAtMost(t, "sent again", len(rest), size/4+2*mib)
			must(t, Apply(t.Context(), bytes.NewReader(rest), copied, Options{}))
			wantEqual(t, target, copied, true)
		})
		t.Run("the floor stops it", func(t *testing.T) {
			wantFloorKept(t, target, newImage(t, dir+"/stopped", nil))
		})
	}, "xfs", "btrfs")
}

// interrupt applies only so many bytes of a whole, and returns the last checkpoint.
func interrupt(t *testing.T, target, path string, after int) (position int64) {
	t.Helper()
	err := Apply(t.Context(), bytes.NewReader(streamOf(t, "", target, 0)[:after]), path, Options{Checkpoint: func(p int64) error {
		position = p
		return nil
	}})
	if !errors.Is(err, ErrDamaged) {
		t.Fatalf("a cut stream gave %v", err)
	}
	return position
}

// wantFloorKept applies a whole to a disk whose floor leaves room for only 4 MiB.
func wantFloorKept(t *testing.T, target, path string) {
	t.Helper()
	free := func() int64 {
		var st unix.Statfs_t
		sandbox.Run(t, "sync", "-f", path)
		must(t, unix.Statfs(path, &st))
		return int64(st.Bavail) * st.Frsize
	}
	reserve := free() - 4*mib
	floor := &tree.Floor{Dir: path, Bytes: func(int64) int64 { return reserve }}
	if err := Apply(t.Context(), bytes.NewReader(streamOf(t, "", target, 0)), path, Options{Floor: floor}); !errors.Is(err, tree.ErrBelowFloor) {
		t.Errorf("got %v, want ErrBelowFloor", err)
	}
	wantAtMost(t, "taken from the reserve", int(reserve-free()), mib)
}

func TestCompressedDataIsComparedBeforeItIsSent(t *testing.T) {
	const size = 8 * mib
	dir, d := disk(t, "compressed"), newDice(1)
	live := newImage(t, dir+"/live", d.bytes(size))
	base, copied := cloneImage(t, live, dir+"/base"), cloneImage(t, live, dir+"/copy")
	changed := d.rewritePages(t, live, size)
	wantAtMost(t, "sent", transfer(t, base, live, copied), changed*11/10)
	if !sameBytes(t, live, copied) {
		t.Error("the copy differs")
	}
}

func TestEqualAddressesOnTwoDisksProveNothing(t *testing.T) {
	a := newImage(t, disk(t, "xfs")+"/image", newDice(1).bytes(mib))
	b := newImage(t, disk(t, "xfs")+"/image", newDice(2).bytes(mib))
	wantEqual(t, a, b, false)
}

func TestACheckpointSurvivesAPowerCut(t *testing.T) {
	checkpointsEvery(t, mib)
	dir := disk(t, "xfs")
	target, copied := newImage(t, t.TempDir()+"/target", newDice(1).bytes(4*mib)), newImage(t, dir+"/copy", nil)
	from := interrupt(t, target, copied, 3*mib/2)
	sandbox.Run(t, "xfs_io", "-x", "-c", "shutdown", dir)
	sandbox.Run(t, "umount", dir)
	sandbox.Run(t, "mount", "-o", "loop", dir+".img", dir)
	must(t, Apply(t.Context(), bytes.NewReader(streamOf(t, "", target, from)), copied, Options{}))
	if from == 0 || !sameBytes(t, target, copied) {
		t.Errorf("the copy differs after resuming from %d", from)
	}
}

// heapWatcher notes the most memory that is in use while a stream passes.
type heapWatcher struct {
	io.Writer
	passed, most int
}

func liveHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func (h *heapWatcher) Write(p []byte) (int, error) {
	if h.passed += len(p); h.passed > 8*mib {
		h.passed, h.most = 0, max(h.most, liveHeap())
	}
	return h.Writer.Write(p)
}

func TestMemoryIsBounded(t *testing.T) {
	dir, d := disk(t, "xfs"), newDice(1)
	for i := range int64(64) {
		writeAt(t, dir+"/target", d.bytes(mib), i<<30)
	}
	copied, before := newImage(t, dir+"/copy", nil), liveHeap()
	r, w := io.Pipe()
	watcher := &heapWatcher{Writer: w}
	go func() { w.CloseWithError(Send(t.Context(), watcher, "", dir+"/target", 0)) }()
	must(t, Apply(t.Context(), r, copied, Options{}))
	wantAtMost(t, "heap of both sides", watcher.most-before, 4*mib)
	wantEqual(t, dir+"/target", copied, true)
}
