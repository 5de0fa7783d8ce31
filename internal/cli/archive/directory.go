package archive

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/moby/sys/mountinfo"
	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/holders"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// FromDirFlag names the flag that imports a directory.
const FromDirFlag = "from-dir"

// ImportDirectory reads the directory in this process, with the user's own view and rights, and sends it as an archive.
func ImportDirectory(cmd *cobra.Command, c *client.Client, spec *adminpb.ImportSpec, given string) (*adminpb.Volume, error) {
	dir, err := sourceDirectory(given, command.IsRemote(cmd.Context()))
	if err != nil {
		return nil, err
	}
	progress := display.StartProgress(cmd.ErrOrStderr(), "Measuring", 0)
	usage, err := tree.Measure(cmd.Context(), dir)
	progress.Stop()
	if err != nil {
		return nil, cmp.Or(cmd.Context().Err(), unreadable(dir, err))
	}
	if spec.GetBytes() > 0 && usage.Bytes > spec.GetBytes() {
		return nil, exit.Errorf(exit.Invalid, "%s holds %s, which does not fit in %s: give a larger --size, or none", dir, display.Size(usage.Bytes), display.Size(spec.GetBytes()))
	}
	spec.Bytes = cmp.Or(spec.GetBytes(), sizeFor(usage))
	if usage.Inodes == 1 {
		c.Warn(dir + " is empty: if it should not be, see that its disk is mounted and that this is the right node")
	}
	// A workload that is idle now would go on writing to the old place.
	if scan, err := holders.All(); err == nil {
		if holder := scan.OfDirectory(dir); holder != nil {
			c.Warn(dir + " is still " + holder.String() + ": what a workload writes there from now on is not imported")
		}
	}

	ctx, cancel := context.WithCancel(cmd.Context())
	defer cancel()
	archive, packed := io.Pipe()
	defer func() { _ = archive.Close() }()
	go func() { _ = packed.CloseWithError(unreadable(dir, tree.Pack(ctx, dir, packed, tree.Options{}))) }()
	progress = display.StartProgress(cmd.ErrOrStderr(), "Importing", usage.Bytes)
	defer progress.Stop()
	return upload(ctx, c, spec, io.TeeReader(archive, progress))
}

// sourceDirectory returns the real path of a directory all of whose files a copy would reach.
func sourceDirectory(given string, isRemote bool) (string, error) {
	if given == "" {
		return "", exit.Errorf(exit.Invalid, "--%s is empty: give a directory", FromDirFlag)
	}
	if isRemote && !filepath.IsAbs(given) {
		return "", exit.Errorf(exit.Invalid, "--%s names a directory on the node, so give its whole path; for one on your own machine, pipe in what tar makes of it", FromDirFlag)
	}
	dir := fspath.Resolve(given)
	switch info, err := os.Stat(dir); {
	case errors.Is(err, fs.ErrNotExist) && isRemote:
		return "", exit.Errorf(exit.NotFound, "the driver on this node sees no %s: check --node; a driver in a container sees it only under the chart's allowPaths or the job's allow_paths", dir)
	case errors.Is(err, fs.ErrNotExist):
		return "", exit.Errorf(exit.NotFound, "there is no directory %s: check its name", dir)
	case err != nil:
		return "", unreadable(dir, err)
	case !info.IsDir():
		return "", exit.Errorf(exit.Invalid, "%s is not a directory: for an archive, leave out --%s", dir, FromDirFlag)
	}
	inside, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		return m.Mountpoint == dir || !fspath.Within(m.Mountpoint, dir), false
	})
	if len(inside) > 0 {
		return "", exit.Errorf(exit.Conflict, "%s has a mount at %s, whose files would be left out: unmount it, and import it by itself", dir, inside[0].Mountpoint)
	}
	return dir, err
}

// unreadable explains why a directory could not be read. It returns nil for nil.
func unreadable(dir string, err error) error {
	switch {
	case err == nil || errors.Is(err, context.Canceled):
		return err
	case errors.Is(err, tree.ErrChanged):
		return exit.Errorf(exit.Conflict, "%s changed while it was being copied, so no volume was made: stop its workload, and run this again", dir)
	case errors.Is(err, fs.ErrPermission):
		return exit.Errorf(exit.Failed, "%v: run this as root", err)
	}
	return exit.Errorf(exit.Failed, "%v", err)
}

// sizeFor returns whole GiB that hold a tree in any kind of volume, and leave it half as much again to grow in.
func sizeFor(usage tree.Usage) int64 {
	// ext4 gets one inode for so many bytes.
	const bytesPerInode, gib = 16 << 10, 1 << 30
	needed := max(usage.Bytes, usage.Inodes*bytesPerInode)
	return max((needed+needed/2+gib-1)/gib*gib, volume.DefaultBytes)
}
