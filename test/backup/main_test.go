//go:build e2e

// Package backup tests the real binary's backups with the real restic, in a directory and on an S3 server.
package backup

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/restic"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

const mib = rig.MiB

func TestMain(m *testing.M) {
	_ = flag.Set("test.parallel", "6") // restic mostly waits for its locks.
	rig.Main(m)
}

// The command line's exit codes.
const (
	failed      = 1
	invalid     = 2
	notFound    = 3
	conflict    = 4
	unavailable = 5
	noRoom      = 6
)

// eachPlace runs a test on an empty repository of each sort.
func eachPlace(t *testing.T, test func(t *testing.T, r *restic.Repository)) {
	t.Parallel()
	for name, open := range map[string]func(testing.TB, string) *restic.Repository{"directory": restic.InDirectory, "s3": restic.OnS3} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, open(t, sandbox.Dir(t)))
		})
	}
}

func newRepository(t *testing.T) *restic.Repository {
	t.Helper()
	return restic.InDirectory(t, sandbox.Dir(t)).Prepare()
}

// newNode prepares a driver whose data directory is on a disk of its own.
func newNode(t *testing.T, r *restic.Repository, disk string, args ...string) *rig.Driver {
	t.Helper()
	sandbox.NeedTools(t, "restic")
	d := rig.New(t, append(r.Flags(), args...)...)
	d.DataDir = filepath.Join(disk, "data")
	d.Plugin("by-name", rig.ByName(""))
	d.Plugin("by-id", rig.Script("", ""))
	d.Plugin("device", rig.DevicePlugin)
	return d
}

// start runs a driver with instant snapshots and a repository of its own.
func start(t *testing.T, args ...string) (*rig.Driver, *restic.Repository) {
	t.Helper()
	t.Parallel()
	r := newRepository(t)
	return newNode(t, r, sandbox.Disk(t, "xfs", 4*rig.GiB), args...).Start(), r
}

// spec returns that of a volume, with parameters as keys and values in turn.
func spec(name string, parameters ...string) rig.Spec {
	s := rig.Spec{Name: name, Bytes: 64 * mib, Params: rig.Params{}}
	for pair := range slices.Chunk(parameters, 2) {
		s.Params[pair[0]] = pair[1]
	}
	return s
}

func image(name string, parameters ...string) rig.Spec {
	return spec(name, append(parameters, "plugin", "image")...)
}

// listed is a backup as --json gives it.
type listed struct {
	ID             string `json:"id"`
	VolumeID       string `json:"volume_id"`
	VolumeName     string `json:"volume_name"`
	VolumeDeleted  bool   `json:"volume_deleted"`
	Node           string `json:"node"`
	MadeBy         string `json:"made_by"`
	ResticSnapshot string `json:"restic_snapshot"`
}

// backUp backs up a volume or a snapshot.
func backUp(t *testing.T, d *rig.Driver, id string) listed {
	t.Helper()
	return rig.JSON[listed](d, "backup", "create", id)
}

func list(t *testing.T, d *rig.Driver, volume ...string) []listed {
	t.Helper()
	return rig.JSON[[]listed](d, append([]string{"backup", "list"}, volume...)...)
}

// restoreAs makes a new volume with the command line, like another.
func restoreAs(t *testing.T, d *rig.Driver, b listed, like rig.Spec, name string) rig.Volume {
	t.Helper()
	like.Name = name
	return rig.Volume{Spec: like, Driver: d, ID: rig.JSON[listed](d, "backup", "restore", b.ID, "--as", name).ID}
}

// from returns a spec with a backup as its source, as an orchestrator gives it.
func from(b listed, s rig.Spec) rig.Spec {
	s.FromSnapshot, s.Params = b.ID, maps.Clone(s.Params)
	return s
}

// wantOnly waits until a node has the storage of so many volumes and of no snapshot, and no mount of its own.
func wantOnly(t *testing.T, d *rig.Driver, volumes int) {
	t.Helper()
	sandbox.Await(t, fmt.Sprintf("the node has %d volumes, and nothing else", volumes), func() bool {
		return len(d.List()) == volumes && len(d.Entries("volumes")) == volumes && len(d.Entries("snapshots")) == 0 && len(sandbox.Mounts(filepath.Join(d.DataDir, "run"))) == 0
	})
}

// runsOf returns the directories in /proc of the runs of restic that a driver has started.
func runsOf(d *rig.Driver) (dirs []string) {
	all, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range all {
		if environment, _ := os.ReadFile(dir + "/environ"); strings.Contains(string(environment), "RESTIC_CACHE_DIR="+d.DataDir+"/") {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}
