package executable

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const (
	standardPath     = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	volumeIDVariable = "DHV_VOLUME_ID="
	mostStdout       = 1 << 20
)

// run is one operation of a plugin.
type run struct {
	path        string
	operation   string
	volume      string // empty for a fingerprint
	env         []string
	wantsOutput bool
}

// declined is the failure of a plugin that has had the chance to clean up, or has made nothing.
type declined struct{ error }

// outOfSpace matches how the kernel, LVM, ZFS and the example plugins say so.
var outOfSpace = regexp.MustCompile(`(?i)no space left|quota exceeded|(insufficient|not enough|out of|no)( free| disk)? (space|room)|insufficient (free|suitable allocatable) extents|greater than available space`)

func (d declined) Is(target error) bool {
	return target == volume.ErrDeclined || target == unix.ENOSPC && outOfSpace.MatchString(d.Error())
}

var errFlood = fmt.Errorf("it printed more than %d bytes: standard output must be one JSON object", mostStdout)

// execute runs a plugin to its end and returns its standard output.
func (c *Catalog) execute(ctx context.Context, r run) ([]byte, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	pid, err := c.writePIDFile(r)
	if err != nil {
		return nil, err
	}
	defer pid.end()

	overflowed := func() {
		if r.wantsOutput {
			cancel(errFlood)
		}
	}
	stdout, err := newCapture(mostStdout, overflowed)
	if err != nil {
		return nil, declined{err}
	}
	stderr, err := newCapture(4*mostQuoted, func() {})
	if err != nil {
		stdout.finish()
		return nil, declined{err}
	}

	cmd := exec.CommandContext(ctx, r.path, r.operation)
	cmd.Env = append([]string{standardPath, "DHV_OPERATION=" + r.operation}, r.env...)
	cmd.Dir = "/"
	cmd.Stdout, cmd.Stderr = stdout.writer, stderr.writer
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return unix.Kill(-cmd.Process.Pid, unix.SIGKILL) }
	if err = c.start(cmd); err != nil {
		err = declined{fmt.Errorf("it could not be started (check its #! line): %w", err)}
	} else {
		pid.started(cmd.Process.Pid)
		err = cmd.Wait()
	}
	out, log := stdout.finish(), stderr.finish()

	var exit *exec.ExitError
	switch {
	case ctx.Err() != nil && (err != nil || errors.Is(context.Cause(ctx), errFlood)):
		if cmd.Process != nil {
			awaitGroup(cmd.Process.Pid)
		}
		return nil, context.Cause(ctx)
	case !errors.As(err, &exit):
		return out, err
	case exit.Exited():
		return nil, declined{fmt.Errorf("%s (%w)", cmp.Or(complaint(out, log), "it gave no reason"), err)}
	}
	// It died of a signal, so it has not cleaned up, and its children are on their own.
	_ = unix.Kill(-cmd.Process.Pid, unix.SIGKILL)
	awaitGroup(cmd.Process.Pid)
	return nil, err
}

// awaitGroup gives a killed process group the time to finish its last system calls.
func awaitGroup(leader int) {
	for deadline := time.Now().Add(time.Second); unix.Kill(-leader, 0) == nil && time.Now().Before(deadline); {
		time.Sleep(2 * time.Millisecond)
	}
}

func (c *Catalog) start(cmd *exec.Cmd) error {
	if c.cfg.MountNS == "" {
		return cmd.Start()
	}
	started := make(chan error)
	go func() {
		// The thread is never unlocked, so it ends with this goroutine and its namespace reaches no other.
		runtime.LockOSThread()
		err := enterIPCNamespaceBeside(c.cfg.MountNS)
		if err == nil {
			err = enterMountNamespace(c.cfg.MountNS)
		}
		if err == nil {
			err = cmd.Start()
		}
		started <- err
	}()
	return <-started
}

// enterIPCNamespaceBeside joins /proc/PID/ns/ipc if the mount namespace is given as /proc/PID/ns/mnt. Tools such as
// lvcreate wait on a System V semaphore that the host's udev releases, and would wait for ever in another namespace.
func enterIPCNamespaceBeside(mountNamespace string) error {
	if filepath.Base(mountNamespace) != "mnt" {
		return nil
	}
	path := filepath.Join(filepath.Dir(mountNamespace), "ipc")
	theirs, err := os.Stat(path)
	if err != nil {
		return nil // The mount namespace has been bound to a file of its own, or is about to be reported as missing.
	}
	if ours, err := os.Stat("/proc/thread-self/ns/ipc"); err == nil && os.SameFile(ours, theirs) {
		return nil
	}
	namespace, err := os.Open(path)
	if err == nil {
		defer func() { _ = namespace.Close() }()
		err = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWIPC)
	}
	if err != nil {
		return fmt.Errorf("enter the IPC namespace %s, which takes CAP_SYS_ADMIN: %w", path, err)
	}
	return nil
}

func enterMountNamespace(path string) error {
	namespace, err := os.Open(path)
	if err != nil {
		return fmt.Errorf("open --plugin-mount-ns: %w", err)
	}
	defer func() { _ = namespace.Close() }()
	// A thread cannot change its mount namespace while it shares its root with others.
	if err = unix.Unshare(unix.CLONE_FS); err == nil {
		err = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS)
	}
	if err != nil {
		return fmt.Errorf("enter the mount namespace %s, which takes CAP_SYS_ADMIN and CAP_SYS_CHROOT: %w", path, err)
	}
	return nil
}
