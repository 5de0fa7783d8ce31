package tree

import (
	"slices"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestSuspectsAreWhatMayDiffer(t *testing.T) {
	dir := sandbox.Disk(t, "btrfs", 512<<20)
	sandbox.Run(t, "sh", "-ec", `cd "$1"; btrfs subvolume create live; cd live
		for name in written read owned linked untouched; do echo text >$name; done; ln linked again; mkdir plain
		btrfs subvolume snapshot . ../older
		echo TEXT | dd of=written conv=notrunc; cat read; chown 1 owned
		btrfs subvolume snapshot . ../newer`, "sh", dir)
	open := func(path string) *Node {
		n, err := OpenTree(dir + path)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(n.Close)
		return n
	}
	older, newer, all := open("/older"), open("/newer"), []string{"written", "read", "owned", "linked", "untouched"}
	expect := func(what string, want ...string) func(Suspects, error) {
		return func(s Suspects, err error) {
			got := slices.DeleteFunc(slices.Clone(all), func(name string) bool {
				n, err := newer.Child(name)
				if err != nil {
					t.Fatal(err)
				}
				defer n.Close()
				return !s.Has(n.ID().Number)
			})
			if err != nil || s.None() || !slices.Equal(got, want) {
				t.Errorf("%s: got %q, %v; want %q", what, got, err, want)
			}
		}
	}
	expect("snapshots", "written", "owned", "linked")(FindSuspects(t.Context(), older, newer))
	expect("a full list", "written", "owned", "linked", "untouched")(findSuspects(t.Context(), newItems(older.fd), newItems(newer.fd), 2))
	expect("no subvolume", all...)(FindSuspects(t.Context(), open("/newer/plain"), newer))
}
