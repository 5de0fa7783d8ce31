package view

import (
	"fmt"
	"strings"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/homes"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Home is one of a volume's homes as --json gives it.
type Home struct {
	Node  string          `json:"node"`
	Role  volume.HomeRole `json:"role"`
	AsOf  time.Time       `json:"as_of,omitzero"` // up to when a standby has every write
	Error string          `json:"error"`
}

// HomesOf returns a volume's homes, the primary first.
func HomesOf(v *adminpb.Volume) (views []Home) {
	for _, home := range homes.Of(v) {
		views = append(views, Home{home.GetNode(), volume.HomeRole(home.GetRole()), FromUnixMilli(home.GetAsOf()), home.GetError()})
	}
	return views
}

func (h Home) isReceiving() bool {
	return h.Role == volume.StandbyHome || h.Role == volume.ArrivingHome
}

// brief describes a home for a list, in which the primary comes first and needs no word.
func (h Home) brief() string {
	switch {
	case h.Role == volume.PrimaryHome:
		return h.Node
	case !h.isReceiving() || h.AsOf.IsZero():
		return fmt.Sprintf("%s (%s)", h.Node, h.Role)
	default:
		return fmt.Sprintf("%s (%s, %s old)", h.Node, h.Role, Age(time.Since(h.AsOf)))
	}
}

func (h Home) detail() string {
	text := fmt.Sprintf("%s, %s", h.Node, h.Role)
	switch {
	case !h.isReceiving():
	case h.AsOf.IsZero():
		text += ", not known to have a copy"
	default:
		text += fmt.Sprintf(", as of %s (%s old)", LocalTime(h.AsOf), Age(time.Since(h.AsOf)))
	}
	if h.Error != "" {
		text += ": " + h.Error
	}
	return text
}

// BriefHomes describes homes in one cell of a table.
func BriefHomes(all []Home) string {
	each := make([]string, len(all))
	for i, home := range all {
		each[i] = home.brief()
	}
	return strings.Join(each, ", ")
}

// Location says in a sentence where a volume is.
func Location(v *adminpb.Volume) string {
	switch standbys := homes.Nodes(homes.WithRole(v, volume.StandbyHome)); len(standbys) {
	case 0:
		return fmt.Sprintf("It is on %s, and has no standby.", homes.Primary(v))
	case 1:
		return fmt.Sprintf("Its primary is %s, and its standby is %s.", homes.Primary(v), standbys[0])
	default:
		return fmt.Sprintf("Its primary is %s, and its standbys are %s.", homes.Primary(v), strings.Join(standbys, " and "))
	}
}
