package restic

import (
	"cmp"
	"context"
	"io"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const (
	program = "restic"
	// interruptTime is how long an interrupted restic has to remove its lock.
	interruptTime = 5 * time.Second

	// A run that yields gets a tenth of a workload's share of the processor, and the lowest priority on disks short of "idle".
	yieldingNiceness = 10
	ioprioWhoThread  = 1
	ioprioLowestBest = 2<<13 | 7
)

// invocation is one run of restic.
type invocation struct {
	args   []string
	dir    string
	stdout io.Writer
	yields bool
	// hostName is what restic writes into its lock, and compares other locks with.
	hostName string
	// alone runs it in a PID namespace of its own, where it finds no other process.
	alone bool
}

func (r *Repository) execute(ctx context.Context, in invocation) error {
	path, err := exec.LookPath(program)
	if err != nil {
		return errNoProgram
	}
	s, err := r.cfg.readSecrets()
	if err != nil {
		return volume.ErrPrecondition.Errorf("%w", err)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	said := &complaints{secrets: s, location: r.cfg.String(), giveUp: cancel}
	defer said.stop()

	flags := r.cfg.flags()
	if r.cacheDir == "" {
		flags = append(flags, "--no-cache")
	}
	cmd := exec.CommandContext(ctx, path, append(flags, in.args...)...)
	cmd.Env, cmd.Dir, cmd.Stdout, cmd.Stderr = r.cfg.environment(s, r.cacheDir), in.dir, in.stdout, &lineWriter{take: said.take}
	cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(os.Interrupt) }, interruptTime
	// Without a terminal, ssh fails instead of asking a question.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setsid: true}
	if err = runOnOwnThread(cmd, in); err == nil {
		return said.explain(0)
	}
	if cmd.ProcessState == nil {
		return cmp.Or(context.Cause(ctx), volume.ErrPrecondition.Errorf("%s cannot be run (%w): install it again", path, err))
	}
	return cmp.Or(context.Cause(ctx), said.explain(cmd.ProcessState.ExitCode()), err)
}

// runOnOwnThread gives restic its host name and its priority, which a child takes from the thread that starts it. The
// kernel kills restic when that thread ends, as it does with the driver.
func runOnOwnThread(cmd *exec.Cmd, in invocation) error {
	ended := make(chan error)
	go func() {
		runtime.LockOSThread() // It is never unlocked, so Go does not use it again.
		// Without the privilege, restic goes by the machine's name, as it does when a user runs it.
		if in.hostName != "" && unix.Unshare(unix.CLONE_NEWUTS) == nil && unix.Sethostname([]byte(in.hostName)) == nil && in.alone {
			cmd.SysProcAttr.Cloneflags = unix.CLONE_NEWPID
		}
		if in.yields {
			_ = unix.Setpriority(unix.PRIO_PROCESS, unix.Gettid(), yieldingNiceness)
			_, _, _ = unix.Syscall(unix.SYS_IOPRIO_SET, ioprioWhoThread, uintptr(unix.Gettid()), ioprioLowestBest)
		}
		ended <- cmd.Run()
	}()
	return <-ended
}
