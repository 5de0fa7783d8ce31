package backup

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/restic"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const volumeID = "5c1d8a52-0000-4000-8000-000000000000@n1"

var monday = time.Date(2026, 5, 4, 12, 0, 0, 0, time.UTC)

// made returns the data and the seal of a backup that the installation "ours" has made on a day.
func made(id string, serial int64, day int, maker state.Maker) []entry {
	seal := entry{
		Backup: volume.Backup{ID: id, VolumeID: volumeID, Created: monday.AddDate(0, 0, day), Maker: maker},
		kind:   sealKind, snapshot: id + "-seal", installation: "ours", serial: serial,
	}
	return []entry{{Backup: volume.Backup{ID: id}, kind: dataKind, snapshot: id + "-data", installation: "ours"}, seal}
}

func note(name string, k kind, serial int64) []entry {
	return []entry{{Backup: volume.Backup{VolumeID: volumeID}, kind: k, snapshot: name, serial: serial}}
}

func TestGarbage(t *testing.T) {
	theirs := made("theirs", 1, 0, state.User)[:1]
	theirs[0].installation = "theirs"
	three := slices.Concat(made("a", 1, 0, state.Schedule), made("b", 2, 1, state.Schedule), made("c", 3, 2, state.Schedule))
	for name, c := range map[string]struct {
		entries        []entry
		schedule, want string
	}{
		"the oldest of a schedule":           {three, "daily=2", "a-data a-seal"},
		"nothing without a schedule":         {three, "none", ""},
		"never a user's":                     {slices.Concat(made("u", 1, 0, state.User), made("a", 2, 1, state.Schedule)), "daily=1", ""},
		"no more for one that lost its data": {slices.Concat(three[:4], three[5:]), "daily=2", "c-seal"},
		"not the last after a clock's jump":  {slices.Concat(made("a", 1, 9, state.Schedule), made("b", 2, 0, state.Schedule)), "daily=1", "a-data a-seal"},
		"our half, and not another node's":   {slices.Concat(made("a", 1, 0, state.User)[:1], theirs), "none", "a-data"},
		"no half beside an unknown snapshot": {append(made("a", 1, 0, state.User)[:1], entry{kind: unknownKind}), "none", ""},
		"a note that is outdated":            {slices.Concat(three[:2], note("old", deletedKind, 2), note("new", hereKind, 3)), "none", "old"},
		"a note about no backup":             {note("alone", deletedKind, 1), "none", "alone"},
	} {
		schedules := map[string]volume.Schedule{}
		if s, _ := volume.ParseSchedule(c.schedule); s != nil {
			schedules[volumeID] = s
		}
		got := newCatalog(slices.Clone(c.entries)).garbage(schedules, "ours")
		if slices.Sort(got); strings.Join(got, " ") != c.want {
			t.Errorf("%s: got %q", name, got)
		}
	}
}

func TestNewest(t *testing.T) {
	ofSnapshot := func(entries []entry) []entry {
		entries[1].ofSnapshot = true
		return entries
	}
	for want, entries := range map[string][]entry{
		"later, whatever the clock": slices.Concat(made("earlier", 1, 5, state.User), made("later, whatever the clock", 2, 0, state.User)),
		"of the volume":             slices.Concat(made("of the volume", 1, 5, state.User), ofSnapshot(made("of an old snapshot", 2, 0, state.User))),
		"of a new snapshot":         slices.Concat(made("of the volume", 1, 0, state.User), ofSnapshot(made("of a new snapshot", 2, 5, state.User))),
		"whole":                     slices.Concat(made("whole", 1, 0, state.User), made("without data", 2, 1, state.User)[1:]),
	} {
		if got := newCatalog(entries).volumes[volumeID].newest(); got.ID != want || got.Snapshot != want+"-data" {
			t.Errorf("got %+v, want %q", got, want)
		}
	}
}

func TestNoteDue(t *testing.T) {
	for _, c := range []struct {
		standing engine.Standing
		last     kind
		lastNode string
		want     kind
	}{
		{engine.Here, sealKind, "n1", ""},
		{engine.Here, sealKind, "n2", hereKind},
		{engine.Here, deletedKind, "n1", hereKind},
		{engine.Gone, sealKind, "n1", deletedKind},
		{engine.Gone, hereKind, "n1", deletedKind},
		{engine.Gone, deletedKind, "n1", ""},
		{engine.Gone, hereKind, "n2", ""},
		{engine.Elsewhere, sealKind, "n1", ""},
		{engine.Elsewhere, deletedKind, "n2", ""},
	} {
		got, isDue := noteDue(c.standing, entry{Backup: volume.Backup{Node: c.lastNode}, kind: c.last}, "n1")
		if isDue != (c.want != "") || isDue && got != c.want {
			t.Errorf("%+v: got %q and %v", c, got, isDue)
		}
	}
}

func FuzzTags(f *testing.F) {
	for _, name := range []string{"db", "", "a,kind=data", " spaced ", "100%40", "new\nline", "\xff"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		want := made("backup-0123456789abcdef", 7, 0, state.Schedule)[1]
		want.VolumeName, want.Claim, want.Bytes, want.Content = name, name, 5, volume.Content{Plugin: name, Bytes: 9, AnyKind: true}
		// restic splits tags at commas, and trims them.
		tags := strings.FieldsFunc(strings.Join(want.tags(), ","), func(r rune) bool { return r == ',' || r <= ' ' })
		if got, ok := parseEntry(restic.Snapshot{ID: want.snapshot, Tags: tags}); !ok || got != want {
			t.Errorf("%q has become %+v", tags, got)
		}
	})
}

func TestASnapshotWithTagsThatAreNotOursIsLeftAlone(t *testing.T) {
	seal := made("backup-0123456789abcdef", 7, 0, state.User)[1].tags()
	for _, last := range []string{"kind=later", "id=--all", "serial=soon", "size=-1", "at=noon", "volume=", "name=%"} {
		if _, ok := parseEntry(restic.Snapshot{Tags: append(slices.Clone(seal), last)}); ok {
			t.Errorf("%s is taken", last)
		}
	}
}
