// Package metrics tells Prometheus what the driver does, and how its volumes, disks, plugins and peers are.
package metrics

import (
	"bufio"
	"context"
	"io"
	"net/http"
	"path"
	"time"

	"github.com/klauspost/compress/gzhttp"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/common/expfmt"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/support/version"
)

const (
	prefix         = "hostpath_csi_"
	scrapesAtOnce  = 4
	peersPatience  = 2 * time.Second
	fastestSeconds = 0.001
)

// From a bind mount to a long copy: 1 ms to 262 s.
var durations = prometheus.ExponentialBuckets(fastestSeconds, 4, 10)

// Metrics counts what one instance does.
type Metrics struct {
	registry    *prometheus.Registry
	calls       *prometheus.CounterVec
	callSeconds *prometheus.HistogramVec
	runs        *prometheus.CounterVec
	runSeconds  *prometheus.HistogramVec
}

// New returns metrics at zero.
func New() *Metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	add := promauto.With(registry)
	add.NewGauge(prometheus.GaugeOpts{
		Name: prefix + "build_info", Help: "Always 1.", ConstLabels: prometheus.Labels{"version": version.String()},
	}).Set(1)
	return &Metrics{
		registry: registry,
		calls: add.NewCounterVec(prometheus.CounterOpts{
			Name: prefix + "calls_total", Help: "Calls answered on the socket and the peer port, by gRPC code.",
		}, []string{"method", "code"}),
		callSeconds: add.NewHistogramVec(prometheus.HistogramOpts{
			Name: prefix + "call_duration_seconds", Help: "Time to answer a call.", Buckets: durations,
		}, []string{"method"}),
		runs: add.NewCounterVec(prometheus.CounterOpts{
			Name: prefix + "plugin_runs_total", Help: "Runs of an executable plugin, by result: ok or error.",
		}, []string{"plugin", "operation", "result"}),
		runSeconds: add.NewHistogramVec(prometheus.HistogramOpts{
			Name: prefix + "plugin_run_duration_seconds", Help: "Time that a run of an executable plugin took.", Buckets: durations,
		}, []string{"plugin", "operation"}),
	}
}

// Unary counts calls. It belongs outside the interceptor that gives errors their codes.
func (m *Metrics) Unary(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	began := time.Now()
	reply, err := next(ctx, req)
	m.called(info.FullMethod, began, err)
	return reply, err
}

// Stream is Unary for streams.
func (m *Metrics) Stream(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, next grpc.StreamHandler) error {
	began := time.Now()
	err := next(server, stream)
	m.called(info.FullMethod, began, err)
	return err
}

func (m *Metrics) called(fullMethod string, began time.Time, err error) {
	service, method := path.Split(fullMethod)
	if path.Ext(path.Clean(service)) == ".Admin" {
		method = "Admin" + method // It has namesakes of CSI's calls.
	}
	m.calls.WithLabelValues(method, status.Code(err).String()).Inc()
	m.callSeconds.WithLabelValues(method).Observe(time.Since(began).Seconds())
}

// PluginRan counts a run of a plugin.
func (m *Metrics) PluginRan(plugin, operation string, took time.Duration, err error) {
	result := "ok"
	if err != nil {
		result = "error"
	}
	m.runs.WithLabelValues(labelValue(plugin), operation, result).Inc()
	m.runSeconds.WithLabelValues(labelValue(plugin), operation).Observe(took.Seconds())
}

// Peers counts the other storage nodes that answered when last called, and the addresses that do not.
type Peers func(context.Context) (answering, silent int)

// Handler serves the metrics. A gateway has no node.
func (m *Metrics) Handler(node *Node, peers Peers) http.Handler {
	readings := &readings{node: node}
	scrapes := make(chan struct{}, scrapesAtOnce)
	return gzhttp.GzipHandler(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		select {
		case scrapes <- struct{}{}:
			defer func() { <-scrapes }()
		default:
			http.Error(w, "too many scrapes are under way: try again", http.StatusServiceUnavailable)
			return
		}
		families, err := m.registry.Gather()
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		w.Header().Set("Content-Type", string(expfmt.NewFormat(expfmt.TypeTextPlain)))
		text := bufio.NewWriterSize(w, 32<<10)
		for _, counted := range families {
			_, _ = expfmt.MetricFamilyToText(text, counted) // It fails only if the scraper has gone.
		}
		writePeers(text, peers)
		if node != nil {
			readings.write(text)
		}
		_ = text.Flush()
	}))
}

func writePeers(w io.Writer, peers Peers) {
	ctx, cancel := context.WithTimeout(context.Background(), peersPatience)
	defer cancel()
	answering, silent := peers(ctx)
	emit := family(w, "peers", "Discovered peers, by whether they answered when last called.")
	emit(int64(answering), "state", "answering")
	emit(int64(silent), "state", "silent")
}
