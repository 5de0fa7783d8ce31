package undo

import (
	"os"
	"slices"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// inline is an inline volume, as the kubelet knows it.
func inline(d *rig.Driver, handle string) rig.Volume { return rig.Volume{ID: handle, Driver: d} }

// publishInline sends what the kubelet does, with the attributes as keys and values in turn.
func publishInline(v rig.Volume, attributes ...string) error {
	told := rig.Params{"csi.storage.k8s.io/ephemeral": "true", "csi.storage.k8s.io/pod.name": "web"}
	for pair := range slices.Chunk(attributes, 2) {
		told[pair[0]] = pair[1]
	}
	_, err := v.Driver.Node.NodePublishVolume(v.Driver.Context(), &csi.NodePublishVolumeRequest{
		VolumeId: v.ID, TargetPath: v.Target(), VolumeCapability: v.Capability(), VolumeContext: told,
	})
	return err
}

func awaitNoVolume(t *testing.T, d *rig.Driver) {
	t.Helper()
	sandbox.Await(t, "no volume is left", func() bool { return len(d.List())+len(d.Deleted())+len(d.Entries("volumes")) == 0 })
}

func TestAnInlineVolumeLastsForAsLongAsItIsPublished(t *testing.T) {
	t.Parallel()
	d := directory.start(t, roomy, "--inline-max-size", "64Mi", "--keep-deleted", "1h")
	v := inline(d, "csi-0123")
	rig.Check(t, publishInline(v, "size", "20Mi"))
	rig.Write(t, v.Target()+"/file", "scratch")
	d.Restart()
	d.AwaitReplay()
	rig.Check(t, publishInline(v, "size", "20Mi"))
	rig.WantFile(t, v.Target()+"/file", "scratch")
	if info, err := os.Stat(v.Target()); err != nil || info.Mode().Perm() != 0o777 {
		t.Errorf("any user of the pod must be able to write: %v, %v", info, err)
	}
	stats, err := d.Node.NodeGetVolumeStats(d.Context(), &csi.NodeGetVolumeStatsRequest{VolumeId: v.ID, VolumePath: v.Target()})
	if rig.Check(t, err); stats.GetUsage()[0].GetTotal() > 20*mib {
		t.Errorf("its size is no limit: %v", stats)
	}
	rig.Check(t, v.Unpublish(v.Target()))
	rig.Check(t, v.Unpublish(v.Target()))
	awaitNoVolume(t, d)

	rig.Check(t, publishInline(v))
	d.Args = nil // They are cleaned up even if they have been turned off since.
	d.Reboot()
	awaitNoVolume(t, d)
	rig.Check(t, v.Unpublish(v.Target()))
	rig.WantError(t, publishInline(v), codes.InvalidArgument, "turned off")
}

func TestAPodsAuthorGetsNothingButALimitedImage(t *testing.T) {
	t.Parallel()
	lent := sandbox.Dir(t)
	d := directory.start(t, roomy, "--inline-max-size", "64Mi", "--allow-path", lent)
	v := inline(d, "csi-0123")
	for key, value := range map[string]string{"path": lent, "plugin": "by-name", "disk": "default", "thin": "true", "snapshot-schedule": "1s=9", "size": "much", "mode": "rw"} {
		rig.WantError(t, publishInline(v, key, value), codes.InvalidArgument, key)
	}
	rig.WantError(t, publishInline(v, "size", "65Mi"), codes.OutOfRange, "64 MiB")
	wantEqual(t, "runs of plugins", d.Calls())

	// Nor does a handle lead to another's volume.
	other := store(t, d.Create(rig.Spec{Name: "csi-0123", Bytes: 64 * mib, Params: rig.Params{"plugin": "image", "mode": "0777"}}), "theirs")
	rig.WantError(t, publishInline(v), codes.AlreadyExists)
	rig.WantError(t, publishInline(inline(d, other.ID)), codes.InvalidArgument)
	rig.Check(t, v.Unpublish(v.Target()))
	wantText(t, other, "theirs")
	wantEqual(t, "volumes", d.List(), other.ID)
}

func TestACrashAtAnyStepLeavesNoInlineVolume(t *testing.T) {
	t.Parallel()
	d := directory.start(t, roomy, "--inline-max-size", "16Mi")
	v := inline(d, "csi-0123")
	life := func() error {
		if err := publishInline(v); err != nil {
			return err
		}
		return v.Unpublish(v.Target())
	}
	trace := d.Trace()
	rig.Check(t, life())
	awaitNoVolume(t, d)
	points := slices.DeleteFunc(trace(), func(point string) bool { return point == "trash.purge" || point == "holders.scan" })
	for _, point := range slices.Compact(slices.Sorted(slices.Values(points))) {
		d.Arm(point, "kill")
		_ = life() // The unpublish does not wait for ever for the delete.
		d.Wait()
		d.Reboot()
		d.AwaitReplay()
		awaitNoVolume(t, d)
	}
	if len(points) < 10 {
		t.Errorf("it passes only %q", points)
	}
}

func TestAnInlineVolumeTakesNoOtherDiskAndNoDeletedVolumesRoom(t *testing.T) {
	t.Parallel()
	d := directory.start(t, 256*mib, "--inline-max-size", "1Gi", "--keep-deleted", "1h", "--disk", "other="+sandbox.Dir(t))
	rig.Check(t, d.Create(rig.Spec{Name: "deleted", Bytes: 150 * mib, Block: true}).Delete())
	rig.WantError(t, publishInline(inline(d, "csi-0123"), "size", "150Mi"), codes.ResourceExhausted, `disk "default"`)
	wantEqual(t, "deleted volumes", d.Deleted(), "deleted")
}
