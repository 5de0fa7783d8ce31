//go:build e2e

package k8s

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig/manual"
	"github.com/hostpath-csi/hostpath-csi/test/rig/restic"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func newReader(t *testing.T) manual.Reader {
	shell := func(dir, script string, variables []string) (string, error) {
		return try(nil, slices.Concat([]string{"env", "--chdir=" + dir}, variables, []string{"bash", "-euo", "pipefail", "-c", script})...)
	}
	return manual.NewReader(t, ".", "k8s-sql", shell, func(check func() error) { eventually(t, check) })
}

func databasePage(t *testing.T, c *cluster) { followDatabasePage(t, c, newReader(t)) }

// followDatabasePage works with or without the chart in the cluster.
func followDatabasePage(t *testing.T, c *cluster, r manual.Reader) {
	c.loadPostgres(t)
	bucket := restic.OnS3At(t, sandbox.Dir(t), controlIP+":9000")
	r.Follow("k8s-driver", "repository="+bucket.Location, "key_id="+restic.AccessKey, "secret_key="+restic.SecretKey)
	const anotherPassword = "helm upgrade hostpath-csi deploy/k8s/chart --namespace hostpath-csi --reset-then-reuse-values --set-literal backups.password=another"
	if out, err := r.Try(anotherPassword); err == nil || !strings.Contains(fmt.Sprint(out, err), "was not replaced") {
		t.Errorf("another password for the backups gives %v:\n%s", err, out)
	}
	r.Follow("k8s-database")
	t.Log(r.Follow("k8s-write"))
	eventually(t, func() error {
		status, err := try(nil, "kubectl", "hostpath", "status", "--all")
		if err == nil && !regexp.MustCompile(`(?m)^default/`+postgresClaim+` +n\d( +\w+ old){3}$`).MatchString(status) {
			return fmt.Errorf("the database is not protected:\n%s", status)
		}
		return err
	})

	r.Follow("k8s-mistake")
	r.WantNote(r.Repeat("k8s-revert", "in use|still mounted"))
	drains(t, c, r)

	made := regexp.MustCompile(`backup-[0-9a-f]{16}`).FindString(r.Follow("k8s-backup"))
	r.WantNote(r.Follow("k8s-restore", "backup="+made))

	follow(t, "postgres-clean-up")
	for id := range strings.FieldsSeq(run(t, "bash", "-euo", "pipefail", "-c", `kubectl hostpath snapshot list --json | jq -r '.[] | select(.made_by != "schedule").id'`)) {
		kubectl(t, "hostpath", "snapshot", "delete", id)
	}
}
