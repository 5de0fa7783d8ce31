// Package postgres gives tests a real PostgreSQL database under load. Client runs psql and pgbench against any server,
// including those that the Nomad and Kubernetes suites deploy. Server runs one on this machine, on a Unix socket only.
package postgres

import (
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// Server is one database cluster. Its methods end the test at an error.
type Server struct {
	Client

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
	s := &Server{bin: programs(t), owner: owner(t), dir: sandbox.Dir(t), data: filepath.Join(dataVolume, "data"), settings: settings}
	s.Client = NewClient(t, s.command)
	if walVolume != dataVolume {
		s.wal = filepath.Join(walVolume, "wal")
	}
	s.own(s.dir)
	makeReachable(t, s.dir)
	makeReachable(t, dataVolume)
	makeReachable(t, walVolume)
	t.Cleanup(func() {
		s.Kill()
		if t.Failed() {
			log, _ := os.ReadFile(filepath.Join(s.dir, "log"))
			t.Logf("the end of PostgreSQL's log:\n%s", log[max(len(log)-2000, 0):])
		}
	})
	return s
}

// programs returns the directory of the server's programs.
func programs(t testing.TB) string {
	t.Helper()
	if dir, err := DebianPrograms(); err == nil {
		return dir
	}
	sandbox.NeedTools(t, "initdb", "pgbench")
	initdb, err := exec.LookPath("initdb")
	rig.Check(t, err)
	return filepath.Dir(initdb)
}

// owner returns the user that the server runs as. PostgreSQL refuses to run as root.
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

// makeReachable lets every user traverse a test's directory and its parents, up to the sandbox's temporary directory.
func makeReachable(t testing.TB, dir string) {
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
	s.CreateTables(scale)
	s.Query("CHECKPOINT")
	return s
}

// Start runs the server, and waits until it has recovered. The cluster may be a copy of one that is running.
func (s *Server) Start() *Server {
	s.t.Helper()
	// A copy of a cluster still has the original's PID file, and a link to the original's WAL.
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
		// The last line of this file is the server's state. Reading it is cheaper than trying a connection.
		status, _ := os.ReadFile(filepath.Join(s.data, "postmaster.pid"))
		return strings.HasSuffix(strings.TrimSpace(string(status)), "\nready")
	})
	return s
}

// Stop shuts the server down cleanly.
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
