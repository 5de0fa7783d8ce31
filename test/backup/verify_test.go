//go:build e2e

package backup

import (
	"regexp"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func isVerified(d *rig.Driver, name string) bool {
	return regexp.MustCompile(`Last verified:? +\d`).MatchString(d.Run("volume", "inspect", name))
}

func TestVerifyRestoresEachKindOfVolumeAndLeavesNothing(t *testing.T) {
	d, _ := start(t)
	raw := image("raw")
	raw.Block = true
	backUp(t, d, d.Create(raw).ID)
	for _, s := range []rig.Spec{spec("directory"), image("image"), spec("executable", "plugin", "by-id")} {
		backUp(t, d, d.Create(s).Store("data").ID)
	}
	d.Create(spec("unprotected"))
	rig.WantRefusal(t, d, "backup verify unprotected", notFound, "no backup")
	killAt(t, d, "verify.filled", "backup", "verify", "image")
	if wantOnly(t, d, 5); isVerified(d, "image") {
		t.Error("it is verified too soon")
	}
	if out := d.Run("backup", "verify"); strings.Count(out, "Verified") != 4 {
		t.Errorf("it says:\n%s", out)
	}
	wantOnly(t, d, 5)
	d.Restart()
	sandbox.Await(t, "it is still known to be verified", func() bool { return isVerified(d, "image") && strings.Contains(d.Run("status"), "VERIFIED") })
}

func TestBackupsAreVerifiedAtTheirInterval(t *testing.T) {
	d, _ := start(t)
	_, err := d.TryCreate(spec("db", "backup-verify-interval", "often"))
	rig.WantError(t, err, codes.InvalidArgument, "backup-verify-interval", "none")
	backUp(t, d, d.Create(spec("never", "backup-verify-interval", "none")).ID)
	v := d.Create(spec("db"))
	backUp(t, d, v.ID)
	rig.Check(t, v.Modify(rig.Params{"backup-verify-interval": "2s"}))
	sandbox.Await(t, "it is verified", func() bool { return isVerified(d, "db") })
	if isVerified(d, "never") {
		t.Error("none has not turned it off")
	}
}

func TestVerifyTakesNoPromisedRoom(t *testing.T) {
	t.Parallel()
	d := newNode(t, newRepository(t), sandbox.Disk(t, "xfs", 512*mib), "--reserve", "16MiB").Start()
	v := d.Create(image("db")).Store("data")
	backUp(t, d, v.ID)
	thin := image("thin", "thin", "true")
	thin.Bytes = 300 * mib
	promised := d.Create(thin)
	rig.WantRefusal(t, d, "backup verify db", noRoom, "Skipped", "not promised")
	if out := d.Run("volume", "inspect", "db"); v.Problems() != "" || !strings.Contains(out, "skipped") {
		t.Errorf("its problems are %q:\n%s", v.Problems(), out)
	}
	rig.Check(t, promised.Delete())
	sandbox.Await(t, "it fits", func() bool { _, err := d.TryRun("backup", "verify", "db"); return err == nil })
}
