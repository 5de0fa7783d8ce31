package quota_test

import (
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fsquota"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func awaitNoQgroups(t *testing.T, disk string) {
	t.Helper()
	sandbox.Await(t, "only the top level's qgroup is left", func() bool {
		sandbox.Run(t, "btrfs", "filesystem", "sync", disk)
		return strings.Count(sandbox.Run(t, "btrfs", "qgroup", "show", disk), "\n0/") == 1
	})
}

func TestBtrfsCloneOutlivesItsSourceAndHasItsOwnLimit(t *testing.T) {
	disk := sandbox.QuotaDisk(t, "btrfs", diskBytes)
	source, restored := create(t, request(t, disk, 8*mib), true), request(t, disk, 16*mib)
	must(t, os.WriteFile(source.Path+"/file", []byte("before"), 0o600))
	wantFull(t, write(t, source.Path, 9*mib))
	snapshot := disk + "/snapshot"
	must(t, fsquota.Snapshot(source.Path, snapshot))
	must(t, os.Remove(source.Path+"/file"))
	must(t, plugin.Delete(t.Context(), source))

	must(t, fsquota.Snapshot(snapshot, restored.Path))
	create(t, restored, true)
	must(t, fsquota.Release(snapshot))
	must(t, fsquota.Release(snapshot))
	if text, err := os.ReadFile(restored.Path + "/file"); err != nil || string(text) != "before" {
		t.Errorf("read %q, %v", text, err)
	}
	must(t, write(t, restored.Path, 4*mib))
	wantFull(t, write(t, restored.Path, 8*mib))
	must(t, plugin.Delete(t.Context(), restored))
	awaitNoQgroups(t, disk)
}

func TestBtrfsVolumesLimitsAndClonesAreOnDiskWhenAcknowledged(t *testing.T) {
	disk := sandbox.QuotaDisk(t, "btrfs", diskBytes)
	wantOnDisk := func(text string) {
		t.Helper()
		// This reads what a power cut would leave.
		if !strings.Contains(sandbox.Run(t, "btrfs", "inspect-internal", "dump-tree", disk+".img"), text) {
			t.Errorf("%q has not been committed", text)
		}
	}
	req := create(t, request(t, disk, 8*mib), true)
	wantOnDisk("max_referenced 8388608")
	must(t, fsquota.Snapshot(req.Path, disk+"/the-clone"))
	wantOnDisk("name the-clone")
}

func TestBtrfsNestedSubvolumesAreNotDroppedByACloneNorLeftByADelete(t *testing.T) {
	disk := sandbox.QuotaDisk(t, "btrfs", diskBytes)
	req := create(t, request(t, disk, 8*mib), true)
	must(t, os.Mkdir(req.Path+"/dir", 0o700))
	for _, nested := range []string{"/dir/a", "/dir/a/b", "/c"} {
		sandbox.Run(t, "btrfs", "subvolume", "create", req.Path+nested)
	}
	if err := fsquota.Snapshot(req.Path, disk+"/clone"); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("got %v", err)
	}
	must(t, plugin.Delete(t.Context(), req))
	if left := sandbox.Run(t, "btrfs", "subvolume", "list", disk); left != "" {
		t.Errorf("left %s", left)
	}
	awaitNoQgroups(t, disk)
}

func TestBtrfsCloneToAnotherDiskIsUnsupported(t *testing.T) {
	req := create(t, request(t, sandbox.QuotaDisk(t, "btrfs", diskBytes), 8*mib), true)
	for _, other := range []string{sandbox.QuotaDisk(t, "btrfs", diskBytes), sandbox.Dir(t)} {
		if err := fsquota.Snapshot(req.Path, other+"/clone"); !errors.Is(err, errors.ErrUnsupported) {
			t.Errorf("got %v", err)
		}
	}
}

func TestBtrfsLimitReturnsAfterQuotasWereOff(t *testing.T) {
	disk := sandbox.QuotaDisk(t, "btrfs", diskBytes)
	req := create(t, request(t, disk, 8*mib), true)
	sandbox.Run(t, "btrfs", "quota", "disable", disk)
	if _, err := plugin.Create(t.Context(), req); err == nil {
		t.Fatal("a volume without a limit was served")
	}
	sandbox.Run(t, "btrfs", "quota", "enable", disk)
	sandbox.Run(t, "btrfs", "quota", "rescan", "-W", disk)
	create(t, req, false)
	wantFull(t, write(t, req.Path, 9*mib))
}

func TestBtrfsIsMadeToCountAgain(t *testing.T) {
	disk := sandbox.QuotaDisk(t, "btrfs", diskBytes)
	req := create(t, request(t, disk, 8*mib), true)
	must(t, write(t, req.Path, mib))
	must(t, fsquota.Snapshot(req.Path, disk+"/clone"))
	// Giving a parent to a qgroup that shares extents is more than the kernel can count on the fly.
	sandbox.Run(t, "btrfs", "qgroup", "create", "1/1", disk)
	sandbox.Run(t, "btrfs", "qgroup", "assign", "--no-rescan", "0/256", "1/1", disk)
	counting := func() bool {
		return !strings.Contains(sandbox.Run(t, "btrfs", "qgroup", "show", "--sync", disk), "WARNING")
	}
	if counting() {
		t.Fatal("the qgroups did not turn inconsistent")
	}
	must(t, fsquota.Recount(disk))
	sandbox.Await(t, "the qgroups are consistent", counting)
}

func TestBtrfsPlainDirectoryNeverStandsForItsSubvolume(t *testing.T) {
	disk := sandbox.QuotaDisk(t, "btrfs", diskBytes)
	sandbox.Run(t, "btrfs", "subvolume", "create", disk+"/data")
	req := request(t, disk+"/data", 8*mib)
	must(t, os.MkdirAll(req.Path+"/content", 0o700))
	if _, err := plugin.Create(t.Context(), req); err == nil || !strings.Contains(err.Error(), "plain directory") {
		t.Errorf("got %v", err)
	}
	must(t, plugin.Delete(t.Context(), req))
	if entries, err := os.ReadDir(req.VolumesDir); err != nil || len(entries) > 0 {
		t.Errorf("the volumes directory has %v, %v", entries, err)
	}
}
