// Package transfer_test has volumes go from node to node of the real binary: over a slow link, and with data that takes
// more room where it arrives.
package transfer_test

import (
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// quotaVolume is a volume whose standbys are synced only when a test asks for that, or when it is unmounted.
func quotaVolume(name, standbys string) rig.Spec {
	return rig.Spec{Name: name, Bytes: 64 * rig.MiB, Params: rig.Params{"plugin": "quota", "standbys": standbys, "sync-interval": "1000h"}}
}
