//go:build e2e

package k8s

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/sandbox"
	"github.com/hostpath-csi/hostpath-csi/test/rig/manual"
	"github.com/hostpath-csi/hostpath-csi/test/rig/restic"
)

// reader follows the database page in an unpacked release.
type reader struct {
	t   *testing.T
	dir string
}

func newReader(t *testing.T) reader { return reader{t, manual.Unpack(t, ".")} }

// try runs a block in a shell that has the page's PATH and function, and these variables.
func (r reader) try(name string, variables ...string) (string, error) {
	var script string
	for _, block := range []string{"path", "k8s-sql", name} {
		script += manual.Block(r.t, r.dir+"/docs/database.md", block)
	}
	return try(nil, slices.Concat([]string{"env", "--chdir=" + r.dir}, variables, []string{"bash", "-euo", "pipefail", "-c", script})...)
}

func (r reader) follow(name string, variables ...string) string {
	r.t.Helper()
	out, err := r.try(name, variables...)
	must(r.t, err)
	return out
}

// repeat is follow for a block that the page says to run again after a certain complaint.
func (r reader) repeat(name, complaint string) (out string) {
	r.t.Helper()
	eventually(r.t, func() (err error) {
		if out, err = r.try(name); err != nil && !regexp.MustCompile(complaint).MatchString(err.Error()) {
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

func databasePage(t *testing.T, c *cluster) { followDatabasePage(t, c, newReader(t)) }

// followDatabasePage needs the driver's namespace, with or without the chart in it.
func followDatabasePage(t *testing.T, c *cluster, r reader) {
	c.loadPostgres(t)
	bucket := restic.OnS3At(t, sandbox.Dir(t), controlIP+":9000")
	r.follow("secrets", "key_id="+restic.AccessKey, "secret_key="+restic.SecretKey)
	r.follow("k8s-driver", "repository="+bucket.Location)
	t.Log(r.repeat("k8s-check", "FAIL +peer"))
	r.follow("k8s-database")
	t.Log(r.follow("k8s-write"))
	eventually(t, func() error {
		status, err := try(nil, "kubectl", "hostpath", "status", "--all")
		if err == nil && !regexp.MustCompile(`(?m)^default/`+postgresClaim+` +n\d( +\w+ old){3}$`).MatchString(status) {
			return fmt.Errorf("the database is not protected:\n%s", status)
		}
		return err
	})

	r.follow("k8s-mistake")
	r.wantNote(r.repeat("k8s-revert", "in use|still mounted"))
	drains(t, c, r)

	made := regexp.MustCompile(`backup-[0-9a-f]{16}`).FindString(r.follow("k8s-backup"))
	r.wantNote(r.follow("k8s-restore", "backup="+made))

	follow(t, "postgres-clean-up")
	for id := range strings.FieldsSeq(run(t, "bash", "-euo", "pipefail", "-c", `kubectl hostpath snapshot list --json | jq -r '.[] | select(.made_by != "schedule").id'`)) {
		kubectl(t, "hostpath", "snapshot", "delete", id)
	}
}
