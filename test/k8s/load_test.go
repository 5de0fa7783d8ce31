//go:build e2e

package k8s

import (
	"bufio"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/hostpath-csi/hostpath-csi/test/rig/postgres"
)

// commit is a row of the table "ledger" that the server has acknowledged.
type commit struct {
	entry, node string
	at          time.Time
}

// load is pgbench, which only counts its commits, beside a client that knows each of its own. Both follow the pod.
type load struct {
	db      server
	stop    func()
	history int // the rows that pgbench's history must have; it is read only after stop

	mu      sync.Mutex
	commits []commit
}

// pause is the time between two entries of the ledger, and between two tries to connect.
const pause = 50 * time.Millisecond

func (db server) startLoad() *load {
	l := &load{db: db, history: db.sql().Commits()}
	ctx, cancel := context.WithCancel(db.Context())
	var clients sync.WaitGroup
	for _, session := range []func(context.Context){l.bench, l.write} {
		clients.Go(func() {
			for ; ctx.Err() == nil; time.Sleep(pause) {
				session(ctx)
			}
		})
	}
	l.stop = func() { cancel(); clients.Wait() }
	db.Cleanup(l.stop)
	return l
}

// bench runs pgbench until it loses its server. It reports its acknowledged transactions then too.
func (l *load) bench(ctx context.Context) {
	// The rate leaves the cluster some of the machine.
	cmd, _, err := l.db.client(ctx, "pgbench", postgres.PgbenchArgs("--rate=200")...)
	if err != nil {
		return
	}
	cmd.Cancel = func() error { return cmd.Process.Signal(postgres.Finish) }
	out, _ := cmd.Output()
	l.history += postgres.Processed(out)
}

// write adds entries to the ledger until it loses its server.
func (l *load) write(ctx context.Context) {
	cmd, node, err := l.db.client(ctx, "psql", postgres.PsqlArgs()...)
	if err != nil {
		return
	}
	in, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	if inErr != nil || outErr != nil || cmd.Start() != nil {
		return
	}
	defer kill(cmd)
	for echoes := bufio.NewScanner(out); ; time.Sleep(pause) {
		// psql ends at an error, so it echoes only what has been committed.
		_, _ = fmt.Fprintf(in, "INSERT INTO ledger VALUES (%d);\n\\echo %[1]d\n", time.Now().UnixNano())
		if !echoes.Scan() {
			return
		}
		l.acknowledge(echoes.Text(), node)
	}
}

func (l *load) acknowledge(entry, node string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.commits = append(l.commits, commit{entry: entry, node: node, at: time.Now()})
}

func (l *load) acknowledged() []commit {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.commits)
}

// awaitCommits waits until the latest commits, all made after this call, are this many on one node.
func (l *load) awaitCommits(n *node, count int) {
	l.db.Helper()
	before := len(l.acknowledged())
	eventually(l.db.T, func() error {
		commits := l.acknowledged()[before:]
		if len(commits) < count || slices.ContainsFunc(commits[len(commits)-count:], func(c commit) bool { return c.node != n.name }) {
			return fmt.Errorf("the database does not commit on %s: %s", n.name, l.db.events("Pod", l.db.pod))
		}
		return nil
	})
}

// downtime returns the time between the last commit on one node and the first on the next, at the latest such change.
func (l *load) downtime() time.Duration {
	commits := l.acknowledged()
	for i := len(commits) - 1; i > 0; i-- {
		if commits[i].node != commits[i-1].node {
			return commits[i].at.Sub(commits[i-1].at).Round(10 * time.Millisecond)
		}
	}
	l.db.Fatal("the database has not changed its node")
	return 0
}

// wantNothingLost ends the load, and checks that the database has every acknowledged commit.
func (l *load) wantNothingLost() {
	l.db.Helper()
	l.stop()
	if lost := l.db.lacks(l.acknowledged()); len(lost) > 0 {
		l.db.Errorf("%d acknowledged commits are lost, from %+v on", len(lost), lost[0])
	}
	history := l.db.sql().Commits()
	if history < l.history || l.history == 0 {
		l.db.Errorf("pgbench has had %d commits acknowledged, and the database has %d", l.history, history)
	}
	l.db.wantBalanced()
	if l.db.Failed() {
		return
	}
	l.db.Logf("the database has all %d acknowledged entries of the ledger, and %d transactions of pgbench for %d acknowledged",
		len(l.acknowledged()), history, l.history)
}
