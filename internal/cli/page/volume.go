package page

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/view"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// repositoryWait is how long a repository that hangs may keep the snapshots from being shown.
const repositoryWait = 15 * time.Second

// event is a snapshot or a backup in a volume's timeline.
type event struct {
	Kind, ID, Name, MadeBy string
	Created                time.Time
	Nodes                  []string // that have the snapshot
	IsBeforeConversion     bool
}

func (s *site) volume(w http.ResponseWriter, r *http.Request) error {
	v, snapshots, err := s.findVolume(r)
	if err != nil {
		return err
	}
	if err := s.render(w, "volume", v); err != nil {
		return err
	}
	// The repository may be slow, so the browser gets the top of the page first.
	_ = http.NewResponseController(w).Flush()
	var events []event
	for _, snapshot := range snapshots {
		one := view.SnapshotOf(snapshot)
		events = append(events, event{"snapshot", one.ID, one.Name, one.MadeBy, one.Created, one.Nodes, one.BeforeConversion})
	}
	ctx, cancel := context.WithTimeout(r.Context(), repositoryWait)
	defer cancel()
	backups, err := s.client.ListBackups(ctx, &adminpb.ListBackupsRequest{})
	var whyNoBackups string
	if err != nil {
		whyNoBackups = exit.Message(err)
	}
	for _, b := range backups {
		if b.GetVolumeId() == v.ID {
			events = append(events, event{"backup", b.GetId(), b.GetId(), cmp.Or(b.GetMaker(), "user"), view.FromUnixMilli(b.GetCreated()), nil, false})
		}
	}
	slices.SortStableFunc(events, func(a, b event) int { return b.Created.Compare(a.Created) })
	return s.render(w, "timeline", struct {
		Volume       row
		Events       part[event]
		WhyNoBackups string
	}{v, partOf(r, events, shownRows), whyNoBackups})
}

func (s *site) askToRevert(w http.ResponseWriter, r *http.Request) error {
	v, snapshots, err := s.findVolume(r)
	if err != nil {
		return err
	}
	i := slices.IndexFunc(snapshots, func(s *adminpb.Snapshot) bool { return s.GetId() == r.FormValue("snapshot") })
	if i < 0 {
		return exit.Errorf(exit.NotFound, "no node that answers has this snapshot of volume %q: go back, and choose another", v.Title())
	}
	return s.render(w, "revert", struct {
		Volume   row
		Snapshot view.Snapshot
	}{v, view.SnapshotOf(snapshots[i])})
}

func (s *site) askToPromote(w http.ResponseWriter, r *http.Request) error {
	v, _, err := s.findVolume(r)
	if err != nil {
		return err
	}
	i := slices.IndexFunc(v.Homes, func(h view.Home) bool { return h.Node == r.FormValue("node") && h.Role == volume.StandbyHome })
	if i < 0 {
		return exit.Errorf(exit.Conflict, "node %s is no standby of volume %q now: go back, and look at its homes again", r.FormValue("node"), v.Title())
	}
	return s.render(w, "promote", struct {
		Volume  row
		Standby view.Home
	}{v, v.Homes[i]})
}
