//go:build e2e

package nomad

import (
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/sandbox"
	pages "github.com/hostpath-csi/hostpath-csi/test/rig/manual"
	"github.com/hostpath-csi/hostpath-csi/test/rig/restic"
)

// reader follows the database page in an unpacked release.
type reader struct {
	t       *testing.T
	cluster *cluster
	dir     string
}

func (r reader) block(name string) string { return pages.Block(r.t, r.dir+"/docs/database.md", name) }

// try runs commands in a shell that has the page's PATH and function, and these variables.
func (r reader) try(commands string, variables ...string) (string, error) {
	script := r.block("path") + r.block("nomad-sql") + commands
	cmd := exec.Command("env", slices.Concat(variables, []string{"NOMAD_VAR_programs=" + postgresPrograms(r.t), "bash", "-euo", "pipefail", "-c", script})...)
	cmd.Dir = r.dir
	return r.cluster.output(cmd)
}

func (r reader) follow(name string, variables ...string) string {
	r.t.Helper()
	out, err := r.try(r.block(name), variables...)
	must(r.t, err)
	return out
}

// repeatWhileInUse is follow for a block that the page says to run again until Nomad has let go of the volume.
func (r reader) repeatWhileInUse(name string) (out string) {
	r.t.Helper()
	await(r.t, func() (err error) {
		if out, err = r.try(r.block(name)); err != nil && !regexp.MustCompile(`(?m)^Error.*(in use|still mounted)`).MatchString(err.Error()) {
			r.t.Fatal(err)
		}
		return err
	})
	return out
}

func (r reader) wantNote(out string) {
	r.t.Helper()
	if !strings.Contains(out, "still here") {
		r.t.Fatalf("the database lacks its note:\n%s", out)
	}
}

func TestTheDatabasePage(t *testing.T) {
	t.Parallel()
	c := newCluster(t, hardware{filesystem: "ext4"}, hardware{filesystem: "ext4"})
	r := reader{t, c, pages.Unpack(t, inRepo(t, "."))}
	bucket := restic.OnS3At(t, sandbox.Dir(t), c.address(1)+":9000")
	for _, m := range c.machines {
		m.shell(t, `test/nomad/testdata/postgres.sh "$1"; cd "$2"; `+r.block("nomad-programs"), postgresPrograms(t), r.dir)
	}
	r.follow("secrets", "key_id="+restic.AccessKey, "secret_key="+restic.SecretKey)
	r.follow("nomad-driver", "repository="+bucket.Location)
	c.awaitPlugin(t, len(c.machines))
	t.Log(r.follow("nomad-check"))
	r.follow("nomad-database")
	t.Log(r.follow("nomad-write"))
	awaitOutput := func(command, want string) {
		await(t, func() error {
			out, err := r.try(command)
			if err == nil && !strings.Contains(out, want) {
				return fmt.Errorf("%s gives:\n%s", command, out)
			}
			return err
		})
	}
	awaitOutput("nomad-hostpath status", "1 volume, each with a recent snapshot, standby and backup")

	r.follow("nomad-mistake")
	r.wantNote(r.repeatWhileInUse("nomad-revert"))

	_, standby := c.sides(t)
	r.follow("nomad-drain")
	awaitOutput(`sql postgres "SELECT * FROM notes"`, "still here")
	if now, _ := c.sides(t); now != standby {
		t.Errorf("after the drain, the database runs on %s", now.name)
	}

	made := regexp.MustCompile(`backup-[0-9a-f]{16}`).FindString(r.follow("nomad-backup"))
	r.wantNote(r.follow("nomad-restore", "backup="+made))
	r.repeatWhileInUse("nomad-restore-end")
}
