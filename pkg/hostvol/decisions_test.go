package hostvol

import (
	"errors"
	"testing"
	"time"
)

func TestWhatBecomesOfAFailedCreate(t *testing.T) {
	for name, c := range map[string]struct {
		failed failedCreate
		want   disposal
	}{
		"nothing is known":                    {failedCreate{}, keepAsLeftover},
		"built in":                            {failedCreate{builtIn: true}, runDelete},
		"answered with old data":              {failedCreate{answered: true, found: foreign}, keepAsLeftover},
		"answered with new storage":           {failedCreate{answered: true, found: ours}, runDelete},
		"answered with empty storage":         {failedCreate{answered: true, found: empty}, runDelete},
		"answered, and it has gone":           {failedCreate{answered: true, found: absent}, runDelete},
		"answered, and now another's":         {failedCreate{answered: true, found: taken}, nothingMade},
		"claimed earlier, and now declined":   {failedCreate{answered: true, found: ours, declined: true, resumed: true}, runDelete},
		"no answer, and nothing under the ID": {failedCreate{found: absent}, keepAsLeftover},
		"no answer, and new under the ID":     {failedCreate{found: ours}, runDelete},
		"no answer, and old under the ID":     {failedCreate{found: foreign}, keepAsLeftover},
		"declined":                            {failedCreate{declined: true, found: absent}, nothingMade},
		"declined, with an entry":             {failedCreate{declined: true, found: ours}, nothingMade},
		"declined after an interrupted run":   {failedCreate{declined: true, resumed: true, found: absent}, keepAsLeftover},
		"another volume's, by name":           {failedCreate{overlaps: true, found: absent}, nothingMade},
		"another volume's, but goes by ID":    {failedCreate{overlaps: true, found: ours}, runDelete},
	} {
		if got := c.failed.disposal(); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}

func TestWhichPathAPluginMayDelete(t *testing.T) {
	const refused = "refused"
	recorded := func(found finding) sighting { return sighting{path: "recorded", found: found} }
	answered := func(found finding) sighting { return sighting{path: "answered", found: found, answered: true} }
	moved := func(found finding) sighting { return sighting{path: "moved", found: found} }
	for name, c := range map[string]struct {
		sightings []sighting
		want      string
	}{
		"in place":                            {[]sighting{recorded(ours)}, "recorded"},
		"gone":                                {[]sighting{recorded(absent)}, "recorded"},
		"a bare mount point":                  {[]sighting{recorded(empty)}, "recorded"},
		"other data":                          {[]sighting{recorded(foreign)}, refused},
		"another volume's":                    {[]sighting{recorded(taken)}, ""},
		"moved with the data directory":       {[]sighting{recorded(absent), moved(ours)}, "moved"},
		"copied with the data directory":      {[]sighting{recorded(absent), moved(foreign)}, refused},
		"in place, and a copy is answered":    {[]sighting{recorded(ours), answered(foreign)}, refused},
		"in place, and a stand-in answered":   {[]sighting{recorded(ours), answered(empty)}, refused},
		"in place, and another's is answered": {[]sighting{recorded(ours), answered(taken)}, refused},
		"in place, and a bad path answered":   {[]sighting{recorded(ours), answered(absent)}, "recorded"},
		"gone, and a stand-in answered":       {[]sighting{recorded(absent), answered(empty)}, "recorded"},
		"gone, and another's is answered":     {[]sighting{recorded(absent), answered(taken)}, ""},
	} {
		got, err := chooseForDelete(c.sightings)
		if errors.Is(err, ErrPrecondition) {
			got = refused
		}
		if got != c.want {
			t.Errorf("%s: got %q (%v), want %q", name, got, err, c.want)
		}
	}
}

func TestWhatARecoveryMakesOfAVolumeThatOnlyABackupKnows(t *testing.T) {
	for name, c := range map[string]struct {
		evidence backupEvidence
		want     standing
	}{
		"nothing is known":                  {backupEvidence{}, unproven},
		"its directory is the same":         {backupEvidence{sameDirectory: true, logSurvived: true}, alive},
		"it has an entry under its ID":      {backupEvidence{underID: true, pathGone: true, logSurvived: true}, alive},
		"a later volume has its directory":  {backupEvidence{superseded: true, sameDirectory: true}, deletedSince},
		"gone, and the labels would know":   {backupEvidence{pathGone: true, logSurvived: true}, deletedSince},
		"gone, and the labels are lost too": {backupEvidence{pathGone: true}, unproven},
		"something else is at its path":     {backupEvidence{logSurvived: true}, unproven},
	} {
		if got := c.evidence.standing(); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}

func TestAPauseDoublesUpToItsLimit(t *testing.T) {
	var b backoff
	now := time.Now()
	for _, want := range []time.Duration{5, 10, 20, 30, 30} {
		if b = b.next(now, 5, 30); b.until != now.Add(want) {
			t.Fatalf("the pause is %d, want %d", b.pause, want)
		}
	}
}
