package replication

import (
	"cmp"
	"errors"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/home"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// failuresToReport is how many syncs must fail in a row for a standby to be reported before its copy is late.
const failuresToReport = 5

var errLeftBehind = errors.New("what it has is of a history that was left behind")

// Status implements home.Observer.
func (s *Service) Status(rec *state.Volume) (homes []volume.Home, problem *volume.Problem) {
	r, view := s.replicas.of(rec.WholeID()), rec.Replica.View
	homes = []volume.Home{{Node: view.Term.Primary, Role: volume.PrimaryHome}}
	if silent, cause := r.tracker.silentFor(rec); rec.IsStandby() && cause != nil {
		_, isLost := errors.AsType[lostError](cause)
		homes[0].Err = cause
		if transport.IsOtherVersion(cause) && silent > failoverAfter {
			problem = volume.NewImpairment(volume.PrimarySilent, "its primary, node %q, has not synced it for %s: %v", view.Term.Primary, silent.Round(time.Second), cause)
		} else if silent > failoverAfter || isLost {
			problem = volume.NewImpairment(volume.PrimarySilent, "its primary, node %q, has not served it for %s (%v): bring that back, or if it is lost, %s", view.Term.Primary, silent.Round(time.Second), cause, r.standby.howToPromote(rec))
		}
	}
	for _, node := range view.Others(view.Term.Primary) {
		home := volume.Home{Node: node, Role: volume.StandbyHome}
		if node == view.Arriving {
			home.Role = volume.ArrivingHome
		}
		if node == s.node {
			home.AsOf = r.tracker.lastAsOf(rec)
			if rec.Replica.IsLeftBehind() {
				home.Err = errLeftBehind
			}
		} else if rec.Replica.Role == ownership.Primary {
			lagging := r.primary.describeStandby(rec, &home)
			problem = cmp.Or(problem, lagging)
		}
		homes = append(homes, home)
	}
	return homes, cmp.Or(s.leases.Problem(r.id), problem, r.failures.problem(rec))
}

// DivergedElsewhere implements home.Observer.
func (s *Service) DivergedElsewhere(rec *state.Volume) []home.Divergence {
	if rec.IsStandby() {
		return nil
	}
	return s.replicas.of(rec.WholeID()).tracker.divergedElsewhere(rec)
}

// describeStandby fills in what the primary knows of a standby, and returns the problem if that lags.
func (p *primary) describeStandby(rec *state.Volume, home *volume.Home) *volume.Problem {
	var failures int
	p.tracker.ifContact(home.Node, func(c *contact) {
		home.AsOf, home.Err, home.SentBytes, failures = c.asOf, c.err, c.sent.Load(), c.failures
	})

	behind := "has no copy that is known to be whole"
	if !home.AsOf.IsZero() {
		behind = "is " + time.Since(home.AsOf).Round(time.Second).String() + " behind"
	}
	isLate := !home.AsOf.IsZero() && time.Since(home.AsOf) > volume.LongestLag(volume.ReplicationOf(rec).SyncInterval)
	switch {
	case home.Err != nil && (isLate || failures >= failuresToReport || errors.Is(home.Err, errStalled)):
		return volume.NewImpairment(volume.StandbyLagging, "its standby on node %q %s, and its sync fails: %v; if that node is gone for good, run \"hostpath-csi volume standby remove %s %s\"", home.Node, behind, home.Err, p.id, home.Node)
	case isLate:
		return volume.NewImpairment(volume.StandbyLagging, "its standby on node %q %s, since its sync takes so long: raise --sync-bandwidth, or look at the network and the two disks", home.Node, behind)
	}
	return nil
}
