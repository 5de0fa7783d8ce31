package cli

import (
	"fmt"
	"strings"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/doctor"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// homeView is one of a volume's homes as --json gives it.
type homeView struct {
	Node  string          `json:"node"`
	Role  volume.HomeRole `json:"role"`
	AsOf  time.Time       `json:"as_of,omitzero"` // up to when a standby has every write
	Error string          `json:"error"`
}

func viewHomes(v *adminpb.Volume) (views []homeView) {
	for _, home := range homesOf(v) {
		views = append(views, homeView{home.GetNode(), volume.HomeRole(home.GetRole()), fromUnixMilli(home.GetAsOf()), home.GetError()})
	}
	return views
}

func fromUnixMilli(milliseconds int64) time.Time {
	if milliseconds <= 0 {
		return time.Time{}
	}
	return time.UnixMilli(milliseconds).UTC()
}

func (h homeView) isReceiving() bool {
	return h.Role == volume.StandbyHome || h.Role == volume.ArrivingHome
}

// brief describes a home for a list, in which the primary comes first and needs no word.
func (h homeView) brief() string {
	switch {
	case h.Role == volume.PrimaryHome:
		return h.Node
	case !h.isReceiving() || h.AsOf.IsZero():
		return fmt.Sprintf("%s (%s)", h.Node, h.Role)
	default:
		return fmt.Sprintf("%s (%s, %s old)", h.Node, h.Role, display.Age(time.Since(h.AsOf)))
	}
}

func (h homeView) detail() string {
	text := fmt.Sprintf("%s, %s", h.Node, h.Role)
	switch {
	case !h.isReceiving():
	case h.AsOf.IsZero():
		text += ", not known to have a copy"
	default:
		text += fmt.Sprintf(", as of %s (%s old)", localTime(h.AsOf), display.Age(time.Since(h.AsOf)))
	}
	if h.Error != "" {
		text += ": " + h.Error
	}
	return text
}

func briefHomes(homes []homeView) string {
	each := make([]string, len(homes))
	for i, home := range homes {
		each[i] = home.brief()
	}
	return strings.Join(each, ", ")
}

// whereabouts says in a sentence where a volume is.
func whereabouts(v *adminpb.Volume) string {
	switch standbys := nodesOf(homesAs(v, volume.StandbyHome)); len(standbys) {
	case 0:
		return fmt.Sprintf("It is on %s, and has no standby.", primaryOf(v))
	case 1:
		return fmt.Sprintf("Its primary is %s, and its standby is %s.", primaryOf(v), standbys[0])
	default:
		return fmt.Sprintf("Its primary is %s, and its standbys are %s.", primaryOf(v), strings.Join(standbys, " and "))
	}
}

// untoldDivergences returns a finding for each divergence snapshot whose volume does not report one, as when it has been deleted.
func untoldDivergences(snapshots []*adminpb.Snapshot, volumes []*adminpb.Volume) (found []findingView) {
	for _, s := range doctor.UntoldDivergences(snapshots, volumes) {
		node := ident.Node(s.GetId())
		p := volume.DivergenceProblem(node, s.GetName(), s.GetId())
		found = append(found, findingView{"snapshot", s.GetName(), node, problemView{Reason: string(p.Reason), Message: p.Message}})
	}
	return found
}
