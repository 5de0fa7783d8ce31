// Package thaw runs the helper process that thaws a filesystem if the driver dies, is stopped or gets stuck while
// it has that filesystem frozen. The kernel never ends a freeze by itself.
//
// The helper is this same program. It is started before the first freeze, in a session of its own, and ends after the
// driver. For each freeze the driver sends it two descriptors: the filesystem's root, and one end of a socket pair.
// The kernel closes the other end when the driver dies, however that happens.
package thaw

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// The messages on a freeze's socket pair, of one byte each.
const (
	msgWatching = iota // from the helper: it has the filesystem
	msgFrozen          // from the driver: the freeze has taken effect, and its time begins
	msgReleased        // from the driver: there is nothing left to thaw
)

// answerWait is how long the helper may take to answer, which includes its start on a busy machine.
const answerWait = 10 * time.Second

// helper holds the socket on which the running helper takes new freezes.
var helper struct {
	sync.Mutex
	requests *os.File // nil before the first freeze
	process  *os.Process
}

// A Guard is the helper's watch over one freeze.
type Guard struct{ conn *os.File }

// NewGuard hands the helper a filesystem that is about to be frozen, by an open directory in it.
func NewGuard(root int) (*Guard, error) {
	helper.Lock()
	defer helper.Unlock()
	if helper.requests != nil {
		if g, err := request(root); err == nil {
			return g, nil
		}
		// Someone has killed or stopped the helper, so it is replaced.
		_, _ = helper.process.Kill(), helper.requests.Close()
		helper.requests = nil
	}
	if err := startHelper(); err != nil {
		return nil, fmt.Errorf("start the process that thaws it if the driver dies: %w: check the driver's limits on processes and memory", err)
	}
	return request(root)
}

func startHelper() error {
	ours, theirs, err := socketPair()
	if err != nil {
		return err
	}
	defer func() { _ = theirs.Close() }()
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{helperName}, Env: []string{}, Dir: "/", Stdin: theirs,
		SysProcAttr: &syscall.SysProcAttr{Setsid: true}, // A signal to the driver's process group must not reach it.
	}
	if err := cmd.Start(); err != nil {
		return errors.Join(err, ours.Close())
	}
	go func() { _ = cmd.Wait() }()
	helper.requests, helper.process = ours, cmd.Process
	return nil
}

func request(root int) (*Guard, error) {
	ours, theirs, err := socketPair()
	if err != nil {
		return nil, err
	}
	err = unix.Sendmsg(int(helper.requests.Fd()), []byte{0}, unix.UnixRights(root, int(theirs.Fd())), nil, unix.MSG_NOSIGNAL)
	_ = theirs.Close()
	if err == nil {
		_, err = receive(ours, answerWait)
	}
	if err != nil {
		_ = ours.Close()
		return nil, fmt.Errorf("the process that thaws it if the driver dies does not answer: %w: try again", err)
	}
	return &Guard{ours}, nil
}

// Frozen tells the helper that the freeze has taken effect.
func (g *Guard) Frozen() { _, _ = g.conn.Write([]byte{msgFrozen}) }

// Release ends the watch, and waits until the helper no longer keeps the filesystem mounted.
func (g *Guard) Release() {
	if _, err := g.conn.Write([]byte{msgReleased}); err == nil {
		_, _ = receive(g.conn, answerWait) // The helper closes its end last.
	}
	_ = g.conn.Close()
}

// Filesystem thaws the filesystem of an open directory, and reports whether it was frozen.
func Filesystem(dir int) (wasFrozen bool, err error) {
	const ioctlThaw = 0xc0045878 // FITHAW in linux/fs.h
	if err = unix.IoctlSetInt(dir, ioctlThaw, 0); errors.Is(err, unix.EINVAL) {
		return false, nil
	}
	return err == nil, err
}

// socketPair returns two connected sockets that take deadlines.
func socketPair() (ours, theirs *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, nil, err
	}
	return os.NewFile(uintptr(fds[0]), "socket"), os.NewFile(uintptr(fds[1]), "socket"), nil
}

func receive(conn *os.File, wait time.Duration) (byte, error) {
	if err := conn.SetReadDeadline(time.Now().Add(wait)); err != nil {
		return 0, err
	}
	var message [1]byte
	_, err := io.ReadFull(conn, message[:])
	return message[0], err
}
