//go:build e2e

package nomad

import (
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	pages "github.com/hostpath-csi/hostpath-csi/test/rig/manual"
	"github.com/hostpath-csi/hostpath-csi/test/rig/restic"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// inUse is the complaint of a block that the page says to run again until Nomad has let go of the volume.
const inUse = `(?m)^Error.*(in use|still mounted)`

func newReader(t *testing.T, c *cluster) pages.Reader {
	shell := func(dir, script string, variables []string) (string, error) {
		cmd := exec.Command("env", slices.Concat(variables, []string{"NOMAD_VAR_programs=" + postgresPrograms(t), "bash", "-euo", "pipefail", "-c", script})...)
		cmd.Dir = dir
		return c.output(cmd)
	}
	return pages.NewReader(t, inRepo(t, "."), "nomad-sql", shell, func(check func() error) { await(t, check) })
}

func TestTheDatabasePage(t *testing.T) {
	t.Parallel()
	c := newCluster(t, hardware{filesystem: "ext4"}, hardware{filesystem: "ext4"})
	r := newReader(t, c)
	bucket := restic.OnS3At(t, sandbox.Dir(t), c.address(1)+":9000")
	for _, m := range c.machines {
		m.shell(t, `test/nomad/testdata/postgres.sh "$1"; cd "$2"; `+r.Block("nomad-programs"), postgresPrograms(t), r.Dir)
	}
	install := func() {
		r.Follow("nomad-driver", "repository="+bucket.Location, "key_id="+restic.AccessKey, "secret_key="+restic.SecretKey)
	}
	install()
	expectMetrics(t, c)
	r.Follow("nomad-database")
	for _, m := range c.machines {
		if log := m.shell(t, "cat /opt/nomad/data/alloc/*/alloc/logs/operator.stderr.0"); strings.Contains(log, "registered a volume again") {
			t.Errorf("the operator has not waited for the new volume's first copy:\n%s", log)
		}
	}
	t.Log(r.Follow("nomad-write"))
	awaitOutput := func(command, want string) {
		await(t, func() error {
			out, err := r.Try(command)
			if err == nil && !strings.Contains(out, want) {
				return fmt.Errorf("%s gives:\n%s", command, out)
			}
			return err
		})
	}
	awaitOutput("nomad-hostpath status", "1 volume, each with a recent snapshot, standby and backup")

	r.Follow("nomad-mistake")
	r.WantNote(r.Repeat("nomad-revert", inUse))

	_, standby := c.sides(t)
	r.Follow("nomad-drain")
	awaitOutput(`sql postgres "SELECT * FROM notes"`, "still here")
	if now, _ := c.sides(t); now != standby {
		t.Errorf("after the drain, the database runs on %s", now.name)
	}

	made := regexp.MustCompile(`backup-[0-9a-f]{16}`).FindString(r.Follow("nomad-backup"))
	r.WantNote(r.Follow("nomad-restore", "backup="+made))
	r.Repeat("nomad-restore-end", inUse)

	secret := c.nomad(t, "var", "get", "-item", "secret", secretVariable)
	drivers := func() (ids []string) {
		for _, a := range c.awaitAllocations(t, driverJob, len(c.machines)) {
			ids = append(ids, a.ID)
		}
		return ids
	}
	before := drivers()
	isOld := func(id string) bool { return slices.Contains(before, id) }
	if install(); !slices.Equal(drivers(), before) || c.nomad(t, "var", "get", "-item", "secret", secretVariable) != secret {
		t.Error("a second install has restarted the driver or changed its secret")
	}
	for command, want := range map[string]string{
		"deploy/nomad/install.sh":                                                       "runs with: its -var-file.",
		"deploy/nomad/install.sh -var backups=true":                                     "runs with: its -var-file.",
		"deploy/nomad/install.sh -var-file deploy/nomad/database.vars password=another": "was not replaced",
		"deploy/nomad/install.sh -var-file deploy/nomad/database.vars password=":        "is empty",
	} {
		if out, err := r.Try(command); err == nil || !strings.Contains(fmt.Sprint(out, err), want) {
			t.Errorf("%s gives %v:\n%s", command, err, out)
		}
	}
	stored := func() string {
		return c.nomad(t, "var", "get", "-out", "go-template", "-template", "{{.Items}}", secretVariable+"/driver")
	}
	items := stored()
	if out, err := r.Try("deploy/nomad/install.sh -var-file <(cat deploy/nomad/database.vars) repository=@<(echo " + bucket.Location + ")"); err != nil || stored() != items {
		t.Errorf("an install with one key has made %s of %s, and gives %v:\n%s", stored(), items, err, out)
	}
	if !slices.Equal(drivers(), before) {
		t.Error("an install with its variables in a pipe has changed the job")
	}
	// A byte at its end makes another binary, which still runs.
	sandbox.Run(t, "sh", "-c", `echo >>"$0/bin/hostpath-csi"`, r.Dir)
	for _, m := range c.machines {
		m.shell(t, `cd "$1"; `+r.Block("nomad-programs"), r.Dir)
	}
	install()
	c.awaitPlugin(t, len(c.machines))
	if slices.ContainsFunc(drivers(), isOld) {
		t.Error("a new binary has not restarted the driver")
	}
	awaitOutput(`sql postgres "SELECT * FROM notes"`, "still here")
}
