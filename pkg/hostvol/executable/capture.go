package executable

import (
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// capture keeps the end of what a plugin writes to a pipe. Unlike os/exec, it doesn't wait for the pipe
// to close, which a daemon that the plugin has left may never do.
type capture struct {
	reader, writer *os.File
	limit          int
	overflowed     func()
	kept           []byte
	stopped        chan struct{}
}

func newCapture(limit int, overflowed func()) (*capture, error) {
	reader, writer, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	c := &capture{reader: reader, writer: writer, limit: limit, overflowed: overflowed, stopped: make(chan struct{})}
	go c.read()
	return c, nil
}

func (c *capture) keep(data []byte) {
	if c.kept = append(c.kept, data...); len(c.kept) > c.limit {
		c.kept = c.kept[len(c.kept)-c.limit:]
		c.overflowed()
	}
}

func (c *capture) read() {
	defer func() { _ = c.reader.Close() }()
	buffer := make([]byte, 4096)
	var err error
	for err == nil {
		var n int
		n, err = c.reader.Read(buffer)
		c.keep(buffer[:n])
	}
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		close(c.stopped)
		return
	}
	// All that the plugin wrote is in the pipe by now.
	_ = c.reader.SetReadDeadline(time.Time{})
	rest := make([]byte, pending(c.reader))
	n, _ := io.ReadFull(c.reader, rest)
	c.keep(rest[:n])
	close(c.stopped)
	// A daemon must neither block nor get SIGPIPE when it writes.
	_, _ = io.Copy(io.Discard, c.reader)
}

func pending(pipe *os.File) (bytes int) {
	if raw, err := pipe.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { bytes, _ = unix.IoctlGetInt(int(fd), unix.TIOCINQ) })
	}
	return bytes
}

// finish returns what was written. The plugin has exited.
func (c *capture) finish() []byte {
	_ = c.writer.Close()
	_ = c.reader.SetReadDeadline(time.Now())
	<-c.stopped
	return c.kept
}
