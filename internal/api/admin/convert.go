package admin

import (
	"context"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/volumes"
	"github.com/hostpath-csi/hostpath-csi/internal/replication"
)

func (l *local) Convert(req *adminpb.ConvertRequest, stream progressStream) error {
	id, node := req.GetVolumeId(), l.Engine.NodeKey()
	err := l.Engine.Volumes().Convert(stream.Context(), id, volumes.Conversion{
		Plugin: req.GetPlugin(), Bytes: req.GetBytes(), Filesystem: req.GetFilesystem(),
		Tell: func(inUse error) { tell(stream, replication.Progress{Node: "its image", InUse: inUse}) },
	})
	l.logChange("Convert", id, err)
	if err != nil {
		return err
	}
	converted, err := l.describeOn(stream.Context(), node, id)
	if err != nil {
		return err
	}
	return stream.Send(&adminpb.HomesProgress{Step: adminpb.HomesProgress_DONE, Node: node, Volume: converted})
}

func (l *local) Rename(ctx context.Context, req *adminpb.RenameRequest) (*adminpb.RenameResponse, error) {
	before, _ := l.Engine.Volumes().Get(req.GetVolumeId()) // It is only for the log.
	err := l.Engine.Volumes().Rename(ctx, req.GetVolumeId(), req.GetName(), req.GetForce())
	l.logChange("Rename", req.GetVolumeId(), err, "from", before.Name)
	return &adminpb.RenameResponse{}, err
}
