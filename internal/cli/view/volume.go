// Package view holds what --json prints of volumes, snapshots and nodes, and their text in tables.
package view

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/homes"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// Volume is a volume as --json gives it.
type Volume struct {
	ID             string            `json:"id"`
	Name           string            `json:"name"`
	Node           string            `json:"node"`  // its primary's
	Homes          []Home            `json:"homes"` // the primary first
	Namespace      string            `json:"namespace"`
	Claim          string            `json:"claim"` // NAMESPACE/NAME of its Kubernetes claim, or of its registration in Nomad
	Owner          string            `json:"owner"` // the Nomad namespace that may mount it, or * for all
	Plugin         string            `json:"plugin"`
	Parameters     map[string]string `json:"parameters"`
	Disk           string            `json:"disk"`
	Path           string            `json:"path"`
	Bytes          display.Size      `json:"bytes"`
	Enforced       bool              `json:"enforced"`
	Block          bool              `json:"block"`
	Filesystem     string            `json:"filesystem"`
	Shared         bool              `json:"shared"`
	Source         string            `json:"source"`
	Created        time.Time         `json:"created,omitzero"`
	Usage          *Usage            `json:"usage"`
	Problems       []Problem         `json:"problems"`
	Mounts         []string          `json:"mounts"`
	Persistent     []string          `json:"persistent_mounts"`
	Traffic        *Traffic          `json:"traffic"`
	LastBackup     time.Time         `json:"last_backup,omitzero"`
	Verified       time.Time         `json:"last_verified,omitzero"`
	Unverified     string            `json:"verify_skipped,omitempty"`
	CopiesVerified time.Time         `json:"copies_verified,omitzero"` // Verified is about backups
	WritesTracked  bool              `json:"writes_tracked"`
	Inline         bool              `json:"inline"`
	Remnant        string            `json:"remnant,omitempty"`
	Deleted        time.Time         `json:"deleted,omitzero"`
	KeptUntil      time.Time         `json:"kept_until,omitzero"`
}

// Usage is how full a volume is.
type Usage struct {
	UsedBytes      display.Size `json:"used_bytes"`
	AvailableBytes display.Size `json:"available_bytes"`
	UsedInodes     int64        `json:"used_inodes"`
}

// Traffic is what has reached a volume's devices since it was mounted.
type Traffic struct {
	Reads        int64        `json:"reads"`
	ReadBytes    display.Size `json:"read_bytes"`
	Writes       int64        `json:"writes"`
	WrittenBytes display.Size `json:"written_bytes"`
}

// Problem is something that is wrong with a volume, a disk or a node.
type Problem struct {
	Reason   string `json:"reason"`
	Message  string `json:"message"`
	Unusable bool   `json:"unusable"`
}

// VolumeOf converts a volume.
func VolumeOf(v *adminpb.Volume) Volume {
	view := Volume{
		ID: v.GetId(), Name: v.GetName(), Node: homes.Primary(v), Homes: HomesOf(v), Namespace: v.GetNamespace(), Claim: v.GetClaim(), Plugin: v.GetPlugin(),
		Parameters: map[string]string{}, Disk: v.GetDisk(), Path: v.GetPath(), Bytes: display.Size(v.GetBytes()),
		Enforced: v.GetEnforced(), Block: v.GetBlock(), Filesystem: v.GetFilesystem(), Shared: v.GetShared(),
		Source: v.GetSource(), Created: FromUnix(v.GetCreated()),
		Problems: ProblemsOf(v.GetProblems()), Mounts: append([]string{}, v.GetMounts()...),
		Persistent: append([]string{}, v.GetPersistentMounts()...), LastBackup: FromUnix(v.GetProtection().GetLastBackup()),
		Verified: FromUnix(v.GetProtection().GetLastVerified()), Unverified: v.GetProtection().GetVerifySkipped(),
		CopiesVerified: FromUnix(v.GetProtection().GetCopiesVerified()), WritesTracked: v.GetProtection().GetWritesTracked(),
		Owner: v.GetOwner(), Inline: v.GetInline(), Remnant: homes.Remnant(v), Deleted: FromUnix(v.GetDeleted()), KeptUntil: FromUnix(v.GetKeptUntil()),
	}
	maps.Copy(view.Parameters, v.GetParameters())
	if u := v.GetUsage(); u != nil {
		view.Usage = &Usage{display.Size(u.GetUsedBytes()), display.Size(u.GetAvailableBytes()), u.GetUsedInodes()}
	}
	if t := v.GetTraffic(); t != nil {
		view.Traffic = &Traffic{t.GetReads(), display.Size(t.GetReadBytes()), t.GetWrites(), display.Size(t.GetWrittenBytes())}
	}
	return view
}

// ProblemsOf converts problems. The result is never nil, so that JSON has a list.
func ProblemsOf(problems []*wire.Problem) []Problem {
	views := make([]Problem, len(problems))
	for i, p := range problems {
		views[i] = Problem{p.GetReason(), p.GetMessage(), p.GetUnusable()}
	}
	return views
}

func (v Volume) Size() string {
	switch {
	case v.Bytes == 0:
		return "unlimited"
	case v.Enforced:
		return v.Bytes.String()
	default:
		return v.Bytes.String() + " (advisory)"
	}
}

func (v Volume) Used() string {
	switch {
	case v.Usage == nil || v.Block:
		return ""
	case v.Bytes == 0:
		return v.Usage.UsedBytes.String()
	default:
		return fmt.Sprintf("%s (%.0f%%)", v.Usage.UsedBytes, 100*float64(v.Usage.UsedBytes)/float64(v.Bytes))
	}
}

func (v Volume) Health() string {
	var reasons []string
	for _, problem := range v.Problems {
		if !slices.Contains(reasons, problem.Reason) {
			reasons = append(reasons, problem.Reason)
		}
	}
	return cmp.Or(strings.Join(reasons, ","), "ok")
}

// IsOnlyOnOrigin reports whether a volume's only home is the node in its ID.
func (v Volume) IsOnlyOnOrigin() bool {
	return len(v.Homes) == 1 && v.Homes[0].Role == volume.PrimaryHome && v.Node == ident.Node(v.ID)
}

func (v Volume) Details() [][]string {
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
		{"Kind", holds}, {"Size", size}, {"Used", v.Used()}, {"Disk", v.Disk}, {"Path", v.Path},
		{"Shared", strconv.FormatBool(v.Shared)}, {"Source", v.Source}, {"Created", LocalTime(v.Created)},
	}
	if len(v.Homes) > 1 {
		for _, home := range v.Homes {
			rows = append(rows, []string{"Home", home.detail()})
		}
	}
	// Only the primary knows these.
	hasStandby := len(v.Homes) > 1 && v.Homes[0].Error == ""
	if hasStandby {
		rows = append(rows, []string{"Copies verified", cmp.Or(LocalTime(v.CopiesVerified), "never")})
	}
	if hasStandby || v.WritesTracked {
		rows = append(rows, []string{"Writes tracked", strconv.FormatBool(v.WritesTracked)})
	}
	for _, key := range slices.Sorted(maps.Keys(v.Parameters)) {
		rows = append(rows, []string{"Parameter", key + "=" + v.Parameters[key]})
	}
	if v.Inline {
		rows = append(rows, []string{"Inline", "it is deleted when its pod ends"})
	}
	if !v.LastBackup.IsZero() {
		rows = append(rows, []string{"Last backup", LocalTime(v.LastBackup)})
		verified := "never"
		if !v.Verified.IsZero() {
			verified = LocalTime(v.Verified)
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
	rows = append(rows, []string{"Health", v.Health()})
	for _, problem := range v.Problems {
		rows = append(rows, []string{"Problem", problem.Message})
	}
	return rows
}
