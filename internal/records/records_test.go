package records

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"reflect"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

type testRow struct{ Entry[state.Volume] }

// fixture is an open store with a table of volumes.
type fixture struct {
	t     *testing.T
	dir   string
	disk  *disk.Disk
	store *Store
	table *Table[state.Volume, *testRow]
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, dir string) *fixture {
	layout := disk.Layout{NodeID: "n1", DataDir: dir}
	disks, err := disk.NewSet(layout, disk.Policy{Overcommit: 1})
	check(t, err)
	store, stored, err := Open(disk.NewDataDir(layout), disks, hclog.NewNullLogger(), func(state.Contents) error { return nil })
	check(t, err)
	t.Cleanup(func() { _ = store.Close() })
	return &fixture{t, dir, disks.All()[0], store, NewTable(store, Volumes, stored.Volumes, func(*state.Volume) *testRow { return new(testRow) })}
}

func (f *fixture) reopen() *fixture {
	check(f.t, f.store.Close())
	return open(f.t, f.dir)
}

// add takes a new record of 1 MiB to a phase, by allowed transitions.
func (f *fixture) add(id string, phase state.Phase) *testRow {
	space, err := f.disk.Measure(watchdog.LongWait)
	check(f.t, err)
	row := new(testRow)
	rec := state.Volume{Meta: f.store.NewMeta(state.User), ID: id, Name: "name of " + id, Phase: state.Creating, Disk: disk.Default, Managed: true, Enforced: true, Bytes: volume.MiB}
	unlock, err := f.table.Insert(row, rec, space, false)
	check(f.t, err)
	defer unlock()
	check(f.t, row.Save("test", rec))
	if phase == state.Deleting {
		check(f.t, row.Save("test", in(row, state.Ready)))
	}
	check(f.t, row.Save("test", in(row, phase)))
	return row
}

func in(row *testRow, phase state.Phase) state.Volume {
	rec := *row.Record()
	rec.Phase = phase
	return rec
}

func (f *fixture) phaseOf(id string) state.Phase {
	if row := f.table.ByID(id); row != nil {
		return row.Record().Phase
	}
	return removed
}

func TestEveryTransition(t *testing.T) {
	allowed := map[state.Phase][]state.Phase{
		state.Creating:  {state.Creating, state.Ready, state.Abandoned, removed},
		state.Ready:     {state.Ready, state.Deleting, removed},
		state.Deleting:  {state.Deleting, removed},
		state.Abandoned: {state.Abandoned, removed},
	}
	for from := range allowed {
		for _, to := range []state.Phase{state.Creating, state.Ready, state.Deleting, state.Abandoned, removed} {
			t.Run(fmt.Sprint(from, " to ", to), func(t *testing.T) {
				f := open(t, t.TempDir())
				row, want := f.add("a", from), from
				change := row.Put(in(row, to))
				if to == removed {
					change = row.Remove()
				}
				err := f.store.Commit("test", change)
				if slices.Contains(allowed[from], to) {
					want = to
					check(t, err)
				} else if err == nil {
					t.Error("it was allowed")
				}
				for _, f := range []*fixture{f, f.reopen()} {
					_, findErr := f.table.Find("a@n1")
					holds, reserves := f.table.ByName("name of a") != nil, f.disk.Status().ReservedBytes == volume.MiB
					if f.phaseOf("a") != want || (findErr == nil) != IsListed(want) || holds != (want != removed) || reserves != holds {
						t.Errorf("it is %s, want %s; found: %v; holds its name: %t, and its room: %t", f.phaseOf("a"), want, findErr, holds, reserves)
					}
				}
			})
		}
	}
}

func TestACommitOfSeveralRecordsIsAllOrNothing(t *testing.T) {
	f := open(t, t.TempDir())
	a, b := f.add("a", state.Creating), f.add("b", state.Ready)
	if f.store.Commit("test", a.Put(in(a, state.Ready)), b.Put(in(b, state.Abandoned))) == nil || f.phaseOf("a") != state.Creating {
		t.Fatalf("a commit with a forbidden change made a %s", f.phaseOf("a"))
	}
	check(t, f.store.Leftovers.Put("test", state.Volume{ID: "left"}, a.Put(in(a, state.Ready)), b.Remove()))
	if f = f.reopen(); f.phaseOf("a") != state.Ready || f.phaseOf("b") != removed || f.store.Leftovers.ByID("left") == nil {
		t.Errorf("a is %s, b is %s, and the leftovers are %v", f.phaseOf("a"), f.phaseOf("b"), f.store.Leftovers.All())
	}
}

func TestTheLogHasReadyRecordsAndTombstones(t *testing.T) {
	f := open(t, t.TempDir())
	ready := f.add("ready", state.Ready)
	f.add("creating", state.Creating)
	check(t, f.add("deleting", state.Deleting).PrepareRemoval())
	check(t, f.store.Commit("test", f.add("forgotten", state.Ready).Remove()))
	for _, when := range []string{"before", "after"} {
		logged := ReadLog(f.disk, func(string) bool { return true })
		if got := slices.Sorted(maps.Keys(logged.Deleted)); len(logged.Volumes) != 1 || !reflect.DeepEqual(logged.Volumes["ready"], ready.Record()) ||
			!slices.Equal(got, []string{"deleting", "forgotten"}) || ready.Record().Format != state.Format() || ready.Record().Revision != 2 {
			t.Errorf("%s a compaction, the log has %+v", when, logged)
		}
		f.store.CompactLog(f.disk)
	}
}

func TestWhichFailedWritesLeaveARecordUncertain(t *testing.T) {
	for _, c := range []struct {
		transition
		failure error
		want    bool
	}{
		{transition{state.Creating, state.Ready}, unix.EIO, true},
		{transition{state.Ready, state.Deleting}, unix.EIO, true},
		{transition{state.Creating, state.Ready}, unix.ENOSPC, false},
		{transition{state.Ready, state.Ready}, unix.EIO, false},
		{transition{state.Creating, state.Abandoned}, unix.EIO, false},
	} {
		if got := c.leavesUncertain(c.failure); got != c.want {
			t.Errorf("%+v: got %t", c, got)
		}
	}
}

func TestAWaiterForARemovedRecordIsToldSo(t *testing.T) {
	f := open(t, t.TempDir())
	row := f.add("a", state.Ready)
	unlock, err := row.Lock(t.Context())
	check(t, err)
	waited := make(chan error)
	go func() {
		_, err := row.Lock(t.Context())
		waited <- err
	}()
	check(t, f.store.Commit("test", row.Remove()))
	if unlock(); !errors.Is(<-waited, ErrRemoved) {
		t.Error("it got the lock")
	}
}

func TestAPageLooksAtNoMoreRecordsThanItReturns(t *testing.T) {
	f := open(t, t.TempDir())
	const count, size = 5000, 100
	for i := range count {
		f.table.Add(new(testRow), &state.Volume{Meta: f.store.NewMeta(state.User), ID: strconv.Itoa(i), Phase: state.Ready})
	}
	var ids []string
	looked := 0
	for after := ""; ; after = ids[len(ids)-1] {
		page := f.table.Page(after, size, func(*state.Volume) bool { looked++; return true })
		if len(page) == 0 {
			break
		}
		for _, rec := range page {
			ids = append(ids, rec.ID+"@n1")
		}
	}
	if len(ids) != count || !slices.IsSorted(ids) || looked != count {
		t.Errorf("the pages had %d records, in order: %t, and looked at %d", len(ids), slices.IsSorted(ids), looked)
	}
}

func TestWhatCountsAsAHalfCopy(t *testing.T) {
	now := time.Now().Unix()
	for name, c := range map[string]struct {
		left disk.Departure
		want bool
	}{
		"made as its move began":   {disk.Departure{Copy: "a", At: now}, true},
		"made long after that":     {disk.Departure{Copy: "a", At: now - 3600}, false},
		"older than that":          {disk.Departure{Copy: "a", At: now + 3600}, false},
		"the volume has been here": {disk.Departure{Copy: "a", At: now, Revision: 1}, false},
	} {
		f := open(t, t.TempDir())
		check(t, os.Mkdir(f.disk.VolumePath("x"), 0o700))
		check(t, f.disk.Log.Append(disk.NewDeparture("x", c.left)))
		if got := ReadLog(f.disk, func(string) bool { return true }).HasHalfCopy(f.disk, "x"); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
