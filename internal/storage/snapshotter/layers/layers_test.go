package layers

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/prometheus/procfs"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// step does one thing to a home, chosen by its dice.
func (h *home) step(other *home) {
	const most = (groupBlocks + 100) * blocks.Size
	size, d := len(h.content()), h.dice
	offset := d.IntN(size)
	length := 1 + d.IntN(min(size-offset, blocks.Size<<d.IntN(10)))
	switch choice := d.IntN(20); {
	case choice < 3:
		h.write(int64(offset), h.random(length))
	case choice < 4:
		h.write(int64(offset), zeros[:length])
	case choice < 5:
		must(h.t, writeAt(h.image, h.random(length), int64(offset)))
	case choice < 6:
		must(h.t, os.Truncate(h.image, 1+d.Int64N(most)))
	case choice < 7:
		h.restart()
	case choice < 10 && len(h.paths) < 5:
		h.write(int64(offset), h.random(length))
		h.take()
	case choice < 13 && len(h.paths) > 0:
		h.delete(d.IntN(len(h.paths)))
	case choice < 16:
		h.tidy()
	case choice < 17 && len(h.paths) > 0:
		must(h.t, h.revert(h.paths[d.IntN(len(h.paths))]))
	case len(other.paths) > 0:
		must(h.t, h.fetch(other, other.paths[d.IntN(len(other.paths))], d.IntN(4) > 0))
	}
}

func TestEverySnapshotKeepsItsContentThroughAnySteps(t *testing.T) {
	for seed := range uint64(2) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			homes := []*home{newHome(t, 2*seed, (groupBlocks+50)*blocks.Size), newHome(t, 2*seed+1, 40*blocks.Size+512)}
			for range 120 {
				i := homes[0].dice.IntN(2)
				homes[i].step(homes[1-i])
				homes[i].check()
			}
			for _, h := range homes {
				for _, path := range h.paths {
					must(t, h.Verify(t.Context(), path, blocks.Fast))
				}
				h.wantNoFileAfterDeletingAll()
			}
		})
	}
}

// newChain returns a home with some snapshots, of which each changes blocks of its own and some of the one before.
func newChain(t *testing.T, length int) *home {
	h := newHome(t, 1, (groupBlocks+40)*blocks.Size-512)
	for i := range length {
		h.fill(4*i, 6)
		h.fill(groupBlocks+i, 2)
		h.write(int64(2*i)*blocks.Size, zeros[:blocks.Size])
		h.take()
	}
	return h
}

func TestReadersAreRightDuringMerges(t *testing.T) {
	h := newChain(t, 12)
	path, want := h.paths[11], h.want[h.paths[11]]
	early, err := h.Open(path, nil)
	must(t, err)
	defer func() { _ = early.Close() }()
	var readers sync.WaitGroup
	var isOver atomic.Bool
	defer readers.Wait()
	defer isOver.Store(true)
	readers.Go(func() {
		for !isOver.Load() {
			image, err := h.Open(path, nil)
			if err == nil {
				err = errors.Join(compare(image, want), compare(early, want), image.Close())
			}
			if err != nil {
				t.Error(err)
				return
			}
		}
	})
	for len(h.paths) > 1 {
		h.delete(len(h.paths) % 2 * (len(h.paths) / 2))
		h.tidy()
		h.check()
	}
	must(t, compare(early, want))
}

func TestAnyStepMayMeetAMerge(t *testing.T) {
	h, other := newChain(t, 3), newChain(t, 3)
	var tidying sync.WaitGroup
	for range 60 {
		s := h.Snapshotter
		tidying.Go(func() {
			if err := s.Tidy(t.Context(), h.disk, volumeID); err != nil {
				t.Error(err)
			}
		})
		switch h.dice.IntN(3) {
		case 0:
			h.fill(h.dice.IntN(groupBlocks), 30)
			h.take()
		case 1:
			must(t, h.fetch(other, other.paths[h.dice.IntN(3)], true))
		}
		if len(h.paths) > 2 {
			h.delete(h.dice.IntN(len(h.paths)))
		}
		must(t, h.read(h.paths[h.dice.IntN(len(h.paths))]))
	}
	tidying.Wait()
	h.check()
	h.wantNoFileAfterDeletingAll()
}

func TestVerifyImageFindsAWriteThatWasNotTracked(t *testing.T) {
	h := newChain(t, 2)
	h.fill(1, 1)
	must(t, h.logOf(h.dir, h.image).Preserve(func() error { return writeAt(h.image, []byte("missed"), 70*blocks.Size) }))
	r, err := h.copier.BeginRead(t.Context(), h.source())
	must(t, err)
	defer r.Close()
	if missed, err := h.VerifyImage(t.Context(), h.dir, r, blocks.Fast); err != nil || missed.Bytes() != blocks.Size || !missed.Has(70) {
		t.Errorf("got %v, or other blocks", err)
	}
}

func TestTheReaderOfADeletedSnapshotNeverGetsALaterOne(t *testing.T) {
	h := newChain(t, 3)
	want := h.want[h.paths[0]]
	image, err := h.Open(h.paths[0], nil)
	must(t, err)
	defer func() { _ = image.Close() }()
	h.delete(0)
	h.tidy()
	if err := compare(image, want); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("got %v", err)
	}
	h.check()
}

func TestAMergeThatWasCutShortChangesNoSnapshot(t *testing.T) {
	// A crash leaves the old files of the layers beside a base that the merge has written.
	for name, c := range map[string]struct{ deleted, restored int }{
		"the base is written": {0, 2}, "the root is replaced": {0, 1}, "a layer is replaced": {1, 1},
	} {
		t.Run(name, func(t *testing.T) {
			h := newChain(t, 4)
			h.delete(c.deleted)
			old, _ := filepath.Glob(h.dir + "/*" + deletedSuffix)
			old = append(old, h.paths[c.deleted])[:c.restored]
			for i, path := range old {
				must(t, os.Link(path, fmt.Sprint(h.image, i)))
			}
			h.tidy()
			for i, path := range old {
				must(t, os.Rename(fmt.Sprint(h.image, i), path))
			}
			for _, name := range []string{mergedName, "NEW" + partSuffix, "NEW" + imageSuffix} {
				must(t, os.WriteFile(filepath.Join(h.dir, name), h.random(5000), 0o600))
			}
			h.restart()
			for h.check(); len(h.paths) > 1; h.check() {
				h.delete(0)
				h.tidy()
			}
			h.wantNoFileAfterDeletingAll()
		})
	}
}

func TestMergesBehindALargeOldLayerAreCheap(t *testing.T) {
	const large = 2 * smallSlots
	h := newHome(t, 1, large*blocks.Size)
	h.take()
	h.fill(0, large)
	h.take()
	written := func() uint64 {
		self, err := procfs.Self()
		must(t, err)
		counts, err := self.IO()
		must(t, err)
		return max(counts.WChar, counts.WriteBytes) // The first leaves out direct writes, and the second those to memory.
	}
	before := written()
	for i := range 8 {
		h.fill(100*i, 4)
		h.take()
		h.delete(1)
		h.tidy()
	}
	if got := written() - before; got > large*blocks.Size/8 {
		t.Errorf("%d bytes were written", got)
	}
	h.check()
	h.fill(0, large/2)
	h.take()
	h.delete(1)
	h.tidy()
	if waiting, _ := filepath.Glob(h.dir + "/*" + deletedSuffix); len(waiting) > 0 {
		t.Errorf("a large child has left %q", waiting)
	}
	h.check()
}

func TestExposeGivesTheImageOrNamesTheDamage(t *testing.T) {
	sandbox.NeedRoot(t)
	h := newChain(t, 3)
	expose := func() error {
		return h.Expose(h.paths[2], func(image string) error {
			// The error of a read is left out, as a filesystem may do.
			if got, err := os.ReadFile(image); err == nil && !bytes.Equal(got, h.want[h.paths[2]]) {
				return errWrong
			} else if err != nil && h.read(h.paths[2]) == nil {
				return err
			}
			return nil
		})
	}
	err := expose()
	if errors.Is(err, errors.ErrUnsupported) {
		sandbox.Skip(t, "needs FUSE: "+err.Error())
	}
	must(t, err, writeAt(h.paths[2], h.random(3*blocks.Size), blocks.Size))
	if err := expose(); !errors.Is(err, volume.ErrDamaged) || !bytes.Contains([]byte(err.Error()), []byte(h.paths[2])) {
		t.Errorf("got %v", err)
	}
}
