package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// volumeSize is the flag --size.
type volumeSize struct{ *display.Size }

// Set asks for the unit of a number that is too small to be meant as bytes.
func (s volumeSize) Set(text string) error {
	bytes, err := volume.ParseSizeWithUnit(text)
	if err == nil {
		*s.Size = display.Size(bytes)
	}
	return err
}

// volumeFlags describe a new volume.
type volumeFlags struct {
	size       display.Size
	plugin     string
	params     []string
	block      bool
	filesystem string
	json       jsonFlag
}

func (f *volumeFlags) bind(cmd *cobra.Command, sizeUsage string) {
	flags := cmd.Flags()
	flags.Var(volumeSize{&f.size}, "size", sizeUsage)
	flags.StringVar(&f.plugin, "plugin", "", "the `PLUGIN` that makes the storage (default mkdir; image with --block or --fs)")
	flags.StringArrayVar(&f.params, "param", nil, "a parameter for the driver or the plugin, as `KEY=VALUE`; repeatable")
	flags.BoolVar(&f.block, "block", false, "a raw block device, without a filesystem")
	flags.StringVar(&f.filesystem, "fs", "", "the `FILESYSTEM` to make in an image or on a plugin's device: ext4 (default) or xfs")
	cmd.MarkFlagsMutuallyExclusive("block", "fs")
	f.json.bind(cmd)
	_ = cmd.RegisterFlagCompletionFunc("plugin", complete(pluginNames))
	_ = cmd.RegisterFlagCompletionFunc("fs", cobra.FixedCompletions([]string{"ext4", "xfs"}, cobra.ShellCompDirectiveNoFileComp))
}

func (f *volumeFlags) parameters(hasSource bool) (map[string]string, error) {
	pairs := f.params
	if f.plugin != "" {
		pairs = append(pairs, "plugin="+f.plugin)
	}
	parameters, err := parseParameters(pairs)
	// The driver's default is a directory, which would ignore the filesystem that was asked for.
	if err == nil && f.filesystem != "" && !hasSource && parameters["plugin"] == "" && parameters["path"] == "" {
		parameters["plugin"] = volume.DefaultImagePlugin
	}
	return parameters, err
}

func parseParameters(pairs []string) (map[string]string, error) {
	parameters := map[string]string{}
	for _, pair := range pairs {
		key, value, ok := strings.Cut(pair, "=")
		if !ok || key == "" {
			return nil, failf(exitInvalid, "--param %q is not of the form KEY=VALUE", pair)
		}
		if earlier, given := parameters[key]; given && earlier != value {
			return nil, failf(exitInvalid, "parameter %q is given twice, as %q and as %q", key, earlier, value)
		}
		parameters[key] = value
	}
	return parameters, nil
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

func volumeCreateCommand() *cobra.Command {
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
	_ = cmd.RegisterFlagCompletionFunc("from", complete(snapshotNames, volumeNames))
	bindNode(cmd, "create it on this `NODE`")
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		req, err := createRequest(cmd.Context(), c, args[0], from, &flags)
		if err != nil {
			return err
		}
		// Only for the remark below, so a node that is silent does not matter.
		var before []*adminpb.Volume
		if from != "" {
			before, _ = gather(cmd.Context(), c, c.volumesOn, query{match: args[0]})
		}
		create := func(ctx context.Context) (*csi.CreateVolumeResponse, error) {
			return c.controller.CreateVolume(ctx, req)
		}
		created, err := patiently(cmd, "Creating", create)
		if c.isSilence(err) && c.avoidSilentNodes(cmd.Context(), req) {
			created, err = patiently(cmd, "Creating", create)
		}
		if err != nil {
			return err
		}
		volume, err := c.findVolume(cmd.Context(), query{match: created.GetVolume().GetVolumeId()})
		if err != nil {
			return err
		}
		if slices.ContainsFunc(before, func(v *adminpb.Volume) bool { return v.GetId() == volume.GetId() }) {
			remark(cmd, "Nothing was copied now: this volume was made at %s.", localTime(fromUnix(volume.GetCreated())))
		}
		return announce(cmd, flags.json, volume)
	})
}

// avoidSilentNodes confines a create to the nodes that answer, and reports whether that leaves any out.
func (c *client) avoidSilentNodes(ctx context.Context, req *csi.CreateVolumeRequest) bool {
	cluster, _ := c.admin.ListNodes(ctx, &adminpb.ListNodesRequest{})
	answering, silence := gatherFrom(ctx, cluster.GetNodes(), func(_ context.Context, key string, _ query) ([]*csi.Topology, error) {
		return topology(key), nil
	}, query{})
	if len(answering) == 0 || silence == nil {
		return false
	}
	req.AccessibilityRequirements = &csi.TopologyRequirement{Requisite: answering, Preferred: req.GetAccessibilityRequirements().GetPreferred()}
	return c.tolerate(silence, req.GetName()) == nil
}

func announce(cmd *cobra.Command, json jsonFlag, volume *adminpb.Volume) error {
	view := viewVolume(volume)
	text := fmt.Sprintf("Volume %q is ready: %s, plugin %s, size %s.", view.Name, view.ID, view.Plugin, view.size())
	if !view.isAtBirthplace() {
		text += " " + whereabouts(volume)
	}
	return json.line(cmd, view, "%s", text)
}

func createRequest(ctx context.Context, c *client, name, from string, flags *volumeFlags) (*csi.CreateVolumeRequest, error) {
	if err := checkName(name); err != nil {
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
		source, err := c.findSourceOrBackup(ctx, from)
		if err != nil {
			return nil, err
		}
		req.VolumeContentSource = contentSource(source)
		block = block || source.GetBlock() && flags.filesystem == ""
	}
	req.VolumeCapabilities = []*csi.VolumeCapability{capability(block, flags.filesystem)}
	_, isMember := ident.ParseMember(name)
	req.AccessibilityRequirements, err = placement(ctx, c, from == "" && !isMember && ctx.Value(remoteKey{}) == nil)
	return req, err
}

func contentSource(source named) *csi.VolumeContentSource {
	if _, ok := source.(*adminpb.Snapshot); ok {
		return &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{
			Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: source.GetId()},
		}}
	}
	return &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{
		Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: source.GetId()},
	}}
}

func topology(key string) []*csi.Topology {
	return []*csi.Topology{{Segments: map[string]string{ident.TopologyKey: key}}}
}

// placement may prefer the driver's own node, so that "volume mount" can follow.
func placement(ctx context.Context, c *client, preferOwn bool) (*csi.TopologyRequirement, error) {
	if c.scope != "" {
		// A mistyped node deserves a better answer than that there is no room.
		_, err := c.admin.GetInventory(ctx, &adminpb.GetInventoryRequest{Node: c.scope})
		return &csi.TopologyRequirement{Requisite: topology(c.scope)}, err
	}
	key, err := c.localKey(ctx)
	if key == "" || !preferOwn {
		return nil, err
	}
	return &csi.TopologyRequirement{Preferred: topology(key)}, nil
}
