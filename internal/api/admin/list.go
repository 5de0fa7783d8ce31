package admin

import (
	"cmp"
	"context"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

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
	page := &adminpb.ListVolumesResponse{}
	list := l.Engine.Volumes().After
	if req.GetStandbys() {
		list = l.Engine.Volumes().AfterWithStandbys
	}
	for volume := range list(req.GetAfter()) {
		if !wanted(req, volume.ID, volume.Name, volume.Claim, volume.NomadID()) {
			continue
		}
		described := l.addHomes(describeVolume(volume))
		described.PersistentMounts = wire.Texts(l.Mounts.Targets(volume.ID))
		if req.GetMountsOnly() {
			mounts, _ := l.Engine.Mounts().Targets(volume.ID) // It may have been deleted meanwhile.
			described.Mounts = wire.Texts(mounts)
		} else if req.GetStatus() {
			l.addStatus(described)
			described.Problems = append(described.Problems, wire.EncodeProblems(l.Tenants.Problems(volume))...)
		}
		page.Volumes = append(page.Volumes, described)
		if len(page.Volumes) == pageSize {
			page.Next = volume.ID
			break
		}
	}
	return page, nil
}

func describeVolume(v volume.Volume) *adminpb.Volume {
	return &adminpb.Volume{
		Id: v.ID, Name: v.Name, Namespace: v.Namespace, Claim: v.Claim, Plugin: v.Plugin, Parameters: v.Parameters,
		Disk: wire.Text(v.Disk), Path: wire.Text(v.Path), Bytes: v.Bytes, Enforced: v.Enforced, Block: v.Block,
		Filesystem: v.Filesystem, Shared: v.Shared, Source: cmp.Or(v.Source.Snapshot, v.Source.Volume), Created: v.Created.Unix(),
		Inline: v.Inline, Owner: v.Owner,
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
	page := &adminpb.ListSnapshotsResponse{}
	for s := range l.Engine.Snapshots().After(req.GetAfter()) {
		if req.GetGroup() && !wanted(req, s.GroupID, s.GroupName) || !req.GetGroup() && !wanted(req, s.ID, s.Name) {
			continue
		}
		described := l.describeSnapshot(s)
		if req.GetMatch() != "" { // Describing pins the snapshot, which a mere list should not.
			content, _ := l.Engine.Exports().Describe(volume.Source{Snapshot: s.ID})
			described.Block = content.Image && content.Filesystem == ""
		}
		page.Snapshots = append(page.Snapshots, described)
		if len(page.Snapshots) == pageSize {
			page.Next = s.ID
			break
		}
	}
	return page, nil
}

func (l *local) describeSnapshot(s volume.Snapshot) *adminpb.Snapshot {
	source, _ := l.Engine.Volumes().Get(s.VolumeID) // It may have been deleted.
	return &adminpb.Snapshot{
		Id: s.ID, Name: s.Name, VolumeId: s.VolumeID, VolumeName: source.Name, VolumeClaim: source.Claim, Bytes: s.Bytes, Created: s.Created.Unix(),
		Maker: string(s.Maker), GroupId: s.GroupID, GroupName: s.GroupName, Owner: s.Owner,
	}
}
