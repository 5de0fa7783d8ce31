package state

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"sync"
	"testing"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func accept(Header) error { return nil }

func written(t *testing.T, contents Contents) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "state.db")
	check(t, Write(path, contents))
	return path
}

func opened(t *testing.T, path string) (*Store, Contents) {
	t.Helper()
	s, contents, err := Open(path, accept)
	check(t, err)
	t.Cleanup(func() { _ = s.Close() })
	return s, contents
}

func TestOneOfManyRacingRecordsGetsAName(t *testing.T) {
	path := written(t, Contents{})
	s, _ := opened(t, path)
	errs := make([]error, 16)
	var puts sync.WaitGroup
	for i := range errs {
		puts.Go(func() { errs[i] = s.PutVolume(&Volume{ID: fmt.Sprint(i), Name: "db"}) })
	}
	puts.Wait()
	winner := slices.Index(errs, nil)
	if refused := slices.DeleteFunc(slices.Clone(errs), func(err error) bool { return !errors.Is(err, ErrNameTaken) }); len(refused) != len(errs)-1 {
		t.Fatalf("got %v, want all but one refused", errs)
	}
	check(t, s.PutSnapshot(&Snapshot{ID: "s", Name: "db"}))
	check(t, s.Close())

	s, contents := opened(t, path)
	if len(contents.Volumes) != 1 || len(contents.Snapshots) != 1 || !errors.Is(s.PutVolume(&Volume{ID: "late", Name: "db"}), ErrNameTaken) {
		t.Fatalf("after reopening: %+v, and the name is free", contents)
	}
	check(t, s.DeleteVolume(fmt.Sprint(winner)))
	check(t, s.PutVolume(&Volume{ID: "late", Name: "db"}))
}

func TestABackupIsAStateFile(t *testing.T) {
	s, _ := opened(t, written(t, Contents{}))
	check(t, s.PutVolume(&Volume{ID: "a", Name: "db"}))
	var backup bytes.Buffer
	check(t, s.Backup(&backup))
	path := filepath.Join(t.TempDir(), "backup")
	check(t, os.WriteFile(path, backup.Bytes(), 0o400))
	if contents, err := Read(path); err != nil || len(contents.Volumes) != 1 {
		t.Errorf("the backup holds %+v, %v", contents, err)
	}
}

func TestAnOlderFormatIsMigratedAndKeptAndANewerOneRefused(t *testing.T) {
	released := migrations
	defer func() { migrations = released }()
	old := Format()
	path := written(t, Contents{Volumes: []*Volume{{ID: "a", Name: "db"}}})
	migrations = append(slices.Clone(released), func(c *Contents) error {
		c.Volumes[0].Namespace += "migrated"
		return nil
	})
	for range 2 {
		s, contents := opened(t, path)
		if contents.Header.Format != old+1 || contents.Volumes[0].Namespace != "migrated" {
			t.Fatalf("got %+v with %+v", contents.Header, contents.Volumes[0])
		}
		check(t, s.Close())
	}

	migrations = released
	before, _ := os.ReadFile(path)
	_, _, err := Open(path, accept)
	if after, _ := os.ReadFile(path); !errors.Is(err, ErrNewer) || !bytes.Equal(before, after) {
		t.Errorf("the older release got %v, or changed the file", err)
	}
	if kept, err := Read(fmt.Sprintf("%s.format%d", path, old)); err != nil || kept.Volumes[0].Namespace != "" {
		t.Errorf("the file from before the migration holds %+v, %v", kept, err)
	}
}

// Whichever byte is damaged, the file is refused or still says just what it said.
func FuzzDamageIsNeverBelieved(f *testing.F) {
	good, err := os.ReadFile(fixture)
	if err != nil {
		f.Fatal(err)
	}
	for page := range len(good) / 4096 {
		for _, offset := range []int{0, 8, 10, 12, 15, 16, 20, 23, 24, 27, 28, 31, 40, 600} {
			f.Add(uint32(page*4096+offset), byte(0x41))
		}
	}
	f.Fuzz(func(t *testing.T, offset uint32, flip byte) {
		bad := slices.Clone(good)
		bad[int(offset)%len(bad)] ^= flip
		path := filepath.Join(t.TempDir(), "state.db")
		check(t, os.WriteFile(path, bad, 0o600))
		if got, err := Read(path); err == nil && !reflect.DeepEqual(got, everyKindOfRecord()) {
			t.Errorf("it was read as %d volumes and %d snapshots, not as it was written", len(got.Volumes), len(got.Snapshots))
		}
	})
}

func TestADeletedVolumeGivesUpItsNameAndCanTakeAnother(t *testing.T) {
	path := filepath.Join(t.TempDir(), "state.db")
	if err := Write(path, Contents{Header: Header{ID: "s", NodeID: "n"}}); err != nil {
		t.Fatal(err)
	}
	s, _, err := Open(path, func(Header) error { return nil })
	if err != nil {
		t.Fatal(err)
	}
	for i, step := range []struct {
		v    Volume
		want error
	}{
		{Volume{ID: "a", Name: "db"}, nil},
		{Volume{ID: "a", Name: "db", Deleted: 1}, nil},
		{Volume{ID: "b", Name: "db"}, nil},
		{Volume{ID: "a", Name: "db"}, ErrNameTaken},
		{Volume{ID: "b", Name: "db", Deleted: 2}, nil},
		{Volume{ID: "a", Name: "old"}, nil},
		{Volume{ID: "c", Name: "old"}, ErrNameTaken},
		{Volume{ID: "c", Name: "db"}, nil},
	} {
		if err := s.PutVolume(&step.v); !errors.Is(err, step.want) {
			t.Fatalf("step %d: got %v, want %v", i, err, step.want)
		}
	}
	if err := s.Close(); err != nil {
		t.Fatal(err)
	}
	if contents, err := Read(path); err != nil || len(contents.Volumes) != 3 {
		t.Errorf("got %v, %v", contents.Volumes, err)
	}
}
