package admin

import (
	"io"
	"strings"

	"google.golang.org/grpc"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

type frameStream = grpc.ServerStreamingServer[wire.Frame]

func (l *local) Export(req *adminpb.ExportRequest, stream frameStream) error {
	err := wire.WriteFrames(stream.Send, func(w io.Writer) error {
		return l.Engine.Exports().Export(stream.Context(), volume.Source{Volume: req.GetVolumeId()}, req.GetFuzzy(), w)
	})
	l.logChange("Export", req.GetVolumeId(), err)
	return err
}

func (l *local) ExportSnapshot(req *adminpb.ExportSnapshotRequest, stream frameStream) error {
	err := wire.WriteFrames(stream.Send, func(w io.Writer) error {
		return l.Engine.Exports().Export(stream.Context(), volume.Source{Snapshot: req.GetSnapshotId()}, false, w)
	})
	l.logChange("ExportSnapshot", "", err, "id", req.GetSnapshotId())
	return err
}

func (l *local) Import(stream adminpb.Admin_ImportServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	spec := first.GetSpec()
	if err := l.checkNode(spec.GetNode()); err != nil {
		return err
	}
	asked := volume.Spec{
		Name:       spec.GetName(),
		Size:       volume.Range{Min: spec.GetBytes()},
		Access:     volume.Access{Block: spec.GetBlock(), Filesystem: strings.ToLower(spec.GetFilesystem())},
		Parameters: spec.GetParameters(),
		Claim:      spec.GetClaim(),
		Archive: wire.ReadFrames("", func() (*wire.Frame, error) {
			next, err := stream.Recv()
			return next.GetFrame(), err
		}),
	}
	var made volume.Volume
	_, err = l.Replicas.Create(stream.Context(), asked.Name, nil, func() (_ string, err error) {
		made, err = l.Engine.Volumes().Create(stream.Context(), asked)
		return made.ID, err
	})
	if err != nil {
		l.logChange("Import", "", err, "name", spec.GetName())
		return err
	}
	l.logChange("Import", made.ID, nil)
	return stream.SendAndClose(l.addHomes(describeVolume(made)))
}
