//go:build e2e

// Package scale_test checks that time and memory grow no faster than the work. It runs the driver as it is released,
// since the race detector multiplies both.
package scale_test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/google/uuid"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/pkg/state"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestMain(m *testing.M) { rig.Main(m) }

// peakMiB returns the most memory that the driver has had resident.
func peakMiB(t *testing.T, d *rig.Driver) int {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", d.PID()))
	rig.Check(t, err)
	kibibytes, err := strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(status)[1]))
	rig.Check(t, err)
	return kibibytes >> 10
}

// crowded prepares a driver with many volumes. They are copies of one real record, since making them all would take minutes.
func crowded(t *testing.T, count int, args ...string) *rig.Driver {
	d := rig.Start(t, args...)
	model := d.Create(rig.Spec{Name: "model"})
	d.Stop()
	contents, err := state.Read(d.DataDir + "/state.db")
	rig.Check(t, err)
	for i := range count - 1 {
		rec := *contents.Volumes[0]
		rec.ID = uuid.NewString()
		rec.Name, rec.Claim = "pvc-"+rec.ID, fmt.Sprint("team/data-", i)
		rig.Check(t, os.Mkdir(filepath.Join(filepath.Dir(model.Path()), rec.ID), 0o700))
		contents.Volumes = append(contents.Volumes, &rec)
	}
	rig.Check(t, state.Write(d.DataDir+"/state.db", contents))
	return d
}

func TestFiftyThousandVolumesAreListedAndScrapedInLittleMemory(t *testing.T) {
	const count, address = 50_000, "127.0.0.1:9107"
	d := crowded(t, count, "--http-listen", address).Start()
	d.AwaitReplay()
	for range 2 {
		listed := 0
		for req := (&csi.ListVolumesRequest{MaxEntries: 100}); listed == 0 || req.GetStartingToken() != ""; {
			page, err := d.Controller.ListVolumes(d.Context(), req)
			rig.Check(t, err)
			listed, req.StartingToken = listed+len(page.GetEntries()), page.GetNextToken()
		}
		whole, err := d.Controller.ListVolumes(d.Context(), &csi.ListVolumesRequest{}, grpc.MaxCallRecvMsgSize(64<<20))
		if rig.Check(t, err); listed != count || len(whole.GetEntries()) != count {
			t.Fatalf("the pages have %d volumes, and the whole list %d", listed, len(whole.GetEntries()))
		}
		sandbox.Await(t, "the metrics have every volume", func() bool {
			answer, err := http.Get("http://" + address + "/metrics")
			rig.Check(t, err)
			defer func() { _ = answer.Body.Close() }()
			text, err := io.ReadAll(answer.Body)
			rig.Check(t, err)
			return bytes.Count(text, []byte("\nhostpath_csi_volume_healthy{")) == count
		})
	}
	if lines := strings.Count(d.Run("volume", "list"), "\n"); lines < count {
		t.Errorf("the command lists %d lines", lines)
	}
	if peak := peakMiB(t, d); peak >= 160 {
		t.Errorf("the driver took %d MiB", peak)
	} else {
		t.Logf("the driver took %d MiB", peak)
	}
}

func TestInterruptedCreatesCostAStartNoMemory(t *testing.T) {
	const count, interrupted = 10_000, 100
	d := crowded(t, count).Start()
	d.AwaitReplay()
	d.Restart() // Now it has its record log.
	d.AwaitReplay()
	usual := peakMiB(t, d)
	d.Stop()
	contents, err := state.Read(d.DataDir + "/state.db")
	rig.Check(t, err)
	for range interrupted {
		rec := *contents.Volumes[0]
		rec.ID, rec.Name, rec.Phase = uuid.NewString(), uuid.NewString(), state.Creating
		contents.Volumes = append(contents.Volumes, &rec)
	}
	rig.Check(t, state.Write(d.DataDir+"/state.db", contents))
	d.Start().AwaitReplay()
	if peak := peakMiB(t, d); peak > usual*5/4 || len(d.List()) != count+interrupted {
		t.Errorf("the start took %d MiB, and %d without them; it has %d volumes", peak, usual, len(d.List()))
	}
}

func TestARequestPastTheLimitsIsRefusedInLittleMemory(t *testing.T) {
	d := rig.Start(t)
	for topologies, want := range map[int]codes.Code{5000: codes.OK, 5001: codes.InvalidArgument, 500_000: codes.InvalidArgument, 2_000_000: codes.ResourceExhausted} {
		req := rig.Spec{Name: "v"}.Request()
		req.AccessibilityRequirements = &csi.TopologyRequirement{Requisite: slices.Repeat([]*csi.Topology{{}}, topologies)}
		if _, err := d.Controller.CreateVolume(d.Context(), req); status.Code(err) != want {
			t.Errorf("%d topologies: got %v, want %s", topologies, err, want)
		}
	}
	if peak := peakMiB(t, d); peak > 100 {
		t.Errorf("the driver took %d MiB", peak)
	}
}

func TestABurstOfCreatesWaitsForItsPluginWithoutTimingOut(t *testing.T) {
	sandbox.NeedTools(t, "flock")
	// Together they hold the lock for longer than the time limit.
	d := rig.New(t, "--plugin-timeout", "4s")
	d.Plugin("locking", `#!/bin/sh
dir=$DHV_VOLUMES_DIR/$DHV_VOLUME_ID
case $1 in
fingerprint) echo '{"version":"1.0.0"}' ;;
create) flock "$0" sleep 0.1 && mkdir -p "$dir" && echo "{\"path\":\"$dir\"}" ;;
esac
`)
	d.Start()
	var creates errgroup.Group
	for i := range 80 {
		creates.Go(func() error {
			_, err := d.TryCreate(rig.Spec{Name: fmt.Sprint("v", i), Params: rig.Params{"plugin": "locking"}})
			return err
		})
	}
	rig.Check(t, creates.Wait())
}
