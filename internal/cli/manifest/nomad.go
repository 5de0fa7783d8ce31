package manifest

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"text/template"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/homes"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// DefaultPluginID is the ID that the shipped Nomad job gives the driver.
const DefaultPluginID = "hostpath"

// Nomad describes a volume specification. Only PluginID is required.
type Nomad struct {
	PluginID  string
	Namespace string
	ID        string // what jobs give as their volume's source
}

// specification fills nomadLayout.
type specification struct {
	Nomad
	Name, ExternalID string
	Capacity         string
	AccessModes      []string
	AttachmentMode   string
	Filesystem       string
	TopologyKey      string
	Nodes            []string
}

// The block mount_options is there even if it is empty, because Nomad needs it to expand a volume that is in use.
const nomadLayout = `type        = "csi"
plugin_id   = {{quote .PluginID}}
{{- with .Namespace}}
namespace   = {{quote .}}
{{- end}}
id          = {{quote .ID}}
name        = {{quote .Name}}
external_id = {{quote .ExternalID}}
{{with .Capacity}}
capacity_min = {{quote .}}
{{end}}
{{- range .AccessModes}}
capability {
  access_mode     = {{quote .}}
  attachment_mode = {{quote $.AttachmentMode}}
}
{{end}}
mount_options {
{{- with .Filesystem}}
  fs_type = {{quote .}}
{{end -}}
}

topology_request {
  required {
{{- range .Nodes}}
    topology {
      segments = { {{quote $.TopologyKey}} = {{quote .}} }
    }
{{- end}}
  }
}
`

// Render returns a specification for "nomad volume register".
func (n Nomad) Render(v *adminpb.Volume) (string, error) {
	namespace, id := knownAs(v)
	if volume.IsNomadNamespace(v.GetOwner()) {
		namespace = v.GetOwner()
	} else if v.GetClaim() != "" || !volume.IsNomadNamespace(namespace) {
		namespace = "" // Nomad then takes that of the command.
	}
	if !isNomadID(id) {
		id = plainName(id, v.GetId())
	}
	n.Namespace, n.ID = cmp.Or(n.Namespace, namespace), cmp.Or(n.ID, id)
	if err := n.check(); err != nil {
		return "", err
	}
	spec := specification{
		Nomad: n, Name: v.GetName(), ExternalID: v.GetId(), Filesystem: v.GetFilesystem(), TopologyKey: ident.TopologyKey, Nodes: homes.UsableNodes(v),
		AccessModes: accessModes(v), AttachmentMode: "file-system",
	}
	if v.GetBlock() {
		// Nomad refuses to register raw block with more than one capability, even if the driver confirms them all.
		spec.AccessModes, spec.AttachmentMode = spec.AccessModes[:1], "block-device"
	}
	if v.GetBytes() > 0 && !isStatic(v) {
		spec.Capacity = exactSize(v.GetBytes()) + "B"
	}
	layout := template.Must(template.New("nomad").Funcs(template.FuncMap{"quote": quoteHCL}).Parse(nomadLayout))
	var text strings.Builder
	err := layout.Execute(&text, spec)
	return text.String(), err
}

// accessModes returns all that the volume supports, the likeliest first, since the driver does not record which were asked for.
func accessModes(v *adminpb.Volume) []string {
	single := []string{"single-node-writer", "single-node-reader-only"}
	if v.GetShared() {
		return append([]string{"multi-node-multi-writer", "multi-node-single-writer", "multi-node-reader-only"}, single...)
	}
	return single
}

func (n Nomad) check() error {
	switch {
	case n.PluginID == "":
		return errors.New("the plugin ID is empty: give one from \"nomad plugin status\"")
	case n.Namespace != "" && !volume.IsNomadNamespace(n.Namespace):
		return fmt.Errorf("%q cannot be a Nomad namespace: give up to 128 letters, digits and hyphens", n.Namespace)
	case !isNomadID(n.ID):
		return fmt.Errorf("Nomad's commands cannot reach a volume with the ID %q: give printable text without /, ?, # and %%", n.ID) //nolint:staticcheck // It starts with a name.
	}
	return nil
}

// quoteHCL writes text as a string of HCL 1, in which Nomad reads volume specifications. That version's library has no
// writer, and HCL 2's writes "$${", which HCL 1 would keep as it is. An escape by number is plain text in both.
func quoteHCL(text string) string {
	return strings.NewReplacer("${", `\u0024{`, "%{", `\u0025{`).Replace(strconv.Quote(text))
}
