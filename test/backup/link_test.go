//go:build e2e

package backup

import (
	"flag"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/restic"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

var fullSlowLink = flag.Bool("full-slow-link", false, "send 200 MiB at 4 Mbit/s, and not 64 MiB at 24")

// link stands between a driver and its S3 server. All uploads of data share its speed.
type link struct {
	bytesPerSecond int64
	failEvery      int64       // one in so many uploads of data ends with a server's error
	isStalled      atomic.Bool // uploads of data that begin now are never read or answered
	stalled        atomic.Int64
	uploads, sent  atomic.Int64

	mu     sync.Mutex
	freeAt time.Time
}

// connect puts the link in front of a repository's server.
func (l *link) connect(t *testing.T, r *restic.Repository) {
	t.Helper()
	target, err := url.Parse(strings.TrimSuffix(strings.TrimPrefix(r.Location, "s3:"), "/repository"))
	rig.Check(t, err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.ErrorLog = log.New(io.Discard, "", 0)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.Method == http.MethodPut && strings.Contains(req.URL.Path, "/data/") {
			if l.isStalled.Load() {
				l.stalled.Add(1)
				<-t.Context().Done()
				return
			}
			req.Body = slowBody{req.Body, l}
			if n := l.uploads.Add(1); l.failEvery > 0 && n%l.failEvery == 2 {
				_, _ = io.CopyN(io.Discard, req.Body, mib)
				w.WriteHeader(http.StatusInternalServerError)
				return
			}
		}
		proxy.ServeHTTP(w, req)
	}))
	t.Cleanup(server.Close)
	r.Location = "s3:" + server.URL + "/repository"
}

type slowBody struct {
	io.ReadCloser
	link *link
}

func (b slowBody) Read(data []byte) (int, error) {
	n, err := b.ReadCloser.Read(data)
	l := b.link
	l.sent.Add(int64(n))
	l.mu.Lock()
	if l.freeAt.Before(time.Now()) {
		l.freeAt = time.Now()
	}
	l.freeAt = l.freeAt.Add(time.Duration(int64(n) * int64(time.Second) / l.bytesPerSecond))
	until := l.freeAt
	l.mu.Unlock()
	time.Sleep(time.Until(until))
	return n, err
}

func TestAFirstBackupEndsOverASlowLink(t *testing.T) {
	t.Parallel()
	size, l := int64(64*mib), &link{bytesPerSecond: 3_000_000, failEvery: 8}
	if *fullSlowLink {
		size, l.bytesPerSecond = 200*mib, 500_000
	}
	limit := 2*time.Duration(size/l.bytesPerSecond)*time.Second + time.Minute
	r := restic.OnS3(t, sandbox.Dir(t)).Prepare()
	l.connect(t, r)
	d := newNode(t, r, sandbox.Dir(t)).Start()
	v := d.Create(spec("db"))
	want, began := storeNoise(t, v, int(size)), time.Now()
	rig.Check(t, v.Modify(rig.Params{"backup-schedule": "daily=7"}))

	stored := func() (bytes int64) {
		for _, path := range r.Files("data") {
			if info, err := os.Stat(path); err == nil && info.Size() >= 4*mib {
				bytes += info.Size()
			}
		}
		return bytes
	}
	sandbox.Poller{Limit: limit, Interval: time.Second}.Await(t, "over half has arrived", func() bool { return stored() > size*6/10 })
	d.Restart()
	sandbox.Poller{Limit: limit, Interval: time.Second}.Await(t, "the backup is made", func() bool { return strings.Contains(d.Run("volume", "inspect", "db"), "Last backup") })
	t.Logf("sent %.1f MiB for %d MiB in %s", float64(l.sent.Load())/mib, size/mib, time.Since(began).Round(time.Second))
	// Five packs of up to 7 MiB may have been on their way at the restart, and each failure costs 1 MiB.
	if twice := l.sent.Load() - size; twice > 36*mib+size/20 {
		t.Errorf("%d MiB were sent twice", twice/mib)
	}
	restoreAs(t, d, list(t, d)[0], v.Spec, "restored").WantStored(want)
}

// The tests of package restic cover the end of a stalled run, with a fake clock.
func TestAStalledBackupShowsAndHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	r, l := restic.OnS3(t, sandbox.Dir(t)).Prepare(), &link{bytesPerSecond: 1 << 30}
	l.connect(t, r)
	d := newNode(t, r, sandbox.Dir(t)).Start()
	l.isStalled.Store(true)
	ended := make(chan string, 2)
	for _, name := range []string{"a", "b"} {
		d.Create(spec(name)) // The backup of an empty volume uploads one pack.
		go func() { out, _ := d.TryRun("backup", "create", name); ended <- out }()
	}
	sandbox.Await(t, "both uploads hang", func() bool { return l.stalled.Load() == 2 })
	for _, dir := range runsOf(d) {
		if score, err := os.ReadFile(dir + "/oom_score_adj"); err == nil && string(score) != "1000\n" {
			t.Errorf("the kernel would not kill restic first: its score is %s", score)
		}
	}
	l.isStalled.Store(false)

	backUp(t, d, d.Create(spec("c")).ID)
	if len(ended) > 0 {
		t.Errorf("the third backup has waited for the end of another: %s", <-ended)
	}
	rig.WantRefusal(t, d, "status", failed, "RepositoryFailing", "no progress")
	d.Restart()
	sandbox.Await(t, "both end with the driver", func() bool { return len(ended) == 2 })
}
