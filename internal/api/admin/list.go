package admin

import (
	"cmp"
	"context"
	"iter"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const pageSize = 400

// firstPage describes the wanted items of a list that is sorted by ID. If the page is full, next is its last ID.
func firstPage[Item any, Message interface{ GetId() string }](list iter.Seq[Item], isWanted func(Item) bool, describe func(Item) Message) (page []Message, next string) {
	for item := range list {
		if isWanted(item) {
			page = append(page, describe(item))
		}
		if len(page) == pageSize {
			return page, page[pageSize-1].GetId()
		}
	}
	return page, ""
}

func wanted(req *adminpb.ListRequest, references ...string) bool {
	return req.GetMatch() == "" || slices.Contains(references, req.GetMatch())
}

func (l *local) ListVolumes(_ context.Context, req *adminpb.ListRequest) (*adminpb.ListVolumesResponse, error) {
	if err := l.checkNode(req.GetNode()); err != nil {
		return nil, err
	}
	if req.GetDeleted() {
		return l.listDeleted(req), nil
	}
	list := l.Engine.Volumes().After
	if req.GetStandbys() {
		list = l.Engine.Volumes().AfterWithStandbys
	}
	isWanted := func(v volume.Volume) bool { return wanted(req, v.ID, v.Name, v.Claim, v.NomadID()) }
	page, next := firstPage(list(req.GetAfter()), isWanted, func(v volume.Volume) *adminpb.Volume {
		described := l.addHomes(describeVolume(v))
		described.PersistentMounts = wire.Texts(l.Mounts.Targets(v.ID))
		if req.GetMountsOnly() {
			mounts, _ := l.Engine.Mounts().Targets(v.ID) // It may have been deleted meanwhile.
			described.Mounts = wire.Texts(mounts)
		} else if req.GetStatus() {
			l.addStatus(described)
			described.Problems = append(described.Problems, wire.EncodeProblems(l.Tenants.Problems(v))...)
		}
		return described
	})
	return &adminpb.ListVolumesResponse{Volumes: page, Next: next}, nil
}

func (l *local) listDeleted(req *adminpb.ListRequest) *adminpb.ListVolumesResponse {
	list := l.Engine.Deleted().List
	if req.GetStandbys() {
		list = l.Engine.Deleted().ListWithStandbys
	}
	isWanted := func(v volume.Deleted) bool { return wanted(req, v.ID, v.Name, v.Claim, v.NomadID()) }
	page, next := firstPage(slices.Values(list(req.GetAfter())), isWanted, func(v volume.Deleted) *adminpb.Volume {
		described := l.addHomes(describeVolume(v.Volume))
		described.Deleted, described.KeptUntil = v.At.Unix(), v.KeptUntil.Unix()
		if v.Problem != nil {
			described.Problems = wire.EncodeProblems([]volume.Problem{*v.Problem})
		}
		return described
	})
	return &adminpb.ListVolumesResponse{Volumes: page, Next: next}
}

func describeVolume(v volume.Volume) *adminpb.Volume {
	return &adminpb.Volume{
		Id: v.ID, Name: v.Name, Namespace: v.Namespace, Claim: v.Claim, Plugin: v.Plugin, Parameters: v.Parameters,
		Disk: wire.Text(v.Disk), Path: wire.Text(v.Path), Bytes: v.Bytes, Enforced: v.Enforced, Block: v.Block,
		Filesystem: v.Filesystem, Shared: v.Shared, Source: cmp.Or(v.Source.Snapshot, v.Source.Volume), Created: v.Created.Unix(),
		Inline: v.Inline, Owner: v.Owner, LeftBy: string(v.LeftBy), ConvertedFrom: v.ConvertedFrom,
	}
}

// addStatus adds whatever can be found out, and does not fail, since a broken volume is the one that most needs to be listed.
func (l *local) addStatus(v *adminpb.Volume) {
	// An image that is not mounted tells only its size.
	if usage, err := l.Engine.Health().Usage(v.GetId()); err == nil && usage.UsedBytes+usage.AvailableBytes > 0 {
		v.Usage = &adminpb.Usage{UsedBytes: usage.UsedBytes, AvailableBytes: usage.AvailableBytes, UsedInodes: usage.UsedInodes}
	}
	problems, healthErr := l.Engine.Health().OfVolume(v.GetId())
	mounts, mountsErr := l.Engine.Mounts().Targets(v.GetId())
	if err := cmp.Or(healthErr, mountsErr); err != nil {
		problems = append(problems, volume.Problem{Reason: "Unknown", Message: err.Error()})
	}
	v.Problems, v.Mounts = wire.EncodeProblems(problems), wire.Texts(mounts)

	protection := l.Engine.Health().Protection(v.GetId())
	v.Protection = &adminpb.Protection{
		SnapshotPeriod: int64(protection.Period.Seconds()), BackupPeriod: int64(protection.Backups.Period.Seconds()),
		LastBackup: max(protection.Backups.Last.Unix(), 0), SyncInterval: int64(l.Homes.Health.Homes(v.GetId()).SyncInterval.Seconds()),
		BackupOnOwnDisk: protection.Backups.OnOwnDisk, LastVerified: max(protection.Backups.Verified.Unix(), 0), VerifySkipped: wire.Text(protection.Backups.VerifySkipped),
		Unused: protection.Warmup.Unused, Started: max(protection.Warmup.Started.Unix(), 0),
		CopiesVerified: max(protection.CopiesVerified.Unix(), 0), WritesTracked: protection.Tracking.IsOn,
	}
	for _, t := range l.Engine.Health().Traffic(v.GetId()) {
		sum := v.GetTraffic()
		v.Traffic = &adminpb.Traffic{
			Reads: sum.GetReads() + t.Reads, ReadBytes: sum.GetReadBytes() + t.ReadBytes,
			Writes: sum.GetWrites() + t.Writes, WrittenBytes: sum.GetWrittenBytes() + t.WrittenBytes,
		}
	}
}

// DescribeLeftovers converts leftovers to messages.
func DescribeLeftovers(leftovers []volume.Leftover) (described []*adminpb.Leftover) {
	for _, l := range leftovers {
		described = append(described, &adminpb.Leftover{Id: l.ID, Name: l.Name, Plugin: l.Plugin, Path: wire.Text(l.Path), Failure: wire.Text(l.Failure)})
	}
	return described
}

func (l *local) ListSnapshots(_ context.Context, req *adminpb.ListRequest) (*adminpb.ListSnapshotsResponse, error) {
	if err := l.checkNode(req.GetNode()); err != nil {
		return nil, err
	}
	if req.GetDeleted() {
		return l.listDeletedSnapshots(req), nil
	}
	isWanted := func(s volume.Snapshot) bool {
		return req.GetGroup() && wanted(req, s.GroupID, s.GroupName) || !req.GetGroup() && wanted(req, s.ID, s.Name)
	}
	page, next := firstPage(l.Engine.Snapshots().After(req.GetAfter()), isWanted, func(s volume.Snapshot) *adminpb.Snapshot {
		described := l.describeSnapshot(s)
		if req.GetMatch() != "" { // Describing pins the snapshot, which a mere list should not.
			content, _ := l.Engine.Exports().Describe(volume.Source{Snapshot: s.ID})
			described.Block = content.Image && content.Filesystem == ""
		}
		return described
	})
	return &adminpb.ListSnapshotsResponse{Snapshots: page, Next: next}, nil
}

func (l *local) listDeletedSnapshots(req *adminpb.ListRequest) *adminpb.ListSnapshotsResponse {
	list := l.Engine.DeletedSnapshots().List(req.GetAfter())
	isWanted := func(s volume.DeletedSnapshot) bool { return wanted(req, s.ID, s.Name) }
	page, next := firstPage(slices.Values(list), isWanted, func(s volume.DeletedSnapshot) *adminpb.Snapshot {
		described := l.describeSnapshot(s.Snapshot)
		described.Deleted, described.KeptUntil = s.At.Unix(), s.KeptUntil.Unix()
		return described
	})
	return &adminpb.ListSnapshotsResponse{Snapshots: page, Next: next}
}

func (l *local) describeSnapshot(s volume.Snapshot) *adminpb.Snapshot {
	source, _ := l.Engine.Volumes().Get(s.VolumeID) // It may have been deleted.
	return &adminpb.Snapshot{
		Id: s.ID, Name: s.Name, VolumeId: s.VolumeID, VolumeName: source.Name, VolumeClaim: source.Claim, Bytes: s.Bytes, Created: s.Created.Unix(),
		Maker: string(s.Maker), GroupId: s.GroupID, GroupName: s.GroupName, Owner: s.Owner, Nodes: []string{l.Engine.NodeKey()},
		BeforeConversion: source.ConvertedFrom != "" && s.IsOfDirectory,
	}
}
