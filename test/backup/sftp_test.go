//go:build e2e

package backup

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/restic"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestAnSFTPServerTakesBackups(t *testing.T) {
	t.Parallel()
	r, login := restic.OnSFTP(t, sandbox.Dir(t))
	d := newNode(t, r.Prepare(), sandbox.Dir(t), "--backup-option", login).Start()
	v := d.Create(spec("db")).Store("data")
	restoreAs(t, d, backUp(t, d, v.ID), v.Spec, "restored").WantStored("data")

	// restic may end before it has passed on what ssh said, so the cause is read from ssh's own log.
	sshLog := sandbox.Dir(t) + "/ssh.log"
	stranger := newNode(t, r, sandbox.Dir(t), "--backup-option", "sftp.args=-E "+sshLog).Start()
	rig.WantRefusal(t, stranger, "backup list", unavailable, "the server's host key")
	if said := sandbox.Run(t, "cat", sshLog); !strings.Contains(said, "Host key verification failed") {
		t.Errorf("ssh says:\n%s", said)
	}
}

func TestAServerThatGoesAwayIsNotTakenForDamage(t *testing.T) {
	t.Parallel()
	r, login := restic.OnSFTP(t, sandbox.Dir(t))
	d := newNode(t, r.Prepare(), sandbox.Dir(t), "--backup-option", login).Start()
	v := d.Create(spec("db"))
	noise := storeNoise(t, v, mib)
	b := backUp(t, d, v.ID)
	wantUnavailable := func() {
		t.Helper()
		for _, command := range []string{"backup check", "backup restore --as again " + b.ID} {
			rig.WantRefusal(t, d, command, unavailable, "keeps failing")
		}
		_, err := d.TryCreate(from(b, spec("again")))
		rig.WantError(t, err, codes.Unavailable, "keeps failing")
		wantOnly(t, d, 1)
	}

	r.StopServer()
	wantUnavailable()
	r.StartServer()

	// This ssh loses its connection halfway through the volume's data.
	ssh, err := exec.LookPath("ssh")
	rig.Check(t, err)
	broken := rig.New(t)
	broken.Plugin("ssh", "#!/bin/bash\nstdbuf -o0 head -c 500000 < <(exec "+ssh+` "$@")`+"\nexit 255\n")
	d.Env = []string{"PATH=" + broken.PluginDir + ":" + os.Getenv("PATH")}
	d.Restart()
	wantUnavailable()

	d.Env = nil
	d.Restart()
	d.Run("backup", "check")
	restoreAs(t, d, b, v.Spec, "again").WantStored(noise)
}
