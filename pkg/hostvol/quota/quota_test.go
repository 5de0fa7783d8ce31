package quota_test

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fsquota"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol/quota"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

const (
	mib       = 1 << 20
	diskBytes = 320 * mib
)

var plugin = quota.New(nil)

func TestMain(m *testing.M) { sandbox.Main(m) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func onEachKind(t *testing.T, test func(t *testing.T, disk string)) {
	for _, kind := range sandbox.QuotaKinds() {
		t.Run(kind, func(t *testing.T) { test(t, sandbox.QuotaDisk(t, kind, diskBytes)) })
	}
}

func request(t *testing.T, disk string, bytes int64) hostvol.Request {
	t.Helper()
	req := hostvol.Request{ID: uuid.NewString(), MinBytes: bytes, VolumesDir: disk + "/volumes", TrashDir: disk + "/trash"}
	req.Path = filepath.Join(req.VolumesDir, req.ID)
	must(t, errors.Join(os.MkdirAll(req.VolumesDir, 0o700), os.MkdirAll(req.TrashDir, 0o700)))
	return req
}

func create(t *testing.T, req hostvol.Request, first bool) hostvol.Request {
	t.Helper()
	attempt := req
	attempt.First = first
	answer, err := plugin.Create(t.Context(), attempt)
	must(t, err)
	if want := (hostvol.Answer{Path: req.Path, Bytes: req.MinBytes}); answer != want {
		t.Fatalf("answered %+v, want %+v", answer, want)
	}
	return req
}

func write(t *testing.T, dir string, bytes int64) error {
	t.Helper()
	file, err := os.CreateTemp(dir, "")
	if err != nil {
		return err
	}
	return errors.Join(sandbox.Append(file, bytes), file.Close())
}

func wantFull(t *testing.T, err error) {
	t.Helper()
	if !sandbox.Full(err) {
		t.Fatalf("writing past the size gave %v", err)
	}
}

func TestLimitHoldsUntilItIsRaisedAndIsNeverLowered(t *testing.T) {
	onEachKind(t, func(t *testing.T, disk string) {
		req := create(t, request(t, disk, 8*mib), true)
		create(t, req, true)
		file, err := os.Create(req.Path + "/file")
		must(t, err)
		defer func() { _ = file.Close() }()
		must(t, sandbox.Append(file, 6*mib))
		wantFull(t, sandbox.Append(file, 6*mib))

		larger := req
		larger.MinBytes = 24 * mib
		create(t, larger, false)
		create(t, req, false)
		must(t, sandbox.Append(file, 6*mib))
		if got := fsquota.Limit(req.Path); got != larger.MinBytes {
			t.Errorf("the limit is %d", got)
		}
	})
}

func TestUsageIsTheVolumesOwn(t *testing.T) {
	onEachKind(t, func(t *testing.T, disk string) {
		req := create(t, request(t, disk, 16*mib), true)
		must(t, errors.Join(write(t, req.Path, 4*mib), write(t, disk, 9*mib)))
		sandbox.Run(t, "sync", "--file-system", disk)
		usage, err := plugin.Usage(req)
		must(t, err)
		if usage.TotalBytes != 16*mib || usage.UsedBytes/mib != 4 || usage.UsedBytes+usage.AvailableBytes != usage.TotalBytes {
			t.Errorf("got %+v", usage)
		}
		if sandbox.InVM() && usage.UsedInodes != 2 {
			t.Errorf("%d inodes are used", usage.UsedInodes)
		}
	})
}

func TestLostDataIsNotRemade(t *testing.T) {
	onEachKind(t, func(t *testing.T, disk string) {
		req := request(t, disk, 8*mib)
		if _, err := plugin.Create(t.Context(), req); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("got %v", err)
		}
		if _, err := os.Lstat(req.Path); err == nil {
			t.Error("an empty volume was made")
		}
	})
}

func TestFullVolumeIsDeletedAndItsNeighbourIsKept(t *testing.T) {
	onEachKind(t, func(t *testing.T, disk string) {
		req, other := create(t, request(t, disk, 4*mib), true), create(t, request(t, disk, 4*mib), true)
		wantFull(t, write(t, req.Path, 8*mib))
		must(t, plugin.Delete(t.Context(), req))
		must(t, plugin.Delete(t.Context(), req))
		if _, err := os.Lstat(req.Path); err == nil {
			t.Error("the volume is still there")
		}
		if got := fsquota.Limit(filepath.Join(req.TrashDir, req.ID)); got != 0 {
			t.Errorf("a limit of %d is left", got)
		}
		must(t, write(t, other.Path, 2*mib))
		wantFull(t, write(t, other.Path, 4*mib))
	})
}

func TestDeleteStopsAtAMountOnTheVolume(t *testing.T) {
	onEachKind(t, func(t *testing.T, disk string) {
		req, other := create(t, request(t, disk, 4*mib), true), create(t, request(t, disk, 4*mib), true)
		must(t, unix.Mount(other.Path, req.Path, "", unix.MS_BIND, ""))
		if err := plugin.Delete(t.Context(), req); err == nil || !strings.Contains(err.Error(), "unmount") {
			t.Errorf("got %v", err)
		}
		if fsquota.Limit(other.Path) != 4*mib {
			t.Error("the mounted volume was harmed")
		}
	})
}

func TestDiskWithoutQuotasIsRefusedWithTheCure(t *testing.T) {
	for kind, fix := range map[string]string{"btrfs": "btrfs quota enable", "xfs": "-o prjquota", "ext4": "tune2fs -O project,quota /dev/loop"} {
		if kind == "btrfs" && sandbox.InVM() {
			continue
		}
		req := request(t, sandbox.Disk(t, kind, diskBytes), 8*mib)
		req.First = true
		_, planErr := plugin.Plan(req)
		_, createErr := plugin.Create(t.Context(), req)
		_, healthErr := quota.New([]string{req.VolumesDir}).Fingerprint(t.Context())
		for _, err := range []error{planErr, createErr, healthErr} {
			if err == nil || !strings.Contains(err.Error(), fix) {
				t.Errorf("on %s got %v", kind, err)
			}
		}
		if _, err := os.Lstat(req.Path); err == nil || !errors.Is(planErr, hostvol.ErrPrecondition) {
			t.Errorf("on %s the volume was made, or %v is of another kind", kind, planErr)
		}
	}
}

func TestOneGoodDiskMakesThePluginHealthy(t *testing.T) {
	onEachKind(t, func(t *testing.T, disk string) {
		if version, err := quota.New([]string{"/proc", disk}).Fingerprint(t.Context()); err != nil || version == "" {
			t.Errorf("got %q, %v", version, err)
		}
		plan, err := plugin.Plan(hostvol.Request{VolumesDir: disk, MinBytes: 1e9, MaxBytes: 1e9, Filesystem: "ext4"})
		if want := (hostvol.Plan{Bytes: 1e9, Enforced: true, Managed: true}); err != nil || plan != want {
			t.Errorf("planned %+v, %v", plan, err)
		}
	})
}

func TestBadRequestsAreRefused(t *testing.T) {
	for name, c := range map[string]struct {
		req  hostvol.Request
		want error
	}{
		"block access":      {hostvol.Request{Block: true}, hostvol.ErrInvalid},
		"unknown parameter": {hostvol.Request{Parameters: map[string]string{"thin": "true"}}, hostvol.ErrInvalid},
		"tiny limit":        {hostvol.Request{MinBytes: 1, MaxBytes: 4096}, hostvol.ErrOutOfRange},
		"other filesystem":  {hostvol.Request{VolumesDir: "/proc"}, hostvol.ErrPrecondition},
	} {
		if _, err := plugin.Plan(c.req); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}
