package routing

import (
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

func TestWhichNodeAnswersForAVolume(t *testing.T) {
	type answers = []volume.Whereabouts
	standbyOf := func(primary string) volume.Whereabouts {
		return volume.Whereabouts{Presence: volume.AsStandby, Primary: primary}
	}
	for name, test := range map[string]struct {
		answers answers
		want    int
	}{
		"nobody":                     {answers{{}, {Presence: volume.MovedAway}, {Presence: volume.DeletedHere}}, -1},
		"the primary":                {answers{standbyOf("b"), {Presence: volume.AsPrimary}, standbyOf("b")}, 1},
		"a standby, not an old copy": {answers{{Presence: volume.OldCopy}, {}, standbyOf("x")}, 2},
		"the one about to take over": {answers{standbyOf("c"), standbyOf("a"), standbyOf("a")}, 2},
		"only an old copy":           {answers{{}, {Presence: volume.OldCopy}, {}}, 1},
	} {
		if got, _ := bestOf([]string{"a", "b", "c"}, test.answers); got != test.want {
			t.Errorf("%s: got %d, want %d", name, got, test.want)
		}
	}
}
