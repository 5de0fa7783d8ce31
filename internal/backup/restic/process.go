package restic

import (
	"cmp"
	"context"
	"errors"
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

	// A run with a low priority gets a tenth of a workload's share of the processor, and the lowest priority on disks short of "idle".
	lowNiceness      = 10
	ioprioWhoThread  = 1
	ioprioLowestBest = 2<<13 | 7
)

// invocation is one run of restic.
type invocation struct {
	args []string
	dir  string
	// The standard output is either data or status lines. Both writers may be nil.
	data, status io.Writer
	lowPriority  bool
	noCache      bool
	// repeatable is true if the run may be aborted and started again.
	repeatable bool
	// survivesStall lets the run go without progress for longestStall. stalled, if set, is called after stallTime of that.
	survivesStall bool
	stalled       func()
	// followsSuccess is true if the repository has just worked, so a failure to open it is an outage and not a wrong setting.
	followsSuccess bool
	// lockIsOptional ends the run with errCannotLock as soon as a lock cannot be written or removed.
	lockIsOptional bool
	// hostName is what restic writes into its lock, and compares other locks with.
	hostName string
	// ownPIDNamespace hides all other processes from restic.
	ownPIDNamespace bool
}

func (r *Repository) execute(ctx context.Context, in invocation) error {
	err := r.executeOnce(ctx, in)
	if errors.Is(err, errCacheFull) {
		in.noCache = true
		return r.executeOnce(ctx, in)
	}
	return err
}

func (r *Repository) executeOnce(ctx context.Context, in invocation) error {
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
	m := new(meter)
	stderr := &diagnosis{secrets: s, location: r.cfg.String(), abort: cancel, followsSuccess: in.followsSuccess}
	// A run that has written some of its output cannot be begun again without a lock.
	stderr.mayDropLock = func() bool { return in.lockIsOptional && !m.hasOutput.Load() }
	defer stderr.stop()

	flags, cacheDir := r.cfg.flags(), ""
	if r.cache != nil {
		cacheDir = r.cache.Dir
	}
	hasCache, release := r.cache.use()
	defer release()
	in.noCache = in.noCache || !hasCache
	if in.noCache {
		flags = append(flags, "--no-cache")
	}
	cmd := exec.CommandContext(ctx, path, append(flags, in.args...)...)
	cmd.Env, cmd.Dir, cmd.Stdout, cmd.Stderr = r.cfg.environment(s, cacheDir), in.dir, m.output(in), m.messages(&lineWriter{take: stderr.take})
	cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(os.Interrupt) }, interruptTime
	// Without a terminal, ssh fails instead of asking a question.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setsid: true}
	err = runOnOwnThread(cmd, in, func(pid int) {
		volunteerForOOM(pid)
		cancel(r.supervise(ctx, in, func() activity { return m.read(pid) }, stderr))
	})
	if err == nil {
		return stderr.explain(0)
	}
	if cmd.ProcessState == nil {
		return cmp.Or(context.Cause(ctx), volume.ErrPrecondition.Errorf("%s cannot be run (%w): install it again", path, err))
	}
	return cmp.Or(context.Cause(ctx), stderr.explain(cmd.ProcessState.ExitCode()), err)
}

// supervise watches a run until ctx ends, or returns why the run has to be ended.
func (r *Repository) supervise(ctx context.Context, in invocation, measure func() activity, stderr *diagnosis) error {
	defer r.stalled.Delete(stderr)
	var clock stallClock
	for ticks := time.Tick(time.Second); ; {
		select {
		case <-ctx.Done():
			return nil
		case <-ticks:
		}
		switch idle := clock.tick(measure()); {
		case isNearMemoryLimit(ownCgroup()):
			return errMemory
		case in.repeatable && !in.noCache && r.cache.Room() < cacheRoom/2:
			return errCacheFull
		case idle < stallTime:
			r.stalled.Delete(stderr)
		case idle >= longestStall || !in.survivesStall:
			return stderr.stall(idle)
		default:
			r.stalled.Store(stderr, stderr.stall(idle))
			if in.stalled != nil {
				in.stalled()
			}
		}
	}
}

// Stall returns an error if a run is under way and makes no progress.
func (r *Repository) Stall() error {
	for _, stall := range r.stalled.Range {
		err, _ := stall.(error)
		return err
	}
	return nil
}

// runOnOwnThread gives restic its host name and its priority, which a child takes from the thread that starts it. The
// kernel kills restic when that thread ends, as it does with the driver. supervise runs beside it.
func runOnOwnThread(cmd *exec.Cmd, in invocation, supervise func(pid int)) error {
	ended := make(chan error)
	go func() {
		runtime.LockOSThread() // It is never unlocked, so Go does not use it again.
		// Without the privilege, restic uses the machine's name, as it does when a user runs it.
		if in.hostName != "" && unix.Unshare(unix.CLONE_NEWUTS) == nil && unix.Sethostname([]byte(in.hostName)) == nil && in.ownPIDNamespace {
			cmd.SysProcAttr.Cloneflags = unix.CLONE_NEWPID
		}
		if in.lowPriority {
			_ = unix.Setpriority(unix.PRIO_PROCESS, unix.Gettid(), lowNiceness)
			_, _, _ = unix.Syscall(unix.SYS_IOPRIO_SET, ioprioWhoThread, uintptr(unix.Gettid()), ioprioLowestBest)
		}
		if err := cmd.Start(); err != nil {
			ended <- err
			return
		}
		go supervise(cmd.Process.Pid)
		err := cmd.Wait()
		if err != nil {
			_ = unix.Kill(-cmd.Process.Pid, unix.SIGKILL) // An ssh that hangs would outlive restic.
		}
		ended <- err
	}()
	return <-ended
}
