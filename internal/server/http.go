package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/server/metrics"
)

const httpTimeout = time.Minute

// serveHTTP is called once the socket listens, and stops when draining begins. So /healthz answers just
// while this instance can serve, whatever replay and peers are doing.
func (in *instance) serveHTTP(ctx context.Context) error {
	if in.cfg.HTTPListen == "" {
		return nil
	}
	listener, err := net.Listen("tcp", in.cfg.HTTPListen)
	if err != nil {
		return fmt.Errorf("--http-listen: %w", err)
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", in.metrics.Handler(in.metricsNode(), in.cluster.Peers))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok\n") })
	server := &http.Server{Handler: mux, ReadTimeout: httpTimeout, WriteTimeout: httpTimeout}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	in.tasks.Go(func() error {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			return err
		}
		return nil
	})
	return nil
}

// metricsNode returns nil for a gateway.
func (in *instance) metricsNode() *metrics.Node {
	if in.engine == nil {
		return nil
	}
	return &metrics.Node{
		List: in.engine.Volumes().List, Replaying: in.engine.Replaying, Health: in.engine.Health(),
		Replicas: in.homes.Records, Homes: in.homes.Health.Homes,
		IsRepositoryHealthy: func() bool { return in.backups == nil || len(in.backups.Problems()) == 0 },
	}
}
