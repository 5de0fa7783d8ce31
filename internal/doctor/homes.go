package doctor

import (
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/wire"
)

// isAboutHomes reports whether a problem lies between a volume's homes, and not in the volume itself.
func isAboutHomes(p *wire.Problem) bool {
	return slices.Contains([]volume.Reason{volume.StandbyLagging, volume.PrimarySilent, volume.HistoryDiverged}, volume.Reason(p.GetReason()))
}

// homes reports the moves that have not ended, and good news about standbys. The bad news is among the volumes' problems.
func (r *Report) homes(self string, volumes []*adminpb.Volume) {
	var primaries, standbys, moves int
	var hasProblem bool
	for _, v := range volumes {
		hasProblem = hasProblem || slices.ContainsFunc(v.GetProblems(), isAboutHomes)
		for _, home := range v.GetHomes() {
			switch role := volume.HomeRole(home.GetRole()); {
			case role == volume.ArrivingHome:
				if moves++; moves <= mostListed {
					r.addf(Note, "moves", "%[1]s is on its way to node %[2]s\nunless that move is running, finish it with `hostpath-csi volume move %[3]s %[2]s`, or call it off with `hostpath-csi volume standby remove %[3]s %[2]s`",
						title(v), home.GetNode(), v.GetId())
				}
			case home.GetNode() != self:
			case role == volume.StandbyHome:
				standbys++
			case len(v.GetHomes()) > 1:
				primaries++
			}
		}
	}
	if moves > mostListed {
		r.addf(Note, "moves", "%d more have not ended: see `hostpath-csi volume list`", moves-mostListed)
	}
	if primaries+standbys > 0 && !hasProblem {
		r.addf(OK, "standbys", "none lags; this node is the primary of %d with other homes, and a standby of %d", primaries, standbys)
	}
}
