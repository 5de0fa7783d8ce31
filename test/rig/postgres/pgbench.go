package postgres

import (
	"bytes"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// Clients is how many connections pgbench makes.
const Clients = 4

// Without --no-vacuum pgbench would empty the history, which the balances are checked against.
var pgbenchArgs = []string{"--no-vacuum", "--client=" + strconv.Itoa(Clients), "--jobs=2", "--protocol=prepared"}

var speed = regexp.MustCompile(`(?m)^tps = ([0-9.]+)`)

// Bench runs pgbench's own transaction for whole seconds, and returns the transactions in a second.
func (s *Server) Bench(length time.Duration) float64 {
	s.t.Helper()
	out := s.run("pgbench", append([]string{"--time=" + strconv.Itoa(int(length.Seconds()))}, pgbenchArgs...)...)
	found := speed.FindStringSubmatch(out)
	if found == nil {
		s.t.Fatalf("pgbench gave no speed:\n%s", out)
	}
	perSecond, err := strconv.ParseFloat(found[1], 64)
	rig.Check(s.t, err)
	return perSecond
}

// Load runs the same in the background, with more of pgbench's flags, until stop is called or the test ends.
// The test fails if pgbench has ended before that, or has reported an error.
func (s *Server) Load(flags ...string) (stop func()) {
	s.t.Helper()
	var complaints bytes.Buffer
	cmd := s.command("pgbench", append(append([]string{"--time=86400"}, pgbenchArgs...), flags...)...)
	cmd.Stderr = &complaints
	rig.Check(s.t, cmd.Start())
	stop = sync.OnceFunc(func() {
		_ = cmd.Process.Kill()
		if _ = cmd.Wait(); cmd.ProcessState.Exited() || complaints.Len() > 0 {
			s.t.Errorf("pgbench did not keep running (%v):\n%s", cmd.ProcessState, &complaints)
		}
	})
	s.t.Cleanup(stop)
	return stop
}

// Commits returns how many of pgbench's transactions have been committed. A commit is seen only once it is durable,
// and before it is acknowledged.
func (s *Server) Commits() int {
	s.t.Helper()
	return s.Number("SELECT count(*) FROM pgbench_history")
}

// WantBalanced fails the test unless pgbench's four tables agree. Each transaction adds the same amount to all of them.
func (s *Server) WantBalanced() {
	s.t.Helper()
	sums := strings.Split(s.Query(`SELECT (SELECT sum(abalance) FROM pgbench_accounts), (SELECT sum(tbalance) FROM pgbench_tellers),
		(SELECT sum(bbalance) FROM pgbench_branches), (SELECT coalesce(sum(delta), 0) FROM pgbench_history)`), "|")
	if len(sums) != 4 || sums[0] != sums[1] || sums[0] != sums[2] || sums[0] != sums[3] {
		s.t.Fatalf("the accounts, tellers, branches and history add up to %q", sums)
	}
}
