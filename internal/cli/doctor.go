package cli

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/doctor"
	"github.com/hostpath-csi/hostpath-csi/internal/server"
)

const doctorTimeout = time.Minute

func doctorCommand() *cobra.Command {
	var settings doctor.Settings
	var json jsonFlag
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check this node, and give the fix for what is wrong",
		Long: `Check the kernel, mount propagation, loop devices, tools, each disk's quotas and reflinks, plugins, peers,
the state, volumes and their standbys, data without a record, restic and the repository for backups. Nothing is
changed. Run it as the driver's user, and in its container if it has one.
A note marks a feature that you may not need; a FAIL gives exit code 1.

A running driver is asked for its own settings. For a stopped one, give the flags that it runs with, or
their twins in the environment.`,
		Example: "  hostpath-csi doctor\n  hostpath-csi doctor --data-dir /srv/csi --disk fast=/mnt/nvme",
		Args:    operands,
		PreRunE: applyEnvironment,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			want := wanted(cmd)
			// A data directory names a driver too, and another one's health would be the wrong answer.
			want.named = want.named || cmd.Flags().Changed("data-dir")
			settings.Endpoint = want.endpoint
			if settings.PluginDir, err = filepath.Abs(settings.PluginDir); err != nil {
				return err
			}
			if err := settings.Backups.Check(); err != nil {
				return failf(exitInvalid, "%v", err)
			}
			report, err := examine(cmd.Context(), want, settings)
			if err != nil {
				return err
			}
			return printReport(cmd, json, report)
		},
	}
	bindEndpoint(cmd)
	json.bind(cmd)
	f := cmd.Flags()
	bindLayout(f, &settings.Layout)
	f.StringVar(&settings.PluginDir, "plugin-dir", server.DefaultPluginDir(), "the `DIR` of executable plugins")
	f.StringVar(&settings.Peers, "peers", "", "the other `NODES`, as for serve")
	f.StringVar(&settings.PeerSecretFile, "peer-secret-file", "", "the `FILE` of the secrets that nodes share")
	bindBackups(f, &settings.Backups)
	return cmd
}

func examine(ctx context.Context, want wantedDriver, settings doctor.Settings) (doctor.Report, error) {
	c, err := dial(ctx, want)
	if errors.Is(err, errNoDriver) {
		return doctor.Stopped(ctx, settings), nil
	} else if err != nil {
		return nil, failf(exitUnavailable, "%v", err)
	}
	defer c.close()
	driver, err := c.describeDriver(ctx)
	if err != nil {
		return nil, failf(exitUnavailable, "the driver listens, but does not answer (%s): read its log, and the kernel's for a disk that hangs", message(err))
	}
	return doctor.Running(ctx, driver), nil
}

func (c *client) describeDriver(ctx context.Context) (d doctor.Driver, err error) {
	ctx, cancel := context.WithTimeout(ctx, doctorTimeout)
	defer cancel()
	cluster, err := c.admin.ListNodes(ctx, &adminpb.ListNodesRequest{})
	if err != nil {
		return d, err
	}
	d.Nodes = cluster.GetNodes()
	if d.Inventory, err = c.admin.GetInventory(ctx, &adminpb.GetInventoryRequest{Strays: true}); d.Inventory.GetKey() != "" {
		d.Volumes, err = c.volumesOn(ctx, "", query{status: true})
		if err == nil {
			d.Snapshots, err = c.snapshotsOn(ctx, "", query{})
		}
		d.Repository, _ = c.admin.TendRepository(ctx, &adminpb.TendRepositoryRequest{}) // An earlier release has none.
	}
	if len(d.Nodes) > 1 {
		answers, silence := gatherFrom(ctx, d.Nodes, c.volumesOn, query{}) // A silent node is a finding of its own.
		d.Everywhere, d.Volumes = bestAnswers(answers), markSilentHomes(bestAnswers(d.Volumes), silence)
	}
	return d, err
}

func printReport(cmd *cobra.Command, json jsonFlag, report doctor.Report) error {
	var rows [][]string
	for _, finding := range report {
		level, check := string(finding.Level), finding.Check
		for line := range strings.SplitSeq(finding.Text, "\n") {
			rows = append(rows, []string{level, check, line})
			level, check = " ", " "
		}
	}
	if err := json.table(cmd, report, rows); err != nil {
		return err
	}
	if n := report.Failures(); n > 0 {
		return fmt.Errorf("%d of %d checks failed", n, len(report))
	}
	return nil
}
