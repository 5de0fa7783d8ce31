package blocks

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
)

func must(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func members(s *Set) (all []int64) {
	for r := range s.Runs() {
		for block := r.First; block < r.End(); block++ {
			all = append(all, block)
		}
	}
	return all
}

func TestASetIsLikeAMap(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		set, want := new(Set), map[int64]bool{}
		for range 20 {
			// The library has a new container at each of these.
			edge := rapid.SampledFrom([]int64{20, 1 << 16, 1 << 32}).Draw(t, "edge")
			r := Run{edge + rapid.Int64Range(-20, 20).Draw(t, "first"), rapid.Int64Range(0, 30).Draw(t, "count")}
			clone, before := set.Clone(), members(set)
			step := rapid.IntRange(0, 4).Draw(t, "step")
			[]func(){
				func() { set.Add(r) }, func() { set.Union(SetOf(r)) }, func() { set.Remove(r) }, func() { set.Subtract(SetOf(r)) },
				func() { set.Subtract(set.Clone().Intersect(SetOf(r))) },
			}[step]()
			for block := r.First; block < r.End(); block++ {
				if want[block] = true; step > 1 {
					delete(want, block)
				}
			}
			var stream bytes.Buffer
			_ = WriteSet(&stream, set)
			read, err := ReadSet(&stream)
			if err != nil {
				t.Fatal(err)
			}
			got := members(read)
			if len(got) != len(want) || !slices.IsSorted(got) || slices.ContainsFunc(got, func(b int64) bool { return !want[b] || !set.Has(b) }) ||
				set.IsEmpty() != (len(want) == 0) || set.Bytes() != int64(len(want))*Size || !slices.Equal(members(clone), before) {
				t.Fatalf("got %v, want %v", got, want)
			}
		}
	})
}

// span is the width in blocks of the tests' images and sets.
const span = 768

func init() { holesFrom = span / 3 }

// dice makes the inputs of one seed.
type dice struct {
	*rand.Rand
	t *testing.T
}

func eachSeed(t *testing.T, test func(*testing.T, dice)) {
	for seed := range uint64(12) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { test(t, dice{rand.New(rand.NewPCG(seed, 0)), t}) })
	}
}

func (d dice) run() Run {
	first := d.Int64N(span)
	return Run{first, 1 + d.Int64N(min(span-first, 1<<d.IntN(10)))}
}

func (d dice) set() *Set {
	s := new(Set)
	for range d.IntN(8) {
		s.Add(d.run())
	}
	comb, step := d.run(), 2+d.Int64N(longestGap+2)
	for block := comb.First; block < span; block += step {
		s.Add(Run{block, 1})
	}
	return s
}

// data has blocks that differ from all others, and are mostly zeros.
func (d dice) data(count int64) []byte {
	data := make([]byte, count*Size)
	for block := range count {
		order.PutUint64(data[block*Size+d.Int64N(Size-7):], d.Uint64()|1)
	}
	return data
}

func (d dice) file() *os.File {
	file, err := os.Create(filepath.Join(d.t.TempDir(), "file"))
	must(d.t, err)
	d.t.Cleanup(func() { _ = file.Close() })
	return file
}

// image has holes, written zeros and an odd end. Its content is returned with zeros up to the span.
func (d dice) image() (*File, []byte) {
	file := d.file()
	for i := range 9 {
		r := d.run()
		data := d.data(r.Count)
		if i%3 == 2 {
			clear(data)
		}
		_, err := file.WriteAt(data, r.First*Size)
		must(d.t, err)
	}
	size := span*Size - 1 - d.Int64N(100*Size)
	_, err := file.WriteAt([]byte("end"), size-3)
	must(d.t, err, file.Truncate(size))
	content := make([]byte, span*Size)
	_, err = file.ReadAt(content[:size], 0)
	image, failure := Open(file.Name())
	must(d.t, err, failure)
	d.t.Cleanup(func() { _ = image.Close() })
	return image, content
}

func blockOf(content []byte, block int64) []byte { return content[block*Size:][:Size] }

// checker is a writer that must be given a content's blocks in order. It fails at the block failAt, unless that is 0.
type checker struct {
	t      *testing.T
	want   []byte
	given  []int64
	failAt int64
}

func (c *checker) take(first int64, data []byte, areZeros bool) error {
	if c.failAt > 0 && first+int64(len(data)/Size) > c.failAt {
		return io.ErrShortWrite
	}
	for block := first; len(data) > 0; block, data = block+1, data[Size:] {
		if !bytes.Equal(data[:Size], blockOf(c.want, block)) || areZeros != bytes.Equal(data[:Size], zeros[:]) {
			return fmt.Errorf("block %d is wrong", block)
		}
		c.given = append(c.given, block)
	}
	return nil
}

func (c *checker) Write(first int64, data []byte) error { return c.take(first, data, false) }
func (c *checker) Zero(r Run) error                     { return c.take(r.First, make([]byte, r.Count*Size), true) }

func (c *checker) wantGiven(set *Set) {
	c.t.Helper()
	if !slices.Equal(c.given, members(set)) {
		c.t.Fatalf("given were %v, and not %v", c.given, slices.Collect(set.Runs()))
	}
}

func TestCopyGivesExactlyASet(t *testing.T) {
	eachSeed(t, func(t *testing.T, d dice) {
		image, content := d.image()
		for _, set := range []*Set{new(Set), All(span * Size), d.set(), d.set()} {
			whole := &checker{t: t, want: content}
			relay := NewRelay(whole)
			_, err := Copy(t.Context(), image, set, relay.Until(t.Context()), Pace{Readers: 1 + d.IntN(4)})
			must(t, err, relay.Close())
			whole.wantGiven(set)

			cut := &checker{t: t, want: content, failAt: 1 + d.Int64N(span)}
			reached, err := Copy(t.Context(), image, set, cut, Fast)
			if before := members(SetOf(Run{0, reached}).Intersect(set)); len(before) > len(cut.given) || err == nil && len(cut.given) != len(whole.given) {
				t.Fatalf("it claims to have reached %d, with %v", reached, err)
			}
		}
	})
}

func TestAnImageIsCopiedOverOtherData(t *testing.T) {
	eachSeed(t, func(t *testing.T, d dice) {
		image, content := d.image()
		for name, write := range map[string]func(*os.File) error{
			"Output": func(to *os.File) error {
				out := NewOutput(t.Context(), to, tree.NewEditor(to, nil))
				out.Limit = image.Size
				_, err := Copy(t.Context(), image, All(span*Size), out, Fast)
				return errors.Join(err, out.Flush())
			},
			"CopyTo": func(to *os.File) error { return Sparse(image).CopyTo(t.Context(), to, nil) },
			"Pack": func(to *os.File) error {
				var archive bytes.Buffer
				must(t, Sparse(image).Pack(t.Context(), &archive))
				return tree.UnpackImage(t.Context(), &archive, to, tree.Options{})
			},
		} {
			to := d.file()
			_, err := to.Write(d.data(span)[:image.Size()])
			must(t, err, write(to))
			if got, _ := os.ReadFile(to.Name()); !bytes.Equal(got, content[:image.Size()]) {
				t.Errorf("%s: the copy differs", name)
			}
		}
		offset := d.IntN(len(content))
		part := make([]byte, d.IntN(len(content)-offset))
		if must(t, ReadAt(image, int64(offset), part)); !bytes.HasPrefix(content[offset:], part) {
			t.Errorf("a read at %d differs", offset)
		}
	})
}

func TestDifferencesAreExactlyTheBlocksThatDiffer(t *testing.T) {
	eachSeed(t, func(t *testing.T, d dice) {
		image, content := d.image()
		other, theirs := d.image()
		for _, within := range []*Set{nil, d.set()} {
			var stream, again bytes.Buffer
			must(t, WriteChecksumsOf(t.Context(), &stream, other, Gentle))
			sums, _, err := ReadChecksums(&stream)
			must(t, err, WriteChecksums(&again, sums))
			sums, finish, err := ReadChecksums(&again)
			must(t, err)
			var got *Set
			if within == nil {
				within = All(span * Size)
				got, err = Differences(t.Context(), image, sums, Fast)
			} else {
				got, err = DifferencesIn(t.Context(), image, within, sums, Fast)
			}
			must(t, err, finish())
			want := slices.DeleteFunc(members(within), func(b int64) bool { return bytes.Equal(blockOf(content, b), blockOf(theirs, b)) })
			if !slices.Equal(members(got), want) {
				t.Fatalf("got %v, want %v", members(got), want)
			}
		}
	})
}

func TestChecksumsThatAreCutShortFailAComparison(t *testing.T) {
	image, _ := dice{rand.New(rand.NewPCG(1, 0)), t}.image()
	var stream bytes.Buffer
	must(t, WriteChecksumsOf(t.Context(), &stream, image, Fast))
	for _, length := range []int{0, 10, 20, stream.Len() - 8, stream.Len() - 1} {
		sums, _, err := ReadChecksums(bytes.NewReader(stream.Bytes()[:length]))
		if err == nil {
			_, err = Differences(t.Context(), Empty{}, sums, Fast)
		}
		if err == nil {
			t.Errorf("%d of %d bytes pass", length, stream.Len())
		}
	}
}

func TestAPackHoldsTheLastThatEachBlockWasGiven(t *testing.T) {
	eachSeed(t, func(t *testing.T, d dice) {
		file, content, given := d.file(), make([]byte, span*Size), new(Set)
		packer := NewPacker(t.Context(), file, d.Int64N(2), nil)
		// The first round is in order, as that of a consistent read.
		runs := slices.Collect(d.set().Runs())
		for range 30 {
			runs = append(runs, d.run())
		}
		for _, r := range runs {
			data := d.data(r.Count)
			if d.IntN(4) == 0 {
				clear(data)
			}
			must(t, Put(packer, r.First, data))
			copy(content[r.First*Size:], data)
			given.Add(r)
		}
		x, err := packer.Finish()
		must(t, err)
		for _, set := range []*Set{All(span * Size), d.set()} {
			c := &checker{t: t, want: content}
			must(t, Unpack(t.Context(), file, x, set, c))
			c.wantGiven(set.Intersect(given))
		}
		for _, e := range x.Extents {
			for i := range e.Count {
				if x.Sums[e.Slot+i] != Sum(blockOf(content, e.First+i)) {
					t.Fatalf("block %d has a wrong checksum", e.First+i)
				}
			}
		}
	})
}
