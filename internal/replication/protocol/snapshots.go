package protocol

import (
	"context"
	"fmt"

	"github.com/cespare/xxhash/v2"

	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/home"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/homespb"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// ListSnapshots asks for a node's snapshots of a volume, and for which of the caller's own it has deleted.
func ListSnapshots(own []*state.Snapshot, isLeaving bool) Request {
	return func(ctx context.Context, c homespb.HomesClient, from *homespb.Statement) (*homespb.Reply, error) {
		req := &homespb.ListSnapshotsRequest{From: from, Leaving: isLeaving}
		for _, rec := range own {
			req.Ids = append(req.Ids, rec.ID)
		}
		return c.ListSnapshots(ctx, req)
	}
}

// FetchSnapshots has a home get the snapshots that it lacks.
func FetchSnapshots(wait bool) Request {
	return func(ctx context.Context, c homespb.HomesClient, from *homespb.Statement) (*homespb.Reply, error) {
		return c.FetchSnapshots(ctx, &homespb.FetchSnapshotsRequest{From: from, Wait: wait})
	}
}

func encodeSnapshot(s ListedSnapshot) *homespb.Snapshot {
	return &homespb.Snapshot{
		Id: s.ID, BornOn: s.BornOn, Name: wire.Text(s.Name), Maker: string(s.Maker), Created: s.Created, Serial: s.Serial, Owner: wire.Text(s.Owner),
		GroupId: s.Group.ID, GroupName: wire.Text(s.Group.Name), GroupSize: int64(s.Group.Size), Amended: s.Amended, Deleted: s.Deleted, KeepUntil: s.KeepUntil,
		Kind: string(s.Kind), Layered: s.Layered, Fuzzy: s.Fuzzy, Frozen: s.Frozen, Sound: s.IsSound,
		Content: EncodeContent(volume.Content{
			Plugin: s.Plugin, Filesystem: s.Filesystem, SectorBytes: s.SectorBytes,
			Bytes: s.Bytes, LeastBytes: s.LeastBytes, FilesystemBytes: s.FilesystemBytes, ChargedBytes: s.ChargedBytes,
		}),
	}
}

// decodeSnapshots leaves out a snapshot whose ID could not be part of a path.
func decodeSnapshots(volumeID string, list []*homespb.Snapshot) (decoded []ListedSnapshot) {
	local, bornOn, _ := ident.Split(volumeID)
	for _, m := range list {
		if !ident.IsUUID(m.GetId()) {
			continue
		}
		c := DecodeContent(m.GetContent())
		rec := &state.Snapshot{
			Meta: state.Meta{BornOn: m.GetBornOn(), Maker: state.Maker(m.GetMaker())}, Phase: state.Ready,
			ID: m.GetId(), VolumeID: local, Name: m.GetName(), Created: m.GetCreated(), Serial: m.GetSerial(), Owner: m.GetOwner(),
			Group:   state.Group{ID: m.GetGroupId(), Name: m.GetGroupName(), Size: int(m.GetGroupSize())},
			Amended: m.GetAmended(), Deleted: m.GetDeleted(), KeepUntil: m.GetKeepUntil(),
			Kind: state.Kind(m.GetKind()), Layered: m.GetLayered(), Fuzzy: m.GetFuzzy(), Frozen: m.GetFrozen(),
			Plugin: c.Plugin, Filesystem: c.Filesystem, SectorBytes: c.SectorBytes,
			Bytes: c.Bytes, LeastBytes: c.LeastBytes, FilesystemBytes: c.FilesystemBytes, ChargedBytes: c.ChargedBytes,
		}
		if bornOn != rec.BornOn {
			rec.VolumeBornOn = bornOn
		}
		decoded = append(decoded, ListedSnapshot{rec, m.GetSound()})
	}
	return decoded
}

// EncodePart returns the request for a part of a snapshot.
func EncodePart(snapshotID string, p home.Part) (m *homespb.ReadSnapshotRequest, err error) {
	m = &homespb.ReadSnapshotRequest{SnapshotId: snapshotID, Kind: int32(p.Kind), Snapshot: p.Snapshot, Moment: EncodeMoment(p.Moment)}
	if p.Blocks != nil {
		m.Blocks, err = p.Blocks.MarshalBinary()
	}
	return m, err
}

// DecodePart is the inverse of EncodePart.
func DecodePart(m *homespb.ReadSnapshotRequest) (p home.Part, err error) {
	p = home.Part{Kind: home.PartKind(m.GetKind()), Snapshot: m.GetSnapshot(), Moment: DecodeMoment(m.GetMoment()), Blocks: new(blocks.Set)}
	if p.Kind == home.AsBlocks {
		err = p.Blocks.UnmarshalBinary(m.GetBlocks())
	}
	return p, err
}

// ListedSnapshot is a snapshot as a node tells of it.
type ListedSnapshot struct {
	*state.Snapshot
	IsSound bool
}

// DigestOf returns a checksum that is the same for homes that have the same snapshots.
func DigestOf(snapshots []*state.Snapshot) (digest uint64) {
	for _, rec := range snapshots {
		if rec.Deleted == 0 {
			digest += xxhash.Sum64String(fmt.Sprint(rec.ID, rec.Amended))
		}
	}
	return digest
}
