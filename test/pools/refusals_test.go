package pools_test

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestAFirstStartWithABadPoolLeavesNothing(t *testing.T) {
	n := newNode(t).with()
	other := sandbox.Dir(t)
	for args, words := range map[string]string{
		"--pool fast=299Mi":                                 "300MiB or more",
		"--pool fast=1Gi:nvme":                              "add --disk nvme=DIR",
		"--pool fast=1Gi --pool inner=300Mi:fast":           `cannot lie in pool "fast"`,
		"--pool inner=300Mi:fast --pool fast=1Gi":           `cannot lie in pool "fast"`,
		"--pool fast=1Gi:fast":                              `cannot lie in pool "fast"`,
		"--pool default=1Gi":                                "a name of its own",
		"--pool fast=300Mi --pool fast=300Mi":               "a name of its own",
		"--pool fast=300Mi --disk fast=" + other:            "a name of its own",
		"--pool fast=300Mi --disk inner=" + n.pool + "/x":   "keeps its pools",
		"--pool fast=300Mi --static inner=" + n.pool + "/x": "overlaps the driver's directory",
	} {
		n.Args = strings.Fields(args)
		wantWords(t, n.refusal(), words)
		if left := append(names(n.DataDir), names(other)...); len(left) > 0 {
			t.Fatalf("%s has left %q", args, left)
		}
	}
	for _, value := range []string{"fast", "fast=", "=1Gi", "../x=1Gi", "fast=1Gi:", "fast=lots", "fast=0"} {
		out, err := n.TryRun("state", "check", "--pool", value)
		if wantWords(t, out, "--pool", "give "); err == nil {
			t.Errorf("--pool %s was taken", value)
		}
	}

	n.Args, n.Env = []string{"--pool", "fast=1Gi"}, []string{"PATH=" + other}
	out, _ := n.TryRun("doctor", "--pool", "fast=1Gi")
	if !regexp.MustCompile(`FAIL +needs of pools +mkfs.xfs .* install xfsprogs`).MatchString(out) {
		t.Errorf("doctor does not say what is missing:\n%s", out)
	}
}

func TestAPoolThatIsGivenAnotherDiskIsLeftAsItWas(t *testing.T) {
	n := newNode(t)
	other := sandbox.Disk(t, "ext4", rig.GiB)
	n.Args = []string{"--disk", "other=" + other}
	v := n.start().volumeInUse("db")
	n.halt()
	before := listing(t, n.disk) + listing(t, other)
	wantWords(t, n.with("fast=320Mi:other").refusal(), `end its --pool with ":default"`)
	if after := listing(t, n.disk) + listing(t, other); after != before {
		t.Fatalf("the refusal has changed\n%s\nto\n%s", before, after)
	}
	n.with("fast=320Mi").start()
	wantData(t, v)
}

func TestAPoolCanBeMovedByHand(t *testing.T) {
	n := newNode(t)
	other := sandbox.Disk(t, "xfs", rig.GiB)
	n.CleanUpPools(other)
	n.Args = []string{"--disk", "other=" + other}
	v := n.start().volumeInUse("db")
	n.halt()
	rig.Check(t, os.Mkdir(other+"/pools", 0o700))
	sandbox.Run(t, "mv", n.file(), other+"/pools")
	wantWords(t, n.refusal(), `end its --pool with ":other"`)
	n.pool = other + "/pools/fast"
	n.with("fast=320Mi:other").start().wantWhole(320 * rig.MiB)
	wantData(t, v)
}

func TestAnotherStatesPoolIsRefused(t *testing.T) {
	theirs, n := newNode(t).start(), newNode(t).start()
	theirs.halt()
	n.halt()
	sandbox.Run(t, "cp", theirs.file(), n.file())
	before := listing(t, n.disk)
	wantWords(t, n.refusal(), "another state", n.file())
	for _, command := range []string{"check", "rebuild"} {
		out, _ := n.TryRun("state", command)
		wantWords(t, out, "another state")
	}
	if after := listing(t, n.disk); after != before {
		t.Fatalf("the disk has changed from\n%s\nto\n%s", before, after)
	}
}

func TestAPoolIsNotMadeInAVolumeOrBehindALink(t *testing.T) {
	n := newNode(t).with()
	n.Args = []string{"--allow-path", n.disk}
	home := n.DataDir + "/pools"
	n.start()
	rig.Check(t, os.Mkdir(home, 0o700))
	v := n.Create(rig.Spec{Name: "older than pools", Params: rig.Params{"path": home}})
	n.Stop()
	wantWords(t, n.with("fast=320Mi").refusal(), `volume "older than pools"`)

	n.with().start()
	rig.Check(t, v.Delete())
	n.Stop()
	rig.Check(t, os.Rename(home, n.disk+"/elsewhere"))
	rig.Check(t, os.Symlink(n.disk+"/elsewhere", home))
	wantWords(t, n.with("fast=320Mi").refusal(), "remove the link")
}
