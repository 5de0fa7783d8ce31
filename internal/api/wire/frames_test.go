package wire

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

func frames(t testing.TB, data []byte, outcome error) (sent []*Frame) {
	t.Helper()
	w := &frameWriter{send: func(f *Frame) error {
		sent = append(sent, f)
		_, err := proto.Marshal(f)
		return err
	}}
	for piece := range slices.Chunk(data, 100_000) {
		if n, err := w.Write(piece); n != len(piece) || err != nil {
			t.Fatal(n, err)
		}
	}
	if err := w.finish(outcome); !errors.Is(err, outcome) {
		t.Fatal(err)
	}
	return sent
}

func reader(frames []*Frame) io.Reader {
	return &frameReader{sender: `node "n1"`, receive: func() (f *Frame, err error) {
		if len(frames) == 0 {
			return nil, io.EOF
		}
		f, frames = frames[0], frames[1:]
		return f, nil
	}}
}

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.Read(data)
	return data
}

func TestAStreamOfAnyLengthArrivesWhole(t *testing.T) {
	for _, size := range []int{0, 1, chunkBytes - 1, chunkBytes, chunkBytes + 1, 3 * chunkBytes} {
		data := noise(size)
		if got, err := io.ReadAll(reader(frames(t, data, nil))); err != nil || !bytes.Equal(got, data) {
			t.Errorf("%d bytes arrived as %d: %v", size, len(got), err)
		}
	}
}

func TestADamagedStreamFailsEvenForAReaderThatStopsAtTheLastByte(t *testing.T) {
	for name, damage := range map[string]func([]*Frame) []*Frame{
		"cut":             func(f []*Frame) []*Frame { return f[:1] },
		"no end":          func(f []*Frame) []*Frame { return f[:3] },
		"chunk lost":      func(f []*Frame) []*Frame { return slices.Delete(f, 1, 2) },
		"last chunk lost": func(f []*Frame) []*Frame { return slices.Delete(f, 2, 3) },
		"chunk twice":     func(f []*Frame) []*Frame { return slices.Insert(f, 1, f[0]) },
		"out of order":    func(f []*Frame) []*Frame { f[0], f[1] = f[1], f[0]; return f },
		"bit flipped":     func(f []*Frame) []*Frame { f[2].GetChunk().Data[9] ^= 1; return f },
		"unknown frame":   func(f []*Frame) []*Frame { return slices.Insert(f, 3, &Frame{}) },
	} {
		data := noise(3 * chunkBytes)
		_, err := io.ReadFull(reader(damage(frames(t, data, nil))), data)
		if !errors.Is(err, volume.ErrUnavailable) || !strings.Contains(err.Error(), `"n1"`) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestTheSendersErrorKeepsItsKind(t *testing.T) {
	for _, kind := range errorKinds {
		cause := fmt.Errorf("pack: %w", kind.Errorf("the file \xff changed"))
		_, err := io.ReadAll(reader(frames(t, noise(2*chunkBytes), cause)))
		var got volume.ErrorKind
		if !errors.As(err, &got) || got != kind || !strings.Contains(err.Error(), "changed") {
			t.Errorf("%q arrived as %q: %v", kind, got, err)
		}
	}
}

func TestAFailedSendIsReportedInPlaceOfTheWritersError(t *testing.T) {
	sends := 0
	err := WriteFrames(func(*Frame) error { sends++; return io.EOF }, func(w io.Writer) error {
		_, err := w.Write(noise(2 * chunkBytes))
		return fmt.Errorf("pack: %s", err.Error())
	})
	if !errors.Is(err, io.EOF) || sends != 1 {
		t.Errorf("got %v after %d sends", err, sends)
	}
}

func FuzzAlteredFrame(f *testing.F) {
	f.Add([]byte("data"), uint8(0), uint16(4), byte(1))
	f.Add([]byte("data"), uint8(1), uint16(0), byte(8))
	f.Fuzz(func(t *testing.T, data []byte, which uint8, at uint16, flip byte) {
		sent := frames(t, data, nil)
		frame := sent[int(which)%len(sent)]
		wire, err := proto.Marshal(frame)
		if err != nil {
			t.Fatal(err)
		}
		wire[int(at)%len(wire)] ^= flip
		if proto.Unmarshal(wire, frame) != nil {
			return
		}
		if got, err := io.ReadAll(reader(sent)); err == nil && !bytes.Equal(got, data) && frame.GetEnd() == nil {
			t.Fatalf("%q passed for %q", got, data)
		}
	})
}
