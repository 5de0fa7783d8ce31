// Package reliability_test crashes the real driver, and holds what comes back against a model of what it
// has acknowledged.
package reliability_test

import (
	"flag"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

var (
	seed       = flag.Uint64("seed", 1, "seed of the storms' choices")
	kills      = flag.Int("kills", 32, "kills, over all storms")
	cuts       = flag.Int("cuts", 12, "power cuts, over all storms")
	cutAtSteps = flag.Bool("cut-at-steps", false, "cut the power at every step for each kind of volume, not only for mkdir")
)

func TestMain(m *testing.M) { rig.Main(m) }
