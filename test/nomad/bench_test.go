//go:build e2e

package nomad

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

const (
	csiRequest = `{"Volumes": [{"ID": %[1]q, "Name": %[1]q, "PluginID": "hostpath", "Parameters": {"plugin": "mkdir"},
		"RequestedCapabilities": [{"AccessMode": "single-node-writer", "AttachmentMode": "file-system"}]}]}`
	nativeRequest = `{"Volume": {"Name": %q, "PluginID": "mkdir",
		"RequestedCapabilities": [{"AccessMode": "single-node-writer", "AttachmentMode": "file-system"}]}}`
)

// BenchmarkCreate takes turns at creating a directory through the driver and as one of Nomad's own
// dynamic host volumes, both by the HTTP API and placed anywhere. A ratio above 1 means the driver is slower.
func BenchmarkCreate(b *testing.B) {
	for _, clients := range []int{1, 3} {
		b.Run(fmt.Sprintf("clients=%d", clients), func(b *testing.B) {
			c := newCluster(b, make([]hardware, clients)...)
			for _, m := range c.machines {
				m.follow(b, "Install")
			}
			if clients > 1 {
				c.machines[0].follow(b, "Connect the clients")
			}
			c.runDriver(b)
			c.awaitPeers(b)

			timed := func(path, request string) time.Duration {
				began := time.Now()
				rig.Check(b, c.call(http.MethodPut, path, request, &struct{}{}))
				return time.Since(began)
			}
			var driver, native time.Duration
			count := 0
			for b.Loop() {
				count++
				name := fmt.Sprintf("volume-%d", count)
				driver += timed("volume/csi/"+name+"/create", fmt.Sprintf(csiRequest, name))
				native += timed("volume/host/create", fmt.Sprintf(nativeRequest, name))
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(driver.Seconds()*1000/float64(count), "driver-ms/create")
			b.ReportMetric(native.Seconds()*1000/float64(count), "native-ms/create")
			b.ReportMetric(float64(driver)/float64(native), "driver/native")
		})
	}
}
