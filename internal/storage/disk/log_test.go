package disk

import (
	"os"
	"slices"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newMarkedDisk(t *testing.T, policy Policy) *Disk {
	set, err := NewSet(Layout{NodeID: "n1", DataDir: t.TempDir()}, policy)
	check(t, err)
	check(t, set.Vet(state.Header{ID: "state", NodeID: "n1"}))
	check(t, set.All()[0].Marker.Write())
	return set.All()[0]
}

func volumeLine(id, name string) Line {
	data, _ := state.Encode(&state.Volume{ID: id, Name: name})
	return Line{id, VolumeLine, data}
}

func TestWhatSurvivesACompaction(t *testing.T) {
	now := time.Unix(1_800_000_000, 0)
	text := func(lines ...Line) (all string) {
		for _, line := range lines {
			all += string(line.text())
		}
		return all
	}
	current, fresh := volumeLine("ready", "as the state has it"), NewTombstone("x", now.Add(-tombstoneLifetime+time.Hour))
	for name, c := range map[string]struct{ log, want string }{
		"a line is missing":            {"", ""},
		"a line is outdated":           {text(volumeLine("ready", "old")), ""},
		"a deleted record":             {text(volumeLine("x", "a"), fresh), text(fresh)},
		"a tombstone that has expired": {text(NewTombstone("x", now.Add(-tombstoneLifetime))), ""},
		"a tombstone of format 1":      {"\nx deleted", text(NewTombstone("x", now))},
		"a torn time":                  {"\n@18\nx deleted", text(NewTombstone("x", now))},
		"an ID that is used again":     {text(NewTombstone("ready", now)), ""},
		"unknown, with its data":       {text(volumeLine("kept", "a")), text(volumeLine("kept", "a"))},
		"unknown, without its data":    {text(volumeLine("x", "a")), ""},
		"a torn line after a good one": {text(volumeLine("kept", "a")) + "\nkept volume 0000", text(volumeLine("kept", "a"))},
		"zeros after a power cut":      {text(fresh) + "\x00\x00\x00", text(fresh)},
	} {
		d := newMarkedDisk(t, Policy{})
		check(t, os.WriteFile(d.Log.path, []byte(c.log), 0o600))
		check(t, d.Log.Compact(now, func() Current {
			return Current{
				Has: func(id string) bool { return id == current.ID }, Lines: slices.Values([]Line{current}),
				Keeps: func(line Line) bool { return line.ID == "kept" },
			}
		}))
		if got, _ := os.ReadFile(d.Log.path); string(got) != c.want+text(current) {
			t.Errorf("%s: the log is %q, want %q", name, got, c.want+text(current))
		}
	}
}

func TestADamagedLineOutdatesAnArrival(t *testing.T) {
	for name, c := range map[string]struct {
		left  Departure
		after string
		stays bool
	}{
		"an arrival":                       {Departure{Copy: "a"}, "", true},
		"an arrival, and another's damage": {Departure{Copy: "a"}, "\ny volume 0000", true},
		"an arrival, and its own damage":   {Departure{Copy: "a"}, "\nx volume 0000", false},
		"a departure, and its own damage":  {Departure{Copy: "a", Revision: 3}, "\nx volume 0000", true},
	} {
		d := newMarkedDisk(t, Policy{})
		check(t, os.WriteFile(d.Log.path, append(NewDeparture("x", c.left).text(), c.after...), 0o600))
		lines, err := d.Log.Read(func(string) bool { return true })
		check(t, err)
		if _, stays := lines["x"]; stays != c.stays {
			t.Errorf("%s: the log says %q", name, lines)
		}
	}
}
