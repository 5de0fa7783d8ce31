package postgres

import (
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// DebianPrograms returns the directory of the newest PostgreSQL's programs, which Debian keeps off the PATH.
func DebianPrograms() (string, error) {
	found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb")
	if len(found) == 0 {
		return "", errors.New("needs Debian's package postgresql")
	}
	return filepath.Dir(slices.Max(found)), nil
}

// Connector prepares a run of a client program, such as psql, that connects to one database.
type Connector func(program string, args ...string) *exec.Cmd

// Client runs psql and pgbench against a database, wherever its server runs.
// Its methods that return no error end the test at one.
type Client struct {
	t       testing.TB
	connect Connector
}

// NewClient returns a client for a server that the test has started by other means than New, such as a Nomad job or a pod.
func NewClient(t testing.TB, connect Connector) Client { return Client{t: t, connect: connect} }

func (c Client) run(program string, args ...string) string {
	c.t.Helper()
	out, err := c.connect(program, args...).CombinedOutput()
	if err != nil {
		c.t.Fatalf("%s %q: %v\n%s", program, args, err, out)
	}
	return strings.TrimSpace(string(out))
}

// PsqlArgs returns the given arguments after those that make psql print bare rows and exit at the first error.
func PsqlArgs(more ...string) []string {
	return append([]string{"--no-psqlrc", "--quiet", "--no-align", "--tuples-only", "--set=ON_ERROR_STOP=1"}, more...)
}

// Query runs SQL, and returns its rows as lines, with "|" between the columns.
func (c Client) Query(sql string) string {
	c.t.Helper()
	return c.run("psql", PsqlArgs("--command="+sql)...)
}

// Number runs a query whose answer is one integer.
func (c Client) Number(sql string) int {
	c.t.Helper()
	n, err := strconv.Atoi(c.Query(sql))
	rig.Check(c.t, err)
	return n
}

// CreateTables makes and fills pgbench's tables. Each unit of scale is 100,000 accounts.
func (c Client) CreateTables(scale int) {
	c.t.Helper()
	c.run("pgbench", "--initialize", "--quiet", "--init-steps=dtGvp", "--scale="+strconv.Itoa(scale))
}

// Commits returns how many of pgbench's transactions have been committed. A commit is counted only once it is durable,
// but may be counted before pgbench has its acknowledgement.
func (c Client) Commits() int {
	c.t.Helper()
	return c.Number("SELECT count(*) FROM pgbench_history")
}

// CheckBalance returns an error unless pgbench's four tables agree. Each transaction adds the same amount to all of them.
func (c Client) CheckBalance() error {
	c.t.Helper()
	sums := strings.Split(c.Query(`SELECT (SELECT sum(abalance) FROM pgbench_accounts), (SELECT sum(tbalance) FROM pgbench_tellers),
		(SELECT sum(bbalance) FROM pgbench_branches), (SELECT coalesce(sum(delta), 0) FROM pgbench_history)`), "|")
	if len(sums) != 4 || sums[0] != sums[1] || sums[0] != sums[2] || sums[0] != sums[3] {
		return fmt.Errorf("the accounts, tellers, branches and history add up to %q", sums)
	}
	return nil
}

// WantBalanced ends the test if CheckBalance fails.
func (c Client) WantBalanced() {
	c.t.Helper()
	rig.Check(c.t, c.CheckBalance())
}
