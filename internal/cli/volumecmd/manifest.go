package volumecmd

import (
	"cmp"
	"context"
	"io"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/manifest"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const (
	forKubernetes = "kubernetes"
	forNomad      = "nomad"
)

// manifestFlags say what a manifest is for, and override what it would take from the volume.
type manifestFlags struct {
	orchestrator, namespace, name string
	storageClass, reclaimPolicy   string
	pluginID                      string
}

func (f *manifestFlags) bind(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&f.orchestrator, "for", "", "the `ORCHESTRATOR`: kubernetes or nomad (required)")
	flags.StringVar(&f.name, "name", "", "the `NAME` of the claim, or the volume's ID in Nomad (default: its old claim's name, else its own)")
	flags.StringVar(&f.namespace, "namespace", "", "the `NAMESPACE` to put it in (default: its owner, else the one that it was made for)")
	flags.StringVar(&f.storageClass, "storage-class", "", "Kubernetes: the claim's `CLASS`, without which it cannot be expanded")
	flags.StringVar(&f.reclaimPolicy, "reclaim-policy", manifest.Retain, "Kubernetes: the `POLICY` Retain, or Delete to delete the volume with its claim")
	flags.StringVar(&f.pluginID, "plugin-id", manifest.DefaultPluginID, "Nomad: the `ID` in the csi_plugin block of the driver's job")
	_ = cmd.MarkFlagRequired("for")
	_ = cmd.RegisterFlagCompletionFunc("for", cobra.FixedCompletions([]string{forKubernetes, forNomad}, cobra.ShellCompDirectiveNoFileComp))
	_ = cmd.RegisterFlagCompletionFunc("reclaim-policy", cobra.FixedCompletions([]string{manifest.Retain, manifest.Delete}, cobra.ShellCompDirectiveNoFileComp))
}

func (f *manifestFlags) check(cmd *cobra.Command) error {
	var foreign []string
	switch f.orchestrator {
	case forKubernetes:
		foreign = []string{"plugin-id"}
	case forNomad:
		foreign = []string{"storage-class", "reclaim-policy"}
	default:
		return exit.Errorf(exit.Invalid, "--for is %q: give %s or %s", f.orchestrator, forKubernetes, forNomad)
	}
	for _, flag := range foreign {
		if cmd.Flags().Changed(flag) {
			return exit.Errorf(exit.Invalid, "--%s means nothing with --for %s: leave it out", flag, f.orchestrator)
		}
	}
	return nil
}

func (f *manifestFlags) renderer(ctx context.Context, c *client.Client) (func(*adminpb.Volume) (string, error), error) {
	if f.orchestrator == forNomad {
		return manifest.Nomad{PluginID: f.pluginID, Namespace: f.namespace, ID: f.name}.Render, nil
	}
	info, err := c.Identity.GetPluginInfo(ctx, &csi.GetPluginInfoRequest{})
	return manifest.Kubernetes{
		Driver: info.GetName(), Namespace: f.namespace, Name: f.name, StorageClass: f.storageClass, ReclaimPolicy: f.reclaimPolicy,
	}.Render, err
}

func manifestCommand() *cobra.Command {
	var flags manifestFlags
	cmd := &cobra.Command{
		Use:   "manifest VOLUME",
		Short: "Print what makes Kubernetes or Nomad use a volume that it does not know",
		Long: `Print what makes Kubernetes or Nomad use a volume that it does not know, as after an undelete, an import
or a restore: a PersistentVolume and its claim, or a specification to register. It names every home of
the volume, but the target of a move that has not ended. Nothing is changed.

A name that the orchestrator would refuse is cut down to its letters and digits, so db[0] gives the claim db-0.
If a workload has made itself a new claim or volume of that name meanwhile, remove that first, or give --name.
Give it to "kubectl create": after "kubectl apply", applying the workload's own file for the claim would fail.
The driver does not record mount options: add any that the volume had.

` + command.ReferenceHelp,
		Example: `  hostpath-csi volume manifest shop/data --for kubernetes --storage-class hostpath-ext4 | kubectl create -f -
  hostpath-csi volume manifest notes --for nomad | nomad volume register -`,
	}
	flags.bind(cmd)
	command.BindNode(cmd, command.LookOnNode)
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, args []string) error {
		if err := flags.check(cmd); err != nil {
			return err
		}
		found, err := c.FindVolume(cmd.Context(), client.Query{Match: args[0]})
		if err != nil {
			return err
		}
		if found.GetInline() {
			return exit.Errorf(exit.Conflict, "volume %q is inline, and goes with its pod: to keep its data, copy it with \"hostpath-csi volume create NAME --from %s\"", found.GetName(), found.GetId())
		}
		render, err := flags.renderer(cmd.Context(), c)
		if err != nil {
			return err
		}
		text, err := render(found)
		if err != nil {
			return exit.Errorf(exit.Invalid, "%v", err)
		}
		if flags.orchestrator == forKubernetes && flags.storageClass == "" && found.GetPlugin() != volume.StaticName {
			command.Remark(cmd, "This claim has no storage class, so it can never be expanded. --storage-class gives it one.")
		}
		if owner := found.GetOwner(); flags.orchestrator == forNomad && !slices.Contains([]string{"", volume.Everyone}, owner) && cmp.Or(flags.namespace, owner) != owner {
			command.Remark(cmd, "This volume belongs to the namespace %s. Jobs in %s can mount it after \"hostpath-csi volume give %s %[2]s\".", owner, flags.namespace, found.GetId())
		}
		_, err = io.WriteString(cmd.OutOrStdout(), text)
		return err
	})
}
