package replication

import (
	"context"
	"io"
	"slices"
	"time"

	"google.golang.org/grpc"

	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/homespb"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/protocol"
	"github.com/hostpath-csi/hostpath-csi/internal/support/pause"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// This file answers the calls about snapshots and checksums.

func (s server) ListSnapshots(ctx context.Context, m *homespb.ListSnapshotsRequest) (*homespb.Reply, error) {
	return s.handle(ctx, m.GetFrom(), func(from protocol.Statement) (protocol.Reply, error) {
		answer, have := s.exchange(ctx, from.ID), map[string]bool{}
		for _, rec := range s.store.Snapshots.Records(from.ID) {
			answer.Snapshots, have[rec.ID] = append(answer.Snapshots, protocol.ListedSnapshot{Snapshot: rec, IsSound: s.store.Snapshots.IsSound(rec)}), true
		}
		// No sync would tell a home of snapshots that none of the other homes has.
		if m.GetLeaving() && answer.Record.IsHome() && slices.ContainsFunc(m.GetIds(), func(id string) bool { return !have[id] }) {
			s.service.history.Queue(from.ID)
		}
		answer.DeletedSnapshots = slices.DeleteFunc(m.GetIds(), func(id string) bool {
			if have[id] {
				return true
			}
			why, hasHad := s.store.Snapshots.RemovalOf(id)
			return !hasHad || why != state.Deleted
		})
		return answer, nil
	})
}

func (s server) FetchSnapshots(ctx context.Context, m *homespb.FetchSnapshotsRequest) (*homespb.Reply, error) {
	return s.handleFromHome(ctx, m.GetFrom(), func(from protocol.Statement) error {
		s.service.history.Queue(from.ID) // That goes on if the caller leaves.
		if !m.GetWait() {
			return nil
		}
		return s.service.FetchSnapshots(ctx, from.ID, from.Record.Replica.Node)
	})
}

func (s server) ReadSnapshot(m *homespb.ReadSnapshotRequest, stream grpc.ServerStreamingServer[wire.Frame]) error {
	return wire.WriteFrames(stream.Send, func(w io.Writer) error {
		part, err := protocol.DecodePart(m)
		if err != nil {
			return err
		}
		return s.store.History.Send(stream.Context(), m.GetSnapshotId(), part, throttled{stream.Context(), w, s.service})
	})
}

// throttled is a writer that keeps to --sync-bandwidth.
type throttled struct {
	ctx     context.Context
	to      io.Writer
	service *Service
}

func (w throttled) Write(data []byte) (written int, _ error) {
	for piece := range slices.Chunk(data, throttledBytes) {
		if limiter := w.service.limiter; limiter != nil && !pause.For(w.ctx, limiter.ReserveN(time.Now(), len(piece)).Delay()) {
			return written, w.ctx.Err()
		}
		n, err := w.to.Write(piece)
		if written += n; err != nil {
			return written, err
		}
	}
	return written, nil
}

func (s server) Checksums(m *homespb.ChecksumsRequest, stream grpc.ServerStreamingServer[wire.Frame]) error {
	return wire.WriteFrames(stream.Send, func(w io.Writer) error {
		return s.store.Verifier.WriteChecksums(stream.Context(), m.GetVolumeId(), protocol.DecodeMoment(m.GetMoment()), paceOf(m.GetSlowly()), w)
	})
}

func paceOf(slowly bool) blocks.Pace {
	if slowly {
		return blocks.Slow
	}
	return blocks.Gentle
}

func (s server) VerifySnapshots(ctx context.Context, m *homespb.VerifyRequest) (*homespb.Reply, error) {
	return s.handle(ctx, m.GetFrom(), func(from protocol.Statement) (protocol.Reply, error) {
		found, err := s.service.verifySnapshots(ctx, from.ID, m.GetSlowly())
		answer := s.service.reply(ctx, from.ID, false)
		answer.Findings = found
		return answer, err
	})
}

func (s server) KeepCopy(ctx context.Context, m *homespb.Statement) (*homespb.Reply, error) {
	return s.handle(ctx, m, func(from protocol.Statement) (protocol.Reply, error) {
		name, err := s.store.Verifier.KeepCopy(ctx, from.ID)
		answer := s.service.reply(ctx, from.ID, false)
		answer.KeptAs = name
		return answer, err
	})
}
