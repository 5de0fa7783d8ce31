// Package sandbox runs a package's tests in mount, PID and network namespaces of their own, and fails
// the run if it leaves a mount, a loop device or a process behind. Only tests import it.
package sandbox

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// stageEnv tells a re-executed test binary which part it plays.
const stageEnv = "HOSTPATH_CSI_SANDBOX"

const (
	stageInit  = "init"
	stageTests = "tests"
	stageBare  = "bare" // the tests, on a machine that grants no namespaces
)

// Main is the body of TestMain. Inside, the tests are root (of a user namespace, if need be), the only
// network is a loopback of their own, and mounts are shared as on a systemd host.
func Main(m *testing.M) {
	switch os.Getenv(stageEnv) {
	case stageTests, stageBare:
		os.Exit(m.Run())
	case stageInit:
		os.Exit(report(runInit()))
	default:
		os.Exit(report(enter()))
	}
}

func report(code int, err error) int {
	if err != nil {
		fmt.Fprintln(os.Stderr, "FAIL: sandbox:", err)
		return 1
	}
	return code
}

func self(stage string, env ...string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe")
	cmd.Args = os.Args
	cmd.Env = append(append(os.Environ(), stageEnv+"="+stage), env...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	return cmd
}

func enter() (int, error) {
	tmp, err := os.MkdirTemp("", "hp")
	if err != nil {
		return 0, err
	}
	// The tests' mounts exist only in their namespace, so this cannot cross one.
	defer removeAll(tmp)
	if err := os.Chmod(tmp, 0o755); err != nil {
		return 0, err
	}

	runtime.LockOSThread() // Pdeathsig follows the thread.
	cmd := self(stageInit, "TMPDIR="+tmp, "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin")
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET,
		Pdeathsig:  syscall.SIGKILL,
	}
	if os.Geteuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= unix.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	if err := cmd.Start(); err != nil {
		fmt.Fprintln(os.Stderr, "sandbox: no namespaces here, so tests that mount will skip:", err)
		cmd = self(stageBare, "TMPDIR="+tmp)
		if err := cmd.Start(); err != nil {
			return 0, err
		}
	}
	var exit *exec.ExitError
	if err := cmd.Wait(); err != nil && !errors.As(err, &exit) {
		return 0, err
	}
	return cmd.ProcessState.ExitCode(), nil
}

// runInit is PID 1: it prepares the namespaces, reaps orphans while the tests run, and looks for leaks.
func runInit() (int, error) {
	if err := prepare(); err != nil {
		return 0, err
	}
	tests := self(stageTests)
	if err := tests.Start(); err != nil {
		return 0, err
	}
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, 0, nil)
		if err != nil && !errors.Is(err, unix.EINTR) {
			return 0, err
		}
		if pid == tests.Process.Pid {
			return status.ExitStatus(), sweep(os.TempDir())
		}
	}
}

func prepare() error {
	// Private first: the new peer groups must not include the host's mounts.
	for _, propagation := range []uintptr{unix.MS_PRIVATE, unix.MS_SHARED} {
		if err := unix.Mount("", "/", "", unix.MS_REC|propagation, ""); err != nil {
			return fmt.Errorf("set mount propagation: %w", err)
		}
	}
	if err := unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return fmt.Errorf("mount /proc: %w", err)
	}
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	lo, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	lo.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, lo)
}
