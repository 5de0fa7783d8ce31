// Package postgres runs a real PostgreSQL server and pgbench for tests. A server listens on a Unix socket only.
package postgres

import (
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// Server is one database cluster. Its methods end the test at an error.
type Server struct {
	t        testing.TB
	bin      string
	owner    *syscall.Credential
	dir      string // for the socket and the log
	data     string
	wal      string // empty if the WAL lies with the data
	settings []string
	cmd      *exec.Cmd
	exited   chan struct{}
}

// New describes a server that keeps its data under one directory and its WAL under another, which may be the same.
// Settings are NAME=VALUE. The server is ended with the test.
func New(t testing.TB, dataVolume, walVolume string, settings ...string) *Server {
	t.Helper()
	sandbox.NeedRoot(t)
	s := &Server{t: t, bin: programs(t), owner: owner(t), dir: sandbox.Dir(t), data: filepath.Join(dataVolume, "data"), settings: settings}
	if walVolume != dataVolume {
		s.wal = filepath.Join(walVolume, "wal")
	}
	s.own(s.dir)
	letThrough(t, s.dir)
	letThrough(t, dataVolume)
	letThrough(t, walVolume)
	t.Cleanup(func() {
		s.Kill()
		if t.Failed() {
			log, _ := os.ReadFile(filepath.Join(s.dir, "log"))
			t.Logf("the end of PostgreSQL's log:\n%s", log[max(len(log)-2000, 0):])
		}
	})
	return s
}

// programs returns the directory of the server's programs, which Debian keeps off the PATH.
func programs(t testing.TB) string {
	t.Helper()
	if found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb"); len(found) > 0 {
		return filepath.Dir(slices.Max(found))
	}
	sandbox.NeedTools(t, "initdb", "pgbench")
	initdb, err := exec.LookPath("initdb")
	rig.Check(t, err)
	return filepath.Dir(initdb)
}

// owner returns whom the server runs as, since it refuses to run as root.
func owner(t testing.TB) *syscall.Credential {
	t.Helper()
	nobody, err := user.Lookup("nobody")
	rig.Check(t, err)
	uid, err := strconv.Atoi(nobody.Uid)
	rig.Check(t, err)
	gid, err := strconv.Atoi(nobody.Gid)
	rig.Check(t, err)
	return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
}

// letThrough lets every user reach a directory of the test's. It changes nothing above the sandbox's own directory.
func letThrough(t testing.TB, dir string) {
	t.Helper()
	for ; strings.HasPrefix(dir+"/", filepath.Clean(os.TempDir())+"/"); dir = filepath.Dir(dir) {
		info, err := os.Stat(dir)
		rig.Check(t, err)
		if info.Mode()&0o001 == 0 {
			rig.Check(t, os.Chmod(dir, info.Mode()|0o011))
		}
	}
}

func (s *Server) own(dir string) {
	s.t.Helper()
	rig.Check(s.t, os.MkdirAll(dir, 0o700))
	rig.Check(s.t, os.Chown(dir, int(s.owner.Uid), int(s.owner.Gid)))
}

// command has an environment of its own, so that no PGHOST of the caller's leads to another server.
func (s *Server) command(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(s.bin, program), args...)
	cmd.Dir, cmd.SysProcAttr = s.dir, &syscall.SysProcAttr{Credential: s.owner}
	cmd.Env = []string{"PGHOST=" + s.dir, "PGUSER=postgres", "PGDATABASE=postgres", "PGDATA=" + s.data, "LC_ALL=C"}
	return cmd
}

func (s *Server) run(program string, args ...string) string {
	s.t.Helper()
	out, err := s.command(program, args...).CombinedOutput()
	if err != nil {
		s.t.Fatalf("%s %q: %v\n%s", program, args, err, out)
	}
	return strings.TrimSpace(string(out))
}

// Create makes the cluster, with checksums on its pages, starts it, and fills pgbench's tables at a scale.
func (s *Server) Create(scale int) *Server {
	s.t.Helper()
	s.own(s.data)
	args := []string{"--username=postgres", "--auth=trust", "--data-checksums", "--no-sync"}
	if s.wal != "" {
		s.own(s.wal)
		args = append(args, "--waldir="+s.wal)
	}
	s.run("initdb", args...)
	// This is far quicker than initdb's own sync of each file.
	sandbox.Run(s.t, "sync", "--file-system", s.data, filepath.Join(s.data, "pg_wal")+"/")
	s.Start()
	s.run("pgbench", "--initialize", "--quiet", "--init-steps=dtGvp", "--scale="+strconv.Itoa(scale))
	s.Query("CHECKPOINT")
	return s
}

// Start runs the server, and waits until it has recovered. The cluster may be a copy of one that is running.
func (s *Server) Start() *Server {
	s.t.Helper()
	// A copy names its original's process, and links to its original's WAL.
	rig.Check(s.t, os.RemoveAll(filepath.Join(s.data, "postmaster.pid")))
	if link := filepath.Join(s.data, "pg_wal"); s.wal != "" {
		rig.Check(s.t, os.Remove(link))
		rig.Check(s.t, os.Symlink(s.wal, link))
	}
	log, err := os.OpenFile(filepath.Join(s.dir, "log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	rig.Check(s.t, err)
	defer func() { _ = log.Close() }()
	args := []string{"--listen_addresses=", "--unix_socket_directories=" + s.dir, "--dynamic_shared_memory_type=mmap"}
	for _, setting := range s.settings {
		args = append(args, "--"+setting)
	}
	cmd, exited := s.command("postgres", args...), make(chan struct{})
	cmd.Stdout, cmd.Stderr = log, log
	rig.Check(s.t, cmd.Start())
	s.cmd, s.exited = cmd, exited
	go func() { _ = cmd.Wait(); close(exited) }()
	sandbox.Await(s.t, "PostgreSQL takes connections", func() bool {
		select {
		case <-exited:
			s.t.Fatalf("PostgreSQL ended at its start: %v", cmd.ProcessState)
		default:
		}
		// The last line of this file is the server's state. To read it costs less than to try a connection.
		status, _ := os.ReadFile(filepath.Join(s.data, "postmaster.pid"))
		return strings.HasSuffix(strings.TrimSpace(string(status)), "\nready")
	})
	return s
}

// Stop shuts the server down in good order.
func (s *Server) Stop() { s.end(syscall.SIGINT) }

// Kill ends the server without a checkpoint, so that its next start has to recover.
func (s *Server) Kill() { s.end(syscall.SIGQUIT) }

func (s *Server) end(signal syscall.Signal) {
	if s.cmd != nil {
		_ = s.cmd.Process.Signal(signal)
		<-s.exited
		s.cmd = nil
	}
}

// Query runs SQL, and returns its rows as lines, with "|" between the columns.
func (s *Server) Query(sql string) string {
	s.t.Helper()
	return s.run("psql", "--no-psqlrc", "--quiet", "--no-align", "--tuples-only", "--set=ON_ERROR_STOP=1", "--command="+sql)
}

// Number runs a query whose answer is one integer.
func (s *Server) Number(sql string) int {
	s.t.Helper()
	n, err := strconv.Atoi(s.Query(sql))
	rig.Check(s.t, err)
	return n
}
