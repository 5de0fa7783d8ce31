package replication

import (
	"cmp"
	"errors"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// A standby lags if its copy is late, or so many syncs have failed in a row.
const failuresToReport = 5

var errLeftBehind = errors.New("what it has is of a history that was left behind")

// Status implements engine.Follower.
func (s *Service) Status(rec *state.Volume) (homes []volume.Home, problem *volume.Problem) {
	f, view := s.follower(wholeID(rec)), rec.Replica.View
	homes = []volume.Home{{Node: view.Term.Primary, Role: volume.PrimaryHome}}
	if silent, cause := f.silentFor(rec); rec.IsStandby() && cause != nil {
		_, isLost := errors.AsType[errLost](cause)
		if homes[0].Err = cause; silent > failoverAfter || isLost {
			problem = volume.NewImpairment(volume.PrimarySilent, "its primary, node %q, has not served it for %s (%v): bring that back, or if it is lost, %s", view.Term.Primary, silent.Round(time.Second), cause, f.howToPromote(rec))
		}
	}
	for _, node := range view.Others(view.Term.Primary) {
		home := volume.Home{Node: node, Role: volume.StandbyHome}
		if node == view.Arriving {
			home.Role = volume.ArrivingHome
		}
		if node == s.node {
			if home.AsOf = f.lastAsOf(rec); rec.Replica.IsLeftBehind() {
				home.Err = errLeftBehind
			}
		} else if rec.Replica.Role == ownership.Primary {
			problem = cmp.Or(problem, f.describeStandby(rec, &home))
		}
		homes = append(homes, home)
	}
	return homes, cmp.Or(problem, f.taskProblem(rec))
}

// describeStandby fills in what the primary knows of a standby, and returns the problem if that lags.
func (f *follower) describeStandby(rec *state.Volume, home *volume.Home) *volume.Problem {
	var failures int
	f.state.Lock()
	if f.enter(rec); f.contacts[home.Node] != nil {
		c := f.contacts[home.Node]
		home.AsOf, home.Err, home.SentBytes, failures = c.asOf, c.err, c.sent.Load(), c.failures
	}
	f.state.Unlock()

	behind := "has no copy that is known to be whole"
	if !home.AsOf.IsZero() {
		behind = "is " + time.Since(home.AsOf).Round(time.Second).String() + " behind"
	}
	isLate := !home.AsOf.IsZero() && time.Since(home.AsOf) > volume.LongestLag(volume.ReplicationOf(rec).SyncInterval)
	switch {
	case home.Err != nil && (isLate || failures >= failuresToReport || errors.Is(home.Err, errStalled)):
		return volume.NewImpairment(volume.StandbyLagging, "its standby on node %q %s, and its sync fails: %v; if that node is gone for good, run \"hostpath-csi volume standby remove %s %s\"", home.Node, behind, home.Err, f.id, home.Node)
	case isLate:
		return volume.NewImpairment(volume.StandbyLagging, "its standby on node %q %s, since its sync takes so long: raise --sync-bandwidth, or look at the network and the two disks", home.Node, behind)
	}
	return nil
}
