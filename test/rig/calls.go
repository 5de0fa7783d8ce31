package rig

import (
	"cmp"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
)

// Sizes.
const (
	MiB = 1 << 20
	GiB = 1 << 30
)

// Params are a volume's parameters.
type Params = map[string]string

// Spec describes a volume, and how it is used.
type Spec struct {
	Name         string
	Bytes, Limit int64
	Params       Params
	Block        bool
	Filesystem   string
	Flags        []string
	Mode         csi.VolumeCapability_AccessMode_Mode // SINGLE_NODE_WRITER if not set
	FromSnapshot string
	FromVolume   string
}

// Capability returns the CSI capability that the spec describes.
func (s Spec) Capability() *csi.VolumeCapability {
	c := &csi.VolumeCapability{AccessMode: &csi.VolumeCapability_AccessMode{Mode: cmp.Or(s.Mode, csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER)}}
	c.AccessType = &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: s.Filesystem, MountFlags: s.Flags}}
	if s.Block {
		c.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
	}
	return c
}

// Request returns the CreateVolume request for the spec.
func (s Spec) Request() *csi.CreateVolumeRequest {
	req := &csi.CreateVolumeRequest{Name: s.Name, Parameters: s.Params, VolumeCapabilities: []*csi.VolumeCapability{s.Capability()}}
	if s.Bytes != 0 || s.Limit != 0 {
		req.CapacityRange = &csi.CapacityRange{RequiredBytes: s.Bytes, LimitBytes: s.Limit}
	}
	switch {
	case s.FromSnapshot != "":
		req.VolumeContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: s.FromSnapshot}}}
	case s.FromVolume != "":
		req.VolumeContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: s.FromVolume}}}
	}
	return req
}

// Volume is a volume that has been made. Its methods that return no error end the test at one.
type Volume struct {
	Spec
	ID       string
	Capacity int64
	Driver   *Driver
}

// TryCreate makes a volume.
func (d *Driver) TryCreate(spec Spec) (Volume, error) { return d.TryPlace(spec, nil) }

// Create makes a volume, or ends the test.
func (d *Driver) Create(spec Spec) Volume {
	d.t.Helper()
	v, err := d.TryCreate(spec)
	Check(d.t, err)
	return v
}

// List returns the IDs of all volumes.
func (d *Driver) List() []string {
	d.t.Helper()
	resp, err := d.Controller.ListVolumes(d.Context(), &csi.ListVolumesRequest{})
	Check(d.t, err)
	var ids []string
	for _, entry := range resp.GetEntries() {
		ids = append(ids, entry.GetVolume().GetVolumeId())
	}
	return ids
}

// Entries returns the names in a directory of the data directory, such as "volumes".
func (d *Driver) Entries(dir string) []string {
	d.t.Helper()
	entries, err := os.ReadDir(filepath.Join(d.DataDir, dir))
	Check(d.t, err)
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

// DeleteSnapshot removes a snapshot.
func (d *Driver) DeleteSnapshot(id string) error {
	_, err := d.Controller.DeleteSnapshot(d.Context(), &csi.DeleteSnapshotRequest{SnapshotId: id})
	return err
}

// UUID returns the ID without its node.
func (v Volume) UUID() string {
	local, _, _ := strings.Cut(v.ID, "@")
	return local
}

// Path returns the volume's entry on the default disk.
func (v Volume) Path() string { return filepath.Join(v.Driver.DataDir, "volumes", v.UUID()) }

// Staging returns the volume's staging directory.
func (v Volume) Staging() string { return filepath.Join(v.Driver.Dir, "stage-"+v.UUID()) }

// Target returns the path at which Mount publishes the volume.
func (v Volume) Target() string { return filepath.Join(v.Driver.Dir, "mnt-"+v.UUID()) }

// Stage stages the volume.
func (v Volume) Stage() error {
	if err := os.MkdirAll(v.Staging(), 0o750); err != nil {
		return err
	}
	_, err := v.Driver.Node.NodeStageVolume(v.Driver.Context(), &csi.NodeStageVolumeRequest{VolumeId: v.ID, StagingTargetPath: v.Staging(), VolumeCapability: v.Capability()})
	return err
}

// Unstage unstages the volume.
func (v Volume) Unstage() error {
	_, err := v.Driver.Node.NodeUnstageVolume(v.Driver.Context(), &csi.NodeUnstageVolumeRequest{VolumeId: v.ID, StagingTargetPath: v.Staging()})
	return err
}

// Publish publishes the volume.
func (v Volume) Publish(target string, readOnly bool) error {
	_, err := v.Driver.Node.NodePublishVolume(v.Driver.Context(), &csi.NodePublishVolumeRequest{
		VolumeId: v.ID, StagingTargetPath: v.Staging(), TargetPath: target, VolumeCapability: v.Capability(), Readonly: readOnly,
	})
	return err
}

// Unpublish unpublishes the volume.
func (v Volume) Unpublish(target string) error {
	_, err := v.Driver.Node.NodeUnpublishVolume(v.Driver.Context(), &csi.NodeUnpublishVolumeRequest{VolumeId: v.ID, TargetPath: target})
	return err
}

// Mount stages and publishes the volume, and returns Target.
func (v Volume) Mount() string {
	v.Driver.t.Helper()
	Check(v.Driver.t, v.Stage())
	Check(v.Driver.t, v.Publish(v.Target(), false))
	return v.Target()
}

// Unmount undoes Mount.
func (v Volume) Unmount() {
	v.Driver.t.Helper()
	Check(v.Driver.t, v.Unpublish(v.Target()))
	Check(v.Driver.t, v.Unstage())
}

// Store mounts the volume, writes a text to its file "file", and unmounts it. It returns the volume.
func (v Volume) Store(text string) Volume {
	v.Driver.t.Helper()
	Write(v.Driver.t, filepath.Join(v.Mount(), "file"), text)
	v.Unmount()
	return v
}

// WantStored mounts the volume, fails the test unless it holds the text that Store wrote, and unmounts it.
func (v Volume) WantStored(text string) {
	v.Driver.t.Helper()
	WantFile(v.Driver.t, filepath.Join(v.Mount(), "file"), text)
	v.Unmount()
}

// Delete deletes the volume.
func (v Volume) Delete() error {
	_, err := v.Driver.Controller.DeleteVolume(v.Driver.Context(), &csi.DeleteVolumeRequest{VolumeId: v.ID})
	return err
}

// Expand calls ControllerExpandVolume.
func (v Volume) Expand(bytes int64) (*csi.ControllerExpandVolumeResponse, error) {
	return v.Driver.Controller.ControllerExpandVolume(v.Driver.Context(), &csi.ControllerExpandVolumeRequest{VolumeId: v.ID, CapacityRange: &csi.CapacityRange{RequiredBytes: bytes}})
}

// NodeExpand calls NodeExpandVolume.
func (v Volume) NodeExpand(bytes int64) error {
	_, err := v.Driver.Node.NodeExpandVolume(v.Driver.Context(), &csi.NodeExpandVolumeRequest{VolumeId: v.ID, VolumePath: v.Target(), CapacityRange: &csi.CapacityRange{RequiredBytes: bytes}})
	return err
}

// Size returns the size that the driver now reports.
func (v Volume) Size() int64 {
	v.Driver.t.Helper()
	resp, err := v.Driver.Controller.ControllerGetVolume(v.Driver.Context(), &csi.ControllerGetVolumeRequest{VolumeId: v.ID})
	Check(v.Driver.t, err)
	return resp.GetVolume().GetCapacityBytes()
}

// Snapshot snapshots the volume, and returns the snapshot's ID.
func (v Volume) Snapshot(name string, params Params) (string, error) {
	resp, err := v.Driver.Controller.CreateSnapshot(v.Driver.Context(), &csi.CreateSnapshotRequest{Name: name, SourceVolumeId: v.ID, Parameters: params})
	return resp.GetSnapshot().GetSnapshotId(), err
}

// Problems returns the reasons that the volume's health gives, joined by commas.
func (v Volume) Problems() string {
	v.Driver.t.Helper()
	resp, err := v.Driver.Controller.ControllerGetVolumeHealth(v.Driver.Context(), &csi.ControllerGetVolumeHealthRequest{VolumeId: v.ID})
	Check(v.Driver.t, err)
	var reasons []string
	for _, entry := range resp.GetVolumeHealth().GetHealthStatuses() {
		reasons = append(reasons, entry.GetReason())
	}
	return strings.Join(reasons, ",")
}

// WantError fails the test unless err has the code, and a message with each of the words.
func WantError(t testing.TB, err error, code codes.Code, words ...string) {
	t.Helper()
	if status.Code(err) != code {
		t.Fatalf("got %v, want code %s", err, code)
	}
	for _, word := range words {
		if !strings.Contains(status.Convert(err).Message(), word) {
			t.Fatalf("got %v, want it to say %q", err, word)
		}
	}
}

// WantRefusal runs a command that must fail with an exit code, and say each of the words.
func WantRefusal(t testing.TB, d *Driver, command string, code int, words ...string) {
	t.Helper()
	out, err := d.TryRun(strings.Fields(command)...)
	exit, _ := errors.AsType[*exec.ExitError](err)
	if exit == nil || exit.ExitCode() != code || slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(out, word) }) {
		t.Fatalf("%s: got %v, want exit code %d and %q:\n%s", command, err, code, words, out)
	}
}

// Write writes a file and syncs it and its directory, as a database would.
func Write(t testing.TB, path, text string) {
	t.Helper()
	Check(t, os.WriteFile(path, []byte(text), 0o644))
	Check(t, durable.Sync(path))
	Check(t, durable.Sync(filepath.Dir(path)))
}

// WantFile fails the test unless the file holds the text.
func WantFile(t testing.TB, path, text string) {
	t.Helper()
	if got, err := os.ReadFile(path); err != nil || string(got) != text {
		t.Fatalf("%s holds %q (%v), want %q", path, got, err, text)
	}
}
