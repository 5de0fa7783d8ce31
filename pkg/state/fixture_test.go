package state

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"testing"
)

// fixture is a file of format 1 as it was released. It is never written again: every release must open it.
const fixture = "testdata/format1.db"

func everyKindOfRecord() Contents {
	const mib, created = 1 << 20, 1798178400000000000
	asked := Bounds{Min: 8 * mib, Max: 16 * mib, Limit: 16 * mib}
	volumes := []*Volume{
		{Name: "directory", Phase: Ready, Plugin: "mkdir", Parameters: map[string]string{"mode": "0750"}, Shared: true, Kind: Directory, Managed: true},
		{Name: "quota", Phase: Ready, Plugin: "quota", Kind: Directory, Managed: true, Enforced: true, Answered: 8 * mib, FromVolume: "other@n2"},
		{Name: "image", Phase: Ready, Plugin: "image", Kind: Image, Filesystem: "xfs", Managed: true, Enforced: true, FilesystemBytes: 4 * mib, FromSnapshot: "other@n1"},
		{Name: "raw", Phase: Ready, Plugin: "image", Kind: Image, Block: true, Thin: true, Managed: true, Enforced: true, FromArchive: true},
		{Name: "registered", Phase: Ready, Plugin: "path", Kind: Directory, Path: "/srv/db", RealPath: "/srv/db", Birth: created},
		{Name: "in memory", Phase: Ready, Plugin: "tmpfs", Kind: Directory, Path: "/mnt/a", RealPath: "/mnt/a", InMemory: true, Volatile: true},
		{Name: "device", Phase: Ready, Plugin: "lvm", Kind: Device, Filesystem: "ext4", Path: "/dev/vg/a", RealPath: "/dev/dm-1", Claimed: true},
		{Name: "growing", Phase: Ready, Plugin: "mkdir", Kind: Directory, Managed: true, Growing: &Bounds{Min: 32 * mib, Max: 32 * mib}},
		{Name: "creating", Phase: Creating, Plugin: "lvm"},
		{Name: "deleting", Phase: Deleting, Plugin: "mkdir", Kind: Directory, Managed: true},
		{Name: "abandoned ü\n", Phase: Abandoned, Plugin: "lvm"},
	}
	for i, v := range volumes {
		v.ID, v.Created, v.Namespace, v.Disk, v.Bytes, v.Asked = fmt.Sprintf("00000000-0000-4000-8000-%012d", i), created, "team", "default", 8*mib, asked
	}
	snapshots := []*Snapshot{
		{Name: "tree", Phase: Ready, Plugin: "mkdir", Kind: Directory, Fuzzy: true},
		{Name: "native", Phase: Ready, Plugin: "quota", Kind: Directory, Native: true, Reserved: 8 * mib},
		{Name: "image", Phase: Ready, Plugin: "image", Kind: Image, Filesystem: "xfs", Reserved: 8 * mib, FilesystemBytes: 4 * mib},
		{Name: "deleting", Phase: Deleting, Plugin: "mkdir", Kind: Directory},
		{Phase: Creating, Plugin: "image", Kind: Image},
		{Phase: Abandoned, Plugin: "image", Kind: Image},
	}
	for i, s := range snapshots {
		s.ID, s.Created, s.VolumeID, s.Disk, s.Bytes = fmt.Sprintf("11111111-0000-4000-8000-%012d", i), created, volumes[0].ID, "fast", 8*mib
	}
	return Contents{Header{Format: 1, ID: "22222222-0000-4000-8000-000000000000", NodeID: "n1", Disks: []string{"default", "fast"}}, volumes, snapshots}
}

// migrated is everyKindOfRecord in the current format.
func migrated() Contents {
	c, meta := everyKindOfRecord(), Meta{Format: 3, BornOn: "n1", Revision: 1}
	c.Header.Format = 3
	for _, v := range c.Volumes {
		v.Meta, v.Borrowed = meta, v.Name == "registered"
		if v.Name == "growing" {
			v.Intent, v.Growing = Intent{Kind: Expand, Size: *v.Growing}, nil
		}
	}
	for _, s := range c.Snapshots {
		if s.Meta = meta; s.Name == "" {
			s.Maker = Driver
		} else if s.Phase == Ready {
			s.Holds = []Hold{UserHold}
		}
		if s.Name == "native" {
			s.Native, s.Reserved = false, 0
		}
	}
	return c
}

// everyFieldOfFormat2 is what testdata/format2.db holds once it is migrated. That file is never written again either.
func everyFieldOfFormat2() Contents {
	c := migrated()
	moved, scheduled := c.Volumes[2], c.Snapshots[2]
	moved.BornOn, moved.Revision = "n2", 9
	moved.Mutable, moved.Claim, moved.Requested, moved.SectorBytes = map[string]string{"sync-interval": "1m"}, "team/db", 1, 4096
	scheduled.Maker, scheduled.Holds, scheduled.VolumeBornOn, scheduled.LeastBytes = Schedule, []Hold{ScheduleHold}, "n2", 1
	c.Header.Leftovers = []*Volume{{Meta: c.Volumes[0].Meta, ID: "33333333-0000-4000-8000-000000000000", Name: "left", Phase: Abandoned, Failure: "why"}}
	return c
}

func TestAFileOfEveryFormatOpensWhole(t *testing.T) {
	for file, want := range map[string]Contents{fixture: migrated(), "testdata/format2.db": everyFieldOfFormat2()} {
		data, err := os.ReadFile(file)
		check(t, err)
		path := filepath.Join(t.TempDir(), "state.db")
		check(t, os.WriteFile(path, data, 0o600))
		s, got := opened(t, path)
		if !reflect.DeepEqual(got, want) {
			gotText, _ := json.Marshal(got)
			wantText, _ := json.Marshal(want)
			t.Errorf("%s holds\n%s, want\n%s", file, gotText, wantText)
		}
		check(t, s.PutVolume(&Volume{ID: "new", Name: "new"}))
	}
}
