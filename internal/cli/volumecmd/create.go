package volumecmd

import (
	"context"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/complete"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/view"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// volumeFlags describe a new volume.
type volumeFlags struct {
	size       display.Size
	plugin     string
	params     []string
	block      bool
	filesystem string
}

func (f *volumeFlags) bind(cmd *cobra.Command, sizeUsage string) {
	flags := cmd.Flags()
	flags.Var(&f.size, "size", sizeUsage)
	flags.StringVar(&f.plugin, "plugin", "", "the `PLUGIN` that makes the storage (default mkdir; image with --block or --fs)")
	flags.StringArrayVar(&f.params, "param", nil, "a parameter for the driver or the plugin, as `KEY=VALUE`; repeatable")
	flags.BoolVar(&f.block, "block", false, "a raw block device, without a filesystem")
	flags.StringVar(&f.filesystem, "fs", "", "the `FILESYSTEM` to make in an image or on a plugin's device: ext4 (default) or xfs")
	cmd.MarkFlagsMutuallyExclusive("block", "fs")
	command.BindJSON(cmd)
	_ = cmd.RegisterFlagCompletionFunc("plugin", complete.Plugins)
	_ = cmd.RegisterFlagCompletionFunc("fs", cobra.FixedCompletions([]string{"ext4", "xfs"}, cobra.ShellCompDirectiveNoFileComp))
}

func (f *volumeFlags) parameters(hasSource bool) (map[string]string, error) {
	pairs := f.params
	if f.plugin != "" {
		pairs = append(pairs, "plugin="+f.plugin)
	}
	parameters, err := command.ParseParameters(pairs)
	// The driver's default is a directory, which would ignore the filesystem that was asked for.
	if err == nil && f.filesystem != "" && !hasSource && parameters["plugin"] == "" && parameters["path"] == "" {
		parameters["plugin"] = volume.DefaultImagePlugin
	}
	return parameters, err
}

func capability(block bool, filesystem string) *csi.VolumeCapability {
	c := &csi.VolumeCapability{
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER},
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: filesystem}},
	}
	if block {
		c.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
	}
	return c
}

func createCommand() *cobra.Command {
	var flags volumeFlags
	var from string
	cmd := &cobra.Command{
		Use:   "create NAME",
		Short: "Create a volume, empty or from a snapshot, a backup or another volume",
		Long: `Create a volume. Repeating the command changes nothing. It goes to the node of --node, else to the
source's or to the driver's own if there is room, else to any node with room. Names that differ only in
an index, as db[0] and db[1] do, go to different nodes.
The plugin mkdir does not enforce the size; quota and image do.

` + display.SizeHelp,
		Example: `  hostpath-csi volume create notes --size 1GiB
  hostpath-csi volume create pgdata --size 20G --plugin image --fs xfs --param uid=999
  hostpath-csi volume create orders --size 20G --plugin image --param standbys=1
  hostpath-csi volume create photos --param path=/srv/photos
  hostpath-csi volume create notes-copy --from notes-monday --node db2`,
	}
	flags.bind(cmd, "the least size (default: the source's, else 1GiB)")
	cmd.Flags().StringVar(&from, "from", "", "copy this `SOURCE`: a snapshot or a volume by name or ID, or a backup by ID; it also gives the plugin and --block")
	_ = cmd.RegisterFlagCompletionFunc("from", complete.Sources)
	command.BindNode(cmd, "create it on this `NODE`")
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		req, err := createRequest(cmd.Context(), c, args[0], from, &flags)
		if err != nil {
			return err
		}
		// Only for the remark below, so a node that is silent does not matter.
		var before []*adminpb.Volume
		if from != "" {
			before, _ = client.Gather(cmd.Context(), c, c.VolumesOn, client.Query{Match: args[0]})
		}
		created, err := command.Call(cmd, "Creating", c.Controller.CreateVolume, req)
		if c.IsSilence(err) && c.AvoidSilentNodes(cmd.Context(), req) {
			created, err = command.Call(cmd, "Creating", c.Controller.CreateVolume, req)
		}
		if err != nil {
			return err
		}
		volume, err := c.FindVolume(cmd.Context(), client.Query{Match: created.GetVolume().GetVolumeId()})
		if err != nil {
			return err
		}
		if slices.ContainsFunc(before, func(v *adminpb.Volume) bool { return v.GetId() == volume.GetId() }) {
			command.Remark(cmd, "Nothing was copied now: this volume was made at %s.", view.LocalTime(view.FromUnix(volume.GetCreated())))
		}
		return command.AnnounceVolume(cmd, volume)
	})
}

func createRequest(ctx context.Context, c *client.Client, name, from string, flags *volumeFlags) (*csi.CreateVolumeRequest, error) {
	if err := client.CheckName(name); err != nil {
		return nil, err
	}
	parameters, err := flags.parameters(from != "")
	if err != nil {
		return nil, err
	}
	req := &csi.CreateVolumeRequest{Name: name, Parameters: parameters}
	if flags.size > 0 {
		req.CapacityRange = &csi.CapacityRange{RequiredBytes: int64(flags.size)}
	}
	block := flags.block
	if from != "" {
		source, err := c.FindSourceOrBackup(ctx, from)
		if err != nil {
			return nil, err
		}
		req.VolumeContentSource = client.ContentSource(source)
		block = block || source.GetBlock() && flags.filesystem == ""
	}
	req.VolumeCapabilities = []*csi.VolumeCapability{capability(block, flags.filesystem)}
	_, isMember := ident.ParseMember(name)
	req.AccessibilityRequirements, err = client.Placement(ctx, c, from == "" && !isMember && !command.IsRemote(ctx))
	return req, err
}
