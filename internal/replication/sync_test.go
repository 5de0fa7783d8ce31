package replication

import (
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/home"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

func TestWhichDeltaIsSent(t *testing.T) {
	type list = []ownership.Moment
	m1, m2, m3, foreign := ownership.Moment{Branch: "a", Serial: 1}, ownership.Moment{Branch: "a", Serial: 2}, ownership.Moment{Branch: "b", Serial: 3}, ownership.Moment{Branch: "x", Serial: 2}
	for name, test := range map[string]struct {
		ours   list
		theirs moments.Contents
		want   home.Delta
	}{
		"a new standby":                   {list{m3}, moments.Contents{}, home.Delta{Moment: m3}},
		"the latest that both have":       {list{m1, m2, m3}, moments.Contents{Moments: list{m1, m2}}, home.Delta{Base: m2, Moment: m3}},
		"past a diverged one":             {list{m1, m2, m3}, moments.Contents{Moments: list{m1, foreign}}, home.Delta{Base: m1, Moment: m3}},
		"its base was given up":           {list{m3}, moments.Contents{Moments: list{m2}}, home.Delta{Moment: m3}},
		"it has the file, not the record": {list{m2, m3}, moments.Contents{Moments: list{m2, m3}}, home.Delta{Base: m3, Moment: m3}},
		"a first copy was cut":            {list{m1, m3}, moments.Contents{Partial: m1, Position: 7}, home.Delta{Moment: m1, Position: 7}},
		"it was cut before a checkpoint":  {list{m1, m3}, moments.Contents{Partial: m1}, home.Delta{Moment: m3}},
		"what was being sent is gone":     {list{m3}, moments.Contents{Partial: m1, Position: 7}, home.Delta{Moment: m3}},
	} {
		if got := chooseDelta(test.ours, test.theirs, m3); got != test.want {
			t.Errorf("%s: got %v, want %v", name, got, test.want)
		}
	}
}

func TestWhichCreatesStillNeedTheirStandbys(t *testing.T) {
	first := ownership.First("n1", "copy", 0)
	added, _ := first.Add("n2", false)
	removed, _ := added.Remove("n2")
	standby, _ := ownership.Join("n2", "other", added)
	for name, test := range map[string]struct {
		standbys string
		home     *ownership.Home
		want     bool
	}{
		"none is asked for":          {"0", nil, false},
		"just made":                  {"1", nil, true},
		"killed before it had any":   {"1", &first, true},
		"it has them":                {"1", &added, false},
		"a user has removed its one": {"1", &removed, false},
		"on the standby":             {"1", &standby, false},
	} {
		rec := &state.Volume{Managed: true, Parameters: map[string]string{volume.StandbysKey: test.standbys}}
		if test.home != nil {
			rec.SetHome(*test.home)
		}
		if got := lacksStandbys(rec); got != test.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}
