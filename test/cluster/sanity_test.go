package cluster_test

import (
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig/sanity"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestSanityThroughAGateway(t *testing.T) {
	for name, test := range map[string]struct {
		nodes, least int
		focus        string
	}{
		"with the node on another instance": {nodes: 1, least: 89},
		// csi-sanity's node specs ignore topology, so they would mount volumes that are elsewhere.
		"with volumes on three nodes": {nodes: 3, least: 40, focus: `Controller Server`},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			sandbox.NeedMounts(t)
			nodes, gateway := f.StartIdle(test.nodes), f.PrepareGateway().Start()
			if passed := sanity.Run(t, nodes[0].Driver, sanity.Options{ControllerSocket: gateway.Socket, Focus: test.focus}); passed < test.least {
				t.Errorf("%d specs passed, want at least %d", passed, test.least)
			}
			for _, node := range nodes {
				wantNoVolume(t, node)
			}
		})
	}
}
