package backing

import (
	"errors"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

func TestWhatBecomesOfAFailedCreate(t *testing.T) {
	for name, c := range map[string]struct {
		failed failedCreate
		want   action
	}{
		"nothing is known":                    {failedCreate{}, keep},
		"answered with old data":              {failedCreate{answered: true, found: foreign}, keep},
		"answered with new storage":           {failedCreate{answered: true, found: ours}, runDelete},
		"answered with empty storage":         {failedCreate{answered: true, found: empty}, runDelete},
		"answered, and it has gone":           {failedCreate{answered: true, found: absent}, runDelete},
		"answered, and now another's":         {failedCreate{answered: true, found: taken}, nothingLeft},
		"claimed earlier, and now declined":   {failedCreate{answered: true, found: ours, declined: true, resumed: true}, runDelete},
		"no answer, and nothing under the ID": {failedCreate{found: absent}, keep},
		"no answer, and new under the ID":     {failedCreate{found: ours}, runDelete},
		"no answer, and old under the ID":     {failedCreate{found: foreign}, keep},
		"declined":                            {failedCreate{declined: true, found: absent}, nothingLeft},
		"declined, with an entry":             {failedCreate{declined: true, found: ours}, nothingLeft},
		"declined after an interrupted run":   {failedCreate{declined: true, resumed: true, found: absent}, keep},
		"another volume's, by name":           {failedCreate{overlaps: true, found: absent}, nothingLeft},
		"another volume's, but goes by ID":    {failedCreate{overlaps: true, found: ours}, runDelete},
	} {
		if got := c.failed.action(); got != c.want {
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
		verdict, err := judgeSightings(c.sightings)
		got := verdict.path
		if errors.Is(err, volume.ErrPrecondition) && verdict.Keeps() {
			got = refused
		}
		if got != c.want {
			t.Errorf("%s: got %q (%v), want %q", name, got, err, c.want)
		}
	}
}
