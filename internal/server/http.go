package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/server/metrics"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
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
	var volumes metrics.Volumes
	if in.engine != nil {
		volumes = metricsSource{in.manager, in.engine}
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", in.metrics.Handler(volumes, in.cluster.Peers))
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

// metricsSource is the manager, with what the metrics need beyond the released API.
type metricsSource struct {
	*hostvol.Manager
	engine *engine.Engine
}

func (s metricsSource) StateProblem() *volume.Problem { return s.engine.Health().OfState() }

func (s metricsSource) RepositoryProblems() []volume.Problem { return s.engine.Health().OfRepository() }

func (s metricsSource) Protection(id string) volume.Protection {
	return s.engine.Health().Protection(id)
}

func (s metricsSource) Traffic(id string) []volume.Traffic { return s.engine.Health().Traffic(id) }

func (s metricsSource) RoomStatuses() []volume.RoomStatus { return s.engine.Health().Room() }

func (s metricsSource) ReplicaIDs() []string { return s.engine.Replicas().IDs() }

func (s metricsSource) DescribeReplica(id string) (volume.Volume, bool) {
	return s.engine.Replicas().Describe(id)
}

func (s metricsSource) Homes(id string) volume.Homes { return s.engine.Health().Homes(id) }
