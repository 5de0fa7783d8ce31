package cli

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

const useRepositoryOf = "use the repository of this `NODE` (default: the driver's own)"

// backupView is a backup as --json gives it.
type backupView struct {
	ID             string       `json:"id"`
	VolumeID       string       `json:"volume_id"`
	VolumeName     string       `json:"volume_name"`
	VolumeClaim    string       `json:"volume_claim"`
	VolumeDeleted  bool         `json:"volume_deleted"`
	Node           string       `json:"node"` // that took it
	Plugin         string       `json:"plugin"`
	Block          bool         `json:"block"`
	Bytes          display.Size `json:"bytes"`      // the least size to ask for in a restore
	DataBytes      display.Size `json:"data_bytes"` // the length of its files, or of its image
	Created        time.Time    `json:"created"`
	MadeBy         string       `json:"made_by"` // user or schedule
	ResticSnapshot string       `json:"restic_snapshot"`
	Inexact        string       `json:"inexact,omitempty"` // what a restore does not bring back as it was
}

func viewBackup(b *adminpb.VolumeBackup) backupView {
	return backupView{
		ID: b.GetId(), VolumeID: b.GetVolumeId(), VolumeName: b.GetVolumeName(), VolumeClaim: b.GetVolumeClaim(), VolumeDeleted: b.GetVolumeDeleted(),
		Node: b.GetNode(), Plugin: b.GetPlugin(), Block: b.GetBlock(), Bytes: display.Size(b.GetBytes()), DataBytes: display.Size(b.GetDataBytes()),
		Created: time.UnixMilli(b.GetCreated()).UTC(), MadeBy: cmp.Or(b.GetMaker(), "user"), ResticSnapshot: b.GetResticSnapshot(), Inexact: b.GetInexact(),
	}
}

func backupCommand() *cobra.Command {
	return group("backup", "Back volumes up to a restic repository, and restore them",
		backupCreateCommand(), backupListCommand(), backupRestoreCommand(), backupVerifyCommand(), backupDeleteCommand(), backupCheckCommand())
}

func backupCreateCommand() *cobra.Command {
	var json jsonFlag
	cmd := &cobra.Command{
		Use:   "create VOLUME|SNAPSHOT",
		Short: "Back up a volume or a snapshot",
		Long: `Back up a volume as it is now, or a snapshot, and print the backup's ID. Only you delete this backup.
A volume without instant snapshots is read as it is, or from a quick copy if it changes meanwhile.
An interrupt ends the backup, and the next one does not send the same data again.`,
		Example:           "  hostpath-csi backup create notes\n  hostpath-csi backup create notes-monday --json",
		ValidArgsFunction: completeInOrder(complete(volumeNames, snapshotNames)),
	}
	json.bind(cmd)
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		source, err := c.findSource(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		from := contentSource(source)
		req := &adminpb.CreateBackupRequest{VolumeId: from.GetVolume().GetVolumeId(), SnapshotId: from.GetSnapshot().GetSnapshotId()}
		last, err := followBackup(cmd, "Backing up", req, c.admin.CreateBackup)
		if err != nil {
			return failf(exitCode(err), "%q was not backed up: %s", source.GetName(), message(err))
		}
		view := viewBackup(last.GetBackup())
		defer remarkOnInexact(cmd, last.GetBackup())
		return json.line(cmd, view, "Backed up %s of volume %q: %s", view.DataBytes, view.VolumeName, view.ID)
	})
}

func remarkOnInexact(cmd *cobra.Command, b *adminpb.VolumeBackup) {
	if b.GetInexact() != "" {
		remark(cmd, "Not all of volume %q comes back as it was: %s.", b.GetVolumeName(), b.GetInexact())
	}
}

// receiveAll gives take each answer to a call about backups.
func receiveAll[Request, Answer any](ctx context.Context, req Request,
	call func(context.Context, Request, ...grpc.CallOption) (grpc.ServerStreamingClient[Answer], error), take func(*Answer),
) error {
	stream, err := call(ctx, req)
	for err == nil {
		var next *Answer
		if next, err = stream.Recv(); err == nil {
			take(next)
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return needsUpgrade(err, "keep backups")
}

// followBackup makes a call that tells its progress, and returns its last message.
func followBackup[Request any](cmd *cobra.Command, doing string, req Request,
	call func(context.Context, Request, ...grpc.CallOption) (grpc.ServerStreamingClient[adminpb.BackupProgress], error),
) (last *adminpb.BackupProgress, err error) {
	progress := display.StartProgress(cmd.ErrOrStderr(), doing, 0)
	defer progress.Stop()
	err = receiveAll(cmd.Context(), req, call, func(next *adminpb.BackupProgress) {
		last = next
		progress.Set(doing, next.GetBytes(), next.GetTotalBytes())
	})
	return last, err
}

func (c *client) listBackups(ctx context.Context, req *adminpb.ListBackupsRequest) (list []*adminpb.VolumeBackup, err error) {
	req.Node = c.scope
	err = receiveAll(ctx, req, c.admin.ListBackups, func(next *adminpb.VolumeBackup) { list = append(list, next) })
	return list, err
}

func checkBackupID(id string) error {
	if !ident.IsBackupID(id) {
		return failf(exitInvalid, "%.80q is not the ID of a backup: \"hostpath-csi backup list\" shows those", id)
	}
	return nil
}

func (c *client) findBackup(ctx context.Context, id string) (*adminpb.VolumeBackup, error) {
	found, err := c.listBackups(ctx, &adminpb.ListBackupsRequest{BackupId: id})
	if err != nil {
		return nil, err
	}
	return found[0], nil
}

// findSourceOrBackup returns a backup as the snapshot that CSI takes it for. A volume may have such a name too.
func (c *client) findSourceOrBackup(ctx context.Context, ref string) (named, error) {
	if !ident.IsBackupID(ref) {
		return c.findSource(ctx, ref)
	}
	b, err := c.findBackup(ctx, ref)
	if err == nil {
		return &adminpb.Snapshot{Id: b.GetId(), Block: b.GetBlock()}, nil
	}
	if source, unnamed := c.findSource(ctx, ref); unnamed == nil {
		return source, nil
	}
	return nil, err
}

func backupIDs(ctx context.Context, c *client) (ids []string) {
	list, _ := c.listBackups(ctx, &adminpb.ListBackupsRequest{})
	for _, b := range list {
		ids = append(ids, b.GetId())
	}
	return ids
}

func backupListCommand() *cobra.Command {
	var json jsonFlag
	cmd := &cobra.Command{
		Use:   "list [VOLUME]",
		Short: "List the backups in the repository, or those of one volume",
		Long: `List the backups of all nodes that share the repository, oldest first. VOLUME is a name, an ID, or what
Kubernetes or Nomad calls it, with or without NAMESPACE/. It need not exist any more.
SIZE is the least size to ask for in a restore.`,
		Example:           "  hostpath-csi backup list\n  hostpath-csi backup list notes --json",
		ValidArgsFunction: completeInOrder(complete(volumeNames)),
	}
	json.bind(cmd)
	bindNode(cmd, useRepositoryOf)
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		list, err := c.listBackups(cmd.Context(), &adminpb.ListBackupsRequest{})
		if err != nil {
			return err
		}
		views := []backupView{}
		rows := [][]string{{"ID", "VOLUME", "CLAIM", "NODE", "SIZE", "DATA", "CREATED", "MADE BY"}}
		for _, one := range list {
			b := viewBackup(one)
			_, claimName, _ := strings.Cut(b.VolumeClaim, "/")
			if len(args) > 0 && !slices.Contains([]string{b.VolumeName, b.VolumeID, b.VolumeClaim, claimName}, args[0]) {
				continue
			}
			name := b.VolumeName
			if b.VolumeDeleted {
				name += " (deleted)"
			}
			views, rows = append(views, b), append(rows, []string{b.ID, name, b.VolumeClaim, b.Node, b.Bytes.String(), b.DataBytes.String(), localTime(b.Created), b.MadeBy})
		}
		return json.table(cmd, views, withoutEmptyColumn(rows, "CLAIM"))
	})
}

func backupDeleteCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "delete BACKUP...",
		Short: "Delete backups",
		Long: `Delete backups, for good, also a volume's last. Nothing is deleted unless every BACKUP is found. This waits
up to two minutes for all nodes' backups to end. The room is freed in the background.`,
		Example:           "  hostpath-csi backup delete backup-3f9c0a7e51d2b864",
		ValidArgsFunction: complete(backupIDs),
	}
	bindNode(cmd, useRepositoryOf)
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		for _, id := range args {
			if err := checkBackupID(id); err != nil {
				return err
			}
		}
		_, err := patiently(cmd, "Deleting", func(ctx context.Context) (*adminpb.DeleteBackupsResponse, error) {
			return c.admin.DeleteBackups(ctx, &adminpb.DeleteBackupsRequest{Node: c.scope, BackupIds: args})
		})
		for i := 0; err == nil && i < len(args); i++ {
			err = say(cmd, "Deleted backup %s.", args[i])
		}
		return needsUpgrade(err, "keep backups")
	})
}

func backupCheckCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "check",
		Short:   "Read all the data in the repository, and say whether it is whole",
		Long:    "Read and verify all the data in the repository. That downloads all of it, and the backups of all nodes\nwait meanwhile, each for up to 35 minutes.",
		Example: "  hostpath-csi backup check",
	}
	bindNode(cmd, useRepositoryOf)
	return withDriver(cmd, func(cmd *cobra.Command, c *client, _ []string) error {
		found, err := patiently(cmd, "Reading the repository", func(ctx context.Context) (*adminpb.Repository, error) {
			return c.admin.TendRepository(ctx, &adminpb.TendRepositoryRequest{Node: c.scope, Action: adminpb.TendRepositoryRequest_CHECK})
		})
		if err != nil {
			return needsUpgrade(err, "keep backups")
		}
		return say(cmd, "The repository %s is whole; backups: %d.", found.GetLocation(), found.GetBackups())
	})
}
