package cli

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// volumeView is a volume as --json gives it.
type volumeView struct {
	ID         string            `json:"id"`
	Name       string            `json:"name"`
	Node       string            `json:"node"`  // its primary's
	Homes      []homeView        `json:"homes"` // the primary first
	Namespace  string            `json:"namespace"`
	Claim      string            `json:"claim"` // NAMESPACE/NAME of its Kubernetes claim, or of its registration in Nomad
	Owner      string            `json:"owner"` // the Nomad namespace that may mount it, or * for all
	Plugin     string            `json:"plugin"`
	Parameters map[string]string `json:"parameters"`
	Disk       string            `json:"disk"`
	Path       string            `json:"path"`
	Bytes      display.Size      `json:"bytes"`
	Enforced   bool              `json:"enforced"`
	Block      bool              `json:"block"`
	Filesystem string            `json:"filesystem"`
	Shared     bool              `json:"shared"`
	Source     string            `json:"source"`
	Created    time.Time         `json:"created,omitzero"`
	Usage      *usageView        `json:"usage"`
	Problems   []problemView     `json:"problems"`
	Mounts     []string          `json:"mounts"`
	Persistent []string          `json:"persistent_mounts"`
	Traffic    *trafficView      `json:"traffic"`
	LastBackup time.Time         `json:"last_backup,omitzero"`
	Verified   time.Time         `json:"last_verified,omitzero"`
	Unverified string            `json:"verify_skipped,omitempty"`
	Inline     bool              `json:"inline"`
	Deleted    time.Time         `json:"deleted,omitzero"`
	KeptUntil  time.Time         `json:"kept_until,omitzero"`
}

type usageView struct {
	UsedBytes      display.Size `json:"used_bytes"`
	AvailableBytes display.Size `json:"available_bytes"`
	UsedInodes     int64        `json:"used_inodes"`
}

// trafficView is what has reached a volume's devices since it was mounted.
type trafficView struct {
	Reads        int64        `json:"reads"`
	ReadBytes    display.Size `json:"read_bytes"`
	Writes       int64        `json:"writes"`
	WrittenBytes display.Size `json:"written_bytes"`
}

type problemView struct {
	Reason   string `json:"reason"`
	Message  string `json:"message"`
	Unusable bool   `json:"unusable"`
}

func viewVolume(v *adminpb.Volume) volumeView {
	view := volumeView{
		ID: v.GetId(), Name: v.GetName(), Node: primaryOf(v), Homes: viewHomes(v), Namespace: v.GetNamespace(), Claim: v.GetClaim(), Plugin: v.GetPlugin(),
		Parameters: map[string]string{}, Disk: v.GetDisk(), Path: v.GetPath(), Bytes: display.Size(v.GetBytes()),
		Enforced: v.GetEnforced(), Block: v.GetBlock(), Filesystem: v.GetFilesystem(), Shared: v.GetShared(),
		Source: v.GetSource(), Created: fromUnix(v.GetCreated()),
		Problems: viewProblems(v.GetProblems()), Mounts: append([]string{}, v.GetMounts()...),
		Persistent: append([]string{}, v.GetPersistentMounts()...), LastBackup: fromUnix(v.GetProtection().GetLastBackup()),
		Verified: fromUnix(v.GetProtection().GetLastVerified()), Unverified: v.GetProtection().GetVerifySkipped(),
		Owner: v.GetOwner(), Inline: v.GetInline(), Deleted: fromUnix(v.GetDeleted()), KeptUntil: fromUnix(v.GetKeptUntil()),
	}
	maps.Copy(view.Parameters, v.GetParameters())
	if u := v.GetUsage(); u != nil {
		view.Usage = &usageView{display.Size(u.GetUsedBytes()), display.Size(u.GetAvailableBytes()), u.GetUsedInodes()}
	}
	if t := v.GetTraffic(); t != nil {
		view.Traffic = &trafficView{t.GetReads(), display.Size(t.GetReadBytes()), t.GetWrites(), display.Size(t.GetWrittenBytes())}
	}
	return view
}

func viewProblems(problems []*wire.Problem) []problemView {
	views := make([]problemView, len(problems))
	for i, p := range problems {
		views[i] = problemView{p.GetReason(), p.GetMessage(), p.GetUnusable()}
	}
	return views
}

func (v volumeView) size() string {
	switch {
	case v.Bytes == 0:
		return "unlimited"
	case v.Enforced:
		return v.Bytes.String()
	default:
		return v.Bytes.String() + " (advisory)"
	}
}

func (v volumeView) used() string {
	switch {
	case v.Usage == nil || v.Block:
		return ""
	case v.Bytes == 0:
		return v.Usage.UsedBytes.String()
	default:
		return fmt.Sprintf("%s (%.0f%%)", v.Usage.UsedBytes, 100*float64(v.Usage.UsedBytes)/float64(v.Bytes))
	}
}

func (v volumeView) health() string {
	var reasons []string
	for _, problem := range v.Problems {
		if !slices.Contains(reasons, problem.Reason) {
			reasons = append(reasons, problem.Reason)
		}
	}
	return cmp.Or(strings.Join(reasons, ","), "ok")
}

// isAtBirthplace reports whether the ID says all about where a volume is.
func (v volumeView) isAtBirthplace() bool {
	return len(v.Homes) == 1 && v.Homes[0].Role == volume.PrimaryHome && v.Node == ident.Node(v.ID)
}

func volumeListCommand() *cobra.Command {
	var json jsonFlag
	var deleted bool
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List the volumes of all nodes, with usage and health",
		Long: `List the volumes of all nodes, with usage and health. The usage of a plain directory is counted in
the background, so it may lag. If a node is silent or missing, the rest is listed and the exit code is 5.

HOMES is shown once a volume has standbys or has moved. It names the primary, and then each other home with the
age of its copy. While a primary is silent, a standby answers for the volume, and knows no usage or mounts.`,
		Example: "  hostpath-csi volume list\n  hostpath-csi volume list --node db2 --json\n  hostpath-csi volume list --deleted",
	}
	json.bind(cmd)
	cmd.Flags().BoolVar(&deleted, "deleted", false, "list the volumes that can be undeleted instead")
	bindNode(cmd, "list only what has a home on this `NODE`")
	return withDriver(cmd, func(cmd *cobra.Command, c *client, _ []string) error {
		volumes, silence := c.gatherVolumes(cmd.Context(), query{status: !deleted, deleted: deleted})
		if silence != nil && len(volumes) == 0 {
			return silence
		}
		slices.SortFunc(volumes, byName)
		views := make([]volumeView, len(volumes))
		rows := [][]string{{"NAME", "CLAIM", "PLUGIN", "SIZE", "USED", "MOUNTS", "HEALTH", "HOMES", "ID"}}
		if deleted {
			rows[0][4], rows[0][5] = "DELETED", "KEPT UNTIL"
		}
		for i, volume := range volumes {
			v := viewVolume(volume)
			views[i] = v
			row := []string{v.Name, v.Claim, v.Plugin, v.size(), v.used(), strconv.Itoa(len(v.Mounts)), v.health(), briefHomes(v.Homes), v.ID}
			if deleted {
				row[4], row[5] = localTime(v.Deleted), localTime(v.KeptUntil)
			} else if !isFromPrimary(volume) && len(v.Mounts) == 0 {
				row[5] = "" // A standby does not know whether the volume is mounted.
			}
			rows = append(rows, row)
		}
		if !slices.ContainsFunc(views, func(v volumeView) bool { return !v.isAtBirthplace() }) {
			rows = withoutColumn(rows, "HOMES")
		}
		return cmp.Or(json.table(cmd, views, withoutEmptyColumn(rows, "CLAIM")), silence)
	})
}

func byName[T named](a, b T) int {
	return cmp.Or(strings.Compare(a.GetName(), b.GetName()), strings.Compare(a.GetId(), b.GetId()))
}

func volumeInspectCommand() *cobra.Command {
	var json jsonFlag
	cmd := &cobra.Command{
		Use:               "inspect VOLUME",
		Short:             "Show a volume, its homes, where it is mounted and what is wrong with it",
		Long:              "Show a volume, its homes with the age of each copy, where it is mounted and what is wrong with it.\n\n" + referenceHelp,
		Example:           "  hostpath-csi volume inspect notes\n  hostpath-csi volume inspect notes --json | jq -r .id",
		ValidArgsFunction: completeInOrder(complete(volumeNames)),
	}
	json.bind(cmd)
	bindNode(cmd, lookOnNode)
	return withDriver(cmd, func(cmd *cobra.Command, c *client, args []string) error {
		volume, err := c.findVolume(cmd.Context(), query{match: args[0], status: true})
		if err != nil {
			return err
		}
		view := viewVolume(volume)
		return json.table(cmd, view, view.details())
	})
}

func (v volumeView) details() [][]string {
	size, holds := "unlimited", "directory"
	switch {
	case v.Enforced:
		size = v.Bytes.Exact() + ", enforced"
	case v.Bytes > 0:
		size = v.Bytes.Exact() + ", advisory"
	}
	switch {
	case v.Block:
		holds = "raw block"
	case v.Filesystem != "":
		holds = v.Filesystem
	}
	rows := [][]string{
		{"Name", v.Name}, {"ID", v.ID}, {"Node", v.Node}, {"Namespace", v.Namespace}, {"Claim", v.Claim}, {"Owner", v.Owner}, {"Plugin", v.Plugin},
		{"Kind", holds}, {"Size", size}, {"Used", v.used()}, {"Disk", v.Disk}, {"Path", v.Path},
		{"Shared", strconv.FormatBool(v.Shared)}, {"Source", v.Source}, {"Created", localTime(v.Created)},
	}
	if len(v.Homes) > 1 {
		for _, home := range v.Homes {
			rows = append(rows, []string{"Home", home.detail()})
		}
	}
	for _, key := range slices.Sorted(maps.Keys(v.Parameters)) {
		rows = append(rows, []string{"Parameter", key + "=" + v.Parameters[key]})
	}
	if v.Inline {
		rows = append(rows, []string{"Inline", "it is deleted when its pod ends"})
	}
	if !v.LastBackup.IsZero() {
		rows = append(rows, []string{"Last backup", localTime(v.LastBackup)})
		verified := "never"
		if !v.Verified.IsZero() {
			verified = localTime(v.Verified)
		}
		if v.Unverified != "" {
			verified += "; the last try was skipped: " + v.Unverified
		}
		rows = append(rows, []string{"Last verified", verified})
	}
	for _, target := range v.Mounts {
		if slices.Contains(v.Persistent, target) {
			target += " (persistent)"
		}
		rows = append(rows, []string{"Mounted at", target})
	}
	if t := v.Traffic; t != nil {
		rows = append(rows, []string{"Since then", fmt.Sprintf("%s in %d reads, %s in %d writes", t.ReadBytes, t.Reads, t.WrittenBytes, t.Writes)})
	}
	rows = append(rows, []string{"Health", v.health()})
	for _, problem := range v.Problems {
		rows = append(rows, []string{"Problem", problem.Message})
	}
	return rows
}
