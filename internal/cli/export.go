package cli

import (
	"fmt"

	"github.com/spf13/cobra"
	"google.golang.org/grpc"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
)

const exportHelp = `FILE appears only when it is whole, readable by its owner alone. It is compressed if its name ends in .gz,
.tgz, .zst, .xz or .bz2. Without FILE, or with -, the archive goes to standard output, which may not be a
terminal; then check the exit code.`

// exportFlags are what the export of a volume and of a snapshot have in common.
type exportFlags struct {
	outFile
	compress string
}

func (f *exportFlags) bind(cmd *cobra.Command) {
	f.outFile.bind(cmd)
	cmd.Flags().StringVar(&f.compress, "compress", "", "the `METHOD`: gzip, zstd, xz, bzip2 or none (default: as FILE's name says)")
	bindNode(cmd, lookOnNode)
}

func (f *exportFlags) choose(args []string) (err error) {
	f.path = fileArgument(args)
	f.compressor, err = compressorFor(f.compress, f.path)
	return err
}

func volumeExportCommand() *cobra.Command {
	var out exportFlags
	var fuzzy bool
	cmd := &cobra.Command{
		Use:   "export VOLUME [FILE]",
		Short: "Write a volume's files as a tar archive",
		Long: `Write a volume's files as a tar archive, with owners, modes, times, links, holes and extended
attributes. A raw block volume gives an archive of one image. Unless the volume can be snapshotted while
in use, the export fails if the data changes meanwhile: then stop the workload.

` + exportHelp,
		Example:           "  hostpath-csi volume export notes notes.tar.zst\n  hostpath-csi volume export notes | ssh backup 'cat >notes.tar'",
		ValidArgsFunction: completeInOrder(complete(volumeNames), completeFiles),
	}
	out.bind(cmd)
	cmd.Flags().BoolVar(&fuzzy, "fuzzy", false, "go on although files change; the archive may then be inconsistent")
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		if err := out.choose(args); err != nil {
			return err
		}
		volume, err := c.findVolume(cmd.Context(), query{match: args[0]})
		if err != nil {
			return err
		}
		return out.download(cmd, "Exporting", fmt.Sprintf("Exported volume %q", volume.GetName()), func() (grpc.ServerStreamingClient[wire.Chunk], error) {
			return c.admin.Export(cmd.Context(), &adminpb.ExportRequest{VolumeId: volume.GetId(), Fuzzy: fuzzy})
		})
	})
}

func snapshotExportCommand() *cobra.Command {
	var out exportFlags
	cmd := &cobra.Command{
		Use:               "export SNAPSHOT [FILE]",
		Short:             "Write a snapshot's files as a tar archive",
		Long:              "Write a snapshot's files as a tar archive, which \"volume import\" takes.\n\n" + exportHelp,
		Example:           "  hostpath-csi snapshot export notes-monday notes-monday.tar.gz",
		ValidArgsFunction: completeInOrder(complete(snapshotNames), completeFiles),
	}
	out.bind(cmd)
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		if err := out.choose(args); err != nil {
			return err
		}
		snapshot, err := c.findSnapshot(cmd.Context(), query{match: args[0]})
		if err != nil {
			return err
		}
		err = out.download(cmd, "Exporting", fmt.Sprintf("Exported snapshot %q", snapshot.GetName()), func() (grpc.ServerStreamingClient[wire.Chunk], error) {
			return c.admin.ExportSnapshot(cmd.Context(), &adminpb.ExportSnapshotRequest{SnapshotId: snapshot.GetId()})
		})
		return needsUpgrade(err, "export a snapshot")
	})
}
