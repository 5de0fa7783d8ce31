package cluster_test

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/json"
	"hash/crc32"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"

	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// mockPeer is the node "mock". Its snapshots claim to be 1 MiB, and are sent as the test has framed them.
type mockPeer struct {
	peerpb.UnimplementedPeerServer
	streams map[string]stream // by the first part of a snapshot's ID
}

type stream struct {
	frames []*wire.Frame
	image  bool
	want   codes.Code
}

func (m mockPeer) of(source *peerpb.Source) stream {
	return m.streams[strings.TrimSuffix(source.GetSnapshot(), "@mock")]
}

func (mockPeer) Identify(context.Context, *peerpb.IdentifyRequest) (*peerpb.Identity, error) {
	return &peerpb.Identity{NodeId: "mock", NodeKey: "mock", Instance: "mock", Protocol: transport.ProtocolVersion}, nil
}

func (m mockPeer) Describe(_ context.Context, source *peerpb.Source) (*peerpb.DescribeResponse, error) {
	content := volume.Content{Plugin: "mkdir", Bytes: rig.MiB}
	if m.of(source).image {
		content.Plugin, content.Image = "image", true
	}
	text, err := json.Marshal(content)
	return &peerpb.DescribeResponse{Content: text}, err
}

func (m mockPeer) Send(source *peerpb.Source, out peerpb.Peer_SendServer) error {
	for _, frame := range m.of(source).frames {
		if err := out.Send(frame); err != nil {
			return err
		}
	}
	return nil
}

func framed(data []byte, chunkBytes int) (frames []*wire.Frame) {
	var sum uint32
	for chunk := range slices.Chunk(data, chunkBytes) {
		sum = crc32.Update(sum, crc32.MakeTable(crc32.Castagnoli), chunk)
		frames = append(frames, &wire.Frame{Kind: &wire.Frame_Chunk{Chunk: &wire.Chunk{Data: chunk, Checksum: sum}}})
	}
	return append(frames, &wire.Frame{Kind: &wire.Frame_End{End: &wire.End{Bytes: int64(len(data))}}})
}

func archive(t *testing.T, headers ...tar.Header) []byte {
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for _, header := range headers {
		header.Mode = 0o644
		rig.Check(t, w.WriteHeader(&header))
		rig.Check(t, second(w.Write(noise(int(header.Size)))))
	}
	rig.Check(t, w.Close())
	return out.Bytes()
}

func TestABadStreamLeavesNoVolumeAndWritesNothingOutside(t *testing.T) {
	f := newFleet(t)
	node, outside := f.Prepare("n1").Start(), sandbox.Dir(t)
	rig.Write(t, filepath.Join(outside, "kept"), "mine")
	file := func(name string, size int64) tar.Header { return tar.Header{Name: name, Size: size} }
	of := func(headers ...tar.Header) []*wire.Frame { return framed(archive(t, headers...), 64<<10) }
	good := func() []*wire.Frame { return of(file("data", 150<<10)) } // three chunks and the end
	flipped := good()
	flipped[1].GetChunk().Data[0] ^= 1
	escape := "../../../../" + filepath.Base(outside)

	mock := mockPeer{streams: map[string]stream{
		"cut":              {frames: good()[:2], want: codes.Unavailable},
		"no-end":           {frames: good()[:3], want: codes.Unavailable},
		"nothing":          {want: codes.Unavailable},
		"flipped":          {frames: flipped, want: codes.Unavailable},
		"huge-frame":       {frames: framed(archive(t, file("data", 4*rig.MiB)), 8*rig.MiB), want: codes.Unavailable},
		"late-failure":     {frames: append(good()[:3], &wire.Frame{Kind: &wire.Frame_Failure{Failure: &wire.Failure{Kind: string(volume.ErrNoRoom)}}}), want: codes.ResourceExhausted},
		"empty":            {frames: framed(nil, 1), want: codes.InvalidArgument},
		"no-archive":       {frames: framed(noise(4096), 512), want: codes.InvalidArgument},
		"short-archive":    {frames: framed(archive(t, file("data", 4096))[:2048], 512), want: codes.InvalidArgument},
		"dot-dot":          {frames: of(file(escape+"/new", 1)), want: codes.InvalidArgument},
		"through-link":     {frames: of(tar.Header{Name: "l", Typeflag: tar.TypeSymlink, Linkname: outside}, file("l/kept", 1)), want: codes.InvalidArgument},
		"hard-link":        {frames: of(tar.Header{Name: "l", Typeflag: tar.TypeLink, Linkname: escape + "/kept"}), want: codes.InvalidArgument},
		"too-much":         {frames: of(file("a", 700<<10), file("b", 700<<10)), want: codes.OutOfRange},
		"image-too-large":  {frames: of(file("volume.img", 2*rig.MiB)), image: true, want: codes.OutOfRange},
		"image-cut":        {frames: of(file("volume.img", rig.MiB))[:5], image: true, want: codes.Unavailable},
		"image-with-files": {frames: of(file("volume.img", rig.MiB), file(escape+"/new", 1)), image: true, want: codes.InvalidArgument},
		"good":             {frames: good()},
		"good-image":       {frames: of(file("volume.img", rig.MiB)), image: true},
	}}
	server := grpc.NewServer(grpc.Creds(credentials.NewTLS(ringOf(t, node).ServerConfig())))
	peerpb.RegisterPeerServer(server, mock)
	listener, err := net.Listen("tcp", rig.FreeAddress(t))
	rig.Check(t, err)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	rig.Replace(t, f.PeersFile, listener.Addr().String())

	for name, s := range mock.streams {
		t.Run(name, func(t *testing.T) {
			if s.image {
				sandbox.NeedRoot(t)
			}
			v, err := node.TryCreateAmong(rig.Spec{Name: "v", Block: s.image, FromSnapshot: name + "@mock"}, "n1")
			if err == nil {
				rig.Check(t, v.Delete())
			}
			rig.WantError(t, err, s.want)
			wantNoVolume(t, node)
			rig.WantFile(t, filepath.Join(outside, "kept"), "mine")
			if entries, _ := os.ReadDir(outside); len(entries) != 1 || stat(t, filepath.Join(outside, "kept")).Nlink != 1 {
				t.Fatalf("outside is now %v", entries)
			}
		})
	}
}
