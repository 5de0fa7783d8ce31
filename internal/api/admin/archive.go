package admin

import (
	"bufio"
	"bytes"
	"io"
	"slices"
	"strings"

	"google.golang.org/grpc"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const chunkSize = 256 << 10

type chunkStream = grpc.ServerStreamingServer[wire.Chunk]

type chunkWriter struct{ stream chunkStream }

func (w chunkWriter) Write(data []byte) (n int, err error) {
	for chunk := range slices.Chunk(data, chunkSize) {
		// gRPC may hold a message after Send returns.
		if err := w.stream.Send(&wire.Chunk{Data: bytes.Clone(chunk)}); err != nil {
			return n, err
		}
		n += len(chunk)
	}
	return n, nil
}

func sendChunks(stream chunkStream, write func(io.Writer) error) error {
	buffered := bufio.NewWriterSize(chunkWriter{stream}, chunkSize)
	if err := write(buffered); err != nil {
		return err
	}
	return buffered.Flush()
}

func (l *local) Export(req *adminpb.ExportRequest, stream chunkStream) error {
	err := sendChunks(stream, func(w io.Writer) error {
		return l.engine.Exports().Export(stream.Context(), volume.Source{Volume: req.GetVolumeId()}, req.GetFuzzy(), w)
	})
	l.logChange("Export", req.GetVolumeId(), err)
	return err
}

func (l *local) ExportSnapshot(req *adminpb.ExportSnapshotRequest, stream chunkStream) error {
	err := sendChunks(stream, func(w io.Writer) error {
		return l.engine.Exports().Export(stream.Context(), volume.Source{Snapshot: req.GetSnapshotId()}, false, w)
	})
	l.logChange("ExportSnapshot", "", err, "id", req.GetSnapshotId())
	return err
}

func (l *local) Import(stream adminpb.Admin_ImportServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	return l.importAs(first.GetSpec(), stream)
}

func (l *local) importAs(spec *adminpb.ImportSpec, stream adminpb.Admin_ImportServer) error {
	if err := l.checkNode(spec.GetNode()); err != nil {
		return err
	}
	asked := volume.Spec{
		Name:       spec.GetName(),
		Size:       volume.Range{Min: spec.GetBytes()},
		Access:     volume.Access{Block: spec.GetBlock(), Filesystem: strings.ToLower(spec.GetFilesystem())},
		Parameters: spec.GetParameters(),
		Claim:      spec.GetClaim(),
		Archive:    &archiveReader{stream: stream},
	}
	var volume volume.Volume
	_, err := l.replicas.Create(stream.Context(), asked.Name, nil, func() (_ string, err error) {
		volume, err = l.engine.Volumes().Create(stream.Context(), asked)
		return volume.ID, err
	})
	if err != nil {
		l.logChange("Import", "", err, "name", spec.GetName())
		return err
	}
	l.logChange("Import", volume.ID, nil)
	return stream.SendAndClose(l.addHomes(describeVolume(volume)))
}

// archiveReader ends in io.EOF only if the client has closed the stream in good order.
type archiveReader struct {
	stream adminpb.Admin_ImportServer
	rest   []byte
	err    error
}

func (r *archiveReader) Read(into []byte) (int, error) {
	for len(r.rest) == 0 {
		if r.err != nil {
			return 0, r.err
		}
		var next *adminpb.ImportRequest
		next, r.err = r.stream.Recv()
		r.rest = next.GetData()
	}
	n := copy(into, r.rest)
	r.rest = r.rest[n:]
	return n, nil
}
