package attach

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// fixture is an attacher with one directory volume, which holds a file.
type fixture struct {
	*Attacher
	dir     string
	storage volume.Storage
}

func newFixture(t *testing.T) *fixture {
	sandbox.NeedMounts(t)
	f := &fixture{dir: sandbox.Dir(t)}
	f.storage = volume.Storage{ID: "id", Name: "db", Path: f.dir + "/volume", External: true}
	check(t, os.Mkdir(f.storage.Path, 0o700))
	check(t, os.WriteFile(f.storage.Path+"/data", nil, 0o600))
	f.restart(t)
	return f
}

func (f *fixture) restart(t *testing.T) {
	f.Attacher = New(f.dir+"/run", hclog.NewNullLogger())
	check(t, f.Recover(t.Context(), func(string) bool { return true }))
}

func TestASecondMount(t *testing.T) {
	plain := volume.Target{Path: "a"}
	for name, c := range map[string]struct {
		first, second volume.Target
		otherVolume   bool
		want          error
		wantMounts    int
	}{
		"the same":                     {plain, plain, false, nil, 1},
		"another target":               {plain, volume.Target{Path: "b"}, false, nil, 2},
		"read-only this time":          {plain, volume.Target{Path: "a", ReadOnly: true}, false, volume.ErrExists, 1},
		"other flags":                  {plain, volume.Target{Path: "a", Flags: []string{"noexec"}}, false, volume.ErrExists, 1},
		"another volume":               {plain, plain, true, volume.ErrExists, 1},
		"beside a single writer":       {volume.Target{Path: "a", Exclusive: true}, volume.Target{Path: "b"}, false, volume.ErrPrecondition, 1},
		"a single writer beside":       {plain, volume.Target{Path: "b", Exclusive: true}, false, volume.ErrPrecondition, 1},
		"a single writer on its stage": {volume.Target{Path: "a", Staging: true}, volume.Target{Path: "b", Exclusive: true}, false, nil, 2},
	} {
		for _, restarted := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", restarted: ", restarted), func(t *testing.T) {
				f, first, second := newFixture(t), c.first, c.second
				first.Path, second.Path = filepath.Join(f.dir, first.Path), filepath.Join(f.dir, second.Path)
				check(t, f.Mount(t.Context(), f.storage, first))
				if restarted {
					f.restart(t)
				}
				s := f.storage
				if c.otherVolume {
					s.ID, s.Path = "other", sandbox.Dir(t)
				}
				if err := f.Mount(t.Context(), s, second); !errors.Is(err, c.want) || len(sandbox.Mounts(f.dir)) != c.wantMounts {
					t.Errorf("got %v, want %v; the mounts are %q", err, c.want, sandbox.Mounts(f.dir))
				}
			})
		}
	}
}

func TestWhenAVolumeIsInUse(t *testing.T) {
	for name, c := range map[string]struct {
		event func(t *testing.T, f *fixture, target string)
		inUse bool
	}{
		"it is mounted":       {func(*testing.T, *fixture, string) {}, true},
		"the driver restarts": {func(t *testing.T, f *fixture, _ string) { f.restart(t) }, true},
		"it is unmounted": {func(t *testing.T, f *fixture, target string) {
			check(t, f.Unmount(t.Context(), f.storage, volume.Target{Path: target}))
		}, false},
		"it is unmounted by hand": {func(t *testing.T, _ *fixture, target string) { check(t, unix.Unmount(target, 0)) }, false},
		"its target is covered":   {func(t *testing.T, _ *fixture, target string) { check(t, unix.Mount("cover", target, "tmpfs", 0, "")) }, true},
		"its target is moved":     {func(t *testing.T, f *fixture, _ string) { check(t, os.Rename(f.dir+"/pod", f.dir+"/moved")) }, true},
		"the mount table is lost": {func(t *testing.T, f *fixture, _ string) {
			check(t, os.RemoveAll(f.dir+"/run"))
			f.restart(t)
		}, true},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			check(t, f.Mount(t.Context(), f.storage, volume.Target{Path: f.dir + "/pod/target"}))
			c.event(t, f, f.dir+"/pod/target")
			if err := f.Release(t.Context(), f.storage); errors.Is(err, volume.ErrPrecondition) != c.inUse || !c.inUse && err != nil {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestAStageShowsNothingThatAnotherMountShows(t *testing.T) {
	for name, c := range map[string]struct {
		borrowed  bool
		boundAt   string
		wantShown bool
	}{
		"a plain directory":             {wantShown: true},
		"a registered directory":        {borrowed: true, wantShown: true},
		"a plugin's own mount":          {boundAt: "/volume"},
		"a directory that a user binds": {borrowed: true, boundAt: "/elsewhere"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			if f.storage.Borrowed = c.borrowed; c.boundAt != "" {
				check(t, os.MkdirAll(f.dir+c.boundAt, 0o700))
				check(t, unix.Mount(f.storage.Path, f.dir+c.boundAt, "", unix.MS_BIND, ""))
			}
			stage := volume.Target{Path: f.dir + "/stage", Staging: true}
			loseTable := func() {
				check(t, os.RemoveAll(f.dir+"/run"))
				f.restart(t)
			}
			for _, before := range []func(){func() {}, func() { f.restart(t) }, loseTable} {
				before()
				check(t, f.Mount(t.Context(), f.storage, stage))
				if shown := !fspath.IsAbsent(stage.Path + "/data"); shown != c.wantShown || len(f.Mounts("id")) != 1 || len(sandbox.Mounts(stage.Path)) != 1 {
					t.Errorf("it shows the data: %t, and is at %q", shown, f.Mounts("id"))
				}
			}
			loseTable()
			if err := f.Unmount(t.Context(), f.storage, stage); err != nil || len(sandbox.Mounts(stage.Path)) > 0 {
				t.Errorf("the unstage gave %v, and left %q", err, sandbox.Mounts(stage.Path))
			}
		})
	}
}
