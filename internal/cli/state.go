package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/archive"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/doctor"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
	"github.com/hostpath-csi/hostpath-csi/internal/records/recovery"
	"github.com/hostpath-csi/hostpath-csi/internal/server"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const offlineHelp = `The driver must be stopped. Give the --data-dir, --node-id, --identity-file and every --disk and --pool
that it runs with, or their twins in the environment.`

func stateCommand() *cobra.Command {
	return command.Group("state", "Check, back up and recover the node's records",
		stateCheckCommand(), stateBackupCommand(), stateRestoreCommand(), stateRebuildCommand(), stateStartOverCommand())
}

// offline makes a command that works on a stopped driver's files, and reports on the state that it leaves.
func offline(cmd *cobra.Command, run func(cfg recovery.RecoveryConfig, args []string) (doctor.Report, error)) *cobra.Command {
	var layout disk.Layout
	bindLayout(cmd.Flags(), &layout)
	command.BindJSON(cmd)
	cmd.Args, cmd.PreRunE = command.Operands, applyEnvironment
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		report, err := run(server.Recovery(layout), args)
		if errors.Is(err, state.ErrLocked) {
			return exit.Errorf(exit.Conflict, "a driver is using the state: stop it first; `hostpath-csi doctor` and `hostpath-csi state backup` work while it runs")
		} else if err != nil {
			return err
		}
		return printReport(cmd, report)
	}
	return cmd
}

func stateCheckCommand() *cobra.Command {
	return offline(&cobra.Command{
		Use:   "check [FILE]",
		Short: "Check the state file against the disks, or check a backup",
		Long: `Check that the state file is whole, that it is this node's, that the built-in volumes' data is there, and
that there is no data without a record. Nothing is changed. ` + offlineHelp + `

With FILE, check only that this backup is whole, which works at any time.`,
		Example: "  hostpath-csi state check\n  hostpath-csi state check state.backup",
	}, func(cfg recovery.RecoveryConfig, args []string) (doctor.Report, error) {
		if len(args) > 0 {
			contents, err := state.Read(args[0])
			snapshots := slices.DeleteFunc(contents.Snapshots, (*state.Snapshot).IsMoment)
			return doctor.Report{{Level: doctor.OK, Check: "backup", Text: fmt.Sprintf("of node %s; volumes: %d, snapshots: %d",
				contents.Header.NodeID, len(contents.Volumes), len(snapshots))}}, err
		}
		found, err := recovery.Check(cfg)
		if errors.Is(err, fs.ErrNotExist) {
			err = fmt.Errorf("%w: check --data-dir, or run `hostpath-csi state restore` or `hostpath-csi state rebuild`", err)
		}
		return doctor.Contents(found), err
	})
}

func stateBackupCommand() *cobra.Command {
	var out archive.OutFile
	cmd := &cobra.Command{
		Use:   "backup FILE",
		Short: "Copy the state file of a running driver",
		Long: `Copy the state file of a running driver, consistently. It holds the records and none of the volumes' data.
FILE appears only when it is whole; - is standard output. A stopped driver's state.db can simply be copied.`,
		Example: "  hostpath-csi state backup state.backup --force",
	}
	out.Bind(cmd)
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		out.Path = args[0]
		return out.Download(cmd, "Copying", "Backed up the state", func() (archive.Stream, error) {
			return c.Admin.Backup(cmd.Context(), &adminpb.BackupRequest{})
		})
	})
}

func stateRestoreCommand() *cobra.Command {
	return offline(&cobra.Command{
		Use:   "restore FILE",
		Short: "Replace the state file with a backup",
		Long: `Replace the state file with a backup, brought up to date with what is on the disks. The old file is kept
beside it, and no volume's data is touched. ` + offlineHelp,
		Example: "  hostpath-csi state restore state.backup",
	}, func(cfg recovery.RecoveryConfig, args []string) (doctor.Report, error) {
		return recoveryReport(recovery.Restore(cfg, args[0]))
	})
}

func stateRebuildCommand() *cobra.Command {
	return offline(&cobra.Command{
		Use:   "rebuild",
		Short: "Make the state file anew from what is on the disks",
		Long: `Bring back the volumes and snapshots found on the disks, under their old IDs, after the state file was lost
or damaged. A state that can still be read is added to. The old file is kept beside the new one, and no
volume's data is touched. ` + offlineHelp,
		Example: "  hostpath-csi state rebuild\n  hostpath-csi state rebuild --data-dir /srv/csi --disk fast=/mnt/nvme",
	}, func(cfg recovery.RecoveryConfig, _ []string) (doctor.Report, error) {
		return recoveryReport(recovery.Rebuild(cfg))
	})
}

func stateStartOverCommand() *cobra.Command {
	return offline(&cobra.Command{
		Use:   "start-over",
		Short: "Say that the data directory's disk is gone for good",
		Long: `With --identity-file, the driver refuses to start while the data directory has no state, since its disk may
only have failed to mount. If that disk is really gone, mount its replacement and run this. It makes a new
state, with the volumes that the other disks still hold, and deletes nothing. It is refused while the node's
state is there. ` + offlineHelp,
		Example: "  hostpath-csi state start-over --identity-file /etc/hostpath-csi/identity",
	}, func(cfg recovery.RecoveryConfig, _ []string) (doctor.Report, error) {
		return recoveryReport(recovery.StartOver(cfg))
	})
}

// recoveryReport has no failures: the state has been replaced, whatever else is amiss.
func recoveryReport(found recovery.Recovered, err error) (doctor.Report, error) {
	if found.SetAside != "" {
		found.Notes = append(found.Notes, "the old file is kept as "+found.SetAside)
	}
	report := doctor.Contents(found)
	for i := range report {
		if report[i].Level == doctor.Fail {
			report[i].Level = doctor.Note
		}
	}
	return append(report, doctor.Finding{Level: doctor.OK, Check: "driver", Text: "can be started now"}), err
}
