//go:build e2e

package k8s

import (
	"strings"
	"testing"
)

func guideExamples(t *testing.T, c *cluster) {
	follow(t, "grow")
	if size := c.guide(t).mebibytes("writer"); size < 900 {
		t.Errorf("after growing to 1 GiB, df shows %d MiB", size)
	}
	if out := follow(t, "snapshot"); !strings.HasSuffix(out, "hello\nhello") {
		t.Errorf("the guide's restore and clone gave:\n%s", out)
	}
}

func copies(t *testing.T, c *cluster) {
	for _, class := range []string{"hostpath-ext4", "hostpath-dir"} {
		t.Run(class, func(t *testing.T) {
			t.Parallel()
			s := c.space(t, "copies-"+class)
			s.start(claim{Name: "source", Class: class}, pod{Name: "source", Node: "n1"})
			before := s.sh("source", fill)
			s.start(snapshot{Name: "before", Claim: "source"})
			after := s.sh("source", fill)

			s.start(claim{Name: "near", Class: class, Snapshot: "before"}, pod{Name: "near", Node: "n1"},
				claim{Name: "far", Class: class, Snapshot: "before", Size: "128Mi"}, pod{Name: "far", Node: "n2"},
				claim{Name: "clone", Class: class, Clone: "source"}, pod{Name: "clone", Node: "n2"})
			s.expect("near", checksum, before)
			s.expect("far", checksum, before)
			s.expect("clone", checksum, after)
			if size := s.mebibytes("far"); size <= 64 {
				t.Errorf("restored into 128 MiB, the volume has %d", size)
			}

			s.sh("near", fill)
			s.expect("source", checksum, after)
		})
	}
}
