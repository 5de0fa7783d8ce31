package storage

import (
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestCopiesAreIndependentAndMountBesideTheirSource(t *testing.T) {
	kinds := withQuotas(directory, executable, imageExt4, imageXFS, imageRaw, deviceExt4, deviceXFS, deviceRaw,
		imageXFS.on("xfs"), imageRaw.on("xfs"), imageExt4.on("btrfs"))
	each(t, withLVM(kinds, lvmExt4, lvmRaw), func(t *testing.T, k kind) {
		v := k.create(t)
		d := v.Driver
		v.Mount()
		put(t, v, "first")
		id := snapshot(t, v, "snapshot")
		put(t, v, "later")

		spec := k.spec // the plugin comes from the source
		spec.Name, spec.FromVolume = "clone", v.ID
		clone := d.Create(spec)
		clone.Mount()
		wantText(t, clone, "later")
		put(t, clone, "clone")
		wantText(t, v, "later")
		v.Unmount()
		rig.Check(t, v.Delete())

		d.Restart()
		spec.Name, spec.FromVolume, spec.FromSnapshot, spec.Bytes = "larger", "", id, 3*v.Capacity
		larger := d.Create(spec)
		rig.Check(t, d.DeleteSnapshot(id))
		larger.Mount()
		wantText(t, larger, "first")
		wantText(t, clone, "clone")
		if k.plugin == "quota" {
			rig.Check(t, fill(t, larger.Target(), 2*v.Capacity))
			if err := fill(t, larger.Target(), 2*v.Capacity); !sandbox.Full(err) {
				t.Errorf("writing past the restored size gave %v", err)
			}
		} else if got := seenBytes(t, larger); got < 2*v.Capacity {
			t.Errorf("the restored volume shows %d bytes", got)
		}

		for _, v := range []rig.Volume{clone, larger} {
			v.Unmount()
			rig.Check(t, v.Delete())
		}
		awaitEmpty(t, d, "volumes", "snapshots", "trash")
		awaitNoLoops(t, d)
	})
}

func TestSnapshotHoldsWhatWasWrittenButNotSynced(t *testing.T) {
	each(t, withLVM(withQuotas(imageExt4, imageRaw, imageExt4.on("xfs"), imageRaw.on("xfs"), deviceExt4, deviceRaw), lvmExt4), func(t *testing.T, k kind) {
		v := k.create(t)
		v.Mount()
		_, err := open(t, v).WriteString("cached")
		rig.Check(t, err)
		spec := k.named("restored")
		spec.FromSnapshot = snapshot(t, v, "snapshot")
		restored := v.Driver.Create(spec)
		restored.Mount()
		wantText(t, restored, "cached")
	})
}

func TestFullVolumeRestoresIntoItsOwnSize(t *testing.T) {
	each(t, withQuotas(imageExt4), func(t *testing.T, k kind) {
		v := k.create(t)
		v.Mount()
		put(t, v, "data")
		if err := fill(t, v.Target(), 2*v.Capacity); !sandbox.Full(err) {
			t.Fatalf("filling it gave %v", err)
		}
		spec := k.named("restored")
		spec.FromSnapshot = snapshot(t, v, "snapshot")
		if got := sandbox.Run(t, "cat", v.Driver.Create(spec).Mount()+"/file"); got != "data" {
			t.Errorf("it holds %q", got)
		}
	})
}

func TestDataMovesBetweenPluginsAndDisksOfItsKind(t *testing.T) {
	for _, pair := range [][2]kind{{directory, quotaOn("btrfs")}, {quotaOn("btrfs"), directory}, {quotaOn("btrfs"), quotaOn("btrfs")}, {deviceExt4, imageExt4}} {
		from, to := pair[0], pair[1]
		d := from.prepare(t, roomy, "--disk", "other="+sandbox.QuotaDisk(t, "btrfs", roomy)).Start()
		v := d.Create(from.named("source"))
		v.Mount()
		put(t, v, "moved")
		spec := to.named("copy")
		spec.FromSnapshot, spec.Params["disk"] = snapshot(t, v, "snapshot"), "other"
		moved := d.Create(spec)
		moved.Mount()
		wantText(t, moved, "moved")
	}
}

func TestBtrfsSnapshotKeepsNestedSubvolumes(t *testing.T) {
	k := quotaOn("btrfs")
	v := k.create(t)
	sandbox.Run(t, "btrfs", "subvolume", "create", v.Mount()+"/nested")
	rig.Write(t, v.Target()+"/nested/file", "inner")
	spec := k.named("restored")
	spec.FromSnapshot = snapshot(t, v, "snapshot")
	rig.WantFile(t, v.Driver.Create(spec).Mount()+"/nested/file", "inner")
	rig.Check(t, v.Driver.DeleteSnapshot(spec.FromSnapshot))
	awaitEmpty(t, v.Driver, "snapshots", "trash")
}

func TestRestoreIntoSomethingSmallerOrOfAnotherKindIsRefused(t *testing.T) {
	d := imageExt4.prepare(t, roomy).Start()
	sources := map[string]string{}
	for _, k := range []kind{directory, imageExt4, imageRaw} {
		sources[k.name] = snapshot(t, d.Create(k.named(k.name)), k.name)
	}
	smaller := imageExt4
	smaller.spec.Bytes, smaller.spec.Limit = 16*mib, 16*mib
	for _, c := range []struct {
		from, to kind
		code     codes.Code
		word     string
	}{
		{imageExt4, smaller, codes.OutOfRange, "source"},
		{imageExt4, imageXFS, codes.InvalidArgument, "ext4"},
		{imageExt4, imageRaw, codes.InvalidArgument, "raw block"},
		{imageRaw, imageExt4, codes.InvalidArgument, "raw block"},
		{imageExt4, directory, codes.InvalidArgument, "directory"},
		{directory, imageExt4, codes.InvalidArgument, "directory"},
	} {
		t.Run(c.from.name+" into "+c.to.name, func(t *testing.T) {
			spec := c.to.named("restored")
			spec.FromSnapshot = sources[c.from.name]
			if spec.Limit == 0 {
				spec.Bytes = leastXFS
			}
			_, err := d.TryCreate(spec)
			rig.WantError(t, err, c.code, c.word)
		})
	}
	if got := d.Entries("volumes"); len(got) != len(sources) {
		t.Errorf("the volumes are %q", got)
	}
}

func wantNoSnapshot(t *testing.T, d *rig.Driver) {
	t.Helper()
	awaitEmpty(t, d, "snapshots", "trash")
	if resp, err := d.Controller.ListSnapshots(d.Context(), &csi.ListSnapshotsRequest{}); err != nil || len(resp.GetEntries()) > 0 {
		t.Errorf("the snapshots are %v, %v", resp, err)
	}
}

func TestCommandLineSnapshotsAndRestores(t *testing.T) {
	v := imageExt4.create(t)
	d := v.Driver
	v.Mount()
	put(t, v, "data")
	run := func(args ...string) string {
		out, err := d.Command(args...).CombinedOutput()
		if err != nil {
			t.Fatalf("%q: %v\n%s", args, err, out)
		}
		return string(out)
	}
	run("snapshot", "create", "volume", "monday")
	if out := run("snapshot", "list"); !strings.Contains(out, "monday") {
		t.Errorf("the list is %s", out)
	}
	run("volume", "create", "restored", "--from", "monday")
	run("snapshot", "delete", "monday")
	wantNoSnapshot(t, d)
	for _, id := range d.List() {
		restored := rig.Volume{ID: id, Driver: d}
		restored.Mount()
		wantText(t, restored, "data")
	}
	if len(d.List()) != 2 {
		t.Errorf("the volumes are %q", d.List())
	}
}
