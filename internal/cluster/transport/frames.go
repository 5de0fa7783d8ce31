package transport

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io"

	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const (
	chunkBytes = 256 << 10
	// MaxFrameBytes is the most that a receiver need take.
	MaxFrameBytes = 4 * chunkBytes
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// SendFrames sends what write writes as a stream of frames, which ends with write's outcome.
func SendFrames(send func(*peerpb.Frame) error, write func(io.Writer) error) error {
	w := &frameWriter{send: send}
	return w.finish(write(w))
}

// ReceiveFrames reads what SendFrames sends, and names the sender in its errors. The result ends in io.EOF only if it was whole and undamaged.
// Closing it calls stop.
func ReceiveFrames(sender string, receive func() (*peerpb.Frame, error), stop func()) io.ReadCloser {
	return &frameReader{sender: sender, receive: receive, stop: stop}
}

// frameWriter cuts a stream into checksummed chunks.
type frameWriter struct {
	send     func(*peerpb.Frame) error
	pending  []byte
	checksum uint32
	sent     int64
}

func (w *frameWriter) Write(p []byte) (written int, err error) {
	for written < len(p) {
		if len(w.pending) == chunkBytes {
			if err := w.flush(); err != nil {
				return written, err
			}
		}
		if w.pending == nil {
			w.pending = make([]byte, 0, chunkBytes)
		}
		n := min(len(p)-written, chunkBytes-len(w.pending))
		w.pending = append(w.pending, p[written:written+n]...)
		written += n
	}
	return written, nil
}

func (w *frameWriter) flush() error {
	if err := fault.Error("peer-send-chunk"); err != nil {
		return err
	}
	chunk := &wire.Chunk{Data: w.pending, Checksum: crc32.Update(w.checksum, castagnoli, w.pending)}
	// gRPC forbids changing a message once it is sent, so the buffer is not used again.
	w.pending, w.checksum, w.sent = nil, chunk.GetChecksum(), w.sent+int64(len(chunk.GetData()))
	return w.send(&peerpb.Frame{Kind: &peerpb.Frame_Chunk{Chunk: chunk}})
}

// finish ends the stream with the outcome of what wrote to it.
func (w *frameWriter) finish(outcome error) error {
	if outcome == nil && len(w.pending) > 0 {
		outcome = w.flush()
	}
	if outcome != nil {
		return w.send(&peerpb.Frame{Kind: &peerpb.Frame_Failure{Failure: EncodeError(outcome)}})
	}
	return w.send(&peerpb.Frame{Kind: &peerpb.Frame_End{End: &peerpb.End{Bytes: w.sent}}})
}

// frameReader joins and checks the chunks of a stream. It hands out a chunk only once the next frame has
// proved good, so a reader that stops at the end of an archive still learns that the stream was bad.
type frameReader struct {
	sender  string
	receive func() (*peerpb.Frame, error)
	stop    func()

	ready, held []byte
	checksum    uint32
	received    int64
	err         error
}

func (r *frameReader) Read(p []byte) (int, error) {
	for len(r.ready) == 0 {
		if r.err != nil {
			return 0, r.err
		}
		var next []byte
		if next, r.err = r.next(); r.err == nil || r.err == io.EOF { //nolint:errorlint // a wrapped EOF is a failure
			r.ready, r.held = r.held, next
		}
	}
	n := copy(p, r.ready)
	r.ready = r.ready[n:]
	return n, nil
}

func (r *frameReader) next() ([]byte, error) {
	frame, err := r.receive()
	if errors.Is(err, io.EOF) {
		return nil, r.damaged("it stops without an end")
	}
	if err != nil {
		return nil, fmt.Errorf("copy from %s, after %d bytes: %w", r.sender, r.received, err)
	}
	switch kind := frame.GetKind().(type) {
	case *peerpb.Frame_Chunk:
		data := kind.Chunk.GetData()
		if r.checksum = crc32.Update(r.checksum, castagnoli, data); len(data) == 0 || r.checksum != kind.Chunk.GetChecksum() {
			return nil, r.damaged("a checksum does not match")
		}
		r.received += int64(len(data))
		return data, nil
	case *peerpb.Frame_End:
		if kind.End.GetBytes() != r.received {
			return nil, r.damaged(fmt.Sprintf("%d were sent", kind.End.GetBytes()))
		}
		return nil, io.EOF
	case *peerpb.Frame_Failure:
		return nil, fmt.Errorf("copy from %s: %w", r.sender, DecodeError(kind.Failure))
	default:
		return nil, r.damaged("a frame is of no known kind")
	}
}

func (r *frameReader) damaged(how string) error {
	return volume.ErrUnavailable.Errorf("the copy from %s is damaged after %d bytes (%s): try again", r.sender, r.received, how)
}

func (r *frameReader) Close() error {
	r.stop()
	return nil
}
