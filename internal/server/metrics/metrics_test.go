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

func newSlowNode(count int, measure func()) *Node {
	node := &slowNode{measure: measure}
	for i := range count {
		node.volumes = append(node.volumes, volume.Volume{ID: fmt.Sprintf("%05d@n", i), Name: "a\"\n\xff", Plugin: "image", Bytes: 9, Enforced: true})
	}
	return &Node{List: node.List, Replaying: func() int { return 0 }, Health: node, Replicas: homeNode{}, IsRepositoryHealthy: func() bool { return true }}
}

func (n *slowNode) List(string, int) []volume.Volume { return n.volumes }

func (n *slowNode) Usage(string) (volume.Usage, error) {
	n.measure()
	return volume.Usage{UsedBytes: 4, AvailableBytes: 5, TotalInodes: 3, UsedInodes: 1, AvailableInodes: 2}, nil
}

func (*slowNode) OfVolume(string) ([]volume.Problem, error) {
	return []volume.Problem{{Reason: volume.OverSize}, {Reason: volume.OverSize}}, nil
}

func (*slowNode) Disks() []volume.DiskStatus {
	return []volume.DiskStatus{{Name: "default", Problems: []volume.Problem{{Reason: volume.DiskFull}}}}
}

func (*slowNode) Plugins() []volume.PluginStatus      { return []volume.PluginStatus{{Name: "image"}} }
func (*slowNode) Protection(string) volume.Protection { return volume.Protection{} }
func (*slowNode) Traffic(string) []volume.Traffic     { return nil }
func (*slowNode) Room() []volume.RoomStatus           { return nil }
func (*slowNode) OfState() *volume.Problem            { return nil }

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

// homeNode has replicated volumes, each with its role as its ID.
type homeNode []string

func (n homeNode) IDs() []string { return n }

func (homeNode) Describe(id string) (volume.Volume, bool) {
	return volume.Volume{ID: id, Name: "db", Plugin: "image", Claim: "shop/" + id}, id != "gone"
}

func (homeNode) Homes(id string) volume.Homes {
	homes := volume.Homes{Role: id, SyncInterval: time.Minute, All: []volume.Home{
		{Node: "a", Role: volume.PrimaryHome},
		{Node: "b", Role: volume.StandbyHome, AsOf: time.Now().Add(time.Hour), SentBytes: 7},
		{Node: "c", Role: volume.StandbyHome},
	}}
	if id == "standby" {
		homes.All[0].Err, homes.All[1].SentBytes, homes.Diverged = errors.New("refused"), 0, 2
	}
	return homes
}

func TestHomesAreToldByThePrimaryAndByAStandby(t *testing.T) {
	node, homes := newSlowNode(0, nil), homeNode{"primary", "standby", "former", "gone"}
	node.Replicas, node.Homes = homes, homes.Homes
	text := scrape(New().Handler(node, noPeers))
	if problems, err := promlint.New(strings.NewReader(text)).Lint(); err != nil || len(problems) > 0 {
		t.Errorf("lint: %v, %v", problems, err)
	}
	var got strings.Builder
	for line := range strings.Lines(text) {
		if series, ok := strings.CutPrefix(line, "hostpath_csi_volume_"); ok {
			got.WriteString(strings.Replace(series, `,name="db",plugin="image"`, "", 1))
		}
	}
	// A copy that another node's clock has dated ahead has no lag, and a standby without a copy has no series.
	want := `role{id="primary",role="primary",claim_namespace="shop",claim="primary"} 1
role{id="standby",role="standby",claim_namespace="shop",claim="standby"} 1
sync_interval_seconds{id="primary"} 60
sync_interval_seconds{id="standby"} 60
standby_lag_seconds{id="primary",standby="b"} 0
standby_lag_seconds{id="standby",standby="b"} 0
sent_bytes_total{id="primary",to="b"} 7
sent_bytes_total{id="primary",to="c"} 0
primary_silent{id="standby",primary="a"} 1
diverged_snapshots{id="primary"} 0
diverged_snapshots{id="standby"} 2
`
	if got.String() != want {
		t.Errorf("got\n%swant\n%s", &got, want)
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
