//go:build e2e

package backup

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/restic"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// storeNoise writes a file that does not compress into a volume that is not mounted.
func storeNoise(t *testing.T, v rig.Volume, bytes int) string {
	t.Helper()
	noise := make([]byte, bytes)
	_, _ = rand.Read(noise)
	v.Store(string(noise))
	return string(noise)
}

// pathWithout returns a PATH that has the driver's tools, but another restic, or none.
func pathWithout(t *testing.T, script string) string {
	t.Helper()
	d := rig.New(t)
	for _, tool := range []string{"mount", "e2fsck", "resize2fs"} {
		path, err := exec.LookPath(tool)
		rig.Check(t, errors.Join(err, os.Symlink(path, filepath.Join(d.PluginDir, tool))))
	}
	if script != "" {
		d.Plugin("restic", script)
	}
	return "PATH=" + d.PluginDir
}

func TestAFailureNamesItsCauseShowsInHealthAndDisturbsNothing(t *testing.T) {
	t.Parallel()
	rewrite := func(path, text string) func() {
		was, _ := os.ReadFile(path)
		_ = os.WriteFile(path, []byte(text), 0o600)
		return func() { _ = os.WriteFile(path, was, 0o600) }
	}
	for _, c := range []struct {
		name  string
		open  func(testing.TB, string) *restic.Repository
		cause func(*testing.T, *rig.Driver, *restic.Repository) (repair func())
		code  int
		says  string
	}{
		{"wrong password", restic.InDirectory, func(_ *testing.T, _ *rig.Driver, r *restic.Repository) func() {
			return rewrite(r.PasswordFile, "another")
		}, conflict, "password is wrong"},
		{"no password", restic.InDirectory, func(_ *testing.T, _ *rig.Driver, r *restic.Repository) func() {
			return rewrite(r.PasswordFile, "\n")
		}, conflict, "is empty"},
		{"wrong credentials", restic.OnS3, func(_ *testing.T, _ *rig.Driver, r *restic.Repository) func() {
			return rewrite(r.EnvFile, "AWS_ACCESS_KEY_ID=nobody\nAWS_SECRET_ACCESS_KEY=nothing\n")
		}, unavailable, "credentials"},
		{"unreachable", restic.OnS3, func(_ *testing.T, _ *rig.Driver, r *restic.Repository) func() {
			r.StopServer()
			return r.StartServer
		}, unavailable, "connection refused"},
		{"not mounted", restic.InDirectory, func(t *testing.T, _ *rig.Driver, r *restic.Repository) func() {
			rig.Check(t, os.Rename(r.Dir, r.Dir+".away"))
			return func() { rig.Check(t, os.Rename(r.Dir+".away", r.Dir)) }
		}, conflict, "is gone"},
		{"no restic", restic.InDirectory, func(t *testing.T, d *rig.Driver, _ *restic.Repository) func() {
			d.Env = []string{pathWithout(t, "")}
			return func() { d.Env = nil; d.Restart() }
		}, conflict, "restic is not on the driver's PATH"},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			r, address := c.open(t, sandbox.Dir(t)).Prepare(), rig.FreeAddress(t)
			d := newNode(t, r, sandbox.Disk(t, "xfs", rig.GiB), "--http-listen", address).Start()
			v := d.Create(image("db")).Store("data")
			backUp(t, d, v.ID)
			d.Stop()
			repair := c.cause(t, d, r)
			d.Start()
			file := filepath.Join(v.Mount(), "file")
			diagnosis := make(chan string, 1)
			go func() { out, _ := d.TryRun("doctor"); diagnosis <- out }()
			rig.WantRefusal(t, d, "backup create db", c.code, c.says)
			rig.Write(t, file, "later")
			if out := d.Run("volume", "inspect", "db"); v.Problems() != "BackupFailed" || !strings.Contains(out, c.says) {
				t.Errorf("its problems are %q:\n%s", v.Problems(), out)
			}
			if out := <-diagnosis; !strings.Contains(out, c.says) {
				t.Errorf("doctor says:\n%s", out)
			}
			rig.AwaitMetric(t, address, `volume_last_backup_success\{.*\} 0`)
			wantOnly(t, d, 1)

			repair()
			if restoreAs(t, d, backUp(t, d, v.ID), v.Spec, "restored").WantStored("later"); v.Problems() != "" {
				t.Errorf("its problems are %q", v.Problems())
			}
		})
	}
}

func TestDoctorRefusesAnOldRestic(t *testing.T) {
	d, _ := start(t)
	if out, _ := d.TryRun("doctor"); !strings.Contains(out, "opens; backups: 0") {
		t.Errorf("doctor says:\n%s", out)
	}
	d.Env = []string{pathWithout(t, "#!/bin/sh\necho restic 0.17.1 compiled with go1.23.1 on linux/amd64\n")}
	d.Restart()
	if out, err := d.TryRun("doctor"); err == nil || !strings.Contains(out, "restic 0.17.1 is too old") {
		t.Errorf("got %v:\n%s", err, out)
	}
}

func TestAFullRepositoryFailsTheBackupAndKeepsTheOthers(t *testing.T) {
	t.Parallel()
	r := restic.InDirectory(t, sandbox.Disk(t, "ext4", 16*mib)).Prepare()
	for i := range 256 { // restic's init makes these, and it reports no failure to make one later.
		rig.Check(t, os.Mkdir(fmt.Sprintf("%s/data/%02x", r.Dir, i), 0o700))
	}
	d := newNode(t, r, sandbox.Disk(t, "xfs", rig.GiB)).Start()
	v := d.Create(image("db")).Store("small")
	small := backUp(t, d, v.ID)
	storeNoise(t, v, 24*mib)
	rig.WantRefusal(t, d, "backup create db", noRoom, "is full", "delete backups")
	restoreAs(t, d, small, v.Spec, "restored").WantStored("small")
	backUp(t, d, v.Store("small again").ID)
	wantOnly(t, d, 2)
}

func TestADirectoryWithOtherFilesIsNotMadeARepository(t *testing.T) {
	t.Parallel()
	r := restic.InDirectory(t, sandbox.Dir(t))
	rig.Check(t, os.MkdirAll(filepath.Join(r.Dir, "photos"), 0o700))
	d := newNode(t, r, sandbox.Dir(t)).Start()
	d.Create(spec("db"))
	rig.WantRefusal(t, d, "backup create db", conflict, "neither a repository nor empty")
}

func TestADamagedBackupMakesNoVolume(t *testing.T) {
	d, r := start(t)
	raw := image("raw")
	raw.Block = true
	specs := []rig.Spec{spec("directory"), image("image"), raw}
	var backups []listed
	for _, s := range specs {
		v := d.Create(s)
		if s.Block {
			rig.Check(t, os.WriteFile(v.Mount(), []byte(storeNoise(t, d.Create(spec("noise")), mib)), 0))
			v.Unmount()
		} else {
			storeNoise(t, v, mib)
		}
		backups = append(backups, backUp(t, d, v.ID))
	}
	d.Run("backup", "check")
	for _, path := range r.Files("data") {
		if pack, _ := os.ReadFile(path); len(pack) > mib {
			pack[len(pack)/2] ^= 1
			rig.Check(t, os.WriteFile(path, pack, 0o600))
		}
	}
	for _, b := range backups {
		rig.WantRefusal(t, d, "backup restore --as again "+b.ID, conflict, "may be damaged", "backup check")
	}
	rig.WantRefusal(t, d, "backup verify", conflict, "may be damaged", "3 of 3")
	wantOnly(t, d, 4)
	rig.WantRefusal(t, d, "backup check", failed, "is damaged", "restic check --read-data")
	d.Restart()
	rig.WantRefusal(t, d, "status", failed, "RestoreFailed", "RepositoryFailing", "is damaged")
}

func TestDataIsKeptWhileItsSealCannotBeRead(t *testing.T) {
	d, r := start(t)
	v := d.Create(image("db")).Store("first")
	b := backUp(t, d, v.ID)
	d.Stop()
	seal := slices.DeleteFunc(r.Files("snapshots"), func(path string) bool { return strings.HasSuffix(path, b.ResticSnapshot) })[0]
	whole, err := os.ReadFile(seal)
	rig.Check(t, errors.Join(err, os.WriteFile(seal, whole[1:], 0o600), os.RemoveAll(filepath.Join(d.DataDir, "backup-cache"))))
	d.Start()
	second := backUp(t, d, v.Store("second").ID)
	rig.Check(t, v.Delete())
	awaitNotedAsDeleted(t, v) // The driver has tidied the repository by then.
	restoreAs(t, d, second, v.Spec, "second").WantStored("second")

	rig.Check(t, os.WriteFile(seal, whole, 0o600))
	restoreAs(t, d, b, v.Spec, "first").WantStored("first")
}

func TestARestoreWithoutRoomMakesNoVolume(t *testing.T) {
	d, r := start(t)
	v := d.Create(rig.Spec{Name: "db", Bytes: 16 * mib}) // Its size is advisory.
	storeNoise(t, v, 24*mib)
	b := backUp(t, d, v.ID)
	rig.WantRefusal(t, d, "volume create tight --plugin image --size 16MiB --from "+b.ID, invalid, "does not fit", "larger volume")
	wantOnly(t, d, 1)

	small := newNode(t, r, sandbox.Disk(t, "ext4", 24*mib)).Start()
	rig.WantRefusal(t, small, "backup restore "+b.ID, noRoom)
	wantOnly(t, small, 0)
}

func TestSecretsReachNoLogCommandLineOrState(t *testing.T) {
	t.Parallel()
	r := restic.OnS3(t, sandbox.Dir(t)).Prepare()
	d := newNode(t, r, sandbox.Dir(t), "--log-level", "trace")
	program, err := exec.LookPath("restic")
	rig.Check(t, err)
	// It notes its arguments, and then blurts the secrets out if it is told to.
	d.Env = []string{pathWithout(t, `#!/bin/sh
echo "$@" >>`+d.Dir+`/arguments
[ -e `+d.Dir+`/blurt ] || exec `+program+` "$@"
read -r password <"$RESTIC_PASSWORD_FILE"
echo "Fatal: refused $AWS_ACCESS_KEY_ID, $AWS_SECRET_ACCESS_KEY and $password" >&2
exit 1
`)}
	v := d.Start().Create(spec("db"))
	restoreAs(t, d, backUp(t, d, v.ID), v.Spec, "restored")
	rig.Write(t, d.Dir+"/blurt", "")
	rig.WantRefusal(t, d, "backup create db", failed, "refused ***, *** and ***")
	diagnosis, _ := d.TryRun("doctor")
	seen := diagnosis + d.Run("volume", "inspect", "db") + d.Log()
	for _, path := range []string{d.Dir + "/arguments", d.DataDir + "/state.db", d.DataDir + "/labels", d.DataDir + "/backup-repository"} {
		text, err := os.ReadFile(path)
		rig.Check(t, err)
		seen += string(text)
	}
	for _, secret := range []string{restic.Password, restic.AccessKey, restic.SecretKey} {
		if strings.Contains(seen, secret) {
			t.Errorf("%q has been given away", secret)
		}
	}
}

func TestAMistypedOptionIsNotTakenForDamage(t *testing.T) {
	t.Parallel()
	r := newRepository(t)
	d := newNode(t, r, sandbox.Dir(t), "--backup-option", "local.conections=2").Start()
	if out, err := d.TryRun("backup", "check"); err == nil || !strings.Contains(out, "conections") || strings.Contains(out, "damaged") {
		t.Errorf("got %v:\n%s", err, out)
	}
}
