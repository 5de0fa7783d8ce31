package wire

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io"

	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const (
	chunkBytes = 256 << 10
	// MaxFrameBytes is the most that a receiver need take.
	MaxFrameBytes = 4 * chunkBytes
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// WriteFrames sends what write writes as a stream of frames, which ends with write's outcome. It returns the error of
// send if that has failed, and otherwise write's. On a client's stream, send fails with io.EOF, and the server's
// answer has the cause.
//
// Between nodes, package wire runs a heartbeat beside every such stream, so write may pause for any time.
func WriteFrames(send func(*Frame) error, write func(io.Writer) error) error {
	w := &frameWriter{send: send}
	return w.finish(write(w))
}

// ReadFrames reads what WriteFrames sends. The reader ends in io.EOF only if the stream was whole and undamaged. Its
// errors name the sender, unless that is empty.
func ReadFrames(sender string, receive func() (*Frame, error)) io.Reader {
	return &frameReader{sender: sender, receive: receive}
}

// frameWriter cuts a stream into checksummed chunks.
type frameWriter struct {
	send     func(*Frame) error
	sendErr  error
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
	chunk := &Chunk{Data: w.pending, Checksum: crc32.Update(w.checksum, castagnoli, w.pending)}
	// gRPC forbids changing a message once it is sent, so the buffer is not used again.
	w.pending, w.checksum, w.sent = nil, chunk.GetChecksum(), w.sent+int64(len(chunk.GetData()))
	return w.sendFrame(&Frame{Kind: &Frame_Chunk{Chunk: chunk}})
}

func (w *frameWriter) sendFrame(frame *Frame) error {
	if w.sendErr == nil {
		w.sendErr = w.send(frame)
	}
	return w.sendErr
}

// finish ends the stream with the outcome of what wrote to it.
func (w *frameWriter) finish(outcome error) error {
	if outcome == nil && len(w.pending) > 0 {
		outcome = w.flush()
	}
	switch {
	case w.sendErr != nil:
		return w.sendErr
	case outcome != nil:
		// If this frame is lost, the receiver still fails, for lack of an end.
		_ = w.send(&Frame{Kind: &Frame_Failure{Failure: EncodeError(outcome)}})
		return outcome
	}
	return w.send(&Frame{Kind: &Frame_End{End: &End{Bytes: w.sent}}})
}

// frameReader joins and checks the chunks of a stream. It hands out a chunk only once the next frame has
// proved good, so a reader that stops at the end of an archive still learns that the stream was bad.
type frameReader struct {
	sender  string
	receive func() (*Frame, error)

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
		return nil, r.nameSender(err)
	}
	switch kind := frame.GetKind().(type) {
	case *Frame_Chunk:
		data := kind.Chunk.GetData()
		r.checksum = crc32.Update(r.checksum, castagnoli, data)
		if len(data) == 0 || r.checksum != kind.Chunk.GetChecksum() {
			return nil, r.damaged("a checksum does not match")
		}
		r.received += int64(len(data))
		return data, nil
	case *Frame_End:
		if kind.End.GetBytes() != r.received {
			return nil, r.damaged(fmt.Sprintf("%d bytes were sent", kind.End.GetBytes()))
		}
		return nil, io.EOF
	case *Frame_Failure:
		return nil, r.nameSender(DecodeError(kind.Failure))
	default:
		return nil, r.damaged("a frame is of no known kind")
	}
}

func (r *frameReader) damaged(how string) error {
	return r.nameSender(volume.ErrUnavailable.Errorf("the stream is damaged (%s): try again", how))
}

func (r *frameReader) nameSender(err error) error {
	if r.sender == "" {
		return err
	}
	return fmt.Errorf("copy from %s, after %d bytes: %w", r.sender, r.received, err)
}
