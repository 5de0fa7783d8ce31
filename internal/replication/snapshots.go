package replication

import (
	"context"
	"errors"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/support/pause"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// FetchSnapshots returns once this home has every snapshot of a volume that a needed node has, or any that answers.
func (s *Service) FetchSnapshots(ctx context.Context, id string, needed ...string) error {
	return s.history.Follow(ctx, id, needed...)
}

// shareHistory follows a sync. If a standby's snapshots are not the primary's, both look into that.
func (p *primary) shareHistory(ctx context.Context, node string, theirs uint64) {
	if theirs != protocol.DigestOf(p.store.Snapshots.Records(p.id)) {
		_, _ = p.replica.askBriefly(ctx, node, protocol.FetchSnapshots(false)) // The next sync tries again.
		p.replica.service.history.Queue(p.id)
	}
}

// awaitHistory returns once a standby has the volume's snapshots.
func (p *primary) awaitHistory(ctx context.Context, node string) (err error) {
	if len(p.store.Snapshots.Records(p.id)) == 0 {
		return nil
	}
	for began := time.Now(); ; {
		_, err = p.replica.ask(ctx, node, protocol.FetchSnapshots(true))
		if !errors.Is(err, volume.ErrPending) || time.Since(began) > silenceWait || !pause.For(ctx, pollInterval) {
			return err
		}
	}
}
