package delta

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox/treetest"
)

var histories = flag.Uint64("histories", 2, "the number of random histories of trees to test")

func TestTreesFollowARandomHistoryInBothDirections(t *testing.T) {
	checkpointsEvery(t, 32*kib)
	for seed := range *histories {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			d := newDice(seed)
			here, there := disk(t, "btrfs"), disk(t, "compressed")
			live := newSubvolume(t, here+"/live")
			d.work(t, live, 60)
			d.work(t, newSubvolume(t, there+"/0"), 60)
			var before treetest.Survey
			for generation := 1; generation <= 25; generation++ {
				older, newer := fmt.Sprint("/", generation-1), fmt.Sprint("/", generation)
				d.work(t, live, []int{0, 1, 1, 10, 40}[d.IntN(5)])
				now, base := treetest.Of(t, live), ""
				if generation > 1 {
					wantEqual(t, here+older, live, maps.Equal(before, now))
					if d.IntN(6) > 0 {
						base = here + older
					}
				}
				d.transferBadly(t, base, snapshot(t, live, here+newer), snapshot(t, there+older, there+newer))
				now.Expect(t, there+newer)
				if before = now; d.IntN(3) == 0 {
					here, there = there, here
					live = snapshot(t, here+newer, here+newer+"-live")
				}
			}
		})
	}
}

func TestTreesNeedNotBeRelatives(t *testing.T) {
	d, dir := newDice(1), disk(t, "xfs")
	base, copied := dir+"/base", dir+"/copy"
	must(t, os.Mkdir(base, 0o755), os.Mkdir(copied, 0o755))
	d.work(t, base, 100)
	transfer(t, "", base, copied)
	for generation := range 5 {
		wantEqual(t, base, copied, true)
		target := fmt.Sprint(dir, "/", generation)
		sandbox.Run(t, "cp", "-a", base, target)
		d.work(t, target, 20)
		d.transferBadly(t, base, target, copied)
		treetest.Of(t, target).Expect(t, copied)
		base = target
	}
}

// pair is a live subvolume, its last moment, and a copy of that moment which shares nothing with it.
type pair struct {
	*testing.T
	live, base, copy string
	generation       int
}

// newPair makes a subvolume, lets fill write to it, and copies it.
func newPair(t *testing.T, dir string, fill func(live string)) *pair {
	t.Helper()
	dir, err := os.MkdirTemp(dir, "")
	must(t, err)
	p := &pair{T: t, live: newSubvolume(t, dir+"/live"), copy: newSubvolume(t, dir+"/copy")}
	fill(p.live)
	p.sync()
	return p
}

// sync brings the copy up to date, and returns the bytes that this read and sent.
func (p *pair) sync() (read, sent int) {
	p.Helper()
	p.generation++
	target := snapshot(p, p.live, fmt.Sprint(p.live, p.generation))
	var stream []byte
	read = bytesRead(p, func() { stream = streamOf(p, p.base, target, 0) })
	must(p, Apply(p.Context(), bytes.NewReader(stream), p.copy, Options{}))
	treetest.Of(p, target).Expect(p, p.copy)
	p.base = target
	return read, len(stream)
}

func TestSubvolumes(t *testing.T) {
	const size = 16 * mib
	dir, d := disk(t, "btrfs"), newDice(1)
	database := func(live string) {
		must(t, os.MkdirAll(live+"/base/1", 0o700), os.Mkdir(live+"/wal", 0o700))
		newImage(t, live+"/base/1/table", d.bytes(size))
		newImage(t, live+"/wal/1", d.bytes(mib))
		for i := range 500 {
			newImage(t, fmt.Sprint(live, "/base/small", i), d.bytes(1000))
		}
	}

	t.Run("only changes are read and sent", func(t *testing.T) {
		p := newPair(t, dir, database)
		read, sent := p.sync()
		wantAtMost(t, "read with no change", read, kib)
		wantAtMost(t, "sent with no change", sent, 100)

		changed := d.rewritePages(t, p.live+"/base/1/table", size)
		read, sent = p.sync()
		wantAtMost(t, "read for scattered pages", read, changed*11/10)
		wantAtMost(t, "sent for scattered pages", sent, changed*11/10)

		must(t, os.Rename(p.live+"/wal/1", p.live+"/wal/2"), os.Rename(p.live+"/base/1", p.live+"/elsewhere"))
		writeAt(t, p.live+"/wal/2", d.bytes(page), 0)
		_, sent = p.sync()
		wantAtMost(t, "sent for renames", sent, page+2*kib)

		must(t, os.Link(p.live+"/wal/2", p.live+"/wal/3"), os.Chmod(p.live+"/elsewhere/table", 0o400))
		_, sent = p.sync()
		wantAtMost(t, "sent for a link and a mode", sent, kib)
	})

	t.Run("a first copy resumes, and its size is estimated", func(t *testing.T) {
		checkpointsEvery(t, mib)
		target := newSubvolume(t, dir+"/target")
		database(target)
		copied := newSubvolume(t, dir+"/resumed")
		from := interrupt(t, target, copied, size*3/4)
		rest := streamOf(t, "", target, from)
		wantAtMost(t, "sent again", len(rest), size/4+4*mib)
		if estimated, err := Size(t.Context(), "", target, from); err != nil || int(estimated)*100/len(rest) < 99 || int(estimated)*100/len(rest) > 100 {
			t.Errorf("estimated %d bytes, %v; %d were sent", estimated, err, len(rest))
		}
		must(t, Apply(t.Context(), bytes.NewReader(rest), copied, Options{}))
		treetest.Of(t, target).Expect(t, copied)
		wantFloorKept(t, target, newSubvolume(t, dir+"/stopped"))
	})

	t.Run("a whole over older content shares equal blocks", func(t *testing.T) {
		p := newPair(t, dir, func(live string) {
			must(t, os.Link(newImage(t, live+"/linked", d.bytes(mib)), live+"/other"))
			newImage(t, live+"/plain", d.bytes(mib))
		})
		older := snapshot(t, p.copy, p.copy+"-older")
		writeAt(t, p.live+"/linked", d.bytes(page), 0)
		writeAt(t, p.live+"/plain", d.bytes(page), 0)
		p.base = ""
		p.sync()
		for _, name := range []string{"/linked", "/plain"} {
			wantAtMost(t, "not shared in "+name, unshared(t, older+name, p.copy+name), page)
		}
	})

	t.Run("a write through a mapping is seen", func(t *testing.T) {
		var mapped []byte
		p := newPair(t, dir, func(live string) {
			file, err := os.OpenFile(newImage(t, live+"/file", d.bytes(mib)), os.O_RDWR, 0)
			must(t, err)
			mapped, err = unix.Mmap(int(file.Fd()), 0, mib, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
			must(t, err, file.Close())
			t.Cleanup(func() { must(t, unix.Munmap(mapped)) })
			mapped[0]++
		})
		info, err := os.Stat(p.live + "/file")
		must(t, err)
		mapped[0]++
		must(t, os.Chtimes(p.live+"/file", info.ModTime(), info.ModTime()))
		wantEqual(t, p.base, p.live, false)
		p.sync()
	})

	t.Run("access times are no difference", func(t *testing.T) {
		p := newPair(t, dir, func(live string) { newImage(t, live+"/file", d.bytes(mib)) })
		for _, name := range []string{p.live, p.live + "/file"} {
			must(t, unix.UtimesNano(name, []unix.Timespec{{Sec: 1}, {Nsec: unix.UTIME_OMIT}}))
		}
		wantEqual(t, p.base, p.live, true)
	})

	t.Run("holes stay holes", func(t *testing.T) {
		p := newPair(t, dir, func(live string) { writeAt(t, live+"/sparse", d.bytes(page), size) })
		wantAtMost(t, "allocated", allocated(t, p.copy+"/sparse"), page)
	})

	t.Run("paths may be longer than the kernel takes", func(t *testing.T) {
		deep := strings.Repeat(strings.Repeat("d", 200)+"/", 40)
		var root *os.Root
		p := newPair(t, dir, func(live string) {
			var err error
			root, err = os.OpenRoot(live)
			must(t, err)
			must(t, root.MkdirAll(deep, 0o755), root.WriteFile(deep+"a", d.bytes(mib), 0o600), root.WriteFile(deep+"b", nil, 0o600))
		})
		must(t, root.Rename(deep+"a", deep+"c"), root.Link(deep+"b", "b"), root.Close())
		_, sent := p.sync()
		wantAtMost(t, "sent", sent, 64*kib)
	})

	t.Run("a former primary has immutable files", func(t *testing.T) {
		p := newPair(t, dir, func(live string) {
			must(t, os.Mkdir(live+"/dir", 0o755))
			for _, name := range []string{"changed", "moved", "removed", "linked"} {
				newImage(t, live+"/dir/"+name, d.bytes(smallestMove))
			}
		})
		sandbox.Run(t, "chattr", "-R", "+i", p.copy)
		writeAt(t, p.live+"/dir/changed", d.bytes(10), 0)
		must(t, os.Rename(p.live+"/dir/moved", p.live+"/moved"), os.Remove(p.live+"/dir/removed"), os.Link(p.live+"/dir/linked", p.live+"/linked"))
		p.sync()
	})

	t.Run("a copy that is not of the base is refused", func(t *testing.T) {
		p := newPair(t, dir, func(live string) { newImage(t, live+"/file", d.bytes(mib)) })
		must(t, os.Remove(p.copy+"/file"))
		writeAt(t, p.live+"/file", d.bytes(10), 0)
		stream := streamOf(t, p.base, snapshot(t, p.live, p.live+"-next"), 0)
		if err := Apply(t.Context(), bytes.NewReader(stream), p.copy, Options{}); !errors.Is(err, ErrDamaged) {
			t.Errorf("got %v, want ErrDamaged", err)
		}
	})
}
