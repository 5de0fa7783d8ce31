package blocks

import (
	"bytes"
	"errors"
	"io"
	"math"
	"os"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
)

func TestAnOutputIsLikeASliceOfBytes(t *testing.T) {
	eachSeed(t, func(t *testing.T, d dice) {
		file, want := d.file(), make([]byte, span*Size)
		out, length := NewGrowingOutput(t.Context(), file, nil), 0
		out.IsTemporary = d.IntN(4) == 0
		for step := range 600 {
			r := d.run()
			if step%200 > 20 {
				r.Count = min(r.Count, 3) // Many small writes go together.
			}
			data, offset := d.data(r.Count), r.First*Size
			switch choice := d.IntN(20); {
			case choice < 2:
				must(t, out.Zero(r))
				clear(want[offset : r.End()*Size])
				continue
			case choice < 4:
				offset += d.Int64N(Size / 2)
				data = bytes.Repeat([]byte{byte(step)}, len(data)-Size/2)
			case choice < 5 && step%5 == 0:
				must(t, out.Flush())
			}
			_, err := out.WriteAt(data, offset)
			must(t, err)
			length = max(length, int(offset)+copy(want[offset:], data))
			clear(data) // It is the caller's again.
		}
		must(t, out.Flush())
		image, err := Open(file.Name())
		must(t, err)
		got, err := io.ReadAll(NewReader(image))
		if must(t, err, image.Close()); !bytes.Equal(got, want[:length]) {
			t.Errorf("the file's %d bytes differ from the %d written", len(got), length)
		}
	})
}

func TestAWriteThatHasFailedFailsEachFlush(t *testing.T) {
	eachSeed(t, func(t *testing.T, d dice) {
		file := d.file()
		readOnly, err := os.Open(file.Name())
		must(t, err)
		defer func() { _ = readOnly.Close() }()
		full := &tree.Floor{Dir: t.TempDir(), Bytes: func(int64) int64 { return math.MaxInt64 / 2 }}
		data := d.data(d.run().Count)
		for _, out := range []*Output{NewOutput(t.Context(), readOnly, tree.NewEditor(readOnly, nil)), NewOutput(t.Context(), file, tree.NewEditor(file, full))} {
			_ = out.Write(0, data) // It fails only if it holds too much back.
			for range 2 {
				if err := out.Flush(); err == nil || out.file == file && !errors.Is(err, tree.ErrBelowFloor) {
					t.Errorf("a flush has returned %v", err)
				}
			}
		}
	})
}
