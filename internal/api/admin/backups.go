package admin

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/rpcerror"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/backup"
	"github.com/hostpath-csi/hostpath-csi/internal/backup/restic"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

type (
	backupProgressStream = grpc.ServerStreamingServer[adminpb.BackupProgress]
	backupStream         = grpc.ServerStreamingServer[adminpb.VolumeBackup]
)

const backupProgressInterval = 500 * time.Millisecond

// needRepository refuses a call for another node, or for one without a repository.
func (l *local) needRepository(node string) error {
	if err := l.checkNode(node); err != nil || l.Backups != nil {
		return err
	}
	return volume.About("node", l.Engine.NodeKey(), volume.ErrNoRepository)
}

func describeBackup(b volume.Backup) *adminpb.VolumeBackup {
	return &adminpb.VolumeBackup{
		Id: b.ID, VolumeId: b.VolumeID, VolumeName: wire.Text(b.VolumeName), VolumeClaim: wire.Text(b.Claim), Node: wire.Text(b.Node), Created: milliseconds(b.Created),
		Maker: wire.Text(string(b.Maker)), Plugin: wire.Text(b.Content.Plugin), Block: b.Content.Image, Bytes: b.AsSnapshot().Bytes, DataBytes: b.Bytes, ResticSnapshot: b.Snapshot,
		Inexact: wire.Text(b.Inexact),
	}
}

// sendProgress sends what current returns at intervals, until stop is called.
func sendProgress(stream backupProgressStream, current func() *adminpb.BackupProgress) (stop func()) {
	var sending sync.WaitGroup
	stopped := make(chan struct{})
	sending.Go(func() {
		for {
			select {
			case <-stopped:
				return
			case <-time.After(backupProgressInterval):
				_ = stream.Send(current()) // A caller who has left ends the stream's context.
			}
		}
	})
	return func() {
		close(stopped)
		sending.Wait()
	}
}

// trackProgress sends the latest values given to update at intervals, until stop is called.
func trackProgress(stream backupProgressStream) (update restic.Progress, stop func()) {
	var done, total atomic.Int64
	stop = sendProgress(stream, func() *adminpb.BackupProgress {
		return &adminpb.BackupProgress{Bytes: done.Load(), TotalBytes: total.Load()}
	})
	return func(bytes, of int64) {
		done.Store(bytes)
		total.Store(of)
	}, stop
}

func (l *local) VerifyBackup(req *adminpb.VerifyBackupRequest, stream backupProgressStream) error {
	if err := l.needRepository(""); err != nil {
		return err
	}
	update, stop := trackProgress(stream)
	verified, err := l.Backups.Verify(stream.Context(), req.GetVolumeId(), update)
	stop()
	l.logChange("VerifyBackup", "", err, "id", req.GetVolumeId(), "backup", verified.ID)
	if err != nil {
		return err
	}
	return stream.Send(&adminpb.BackupProgress{Backup: describeBackup(verified)})
}

func (l *local) CreateBackup(req *adminpb.CreateBackupRequest, stream backupProgressStream) error {
	if err := l.needRepository(""); err != nil {
		return err
	}
	from := volume.Source{Snapshot: req.GetSnapshotId()}
	if from.Snapshot == "" {
		from.Volume = req.GetVolumeId()
	}
	update, stop := trackProgress(stream)
	made, err := l.Backups.Create(stream.Context(), from, update)
	stop()
	l.logChange("CreateBackup", "", err, "name", made.VolumeName, "id", from.Volume+from.Snapshot, "backup", made.ID)
	if err != nil {
		return err
	}
	return stream.Send(&adminpb.BackupProgress{Backup: describeBackup(made)})
}

func (l *local) RestoreBackup(req *adminpb.RestoreBackupRequest, stream backupProgressStream) error {
	if err := l.needRepository(req.GetNode()); err != nil {
		return err
	}
	ctx := stream.Context()
	b, err := l.Backups.Describe(ctx, req.GetBackupId())
	if err != nil {
		return err
	}
	stop := sendProgress(stream, func() *adminpb.BackupProgress {
		return &adminpb.BackupProgress{Bytes: l.Backups.Restored(b.ID), TotalBytes: b.Bytes}
	})
	var made volume.Volume
	if req.GetName() == "" {
		made, err = l.Backups.Reinstate(ctx, b.ID)
	} else {
		made, err = l.Backups.RestoreAs(ctx, b.ID, req.GetName())
	}
	stop()
	l.logChange("RestoreBackup", "", err, "name", cmp.Or(req.GetName(), b.VolumeName), "id", made.ID, "backup", b.ID)
	if err != nil {
		return err
	}
	return stream.Send(&adminpb.BackupProgress{Volume: describeVolume(made)})
}

func (l *local) ListBackups(req *adminpb.ListBackupsRequest, stream backupStream) error {
	if err := l.needRepository(req.GetNode()); err != nil {
		return err
	}
	list, incomplete := l.selectBackups(stream.Context(), req)
	for i := range list {
		described := describeBackup(list[i].Backup)
		described.VolumeDeleted = list[i].VolumeDeleted
		if refusal := list[i].Refusal; refusal != nil {
			described.Refusal, described.RefusalCode = wire.ErrorText(refusal), uint32(rpcerror.Cause(rpcerror.Status(nil, refusal)))
		}
		if err := stream.Send(described); err != nil {
			return err
		}
	}
	return incomplete
}

func (l *local) selectBackups(ctx context.Context, req *adminpb.ListBackupsRequest) ([]backup.Listed, error) {
	switch {
	case req.GetBackupId() != "":
		found, err := l.Backups.Find(ctx, req.GetBackupId())
		if err != nil {
			return nil, err
		}
		return []backup.Listed{{Backup: found}}, nil
	case req.GetLost():
		return l.Backups.Lost(ctx, req.GetDryRun())
	}
	return l.Backups.List(ctx, req.GetWhole())
}

func (l *local) DeleteBackups(ctx context.Context, req *adminpb.DeleteBackupsRequest) (*adminpb.DeleteBackupsResponse, error) {
	if err := l.needRepository(req.GetNode()); err != nil {
		return nil, err
	}
	err := l.Backups.Delete(ctx, req.GetBackupIds())
	l.logChange("DeleteBackups", "", err, "backups", req.GetBackupIds())
	return &adminpb.DeleteBackupsResponse{}, err
}

func (l *local) TendRepository(ctx context.Context, req *adminpb.TendRepositoryRequest) (*adminpb.Repository, error) {
	err := l.needRepository(req.GetNode())
	switch action := req.GetAction(); {
	case action == adminpb.TendRepositoryRequest_PROBE && l.Backups == nil:
		return &adminpb.Repository{}, l.checkNode(req.GetNode())
	case err != nil:
		return nil, err
	case action == adminpb.TendRepositoryRequest_INITIALISE:
		return &adminpb.Repository{}, l.Backups.Initialise(ctx)
	case action == adminpb.TendRepositoryRequest_CHECK:
		if err := l.Backups.Check(ctx); err != nil {
			return nil, err
		}
	}
	return DescribeRepository(l.Backups.Probe(ctx)), nil
}

// DescribeRepository converts the outcome of a probe to a message.
func DescribeRepository(p backup.Probed) *adminpb.Repository {
	return &adminpb.Repository{
		Location: wire.Text(p.Location), ResticVersion: p.ResticVersion, ResticError: wire.ErrorText(p.ResticErr), Error: wire.ErrorText(p.Err), Exists: p.Exists, Backups: int64(p.Backups),
		OnDisks: wire.Texts(p.OnDisks),
	}
}

// BackupPeers returns the other nodes as the backups of the node with a key need them.
func BackupPeers(peers *cluster.Cluster, node string) backup.Peers { return backupPeers{peers, node} }

type backupPeers struct {
	*cluster.Cluster
	node string
}

// Initialise asks the nodes in the order of their keys, so that all who ask at one time come to the same one.
func (p backupPeers) Initialise(ctx context.Context) {
	for _, key := range p.Answering(ctx) {
		if key > p.node {
			return
		}
		if conn, err := p.Reach(ctx, key); err == nil && conn != nil {
			req := &adminpb.TendRepositoryRequest{Action: adminpb.TendRepositoryRequest_INITIALISE}
			if _, err := adminpb.NewAdminClient(conn).TendRepository(ctx, req); err == nil {
				return
			}
		}
	}
}
