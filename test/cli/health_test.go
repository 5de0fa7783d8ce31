package cli_test

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// finds expects doctor to fail, with a line for each pattern.
func (n *node) finds(patterns ...string) {
	n.t.Helper()
	report := n.fails(exitFailed, "checks failed", "doctor")
	for _, pattern := range patterns {
		if !regexp.MustCompile(`(?m)^FAIL +` + pattern).MatchString(report) {
			n.t.Errorf("no failure like %q in:\n%s", pattern, report)
		}
	}
}

func TestDoctorPassesASoundNodeAndChangesNothing(t *testing.T) {
	n := newNode(t)
	n.Plugin("plain", rig.Script("", ""))
	contains(t, n.ok("doctor"), "none yet", "plugin plain")
	if _, err := os.Stat(n.DataDir); err == nil {
		t.Error("doctor made the data directory")
	}
	n.Start()
	n.create("notes")
	contains(t, n.follow(t, "Find what is wrong"), "running as node n1", "kernel", "quotas on default", "reflinks on default", "plugin plain")
	contains(t, n.fails(exitFailed, "FAIL", "doctor", "--endpoint", n.path("wrong.sock")), "--endpoint")
	n.Stop()
	contains(t, n.ok("doctor"), "volumes: 1")
}

func TestDoctorNamesEachFaultWithItsCure(t *testing.T) {
	n := newNode(t)
	n.Env = []string{"HOSTPATH_CSI_DISK=second=" + n.path("second")}
	n.breakPlugin("never-well")
	n.Start()
	lost := n.create("lost", "--param", "disk=default")
	n.create("away", "--param", "disk=second")
	rig.Check(t, os.Remove(lost.Path))
	rig.Check(t, os.Rename(n.path("second"), n.path("unplugged")))
	write(t, filepath.Join(n.DataDir, "volumes", "who\x1b\xff", "file"), "whose?")

	faults := []string{`disk second .*mount it`, `plugin never-well .*the pool is offline.*\n.*plugin check`, `volumes .*lost.*delete the volume`, `strays .*who\\x1b.*import`}
	n.finds(faults...)
	n.Stop()
	n.finds(faults...)
}

func TestDoctorTellsWhatADiskCanDo(t *testing.T) {
	disk := sandbox.Disk(t, "btrfs", 256*rig.MiB)
	n := newNode(t)
	n.DataDir = filepath.Join(disk, "data")
	contains(t, n.ok("doctor"), "btrfs quota enable", "snapshots of images are instant")
	sandbox.Run(t, "btrfs", "quota", "enable", disk)
	contains(t, n.ok("doctor"), "btrfs enforces sizes")
}

func TestMetricsShowCallsVolumesDisksAndPlugins(t *testing.T) {
	n := newNode(t)
	n.Env = []string{"HOSTPATH_CSI_DISK=second=" + n.path("second")}
	n.Example("tmpfs")
	n.Start()
	n.get("/healthz", http.StatusOK)
	made := n.fill("notes", strings.Repeat("x", rig.MiB), "--plugin", "tmpfs", "--size", "8MiB", "--param", "disk=default")
	lost := n.create("lost", "--param", "disk=default", "--param", "csi.storage.k8s.io/pvc/name=lost")
	n.run("volume", "delete", "notes")
	n.run("volume", "modify", "lost", "--param", "snapshot-schedule=monthly=1")
	sandbox.Await(t, "it has a snapshot", func() bool { return len(rig.Volume{ID: lost.ID, Driver: n.Driver}.Snapshots()) > 0 })
	rig.Check(t, os.Remove(lost.Path))
	rig.Check(t, os.Rename(n.path("second"), n.path("unplugged")))

	scrape := n.get("/metrics", http.StatusOK)
	if problems, err := promlint.New(strings.NewReader(scrape)).Lint(); err != nil || len(problems) > 0 {
		t.Errorf("lint: %v, %v", problems, err)
	}
	contains(t, scrape,
		`hostpath_csi_calls_total{code="OK",method="CreateVolume"} 2`,
		`hostpath_csi_calls_total{code="FailedPrecondition",method="DeleteVolume"} 1`,
		`hostpath_csi_call_duration_seconds_count{method="CreateVolume"} 2`,
		`hostpath_csi_plugin_runs_total{operation="create",plugin="tmpfs",result="ok"} 1`,
		`hostpath_csi_plugin_volumes{plugin="tmpfs"} 1`,
		`hostpath_csi_disk_problem{disk="second",reason="DiskAbsent"} 1`,
		fmt.Sprintf(`hostpath_csi_volume_used_bytes{id=%q,name="notes",plugin="tmpfs"} 1.048576e+06`, made.ID),
		fmt.Sprintf(`hostpath_csi_volume_problem{id=%q,name="lost",plugin="mkdir",reason="DataGone",unusable="true"} 1`, lost.ID))

	// These scrapes have every metric but those of backups, which test/backup sees to. So the alerts and the page can be held to them.
	_, homes := startFleet(t, rig.OnXFS, rig.OnXFS)
	homes[0].create("db", withStandby("n2")...)
	homes[0].ok("volume", "mount", "db", "db")
	homes[0].ok("volume", "sync", "db")
	scrape += homes[0].get("/metrics", http.StatusOK) + homes[1].get("/metrics", http.StatusOK)
	for _, name := range regexp.MustCompile(`hostpath_csi_\w+`).FindAllString(read(t, rig.Source("deploy/prometheus/alerts.yml")), -1) {
		if !strings.Contains(name, "_backup_") {
			contains(t, scrape, "# TYPE "+name+" ")
		}
	}
	page := operationsPage(t)
	for _, match := range regexp.MustCompile(`# TYPE hostpath_csi_(\w+)`).FindAllStringSubmatch(scrape, -1) {
		if !strings.Contains(page, "`"+match[1]+"`") {
			t.Errorf("docs/operations.md lacks the metric %s", match[1])
		}
	}
}

func sample(t testing.TB, scrape, name string) (value float64) {
	t.Helper()
	_, rest, _ := strings.Cut(scrape, "\n"+name+" ")
	_, err := fmt.Sscan(rest, &value)
	rig.Check(t, err)
	return value
}

func BenchmarkScrape(b *testing.B) {
	for _, count := range []int{0, 10000} {
		b.Run(fmt.Sprint(count, " volumes"), func(b *testing.B) {
			n := startNode(b)
			n.createMany(count)
			sandbox.Await(b, "the volumes have been read", func() bool {
				return strings.Count(n.get("/metrics", http.StatusOK), "\nhostpath_csi_volume_healthy{") == count
			})
			const cpu = "process_cpu_seconds_total"
			scrape := n.get("/metrics", http.StatusOK)
			before := sample(b, scrape, cpu)
			for b.Loop() {
				scrape = n.get("/metrics", http.StatusOK)
			}
			b.ReportMetric(1000*(sample(b, scrape, cpu)-before)/float64(b.N), "driver-cpu-ms/op")
			b.ReportMetric(sample(b, scrape, "process_resident_memory_bytes")/rig.MiB, "driver-MiB")
		})
	}
}
