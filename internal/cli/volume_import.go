package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/tree"
)

const uploadChunk = 64 << 10

// fileArgument is the optional FILE after a command's first argument.
func fileArgument(args []string) string {
	if len(args) > 1 {
		return args[1]
	}
	return standardStream
}

func volumeImportCommand() *cobra.Command {
	var flags volumeFlags
	cmd := &cobra.Command{
		Use:   "import NAME [FILE]",
		Short: "Create a volume from a tar archive",
		Long: `Create a volume from a tar archive, made by "volume export" or by tar, and plain or compressed by gzip,
zstd, xz or bzip2. Without FILE, or with -, it is read from standard input. With --block the archive
holds the one file volume.img.
An archive that is cut off, too large or reaches outside the volume leaves no volume,
and a name in use is refused.

` + display.SizeHelp,
		Example: `  hostpath-csi volume import notes notes.tar --size 1GiB
  hostpath-csi volume import notes notes.tar.gz --size 1GiB --plugin image
  tar -C /srv/old --xattrs --sparse -c . | hostpath-csi volume import moved --size 50G`,
		ValidArgsFunction: completeInOrder(cobra.NoFileCompletions, completeFiles),
	}
	flags.bind(cmd, "the least size, which must hold the data (default 1GiB; with --block, the image's)")
	bindNode(cmd, "create it on this `NODE` (default: the driver's own)")
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		spec, err := importSpec(cmd.Context(), c, args[0], &flags)
		if err != nil {
			return err
		}
		file := os.Stdin
		if path := fileArgument(args); path != standardStream && !isRemote(cmd) {
			if file, err = os.Open(path); err != nil {
				return err
			}
			defer func() { _ = file.Close() }()
		}
		if display.IsTerminal(file) {
			return failf(exitInvalid, "there is no archive to read: give a FILE, or pipe one in")
		}
		info, err := file.Stat()
		if err != nil {
			return err
		}
		progress := display.StartProgress(cmd.ErrOrStderr(), "Importing", info.Size())
		volume, err := c.upload(cmd.Context(), spec, io.TeeReader(file, progress))
		progress.Stop()
		if err != nil {
			return err
		}
		return announce(cmd, flags.json, volume)
	})
}

func importSpec(ctx context.Context, c *client, name string, flags *volumeFlags) (*adminpb.ImportSpec, error) {
	parameters, err := flags.parameters(false)
	if err != nil {
		return nil, err
	}
	if err := c.checkNameIsFree(ctx, name, "an import never writes into one: choose another name"); err != nil {
		return nil, err
	}
	return &adminpb.ImportSpec{
		Node: c.scope, Name: name, Bytes: int64(flags.size), Block: flags.block, Filesystem: flags.filesystem, Parameters: parameters,
	}, nil
}

func (c *client) upload(ctx context.Context, spec *adminpb.ImportSpec, archive io.Reader) (*adminpb.Volume, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stream, err := c.admin.Import(ctx)
	if err != nil {
		return nil, err
	}
	// A read from a pipe cannot be interrupted, and must not delay the driver's refusal or a signal.
	go func() {
		if err := sendArchive(stream, spec, archive); err != nil {
			cancel(failf(exitInvalid, "cannot read the archive: %v", err))
		}
	}()
	volume := new(adminpb.Volume)
	if err := stream.RecvMsg(volume); err != nil {
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	return volume, nil
}

// sendArchive ends the stream only after a good read to the end, checksum included, and the driver makes
// no volume before that. It leaves errors of the stream to the receiver, who is told their cause.
func sendArchive(stream adminpb.Admin_ImportClient, spec *adminpb.ImportSpec, archive io.Reader) error {
	archive, err := decompress(stream.Context(), archive)
	if err != nil {
		return err
	}
	if spec.GetBlock() && spec.GetBytes() == 0 {
		spec.Bytes, archive = imageSize(archive)
	}
	for sendErr := stream.Send(&adminpb.ImportRequest{Spec: spec}); sendErr == nil; {
		data := make([]byte, uploadChunk) // gRPC may still hold the last one
		n, err := archive.Read(data)
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		if sendErr = stream.Send(&adminpb.ImportRequest{Data: data[:n]}); err != nil {
			return stream.CloseSend()
		}
	}
	return nil
}

// imageSize reads ahead for the size of the image, and returns the archive as it was. It leaves judging a bad one
// to the driver.
func imageSize(archive io.Reader) (int64, io.Reader) {
	var head bytes.Buffer
	size := tree.ImageSize(io.TeeReader(archive, &head))
	return size, io.MultiReader(&head, archive)
}
