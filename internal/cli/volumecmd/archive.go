package volumecmd

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/archive"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/complete"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
)

func importCommand() *cobra.Command {
	var flags volumeFlags
	var dir, claim string
	cmd := &cobra.Command{
		Use:   "import NAME [FILE]",
		Short: "Create a volume from a tar archive or a directory",
		Long: `Create a volume from a tar archive, made by "volume export" or by tar, and plain or compressed by gzip,
zstd, xz or bzip2. Without FILE, or with -, it is read from standard input. With --block the archive
holds the one file volume.img.
An archive that is cut off, too large or reaches outside the volume leaves no volume,
and a name in use is refused.

With --from-dir the volume gets a copy of a directory, with its owners, modes, times, links, holes and
attributes. The directory is left as it is. Stop its workload first: if it changes during the copy, or has
a mount inside it, no volume is made. Through "kubectl hostpath" or "nomad-hostpath", DIR is on the node
of --node, as its driver sees it.

` + display.SizeHelp,
		Example: `  hostpath-csi volume import notes notes.tar --size 1GiB
  hostpath-csi volume import notes notes.tar.gz --size 1GiB --plugin image
  hostpath-csi volume import pgdata --from-dir /srv/pgdata --size 50G --plugin image
  ssh old tar -C /srv/notes --xattrs --sparse -c . | hostpath-csi volume import notes --size 50G`,
	}
	flags.bind(cmd, "the least size, which must hold the data (default 1GiB; with --block, the image's; with --from-dir, enough for it and half as much again)")
	cmd.Flags().StringVar(&dir, archive.FromDirFlag, "", "copy this `DIR` instead of reading an archive")
	cmd.Flags().StringVar(&claim, "claim", "", "the Kubernetes claim that it is meant for, as `NAMESPACE/NAME`; commands, metrics and its manifest then go by that")
	cmd.MarkFlagsMutuallyExclusive(archive.FromDirFlag, "block")
	_ = cmd.RegisterFlagCompletionFunc(archive.FromDirFlag, complete.Dirs)
	command.BindNode(cmd, "create it on this `NODE` (default: the driver's own)")
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		isFromDir := cmd.Flags().Changed(archive.FromDirFlag)
		if isFromDir && len(args) > 1 {
			return exit.Errorf(exit.Invalid, "give either a FILE or --%s, not both", archive.FromDirFlag)
		}
		spec, err := importSpec(cmd.Context(), c, args[0], claim, &flags)
		if err != nil {
			return err
		}
		var volume *adminpb.Volume
		if isFromDir {
			volume, err = archive.ImportDirectory(cmd, c, spec, dir)
		} else {
			volume, err = archive.ImportFile(cmd, c, spec, archive.FileArgument(args))
		}
		if err != nil {
			return err
		}
		return command.AnnounceVolume(cmd, volume)
	})
}

// claimForm is what Kubernetes allows for a namespace and for the name of a claim.
var claimForm = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?/[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$`)

func importSpec(ctx context.Context, c *client.Client, name, claim string, flags *volumeFlags) (*adminpb.ImportSpec, error) {
	parameters, err := flags.parameters(false)
	if err != nil {
		return nil, err
	}
	if claim != "" {
		if !claimForm.MatchString(claim) {
			return nil, exit.Errorf(exit.Invalid, "--claim is %q: give NAMESPACE/NAME, as in default/data", claim)
		}
		namespace, _, _ := strings.Cut(claim, "/")
		parameters["namespace"] = cmp.Or(parameters["namespace"], namespace)
	}
	if err := c.CheckNameIsFree(ctx, name, "an import never writes into one: choose another name"); err != nil {
		return nil, err
	}
	return &adminpb.ImportSpec{
		Node: c.Scope, Name: name, Claim: claim, Bytes: int64(flags.size), Block: flags.block, Filesystem: flags.filesystem, Parameters: parameters,
	}, nil
}

func exportCommand() *cobra.Command {
	var out archive.ExportFlags
	var fuzzy bool
	cmd := &cobra.Command{
		Use:   "export VOLUME [FILE]",
		Short: "Write a volume's files as a tar archive",
		Long: `Write a volume's files as a tar archive, with owners, modes, times, links, holes and extended
attributes. A raw block volume gives an archive of one image. Unless the volume can be snapshotted while
in use, the export fails if the data changes meanwhile: then stop the workload.

` + archive.ExportHelp,
		Example: "  hostpath-csi volume export notes notes.tar.zst\n  hostpath-csi volume export notes | ssh backup 'cat >notes.tar'",
	}
	out.Bind(cmd)
	cmd.Flags().BoolVar(&fuzzy, "fuzzy", false, "go on although files change; the archive may then be inconsistent")
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		if err := out.Choose(args); err != nil {
			return err
		}
		volume, err := c.FindVolume(cmd.Context(), client.Query{Match: args[0]})
		if err != nil {
			return err
		}
		return out.Download(cmd, "Exporting", fmt.Sprintf("Exported volume %q", volume.GetName()), func() (archive.Stream, error) {
			return c.Admin.Export(cmd.Context(), &adminpb.ExportRequest{VolumeId: volume.GetId(), Fuzzy: fuzzy})
		})
	})
}
