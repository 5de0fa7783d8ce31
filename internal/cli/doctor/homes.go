package doctor

import (
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// isAboutHomes reports whether a problem lies between a volume's homes, and not in the volume itself.
func isAboutHomes(p *wire.Problem) bool {
	return slices.Contains([]volume.Reason{volume.StandbyLagging, volume.PrimarySilent, volume.HistoryDiverged, volume.StandbyUnfit}, volume.Reason(p.GetReason()))
}

// homes reports the moves that have not ended, and the standbys that are in order. Faults of standbys are reported
// among the volumes' problems.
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

// UnreportedDivergences returns the divergence snapshots that none of some volumes reports as its problem.
func UnreportedDivergences(snapshots []*adminpb.Snapshot, volumes []*adminpb.Volume) []*adminpb.Snapshot {
	isDiverged := func(p *wire.Problem) bool { return p.GetReason() == string(volume.HistoryDiverged) }
	return slices.DeleteFunc(slices.Clone(snapshots), func(s *adminpb.Snapshot) bool {
		return s.GetMaker() != string(state.Divergence) || slices.ContainsFunc(volumes, func(v *adminpb.Volume) bool {
			return v.GetId() == s.GetVolumeId() && slices.ContainsFunc(v.GetProblems(), isDiverged)
		})
	})
}

// divergences reports the writes that were left behind on a node which is no longer a home of their volume.
func (r *Report) divergences(self string, d Driver) {
	untold := UnreportedDivergences(d.Snapshots, d.Volumes)
	for _, s := range untold[:min(len(untold), mostListed)] {
		p := volume.DivergenceProblem(self, s.GetName(), s.GetId())
		r.addf(Fail, "snapshots", "%s: %s", p.Reason, p.Message)
	}
}
