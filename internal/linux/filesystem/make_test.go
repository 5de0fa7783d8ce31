package filesystem

import (
	"strings"
	"testing"
)

func TestXFSFeaturesAreTurnedOffWhereTheToolsKnowThem(t *testing.T) {
	for version, want := range map[string]string{
		"5.13.0": "",
		"6.1.0":  "-i nrext64=0",
		"6.5.0":  "-i nrext64=0",
		"6.10.1": "-i nrext64=0 -i exchange=0 -n parent=0",
		"7.0.0":  "-i nrext64=0 -i exchange=0 -n parent=0 -m metadir=0",
	} {
		if args, err := xfsCompatArgs("mkfs.xfs version " + version + "\n"); err != nil || strings.Join(args, " ") != want {
			t.Errorf("%s: %q, %v", version, args, err)
		}
	}
	if _, err := xfsCompatArgs("not found"); err == nil {
		t.Error("a tool without a version was taken")
	}
}
