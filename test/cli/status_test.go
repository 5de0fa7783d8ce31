package cli_test

import (
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func matches(t *testing.T, text string, patterns ...string) {
	t.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)" + pattern).MatchString(text) {
			t.Errorf("nothing like %q in:\n%s", pattern, text)
		}
	}
}

func TestStatusShowsNodesRoomProblemsAndProtection(t *testing.T) {
	fleet, nodes := startFleet(t, rig.OnXFS, rig.OnXFS)
	first, second := nodes[0], nodes[1]
	matches(t, first.ok("status"), `^n1 +ok +0 +0 +default +7.9 GiB`, `^No problems`, `^No volumes`)

	first.create("db", withStandby("n2")...)
	first.ok("snapshot", "create", "db", "monday")
	second.ok("volume", "mount", "db", "mnt") // The snapshot stays behind.
	second.ok("volume", "sync", "db")
	bare := first.create("bare")
	matches(t, second.ok("status"), `^n1 +ok +1 +1 `, `^n2 +ok +1 +0 `, `^2 volumes: 1 without a recent snapshot, 1 without a recent standby, 2 without a recent backup`,
		`^bare +n1 +none +none +none\ndb +n2 +\w+ old +\w+ old +none$`)
	matches(t, first.ok("status", "--recent", "1ns"), `^db +n2 +late: `)
	first.fails(exitInvalid, "positive", "status", "--recent", "0")

	rig.Check(t, os.Remove(bare.Path))
	matches(t, second.fails(exitFailed, "1 problem found", "status"), `^volume bare on n1: DataGone: `)
	matches(t, second.run("status", "--json").stdout, `"kind": "volume",\s+"name": "bare",\s+"node": "n1",\s+"reason": "DataGone"`, `"standby": \{\s+"state": "recent"`)

	switchOff(fleet, second)
	matches(t, first.fails(exitUnavailable, "not every node", "status"), `^n2 +(missing|unavailable) `, `^volume db on n2: PrimarySilent`, `^db +n2 +\w+ old +\w+ old +unknown$`)
}

type counted struct {
	Traffic *struct {
		Reads, Writes int64
		ReadBytes     int64 `json:"read_bytes"`
		WrittenBytes  int64 `json:"written_bytes"`
	}
}

func TestReadsAndWritesAreCountedForEachVolumeWithADevice(t *testing.T) {
	sandbox.NeedRoot(t)
	n := newNode(t)
	n.Example("loopfs")
	n.Plugin("plain", rig.Script("", ""))
	n.Start()
	// A filesystem adds some requests of its own.
	wantMiB := func(name string, read, written int64) {
		t.Helper()
		got := decode[counted](n, "volume", "inspect", name).Traffic
		if got == nil || got.ReadBytes>>22 != read>>2 || got.WrittenBytes>>22 != written>>2 || written > 0 && (got.Reads == 0 || got.Writes < written) {
			t.Errorf("%s has %+v, want %d MiB read and %d MiB written", name, got, read, written)
		}
	}
	for _, c := range []struct{ name, file, flags string }{
		{"image", "image/file", "--plugin=image"}, {"raw", "raw", "--block"}, {"loopfs", "loopfs/file", "--plugin=loopfs"},
	} {
		n.create(c.name, c.flags, "--size", "64MiB")
		n.ok("volume", "mount", c.name, c.name)
		n.shell("dd if=/dev/urandom of=" + c.file + " bs=1M count=16 oflag=direct; dd if=" + c.file + " of=/dev/null bs=1M count=8 iflag=direct")
		wantMiB(c.name, 8, 16)
	}
	rig.AwaitMetric(t, n.http, `volume_written_bytes_total\{id="[^"]+",name="raw",plugin="image",device="loop\d+"\} 1.6777216e\+07`)

	// The count outlasts a restart and the volume's first target, but not its last: the device then serves others.
	n.ok("volume", "mount", "image", "second")
	n.ok("volume", "unmount", "image", "image")
	n.Restart()
	wantMiB("image", 8, 16)
	n.ok("volume", "unmount", "image")
	n.ok("volume", "mount", "image", "image")
	wantMiB("image", 0, 0)

	n.fill("directory", "text")
	n.fill("plain", "text", "--plugin", "plain")
	n.create("idle", "--block", "--size", "4MiB")
	for _, name := range []string{"directory", "plain", "idle"} {
		if got := decode[counted](n, "volume", "inspect", name).Traffic; got != nil {
			t.Errorf("%s has no device of its own, but %+v", name, got)
		}
	}
	sandbox.Await(t, "the metrics have three devices", func() bool {
		scrape := n.get("/metrics", http.StatusOK)
		return strings.Contains(scrape, `name="idle"`) && strings.Count(scrape, "\nhostpath_csi_volume_reads_total{") == 3
	})
}
