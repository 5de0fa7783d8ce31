package restic

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

func TestCheck(t *testing.T) {
	t.Chdir("/")
	for _, c := range []struct {
		given           Config
		location, shown string
		refusal         string
	}{
		{given: Config{PasswordFile: "p", EnvFile: "e"}},
		{given: Config{Location: "/b"}, refusal: "needs --backup-password-file"},
		{given: Config{Options: []string{"fast"}}, refusal: "KEY=VALUE"},
		{given: Config{Location: "minio.lan/bucket", PasswordFile: "p"}, refusal: "the directory /minio.lan/bucket"},
		{given: Config{Location: "~/backups", PasswordFile: "p"}, refusal: "absolute path"},
		{given: Config{Location: "/b  # on the NAS", PasswordFile: "p"}, refusal: "comment"},
		{given: Config{Location: "local:/b:c", PasswordFile: "p"}, location: "/b:c", shown: "/b:c"},
		{given: Config{Location: "s3:https://host/bucket\r\n", PasswordFile: "p"}, location: "s3:https://host/bucket", shown: "s3:https://host/bucket"},
		{given: Config{Location: "rest:https://me:a@b@host/", PasswordFile: "p"}, location: "rest:https://me:a@b@host/", shown: "rest:https://me:***@host/"},
		{given: Config{Location: "sftp://me@host:22//b", PasswordFile: "p"}, location: "sftp://me@host:22//b", shown: "sftp://me@host:22//b"},
	} {
		got := c.given
		if err := got.Check(); (err != nil) != (c.refusal != "") || err != nil && !strings.Contains(err.Error(), c.refusal) {
			t.Errorf("%#v: got %v, want %q", c.given, err, c.refusal)
		} else if err == nil && (got.Location != c.location || got.String() != c.shown) {
			t.Errorf("%#v: got %q, shown as %q", c.given, got.Location, got)
		}
	}
}

func utf16(text string) string {
	return "\xff\xfe" + strings.Join(strings.Split(text, ""), "\x00") + "\x00"
}

func TestFilesAsUsersSaveThem(t *testing.T) {
	read := func(password, env string) (secrets, error) {
		c := Config{PasswordFile: filepath.Join(t.TempDir(), "password"), EnvFile: filepath.Join(t.TempDir(), "env")}
		if err := errors.Join(os.WriteFile(c.PasswordFile, []byte(password), 0o600), os.WriteFile(c.EnvFile, []byte(env), 0o600)); err != nil {
			t.Fatal(err)
		}
		return c.readSecrets()
	}
	for _, c := range [][2]string{
		{"open sesame", "A=b/c+d=\nE=f"},
		{"open sesame\r\n", "A=b/c+d=\r\nE=f\r\n\r\n"},
		{"\xef\xbb\xbfopen sesame\n", "\xef\xbb\xbfA=b/c+d=\nE=f\n"},
		{utf16("open sesame\r\n"), utf16("A=b/c+d=\r\nE=f\r\n")},
		{" open sesame \n\n", "# for S3\nexport A=\"b/c+d=\"\n  E = 'f'  # the other\n"},
	} {
		if got, err := read(c[0], c[1]); err != nil || got.password != "open sesame" || !maps.Equal(got.variables, map[string]string{"A": "b/c+d=", "E": "f"}) {
			t.Errorf("%q: got %+v and %v", c, got, err)
		}
	}
	for _, c := range [][3]string{
		{"\n", "", "is empty"},
		{"p", "A=b\nhush-hush\n", "line 2"},
		{"p", "A='hush-hush\n", "line 1"},
		{"p", "# B=a#b\nA='b#c'\nE=hush#hush\n", "line 3"},
		{"p", "E=#hush\n", "single quotes"},
		{strings.Repeat("p", mostFileBytes+1), "", "larger than 1 MiB"},
	} {
		if _, err := read(c[0], c[1]); err == nil || !strings.Contains(err.Error(), c[2]) || strings.Contains(err.Error(), "hush") {
			t.Errorf("%.20q: got %v, want %q", c, err, c[2])
		}
	}
}

func TestOnlyTheFlagsChooseTheRepositoryAndItsPassword(t *testing.T) {
	t.Setenv("RESTIC_PASSWORD_COMMAND", "false")
	env := Config{Location: "/b", PasswordFile: "/p"}.environment(secrets{variables: map[string]string{"RESTIC_REPOSITORY": "/other", "RESTIC_PASSWORD": "other"}}, "/cache")
	got := slices.DeleteFunc(env, func(entry string) bool {
		return !strings.HasPrefix(entry, "RESTIC_PASSWORD") && !strings.HasPrefix(entry, "RESTIC_REPOSITORY")
	})
	if !slices.Equal(got, []string{"RESTIC_REPOSITORY=/b", "RESTIC_PASSWORD_FILE=/p"}) {
		t.Errorf("got %q", got)
	}
}

func TestExplain(t *testing.T) {
	for _, c := range []struct {
		code   int
		stderr string
		is     error
		says   string
	}{
		{-1, "", volume.ErrUnavailable, "memory"},
		{10, "Fatal: repository does not exist\n", ErrNoRepository, "at /b"},
		{11, "locked by PID 7\n", ErrLocked, "PID 7"},
		{12, "Fatal: wrong password\n", volume.ErrPrecondition, "password is wrong"},
		{1, "write /b/data/1: no space left on device\n", unix.ENOSPC, "/b/data/1"},
		{3, `{"message_type":"error","error":{"message":"input/output error"},"item":"/data/f"}` + "\n", nil, "/data/f: input/output error"},
		{0, "can not obtain extended attribute user.a for data/f:\n", nil, "could not read all of it (can not obtain"},
		{0, "could not load snapshots: Access Denied\n", volume.ErrUnavailable, "Access Denied"},
		{0, "Ignoring \"5c1d\": invalid data returned\n", ErrPartialList, "5c1d"},
		{1, "Error loading snapshot 5c1d: invalid data returned\n", ErrPartialList, "backup check"},
		{1, "Fatal: unable to open repository at /b: unable to start the sftp session\n", volume.ErrUnavailable, "sftp session"},
		{1, "Fatal: unable to open config file: stat /b/config: permission denied\n", volume.ErrUnavailable, "permission denied"},
		{1, strings.Repeat("noise\n", 9) + "Load(<data/5c1d>, 9, 0) failed: ssh command exited: exit status 255\nFatal: repository contains errors\n", volume.ErrUnavailable, "keeps failing"},
		{1, "Load(<data/5c1d>, 9, 0) failed: Access Denied.\n", volume.ErrUnavailable, "credentials"},
		{1, "Load(<data/5c1d>, 9, 0) failed: open /b/data/5c/5c1d: permission denied\n", volume.ErrUnavailable, "credentials"},
		{1, "Load(<data/5c1d>, 9, 0) failed: open /b/data/5c/5c1d: no such file or directory\n", nil, "exit code 1"},
		{1, "Ignoring \"5c1d\": gone\nFatal: something else\n", nil, "exit code 1"},
		{1, `{"message_type":"exit_error","message":"Fatal: not open sesame"}` + "\n", nil, "(not ***)"},
		{0, "Remove(<snapshot/5c1d>) failed: Access Denied\nunable to remove snapshot/5c1d from the repository\n", volume.ErrPrecondition, "refuses to remove"},
		{1, "ignoring error for /data/f: xattr.LRemove /t/data/f security.selinux: permission denied\n", errLabel, "/data/f"},
		{99, strings.Repeat("noise\n", 10_000) + "the end\n", nil, "noise; the end)"},
	} {
		said := &diagnosis{secrets: secrets{password: "open sesame"}, location: "/b", abort: context.CancelCauseFunc(func(error) {})}
		_, _ = (&lineWriter{take: said.take}).Write([]byte(c.stderr))
		if err := said.explain(c.code); c.is != nil && !errors.Is(err, c.is) || !strings.Contains(err.Error(), c.says) || len(err.Error()) > 500 {
			t.Errorf("%d, %.40q: got %v", c.code, c.stderr, err)
		}
	}
}

func TestCheckVersion(t *testing.T) {
	for output, isEnough := range map[string]bool{
		"restic 0.17.1 compiled with go1.23": false, "restic 0.18.0-dev (compiled manually)": true, "restic 1.0.0": true,
		"restic 0.17.0": false, "restic 0.9.6": false, "rustic 0.20.0": false, "": false,
	} {
		if _, err := checkVersion(output); (err == nil) != isEnough {
			t.Errorf("%q: got %v", output, err)
		}
	}
}

func TestOnlyProgressKeepsARunFromStalling(t *testing.T) {
	for name, c := range map[string]struct {
		at        func(second int64) activity
		isStalled bool
	}{
		"an upload at 32 kbit/s":     {func(s int64) activity { return activity{traffic: s * 4000} }, false},
		"a slow walk":                {func(s int64) activity { return activity{steps: s / 30} }, false},
		"the reading of an index":    {func(s int64) activity { return activity{ticks: s * 50} }, false},
		"retries and locks":          {func(s int64) activity { return activity{traffic: s * 200, ticks: s} }, true},
		"a collection of its memory": {func(s int64) activity { return activity{ticks: s / 20 * 100} }, true},
	} {
		var clock stallClock
		var longest time.Duration
		for second := range int64(600) {
			longest = max(longest, clock.tick(c.at(second)))
		}
		if c.isStalled && longest < longestStall || !c.isStalled && longest >= stallTime {
			t.Errorf("%s is idle for %s", name, longest)
		}
	}
}

func TestAStalledRunIsReportedAndThenEnded(t *testing.T) {
	for name, c := range map[string]struct {
		survivesStall      bool
		resumesAt, endedAt time.Duration
	}{
		"a list":                  {false, time.Hour, stallTime},
		"an upload":               {true, time.Hour, longestStall},
		"an upload that recovers": {true, time.Minute, 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r, began := New(Config{}, "", nil), time.Now()
				var reportedAt time.Duration
				in := invocation{survivesStall: c.survivesStall, stalled: func() {
					if reportedAt == 0 && r.Stall() != nil {
						reportedAt = time.Since(began)
					}
				}}
				ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
				defer cancel()
				err := r.supervise(ctx, in, func() activity {
					if time.Since(began) == 9*time.Minute && r.Stall() != nil {
						t.Error("the stall is still reported")
					}
					return activity{steps: int64(max(time.Since(began)-c.resumesAt, 0))}
				}, new(diagnosis))

				if c.endedAt == 0 && err != nil {
					t.Errorf("it was ended: %v", err)
				}
				if c.endedAt != 0 && (time.Since(began) != c.endedAt || !errors.Is(err, volume.ErrUnavailable) || !strings.Contains(err.Error(), "no progress")) {
					t.Errorf("it was ended after %s: %v", time.Since(began), err)
				}
				if c.survivesStall && reportedAt != stallTime || r.Stall() != nil {
					t.Errorf("the stall was reported after %s, and is now %v", reportedAt, r.Stall())
				}
			})
		})
	}
}

func TestTheKernelsCountersShowActivity(t *testing.T) {
	m := new(meter)
	before := m.read(os.Getpid())
	if err := os.WriteFile(filepath.Join(t.TempDir(), "data"), make([]byte, minTraffic), 0o600); err != nil {
		t.Fatal(err)
	}
	if after := m.read(os.Getpid()); after.traffic-before.traffic < minTraffic && after.steps == before.steps {
		t.Errorf("the activity went from %+v to %+v", before, after)
	}
}

func TestAStatusWhoseClockAloneChangesIsNoStep(t *testing.T) {
	m := new(meter)
	_, _ = m.output(invocation{}).Write([]byte(`{"seconds_elapsed":1,"seconds_remaining":9,"files_done":1}
{"seconds_elapsed":2,"files_done":1}
[0:01] 10.00%  1 / 10 files deleted
[0:02] 10.00%  1 / 10 files deleted
[0:03] 20.00%  2 / 10 files deleted
`))
	if got := m.steps.Load(); got != 3 {
		t.Errorf("got %d steps", got)
	}
}

func TestNearMemoryLimit(t *testing.T) {
	for limit, want := range map[string]bool{"max\n": false, "2000\n": false, "1000\n": true} {
		dir := t.TempDir()
		if err := errors.Join(os.WriteFile(dir+"/memory.max", []byte(limit), 0o600), os.WriteFile(dir+"/memory.stat", []byte("anon 950\nfile 1040\nanon_thp 0\n"), 0o600)); err != nil {
			t.Fatal(err)
		}
		if isNearMemoryLimit(dir) != want {
			t.Errorf("wrong for a limit of %q", limit)
		}
	}
}
