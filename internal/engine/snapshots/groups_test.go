package snapshots

import (
	"errors"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

func TestWhichGroupsAreRefusedOnEveryNode(t *testing.T) {
	type params = map[string]string
	two := []string{"a@n1", "b@n1"}
	for name, test := range map[string]struct {
		ids        []string
		parameters params
		want       error
	}{
		"two volumes":        {two, params{"consistency": "strict"}, nil},
		"the default policy": {two, params{"deletionPolicy": "Delete"}, nil},
		"a misplaced Retain": {two, params{"deletionPolicy": "Retain"}, volume.ErrInvalid},
		"fuzzy":              {two, params{"consistency": "fuzzy"}, volume.ErrInvalid},
		"no volume":          {nil, nil, volume.ErrInvalid},
		"one volume twice":   {[]string{"a@n1", "a@n1"}, nil, volume.ErrInvalid},
		"too many":           {make([]string, mostMembers+1), nil, volume.ErrInvalid},
	} {
		if err := checkGroup(test.ids, test.parameters); !errors.Is(err, test.want) {
			t.Errorf("%s: got %v, want %v", name, err, test.want)
		}
	}
}
