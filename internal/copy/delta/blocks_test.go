package delta

import (
	"bytes"
	"errors"
	"os"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
)

// changeBlocks returns the stream of some changes to an image, of which the last go past its end, and what they make of it.
func (d dice) changeBlocks(t *testing.T, base []byte, size int, isWhole bool) (stream, want []byte) {
	var out bytes.Buffer
	want = append(bytes.Clone(base), make([]byte, size+400*blocks.Size)...)
	must(t, SendBlocks(&out, Blocks{Size: int64(size), IsWhole: isWhole, Give: func(to blocks.Writer) error {
		for first := 0; first*blocks.Size < size+blocks.Size; {
			data := make([]byte, (1+d.IntN(1<<d.IntN(9)))*blocks.Size)
			kind := d.IntN(3)
			if kind == 0 {
				data = d.bytes(len(data))
			}
			if kind < 2 || isWhole {
				copy(want[first*blocks.Size:], data)
				must(t, blocks.Put(to, int64(first), data))
			}
			first += len(data) / blocks.Size
		}
		return nil
	}}))
	return out.Bytes(), want[:size]
}

func TestSentBlocksArriveByApplyAndByReceiveBlocks(t *testing.T) {
	checkpointsEvery(t, 64<<10)
	for seed := range uint64(16) {
		d, path := newDice(seed), t.TempDir()+"/image"
		base := d.bytes(1 + d.IntN(2<<20))
		stream, want := d.changeBlocks(t, base, 1+d.IntN(2<<20), seed%4 == 0)
		must(t, os.WriteFile(path, base, 0o600))
		// A standby applies a delta again after a crash.
		for range 2 {
			touched := new(blocks.Set)
			before, _ := os.ReadFile(path)
			must(t, Apply(t.Context(), bytes.NewReader(stream), path, Options{Touched: touched.AddBytes}))
			if got, _ := os.ReadFile(path); !bytes.Equal(got, want) {
				t.Fatalf("seed %d: the applied image differs", seed)
			}
			length := max(len(before), len(want)) + blocks.Size
			padded := func(data []byte) []byte { return append(bytes.Clone(data), make([]byte, length-len(data))...) }
			for was, is, at := padded(before), padded(want), 0; at+blocks.Size <= length; at += blocks.Size {
				if !bytes.Equal(was[at:][:blocks.Size], is[at:][:blocks.Size]) && !touched.Has(int64(at/blocks.Size)) {
					t.Fatalf("seed %d: the change at %d is not reported; the size goes from %d to %d", seed, at, len(before), len(want))
				}
			}
		}

		file, err := os.OpenFile(newImage(t, path+"2", base), os.O_RDWR, 0)
		must(t, err)
		out := blocks.NewOutput(t.Context(), file, tree.NewEditor(file, nil))
		must(t, ReceiveBlocks(t.Context(), bytes.NewReader(stream), out), out.Flush(), file.Truncate(int64(len(want))), file.Close())
		if got, _ := os.ReadFile(file.Name()); !bytes.Equal(got, want) {
			t.Fatalf("seed %d: the received image differs", seed)
		}
	}
}

func TestADamagedStreamOfBlocksIsRefused(t *testing.T) {
	d := newDice(1)
	stream, _ := d.changeBlocks(t, nil, 1<<20, true)
	for i := range 200 {
		at := []int{i / 3, len(stream) - 1 - i/3, d.IntN(len(stream))}[i%3]
		flipped := bytes.Clone(stream)
		flipped[at] ^= 1 << d.IntN(8)
		for _, bad := range [][]byte{flipped, stream[:at]} {
			if err := ReceiveBlocks(t.Context(), bytes.NewReader(bad), blocks.Discard{}); !errors.Is(err, ErrDamaged) && len(bad) == len(stream) || err == nil {
				t.Fatalf("damage at %d of %d bytes gives %v", at, len(bad), err)
			}
		}
	}
}

// countingBuffer is a Counter.
type countingBuffer struct {
	bytes.Buffer
	saved int
}

func (b *countingBuffer) CountSaved(bytes int) { b.saved += bytes }

func TestDataThatCompressesIsSentPackedAndArrivesWhole(t *testing.T) {
	noise := newDice(1).bytes(1 << 20)
	want := append(bytes.Repeat([]byte("a row of a table"), 1<<17), noise...)
	var stream countingBuffer
	must(t, SendBlocks(&stream, Blocks{Size: int64(len(want)), IsWhole: true, Give: func(to blocks.Writer) error { return to.Write(0, want) }}))
	const framing = 1 << 10
	if sent := stream.Len(); sent > len(noise)+framing || sent+stream.saved < len(want) || sent+stream.saved > len(want)+framing {
		t.Errorf("%d bytes have been sent as %d, and %d are said to be saved", len(want), sent, stream.saved)
	}
	path := t.TempDir() + "/image"
	must(t, os.WriteFile(path, nil, 0o600))
	must(t, Apply(t.Context(), &stream, path, Options{}))
	if got, _ := os.ReadFile(path); !bytes.Equal(got, want) {
		t.Error("the applied image differs")
	}
}
