package metrics

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// slowNode has volumes whose usage takes as long as a test wants.
type slowNode struct {
	volumes []volume.Volume
	measure func()
}

func newSlowNode(count int, measure func()) *slowNode {
	node := &slowNode{measure: measure}
	for i := range count {
		node.volumes = append(node.volumes, volume.Volume{ID: fmt.Sprintf("%05d@n", i), Name: "a\"\n\xff", Plugin: "image", Bytes: 9, Enforced: true})
	}
	return node
}

func (n *slowNode) List(string, int) []volume.Volume { return n.volumes }

func (n *slowNode) Usage(string) (volume.Usage, error) {
	n.measure()
	return volume.Usage{UsedBytes: 4, AvailableBytes: 5, TotalInodes: 3, UsedInodes: 1, AvailableInodes: 2}, nil
}

func (*slowNode) Health(string) ([]volume.Problem, error) {
	return []volume.Problem{{Reason: volume.OverSize}, {Reason: volume.OverSize}}, nil
}

func (*slowNode) Disks() []volume.DiskStatus {
	return []volume.DiskStatus{{Name: "default", Problems: []volume.Problem{{Reason: volume.DiskFull}}}}
}

func (*slowNode) Plugins() []volume.PluginStatus { return []volume.PluginStatus{{Name: "image"}} }
func (*slowNode) Replaying() int                 { return 0 }

func noPeers(context.Context) (answering, silent int) { return 0, 0 }

func scrape(handler http.Handler) string {
	answer := httptest.NewRecorder()
	handler.ServeHTTP(answer, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	return answer.Body.String()
}

func TestScrapeIsWellFormedWhateverTheNames(t *testing.T) {
	m := New()
	m.PluginRan("\xff", "create", time.Second, errors.New("no"))
	text := scrape(m.Handler(newSlowNode(3, func() {}), noPeers))
	if problems, err := promlint.New(strings.NewReader(text)).Lint(); err != nil || len(problems) > 0 {
		t.Errorf("lint: %v, %v", problems, err)
	}
	if got := strings.Count(text, "\nhostpath_csi_volume_problem{"); got != 3 {
		t.Errorf("%d series for three volumes with one problem each", got)
	}
}

func TestCostlyReadingIsReused(t *testing.T) {
	var measured atomic.Int32
	handler := New().Handler(newSlowNode(1, func() {
		measured.Add(1)
		time.Sleep(300 * time.Millisecond)
	}), noPeers)
	for range 3 {
		scrape(handler)
	}
	if got := measured.Load(); got != 1 {
		t.Errorf("three scrapes measured the volume %d times", got)
	}
}

func TestHungVolumeDoesNotHangTheScrape(t *testing.T) {
	release := make(chan struct{})
	defer close(release)
	text := scrape(New().Handler(newSlowNode(1, func() { <-release }), noPeers))
	if !strings.Contains(text, "hostpath_csi_reading_timestamp_seconds 0\n") {
		t.Errorf("the scrape does not say that nothing was read:\n%s", text)
	}
}
