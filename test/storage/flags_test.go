package storage

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestACreateTakesJustTheFlagsThatAMountTakes(t *testing.T) {
	flags := []string{"nofail", "_netdev", "noatime", "wsync", "commit=30", "commit=soon", "discard", "loop=/dev/sda", "norecovery"}
	takes := map[string]string{
		directory.name: "nofail _netdev noatime", executable.name: "nofail _netdev noatime",
		imageExt4.name: "nofail _netdev noatime commit=30 discard", deviceExt4.name: "nofail _netdev noatime commit=30 discard",
		imageXFS.name: "nofail _netdev noatime wsync discard",
	}
	each(t, []kind{directory, executable, imageExt4, imageXFS, deviceExt4}, func(t *testing.T, k kind) {
		d := k.prepare(t, roomy).Start()
		plain := d.Create(k.named("plain"))
		for i, flag := range flags {
			spec := k.named(fmt.Sprint("v", i))
			spec.Flags = []string{flag}
			v, err := d.TryCreate(spec)
			validated, validateErr := d.Controller.ValidateVolumeCapabilities(d.Context(), &csi.ValidateVolumeCapabilitiesRequest{
				VolumeId: plain.ID, VolumeCapabilities: []*csi.VolumeCapability{spec.Capability()},
			})
			rig.Check(t, validateErr)
			taken := slices.Contains(strings.Fields(takes[k.name]), flag)
			if confirmed := validated.GetConfirmed() != nil; confirmed != taken {
				t.Errorf("%s: confirmed is %v", flag, confirmed)
			}
			if name, _, _ := strings.Cut(flag, "="); !taken {
				rig.WantError(t, err, codes.InvalidArgument, name)
				continue
			}
			rig.Check(t, err)
			v.Mount()
		}
		if made, want := len(d.List()), 1+len(strings.Fields(takes[k.name])); made != want {
			t.Errorf("there are %d volumes, want %d", made, want)
		}
	})
}

func TestAnSELinuxContextIsTaken(t *testing.T) {
	each(t, []kind{directory, imageExt4}, func(t *testing.T, k kind) {
		spec := k.named("volume")
		spec.Flags = []string{`context="system_u:object_r:container_file_t:s0:c1,c2"`, "noexec"}
		v := k.prepare(t, roomy).Start().Create(spec)
		if options := sandbox.Run(t, "findmnt", "-noOPTIONS", v.Mount()); !strings.Contains(options, "noexec") {
			t.Errorf("it is mounted with %s", options)
		}
	})
}

func TestValidateConfirmsOnlyTheVolumesOwnParameters(t *testing.T) {
	d := rig.Start(t)
	v := d.Create(rig.Spec{Name: "v", Params: rig.Params{"mode": "0750"}})
	for _, c := range []struct {
		parameters rig.Params
		confirmed  bool
	}{
		{nil, true}, {rig.Params{"plugin": "mkdir", "mode": "0750"}, true},
		{rig.Params{"mode": "0700"}, false}, {rig.Params{"plugin": "image"}, false}, {rig.Params{"colour": "red"}, false}, {rig.Params{"shared": "true"}, false},
	} {
		answer, err := d.Controller.ValidateVolumeCapabilities(d.Context(), &csi.ValidateVolumeCapabilitiesRequest{
			VolumeId: v.ID, VolumeCapabilities: []*csi.VolumeCapability{v.Capability()}, Parameters: c.parameters,
		})
		if rig.Check(t, err); (answer.GetConfirmed() != nil) != c.confirmed {
			t.Errorf("%v: %v", c.parameters, answer)
		}
	}
}

// The kernel ignores the options of any mount of a filesystem but the first.
func TestFilesystemOptionsAreAppliedOrRefused(t *testing.T) {
	d, spec := imageExt4.on("xfs").prepare(t, roomy).Start(), imageExt4.named("volume")
	spec.Params["thin"] = "true"
	v := d.Create(spec)
	rig.Check(t, fill(t, v.Mount(), 16*mib))
	tuned := v
	tuned.Flags = []string{"discard", "commit=30"}
	rig.WantError(t, tuned.Publish(d.Dir+"/second", false), codes.FailedPrecondition, "discard, commit")
	v.Unmount()

	// Nothing reads the export beyond its first byte, so it keeps the filesystem mounted.
	export := d.Command("volume", "export", "volume")
	archive, err := export.StdoutPipe()
	rig.Check(t, errors.Join(err, export.Start()))
	_, err = archive.Read(make([]byte, 1))
	rig.Check(t, err)
	if options := sandbox.Run(t, "findmnt", "-noOPTIONS", tuned.Mount()); !strings.Contains(options, "discard") || !strings.Contains(options, "commit=30") {
		t.Errorf("it is mounted with %s", options)
	}
	_, err = io.Copy(io.Discard, archive)
	rig.Check(t, errors.Join(err, export.Wait()))
}
