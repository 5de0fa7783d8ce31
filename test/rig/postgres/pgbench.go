package postgres

import (
	"bytes"
	"os/exec"
	"regexp"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// Clients is how many connections pgbench makes.
const Clients = 4

// Finish is the signal that pgbench takes for the end of its time. It then prints its summary and flushes its log.
const Finish = syscall.SIGALRM

// PgbenchArgs returns the given arguments after those for a run of a day. A later argument overrides an earlier one.
func PgbenchArgs(more ...string) []string {
	// Without --no-vacuum pgbench would empty the history, which the balances are checked against.
	return append([]string{"--no-vacuum", "--client=" + strconv.Itoa(Clients), "--time=86400"}, more...)
}

var (
	speed     = regexp.MustCompile(`(?m)^tps = ([0-9.]+)`)
	processed = regexp.MustCompile(`actually processed: (\d+)`)
)

// Processed returns the count of acknowledged transactions in pgbench's summary, or 0 if its output has no summary.
// pgbench also prints a summary when it loses its server.
func Processed(output []byte) int {
	found := processed.FindSubmatch(output)
	if found == nil {
		return 0
	}
	count, _ := strconv.Atoi(string(found[1]))
	return count
}

// Pgbench is a run of pgbench in the background.
type Pgbench struct {
	Cmd   *exec.Cmd
	Ended <-chan struct{} // closed once the process has exited

	stdout, stderr bytes.Buffer
}

// StartPgbench starts pgbench with PgbenchArgs. It is killed when the test ends.
func (c Client) StartPgbench(args ...string) *Pgbench {
	c.t.Helper()
	ended := make(chan struct{})
	p := &Pgbench{Cmd: c.connect("pgbench", PgbenchArgs(args...)...), Ended: ended}
	p.Cmd.Stdout, p.Cmd.Stderr = &p.stdout, &p.stderr
	rig.Check(c.t, p.Cmd.Start())
	go func() { _ = p.Cmd.Wait(); close(ended) }()
	c.t.Cleanup(p.kill)
	return p
}

func (p *Pgbench) kill() {
	_ = p.Cmd.Process.Kill()
	<-p.Ended
}

// Output waits until pgbench has ended, and returns all that it printed.
func (p *Pgbench) Output() string {
	<-p.Ended
	return p.stdout.String() + p.stderr.String()
}

// atFullSpeed adds the arguments for a server that has the machine to itself.
func atFullSpeed(more ...string) []string {
	return append([]string{"--jobs=2", "--protocol=prepared"}, more...)
}

// Bench runs pgbench's own transaction for whole seconds, and returns the transactions per second.
func (s *Server) Bench(length time.Duration) float64 {
	s.t.Helper()
	out := s.run("pgbench", PgbenchArgs(atFullSpeed("--time="+strconv.Itoa(int(length.Seconds())))...)...)
	found := speed.FindStringSubmatch(out)
	if found == nil {
		s.t.Fatalf("pgbench gave no speed:\n%s", out)
	}
	perSecond, err := strconv.ParseFloat(found[1], 64)
	rig.Check(s.t, err)
	return perSecond
}

// Load runs pgbench's own transaction in the background, with more of its flags, until stop is called or the test ends.
// The test fails if pgbench has ended before that, or has reported an error.
func (s *Server) Load(flags ...string) (stop func()) {
	s.t.Helper()
	p := s.StartPgbench(atFullSpeed(flags...)...)
	stop = sync.OnceFunc(func() {
		p.kill()
		if p.Cmd.ProcessState.Exited() || p.stderr.Len() > 0 {
			s.t.Errorf("pgbench did not keep running (%v):\n%s", p.Cmd.ProcessState, &p.stderr)
		}
	})
	s.t.Cleanup(stop)
	return stop
}
