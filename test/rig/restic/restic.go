// Package restic gives tests a repository for backups, in a directory or on a server of their own.
package restic

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// The secrets of every repository.
const (
	Password  = "a password for tests"
	AccessKey = "ACCESS-KEY-FOR-TESTS"
	SecretKey = "secret/key+for#tests"
)

// Repository is a place for backups.
type Repository struct {
	Location              string
	Dir                   string // holds its files, also on a server
	PasswordFile, EnvFile string

	t       testing.TB
	address string   // of its server
	serve   []string // rclone's arguments for the protocol
	server  *exec.Cmd
}

// InDirectory returns a repository in a directory. It does not exist until Prepare or the driver creates it.
func InDirectory(t testing.TB, parent string) *Repository {
	t.Helper()
	own, dir := sandbox.Dir(t), filepath.Join(parent, "repository")
	r := &Repository{Location: dir, Dir: dir, PasswordFile: filepath.Join(own, "password"), EnvFile: filepath.Join(own, "env"), t: t}
	rig.Write(t, r.PasswordFile, Password+"\n")
	rig.Write(t, r.EnvFile, "AWS_ACCESS_KEY_ID="+AccessKey+"\nAWS_SECRET_ACCESS_KEY='"+SecretKey+"'\n")
	return r
}

// OnS3 returns a repository on an S3 server, which runs until the test ends. The repository does not exist yet.
func OnS3(t testing.TB, parent string) *Repository {
	t.Helper()
	return OnS3At(t, parent, rig.FreeAddress(t))
}

// OnS3At is OnS3 for a server that other machines must reach.
func OnS3At(t testing.TB, parent, address string) *Repository {
	t.Helper()
	sandbox.NeedTools(t, "rclone")
	r := InDirectory(t, parent)
	r.address, r.serve = address, []string{"s3", "--auth-key=" + AccessKey + "," + SecretKey}
	r.Location = "s3:http://" + r.address + "/repository"
	t.Cleanup(r.StopServer)
	r.StartServer()
	return r
}

// OnSFTP is OnS3 for an SFTP server. It also returns the option with which restic logs in.
func OnSFTP(t testing.TB, parent string) (_ *Repository, option string) {
	t.Helper()
	sandbox.NeedTools(t, "rclone", "ssh", "ssh-keygen")
	r, keys := InDirectory(t, parent), sandbox.Dir(t)
	r.address = rig.FreeAddress(t)
	r.Location = "sftp://backups@" + r.address + "//repository"
	for _, name := range []string{"host", "user"} {
		sandbox.Run(t, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", filepath.Join(keys, name))
	}
	rig.Write(t, keys+"/known_hosts", "* "+sandbox.Run(t, "cat", keys+"/host.pub")+"\n")
	r.serve = []string{"sftp", "--key=" + keys + "/host", "--authorized-keys=" + keys + "/user.pub"}
	t.Cleanup(r.StopServer)
	r.StartServer()
	return r, "sftp.args=-i " + keys + "/user -o GlobalKnownHostsFile=" + keys + "/known_hosts"
}

// StartServer starts the server, and waits until it listens. For S3, each directory beside Dir is a bucket.
func (r *Repository) StartServer() {
	r.t.Helper()
	r.server = exec.Command("rclone", slices.Concat([]string{"serve"}, r.serve, []string{"--config=", "--addr=" + r.address, filepath.Dir(r.Dir)})...)
	rig.Check(r.t, r.server.Start())
	sandbox.Await(r.t, "the server listens", func() bool {
		conn, err := net.Dial("tcp", r.address)
		return err == nil && conn.Close() == nil
	})
}

// StopServer kills the server, if it runs.
func (r *Repository) StopServer() {
	if r.server != nil {
		_ = r.server.Process.Kill()
		_ = r.server.Wait()
		r.server = nil
	}
}

// Prepare creates the repository by copying an empty one from testdata, whose key is cheap to derive (scrypt with N=2).
// With a key that restic makes, each run of restic would spend half a second on opening the repository.
func (r *Repository) Prepare() *Repository {
	r.t.Helper()
	rig.Check(r.t, os.CopyFS(r.Dir, os.DirFS(rig.Source("test/rig/restic/testdata"))))
	for _, name := range []string{"data", "index", "locks", "snapshots"} {
		rig.Check(r.t, os.Mkdir(filepath.Join(r.Dir, name), 0o700))
	}
	return r
}

// Flags returns the flags that make a driver use the repository.
func (r *Repository) Flags() []string {
	return []string{"--backup-repository", r.Location, "--backup-password-file", r.PasswordFile, "--backup-env-file", r.EnvFile}
}

// Command returns a run of restic itself on the repository. It waits for locks, since a driver may prune at any time.
func (r *Repository) Command(args ...string) *exec.Cmd {
	cmd := exec.Command("restic", append([]string{"--retry-lock=1m"}, args...)...)
	cmd.Env = append(os.Environ(), "RESTIC_REPOSITORY="+r.Location, "RESTIC_PASSWORD="+Password, "RESTIC_CACHE_DIR="+filepath.Join(filepath.Dir(r.EnvFile), "cache"),
		"AWS_ACCESS_KEY_ID="+AccessKey, "AWS_SECRET_ACCESS_KEY="+SecretKey)
	return cmd
}

// Run runs restic, which must succeed, and returns all that it printed.
func (r *Repository) Run(args ...string) string {
	r.t.Helper()
	out, err := r.Command(args...).CombinedOutput()
	if err != nil {
		r.t.Fatalf("restic %q: %v\n%s", args, err, out)
	}
	return string(out)
}

// Files returns the paths of the files in one of the repository's directories, such as "locks" or "data".
func (r *Repository) Files(dir string) (paths []string) {
	_ = filepath.WalkDir(filepath.Join(r.Dir, dir), func(path string, entry os.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			paths = append(paths, path)
		}
		return nil
	})
	return paths
}
