// Package driver tests the real binary against the promises of docs/architecture.md.
package driver

import (
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/sanity"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestMain(m *testing.M) { sanity.Main(m) }

func TestSanity(t *testing.T) {
	sandbox.NeedMounts(t)
	for _, plugin := range []string{"mkdir", "tmpfs"} {
		t.Run(plugin, func(t *testing.T) {
			d := rig.New(t)
			d.Example("tmpfs")
			d.Start()
			if passed := sanity.Run(t, d, sanity.Options{Params: rig.Params{"plugin": plugin}}); passed < 89 {
				t.Errorf("%d specs passed, want at least 89", passed)
			}
			if left := append(d.Entries("volumes"), d.Entries("snapshots")...); len(left) > 0 {
				t.Errorf("left on disk: %q", left)
			}
		})
	}
}
