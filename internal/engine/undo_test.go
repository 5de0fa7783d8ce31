package engine

import (
	"cmp"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

func TestWhenADeletedVolumeExpires(t *testing.T) {
	const day = 24 * time.Hour
	for name, test := range map[string]struct {
		age, promised, configured time.Duration
		unconfirmed, purged       bool
	}{
		"within its time":                  {age: day, promised: 2 * day, configured: 2 * day},
		"its time is up":                   {age: 3 * day, promised: 2 * day, configured: 2 * day, purged: true},
		"the flag has been dropped":        {age: day, promised: 2 * day},
		"the flag has been raised":         {age: 3 * day, promised: 2 * day, configured: 4 * day},
		"the clock has been set back":      {age: -300 * day, promised: day, configured: day},
		"only a backup says it is deleted": {age: 3 * day, promised: day, configured: day, unconfirmed: true},
	} {
		for _, kind := range []string{"mkdir", "by-name"} {
			t.Run(name+"/"+kind, func(t *testing.T) {
				f := newFixture(t)
				v := f.withData(kind)
				f.cfg.KeepDeleted = test.configured
				f.restartWith(func(c *state.Contents) {
					at := time.Now().Add(-test.age)
					c.Volumes[0].Deleted, c.Volumes[0].KeepUntil, c.Volumes[0].Unconfirmed = at.UnixNano(), at.Add(test.promised).UnixNano(), test.unconfirmed
				})
				f.Deleted().Expire(f.handle.Disks.All()[0])
				if hasData(v.Path) == test.purged || len(f.Deleted().List("")) == 0 != test.purged {
					t.Errorf("it has its data: %t, and the deleted volumes are %v", hasData(v.Path), f.Deleted().List(""))
				}
			})
		}
	}
}

func TestAClockThatIsSetForwardExpiresNothing(t *testing.T) {
	f := newFixture(t)
	v := f.withData("mkdir")
	check(t, f.Volumes().DeleteKeeping(t.Context(), v.ID, time.Hour))
	// To the driver, that looks like a delete in the year in which the machine booted.
	kept := f.handle.Volumes.All()[0]
	rec := *kept.Record()
	rec.Deleted, rec.KeepUntil = 1, int64(time.Hour)
	kept.Remember(rec)
	f.Deleted().Expire(f.handle.Disks.All()[0])
	if !hasData(v.Path) {
		t.Error("it was purged")
	}
}

func TestHowAnInterruptedRevertOfAPluginsVolumeEnds(t *testing.T) {
	for name, test := range map[string]struct {
		lost []string // the snapshots whose data is gone at the start
		want string   // what the volume holds then, or nothing if it must not be usable
	}{
		"it is finished":             {nil, "precious"},
		"the old content comes back": {[]string{"new"}, "later"},
		"neither can be written":     {[]string{"new", "old"}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			v, ids := f.withData("by-name"), map[string]string{}
			for _, name := range []string{"new", "old"} {
				s, err := f.Snapshots().Create(t.Context(), name, v.ID, nil)
				check(t, cmp.Or(err, os.WriteFile(v.Path+"/data", []byte("later"), 0o600)))
				ids[name], _, _ = ident.Split(s.ID)
			}
			check(t, os.WriteFile(v.Path+"/data", []byte("half"), 0o600))
			for _, name := range test.lost {
				check(t, os.RemoveAll(f.handle.Disks.All()[0].SnapshotPath(ids[name])))
			}
			f.restartWith(func(c *state.Contents) {
				c.Volumes[0].Intent = state.Intent{Kind: state.Revert, Snapshot: ids["new"], Replaced: ids["old"]}
			})
			_, useErr := f.Snapshots().Create(t.Context(), "use", v.ID, nil)
			problems, _ := f.Health().OfVolume(v.ID)
			if test.want == "" {
				deleteErr := f.Snapshots().Delete(t.Context(), ident.Join(ids["old"], "n1"))
				if useErr == nil || deleteErr == nil || len(problems) != 1 || problems[0].Reason != volume.RevertFailed {
					t.Errorf("a use gives %v, the delete of its snapshot %v, and its problems are %v", useErr, deleteErr, problems)
				}
			} else if got, _ := os.ReadFile(v.Path + "/data"); string(got) != test.want || useErr != nil || len(problems) > 0 {
				t.Errorf("it holds %q, a use gives %v, and its problems are %v", got, useErr, problems)
			}
		})
	}
}

func TestARevertTakesNothingFromAStageThatWasLeftBehind(t *testing.T) {
	f := newFixture(t)
	v := f.withData("mkdir")
	s, err := f.Snapshots().Create(t.Context(), "s", v.ID, nil)
	stage := v.Path + ".revert/" + filepath.Base(v.Path)
	check(t, cmp.Or(err, os.MkdirAll(stage+"/stale", 0o700)))
	_, err = f.Reverts().Revert(t.Context(), v.ID, s.ID, false)
	if check(t, err); !hasData(v.Path) || !fspath.IsAbsent(v.Path+"/stale") || !fspath.IsAbsent(filepath.Dir(stage)) {
		t.Error("it holds other files than its snapshot, or the stage is still there")
	}
}

func TestRevertsWithinOneSecondEachKeepWhatTheyReplace(t *testing.T) {
	f := newFixture(t)
	v := f.withData("mkdir")
	s, err := f.Snapshots().Create(t.Context(), "s", v.ID, nil)
	check(t, err)
	names := map[string]bool{}
	for range 5 {
		replaced, err := f.Reverts().Revert(t.Context(), v.ID, s.ID, false)
		check(t, err)
		names[replaced.Name] = f.Snapshots().Holds(replaced.Name)
	}
	if len(names) != 5 || slices.Contains(slices.Collect(maps.Values(names)), false) {
		t.Errorf("the snapshots, and whether each holds its name: %v", names)
	}
}
