package backing

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/google/uuid"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// fixture is a node with one disk, and a directory beside that.
type fixture struct {
	*Node
	disk    *disk.Disk
	outside string
	records map[string]*state.Volume
}

func newFixture(t *testing.T) *fixture {
	disks, err := disk.NewSet(disk.Layout{NodeID: "n1", DataDir: t.TempDir()}, disk.Policy{})
	check(t, err)
	check(t, disks.Vet(state.Header{ID: "state", NodeID: "n1"}))
	f := &fixture{disk: disks.All()[0], outside: fspath.Resolve(t.TempDir()), records: map[string]*state.Volume{}}
	check(t, f.disk.Marker.Write())
	f.Node = NewNode(Config{Disks: disks, Record: func(id string) *state.Volume { return f.records[id] }})
	return f
}

// add makes a ready volume of a kind, whose directory holds a file.
func (f *fixture) add(t *testing.T, kind string) (rec *state.Volume, b Backing) {
	id, dir := uuid.NewString(), filepath.Join(f.outside, kind)
	if kind == "built in" {
		dir = f.disk.VolumePath(id)
	}
	check(t, os.Mkdir(dir, 0o700))
	check(t, os.WriteFile(dir+"/data", nil, 0o600))
	if kind == "static" {
		rec, b, err := f.NewStatic(disk.NamedDir{Name: "static", Dir: dir}, state.Meta{})
		check(t, err)
		return rec, b
	}
	rec = &state.Volume{ID: id, Name: kind, Phase: state.Ready, Disk: disk.Default, Managed: kind == "built in", Borrowed: kind == "registered"}
	b = f.New(rec)
	l, err := b.Locate(rec, volume.Answer{Path: dir})
	check(t, err)
	l.Apply(rec)
	b.Confirm(l)
	f.records[id] = rec
	return rec, b
}

func TestWhatEachKindAllows(t *testing.T) {
	type allows struct{ delete, expand, forget, overwrite, salvage bool }
	for kind, want := range map[string]allows{
		"built in":   {delete: true, expand: true, overwrite: true, salvage: true},
		"external":   {delete: true, expand: true, forget: true, salvage: true},
		"registered": {delete: true, expand: true},
		"static":     {},
	} {
		f := newFixture(t)
		rec, b := f.add(t, kind)
		verdict, _ := b.JudgeDelete(rec)
		found, err := b.Occupancy(rec)
		check(t, err)
		want.salvage = want.salvage && (rec.Managed || rec.Birth != 0) // Not every filesystem keeps birth times.
		got := allows{b.Refusal(rec, Delete) == nil, b.Refusal(rec, Expand) == nil, b.Refusal(rec, Forget) == nil, found.Ours || found.Empty, b.Salvage(rec)}
		if got != want || verdict.Keeps() == want.delete || !b.Undisturbed(rec) {
			t.Errorf("%s: allows %+v, want %+v; the verdict is %+v", kind, got, want, verdict)
		}
		check(t, os.RemoveAll(f.Path(rec)))
		if b.Undisturbed(rec) || b.Salvage(rec) || f.Missing(rec) == nil {
			t.Errorf("%s: the loss of its directory went unnoticed", kind)
		}
	}
}

func TestNothingIsDeletedWithoutAVerdict(t *testing.T) {
	for _, kind := range []string{"built in", "external", "registered", "static"} {
		f := newFixture(t)
		rec, b := f.add(t, kind)
		for _, verdict := range []Verdict{{}, {action: nothingLeft}} {
			if err := f.Delete(t.Context(), "test", b, rec, verdict); err == nil || f.Missing(rec) != nil {
				t.Errorf("%s, on %+v: got %v", kind, verdict, err)
			}
		}
	}
}

func TestWhereAVolumeMayBe(t *testing.T) {
	f := newFixture(t)
	other, _ := f.add(t, "external")
	builtIn, _ := f.add(t, "built in")
	for name, c := range map[string]struct {
		path                 string
		external, registered bool
	}{
		"beside another volume":    {f.outside + "/beside", true, true},
		"at another volume":        {other.RealPath, false, false},
		"inside another volume":    {other.RealPath + "/inside", false, false},
		"above another volume":     {f.outside, false, false},
		"inside a built-in volume": {f.Path(builtIn) + "/inside", false, false},
		"among the volumes":        {f.disk.VolumePath("named"), true, false},
		"the volumes directory":    {f.disk.VolumesDir(), false, false},
		"in the trash":             {f.disk.TrashDir() + "/inside", false, false},
		"the whole disk":           {f.disk.Dir, false, false},
	} {
		check(t, os.MkdirAll(c.path, 0o700))
		for borrowed, want := range map[bool]bool{false: c.external, true: c.registered} {
			rec := &state.Volume{ID: "new", Disk: disk.Default, Borrowed: borrowed}
			if _, err := f.New(rec).Locate(rec, volume.Answer{Path: c.path}); (err == nil) != want {
				t.Errorf("%s, registered: %t: got %v", name, borrowed, err)
			}
			f.Release(rec.ID)
		}
	}
}

// After a reboot the recorded name may be that of any device on the machine, whose users must not keep the record.
func TestAResumedDeleteLeavesAnUnconfirmedDeviceToThePlugin(t *testing.T) {
	f := newFixture(t)
	for phase, want := range map[state.Phase]string{state.Ready: "/dev/loop0", state.Deleting: ""} {
		rec := &state.Volume{ID: "id", Phase: phase, Disk: disk.Default, Kind: state.Device, Path: "/dev/loop0", RealPath: "/dev/loop0"}
		verdict, err := f.New(rec).JudgeDelete(rec)
		if got := f.StorageToDelete(rec, verdict).Path; got != want || err != nil || verdict.path != f.disk.VolumePath("id") {
			t.Errorf("%s: users are looked for at %q, and the verdict is %+v, %v", phase, got, verdict, err)
		}
	}
}

func TestOnlyAnEmptyDirectoryWithOurMarkAndNoTraceOfARecordIsUnfinished(t *testing.T) {
	for name, c := range map[string]struct{ marked, filled, logged, logLost, recorded, stray, unfinished bool }{
		"interrupted":        {marked: true, unfinished: true},
		"being made":         {marked: true, recorded: true},
		"someone else's":     {stray: true},
		"with data":          {marked: true, filled: true, stray: true},
		"once ready":         {marked: true, logged: true, stray: true},
		"its log is missing": {marked: true, logLost: true, stray: true},
	} {
		f, id := newFixture(t), uuid.NewString()
		if c.marked {
			id = NewBareID(f.disk)
		}
		check(t, os.Mkdir(f.disk.VolumePath(id), 0o700))
		switch {
		case c.filled:
			check(t, os.WriteFile(f.disk.VolumePath(id)+"/data", nil, 0o600))
		case c.logged:
			data, _ := state.Encode(&state.Volume{ID: id})
			check(t, f.disk.Log.Append(disk.Line{ID: id, Kind: disk.VolumeLine, Data: data}))
		case c.logLost:
			check(t, os.Remove(f.disk.Dir+"/labels"))
		}
		found := f.FindUnrecorded(f.disk, func(string) bool { return c.recorded })
		found.RemoveUnfinished()
		if (len(found.Strays) == 1) != c.stray || fspath.IsAbsent(f.disk.VolumePath(id)) != c.unfinished {
			t.Errorf("%s: found %+v", name, found)
		}
	}
}
