package pools_test

import (
	"regexp"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// wantProblem checks that status and doctor both fail with the words, and returns what doctor says.
func (n *node) wantProblem(reason string, words ...string) string {
	n.t.Helper()
	rig.WantRefusal(n.t, n.Driver, "status --json", 1, append(words, reason)...)
	out, err := n.TryRun("doctor")
	if wantWords(n.t, out, words...); err == nil {
		n.t.Fatalf("doctor passes:\n%s", out)
	}
	return out
}

func TestAPoolKeepsTheSizeThatItHasAndReportsTheDifference(t *testing.T) {
	n := newNode(t).with("fast=400Mi")
	v := n.start().volumeInUse("db")
	promised := n.Create(rig.Spec{Name: "promised", Bytes: rig.GiB, Params: rig.Params{"plugin": "image", "thin": "true"}})
	var report string
	for _, c := range []struct{ pool, words string }{{"fast=320Mi", "cannot shrink to 320MiB"}, {"fast=1Gi", "what it has promised"}} {
		n.with(c.pool).Restart()
		report = n.wantProblem("PoolSizeDiffers", "keeps its 400MiB", c.words)
		n.wantWhole(400 * rig.MiB)
		wantData(t, v)
		if host := n.disks()[0]; host.ReservedBytes != promised.Capacity+400*rig.MiB {
			t.Errorf("with %s, the pool's disk is %+v", c.pool, host)
		}
	}

	// The size that the problem offers is one that fits.
	offered := regexp.MustCompile(`a size of (\S+) or less`).FindStringSubmatch(report)[1]
	n.with("fast=" + offered).Restart()
	n.Run("status")
	if host := n.disks()[0]; host.AvailableBytes > 8*rig.MiB || host.ReservedBytes != promised.Capacity+stat(t, n.file()).Size {
		t.Errorf("with a pool of %s, its disk is %+v", offered, host)
	}
	wantData(t, v)
}

func TestANewPoolThatCannotBeMadeStopsNoOtherVolume(t *testing.T) {
	n := newNode(t).with()
	v := n.start().Create(rig.Spec{Name: "older"})
	rig.Write(t, v.Mount()+"/file", v.Name)
	for args, words := range map[string]string{
		"--pool fast=3Gi":               "or less, or make room",
		"--pool fast=1Gi --reserve 90%": "beyond its reserve",
	} {
		n.Args = strings.Fields(args)
		n.Restart()
		n.wantAbsent("has not been made", words)
		wantData(t, v)
		if host := n.disks()[0]; host.ReservedBytes != 0 {
			t.Errorf("with %s, a pool that was not made holds room: %+v", args, host)
		}
	}
	n.Args, n.Env = []string{"--pool", "fast=1Gi"}, []string{"PATH=" + sandbox.Dir(t)}
	n.Restart()
	n.wantAbsent("has not been made", "install xfsprogs")

	// Two disks on one filesystem do not both get its room.
	n.Args, n.Env = []string{"--pool", "fast=1Gi", "--pool", "second=1Gi:twin", "--disk", "twin=" + n.disk + "/twin"}, nil
	n.Restart()
	n.wantWhole(rig.GiB)
	n.wantProblem("DiskAbsent", "has not been made, since it needs 1GiB more")
}

func TestHolesInAPoolThatCannotBeFilledAreAProblem(t *testing.T) {
	n := newNode(t)
	v := n.start().volumeInUse("db")
	n.halt()
	sandbox.Run(t, "cp", "--sparse=always", n.file(), n.disk+"/restored")
	sandbox.Run(t, "mv", n.disk+"/restored", n.file())
	n.Args = []string{"--reserve", "95%"}
	n.start().wantProblem("Unallocated", "are not allocated", "make that much room")
	wantData(t, v)
	n.Args = nil
	n.Restart()
	n.Run("status")
}
