package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"regexp"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
)

const uploadChunk = 64 << 10

// fileArgument is the optional FILE after a command's first argument.
func fileArgument(args []string) string {
	if len(args) > 1 {
		return args[1]
	}
	return standardStream
}

const fromDirFlag = "from-dir"

func volumeImportCommand() *cobra.Command {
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
  hostpath-csi volume import pgdata --from-dir /srv/pgdata --size 50G --plugin image --param disk=pool
  ssh old tar -C /srv/notes --xattrs --sparse -c . | hostpath-csi volume import notes --size 50G`,
		ValidArgsFunction: completeInOrder(cobra.NoFileCompletions, completeFiles),
	}
	flags.bind(cmd, "the least size, which must hold the data (default 1GiB; with --block, the image's; with --from-dir, enough for it and half as much again)")
	cmd.Flags().StringVar(&dir, fromDirFlag, "", "copy this `DIR` instead of reading an archive")
	cmd.Flags().StringVar(&claim, "claim", "", "the Kubernetes claim that it is meant for, as `NAMESPACE/NAME`; commands, metrics and its manifest then go by that")
	cmd.MarkFlagsMutuallyExclusive(fromDirFlag, "block")
	_ = cmd.RegisterFlagCompletionFunc(fromDirFlag, completeDirs)
	bindNode(cmd, "create it on this `NODE` (default: the driver's own)")
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		isFromDir := cmd.Flags().Changed(fromDirFlag)
		if isFromDir && len(args) > 1 {
			return failf(exitInvalid, "give either a FILE or --%s, not both", fromDirFlag)
		}
		spec, err := importSpec(cmd.Context(), c, args[0], claim, &flags)
		if err != nil {
			return err
		}
		var volume *adminpb.Volume
		if isFromDir {
			volume, err = importDirectory(cmd, c, spec, dir)
		} else {
			volume, err = importArchive(cmd, c, spec, fileArgument(args))
		}
		if err != nil {
			return err
		}
		if volume.GetClaim() != claim {
			c.warn("the driver on that node is too old to record a claim: give the volume's manifest --namespace and --name")
		}
		return announce(cmd, flags.json, volume)
	})
}

func importArchive(cmd *cobra.Command, c *client, spec *adminpb.ImportSpec, path string) (_ *adminpb.Volume, err error) {
	file := os.Stdin
	if path != standardStream && !isRemote(cmd) {
		if file, err = os.Open(path); err != nil {
			return nil, err
		}
		defer func() { _ = file.Close() }()
	}
	if display.IsTerminal(file) {
		return nil, failf(exitInvalid, "there is no archive to read: give a FILE, or pipe one in")
	}
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if info.IsDir() {
		return nil, failf(exitInvalid, "%s is a directory, not an archive: give it as --%s", file.Name(), fromDirFlag)
	}
	progress := display.StartProgress(cmd.ErrOrStderr(), "Importing", info.Size())
	defer progress.Stop()
	return c.upload(cmd.Context(), spec, io.TeeReader(file, progress))
}

// claimForm is what Kubernetes allows for a namespace and for the name of a claim.
var claimForm = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?/[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$`)

func importSpec(ctx context.Context, c *client, name, claim string, flags *volumeFlags) (*adminpb.ImportSpec, error) {
	parameters, err := flags.parameters(false)
	if err != nil {
		return nil, err
	}
	if claim != "" {
		if !claimForm.MatchString(claim) {
			return nil, failf(exitInvalid, "--claim is %q: give NAMESPACE/NAME, as in default/data", claim)
		}
		namespace, _, _ := strings.Cut(claim, "/")
		parameters["namespace"] = cmp.Or(parameters["namespace"], namespace)
	}
	if err := c.checkNameIsFree(ctx, name, "an import never writes into one: choose another name"); err != nil {
		return nil, err
	}
	return &adminpb.ImportSpec{
		Node: c.scope, Name: name, Claim: claim, Bytes: int64(flags.size), Block: flags.block, Filesystem: flags.filesystem, Parameters: parameters,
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
		err := sendArchive(stream, spec, archive)
		if own, isExplained := errors.AsType[*failure](err); isExplained {
			cancel(own)
		} else if err != nil {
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
