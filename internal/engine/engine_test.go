package engine

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

func TestWhatAStartMakesOfEachPhaseAndKind(t *testing.T) {
	type outcome struct{ listed, data, leftover bool }
	for _, c := range []struct {
		kind  string
		phase state.Phase
		want  outcome
	}{
		{"mkdir", state.Creating, outcome{listed: true}}, // It was never acknowledged, so it is begun anew.
		{"mkdir", state.Ready, outcome{listed: true, data: true}},
		{"mkdir", state.Deleting, outcome{}},
		{"mkdir", state.Abandoned, outcome{}},
		{"by-name", state.Creating, outcome{listed: true, data: true}},
		{"by-name", state.Ready, outcome{listed: true, data: true}},
		{"by-name", state.Deleting, outcome{}},
		{"by-name", state.Abandoned, outcome{data: true, leftover: true}},
		{"registered", state.Creating, outcome{listed: true, data: true}},
		{"registered", state.Ready, outcome{listed: true, data: true}},
		{"registered", state.Deleting, outcome{data: true}},
		{"registered", state.Abandoned, outcome{data: true}},
	} {
		t.Run(fmt.Sprint(c.kind, " ", c.phase), func(t *testing.T) {
			f := newFixture(t)
			v := f.withData(c.kind)
			f.loseLog()
			// The data is then older than the creation.
			f.restartWith(func(s *state.Contents) {
				s.Volumes[0].Phase, s.Volumes[0].Created = c.phase, time.Now().Add(time.Minute).UnixNano()
			})
			_, err := f.Volumes().Get(v.ID)
			if got := (outcome{err == nil, hasData(v.Path), len(f.Health().Leftovers()) > 0}); got != c.want || f.Volumes().Holds("db") != got.listed {
				t.Errorf("got %+v, want %+v", got, c.want)
			}
		})
	}
}

func TestAStateThatIsOlderThanItsDiskWipesNothing(t *testing.T) {
	f := newFixture(t)
	v := f.withData("mkdir")
	s, err := f.Snapshots().Create(t.Context(), "s", v.ID, nil)
	check(t, err)
	f.restartWith(func(c *state.Contents) { c.Volumes[0].Phase, c.Snapshots[0].Phase = state.Creating, state.Creating })
	if _, err := f.Snapshots().Get(s.ID); err != nil || !hasData(v.Path) {
		t.Errorf("the snapshot: %v; the volume has its data: %t", err, hasData(v.Path))
	}
}

func TestAStartRemovesEverySnapshotThatIsNotReady(t *testing.T) {
	for _, phase := range []state.Phase{state.Creating, state.Ready, state.Deleting, state.Abandoned} {
		f := newFixture(t)
		s, err := f.Snapshots().Create(t.Context(), "s", f.withData("mkdir").ID, nil)
		check(t, err)
		f.loseLog()
		f.restartWith(func(c *state.Contents) { c.Snapshots[0].Phase = phase })
		id, _, _ := ident.Split(s.ID)
		if kept := hasData(f.handle.Disks.All()[0].SnapshotPath(id)); kept != (phase == state.Ready) || f.Snapshots().Holds("s") != kept {
			t.Errorf("%s: its data was kept: %t, and its name: %t", phase, kept, f.Snapshots().Holds("s"))
		}
	}
}

func TestASnapshotGoesWithItsLastHold(t *testing.T) {
	for name, c := range map[string]struct {
		holds []state.Hold
		stays bool
	}{
		"the schedule's":          {[]state.Hold{state.ScheduleHold}, false},
		"a user's":                {[]state.Hold{state.UserHold}, true},
		"both":                    {[]state.Hold{state.ScheduleHold, state.UserHold}, true},
		"none, from before holds": {nil, true},
	} {
		f := newFixture(t)
		s, err := f.Snapshots().Create(t.Context(), "s", f.withData("mkdir").ID, nil)
		check(t, err)
		f.restartWith(func(contents *state.Contents) { contents.Snapshots[0].Holds = c.holds })
		id, _, _ := ident.Split(s.ID)
		path := f.handle.Disks.All()[0].SnapshotPath(id)

		check(t, f.Snapshots().ReleaseScheduled(t.Context(), s.ID))
		if _, err := f.Snapshots().Get(s.ID); hasData(path) != c.stays || (err == nil) != c.stays {
			t.Errorf("%s: after the schedule's release it has its data: %t, and Get says: %v", name, hasData(path), err)
		}
		check(t, f.Snapshots().Delete(t.Context(), s.ID))
		if hasData(path) {
			t.Errorf("%s: a user's delete has left its data", name)
		}
	}
}

func TestAStartFinishesAnExpansion(t *testing.T) {
	for _, kind := range []string{"mkdir", "by-name", "registered"} {
		f := newFixture(t)
		v := f.withData(kind)
		f.restartWith(func(c *state.Contents) {
			c.Volumes[0].Intent = state.Intent{Kind: state.Expand, Size: state.Bounds{Min: 8 * volume.MiB, Max: 8 * volume.MiB}}
		})
		if got, err := f.Volumes().Get(v.ID); got.Bytes != 8*volume.MiB || !hasData(v.Path) || f.handle.Volumes.All()[0].Record().Intent != (state.Intent{}) {
			t.Errorf("%s: got %+v, %v", kind, got, err)
		}
	}
}

func TestWhatAFailedCreateLeaves(t *testing.T) {
	type outcome struct{ directory, leftover, name bool }
	for name, c := range map[string]struct {
		oldData, block  bool
		made, deleteErr error
		want            outcome
	}{
		"the plugin declines":                 {made: volume.ErrDeclined, want: outcome{directory: true}},
		"the plugin dies":                     {made: unix.EINTR, want: outcome{directory: true, leftover: true}},
		"its new directory is refused":        {block: true},
		"its old directory is refused":        {block: true, oldData: true, want: outcome{directory: true, leftover: true}},
		"it is refused, and cannot be undone": {block: true, deleteErr: unix.EIO, want: outcome{directory: true, name: true}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.plugin.made, f.plugin.deleteErr = c.made, c.deleteErr
			if c.oldData {
				check(t, os.MkdirAll(f.plugin.dir+"/db/data", 0o700))
			}
			spec := f.spec("by-name")
			spec.Access.Block = c.block
			for range 2 {
				if _, err := f.Volumes().Create(t.Context(), spec); err == nil {
					t.Fatal("it succeeded")
				}
				leftovers := f.Health().Leftovers()
				if got := (outcome{!fspath.IsAbsent(f.plugin.dir + "/db"), len(leftovers) == 1, f.Volumes().Holds("db")}); got != c.want || len(leftovers) > 1 {
					t.Errorf("got %+v, want %+v", got, c.want)
				}
			}
		})
	}
}

func TestWhatKeepsAVolumeFromBeingDeleted(t *testing.T) {
	for name, c := range map[string]struct {
		obstacle func(f *fixture, v volume.Volume)
		says     string
	}{
		"a copy": {func(f *fixture, v volume.Volume) {
			_, err := f.Sources().PinVolume(f.t.Context(), v.ID)
			check(f.t, err)
		}, "being copied"},
		"its disk is absent": {func(f *fixture, _ volume.Volume) { check(f.t, os.Remove(f.cfg.DataDir+"/hostpath-csi.disk")) }, "is not at"},
		"only a backup knows it": {func(f *fixture, _ volume.Volume) {
			f.restartWith(func(c *state.Contents) { c.Volumes[0].Unconfirmed = true })
		}, "only a backup"},
		"other data is in its place": {func(f *fixture, _ volume.Volume) {
			f.restartWith(func(c *state.Contents) { c.Volumes[0].Birth++ })
		}, "not the directory"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			v := f.withData("by-name")
			c.obstacle(f, v)
			if err := f.Volumes().Delete(t.Context(), v.ID); !errors.Is(err, volume.ErrPrecondition) || !strings.Contains(err.Error(), c.says) || !hasData(v.Path) {
				t.Errorf("got %v; it has its data: %t", err, hasData(v.Path))
			}
		})
	}
}

func TestAnEmptyDirectoryTakesOneCommitAndACopyTwo(t *testing.T) {
	f := newFixture(t)
	v := f.withData("mkdir")
	_, err := f.Volumes().Create(t.Context(), volume.Spec{Name: "copy", Source: volume.Source{Volume: v.ID}})
	check(t, err)
	for name, want := range map[string]uint64{"db": 1, "copy": 2} {
		if got := f.handle.Volumes.ByName(name).Record().Revision; got != want {
			t.Errorf("%s was written %d times, want %d", name, got, want)
		}
	}
}
