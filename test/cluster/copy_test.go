package cluster_test

import (
	"bytes"
	"crypto/rand"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"syscall"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.Read(data)
	return data
}

func wantBytes(t *testing.T, path string, want []byte) {
	t.Helper()
	if got, err := os.ReadFile(path); err != nil || !bytes.HasPrefix(got, want) {
		t.Fatalf("%s differs from its source (%d bytes, %v)", path, len(got), err)
	}
}

func stat(t *testing.T, path string) (st syscall.Stat_t) {
	t.Helper()
	rig.Check(t, syscall.Lstat(path, &st))
	return st
}

func wantNoVolume(t *testing.T, in *rig.Node) {
	t.Helper()
	if left := in.Entries("volumes"); len(left) > 0 {
		t.Fatalf("%s is left with %q", in.NodeID, left)
	}
}

// copies restores a snapshot of a volume and clones it, both onto another node.
func copies(t *testing.T, front, to *rig.Node, from rig.Volume) []rig.Volume {
	t.Helper()
	snapshot, err := from.On(front).Snapshot("s", nil)
	rig.Check(t, err)
	restore, clone := from.Spec, from.Spec
	restore.Name, restore.Params, restore.FromSnapshot = "restored", nil, snapshot
	clone.Name, clone.Params, clone.FromVolume = "clone", nil, from.ID
	return []rig.Volume{front.CreateOn(restore, to.NodeID).On(to), front.CreateOn(clone, to.NodeID).On(to)}
}

func TestATreeIsRestoredAndClonedOnAnotherNode(t *testing.T) {
	f := newFleet(t)
	nodes, front := f.StartIdle(2), f.PrepareGateway().Start()
	from := nodes[0].CreateOn(rig.Spec{Name: "v", Bytes: 8 * rig.MiB, Params: rig.Params{"mode": "0751"}}, "n1")
	data, in := noise(3*rig.MiB+1), func(name string) string { return filepath.Join(from.Path(), name) }
	rig.Check(t, os.Mkdir(in("dir"), 0o750))
	rig.Check(t, os.WriteFile(in("dir/\xffdata"), data, 0o640))
	rig.Check(t, os.Link(in("dir/\xffdata"), in("hard")))
	rig.Check(t, os.Symlink("/nowhere", in("link")))
	rig.Write(t, in("sparse"), "start")
	rig.Check(t, os.Truncate(in("sparse"), 4*rig.GiB))

	for _, v := range copies(t, front, nodes[1], from) {
		wantBytes(t, filepath.Join(v.Path(), "hard"), data)
		for _, name := range []string{".", "dir", "dir/\xffdata", "link", "sparse"} {
			got, want := stat(t, filepath.Join(v.Path(), name)), stat(t, in(name))
			if got.Mode != want.Mode || got.Size != want.Size || got.Nlink != want.Nlink || got.Mtim != want.Mtim || got.Blocks > want.Blocks+64 {
				t.Errorf("%s: %q is %+v, want %+v", v.Name, name, got, want)
			}
		}
	}
	for _, name := range []string{"a", "b", "c", "d"} {
		wantOn(t, front.Create(rig.Spec{Name: name, FromVolume: from.ID}), "n1")
	}
}

func TestRawBlockIsRestoredAndClonedOnAnotherNodeWithItsHoles(t *testing.T) {
	sandbox.NeedRoot(t)
	nodes := newFleet(t).StartIdle(2)
	from := nodes[0].CreateOn(rig.Spec{Name: "v", Bytes: 16 * rig.MiB, Block: true, Params: rig.Params{"thin": "true"}}, "n1")
	data := append(make([]byte, 8*rig.MiB), noise(rig.MiB)...)
	image, err := os.OpenFile(from.Path(), os.O_WRONLY, 0)
	rig.Check(t, err)
	rig.Check(t, second(image.WriteAt(data[8*rig.MiB:], 8*rig.MiB)))
	rig.Check(t, image.Close())
	for _, v := range copies(t, nodes[0], nodes[1], from) {
		wantBytes(t, v.Path(), data)
	}
	thin := nodes[1].CreateOn(rig.Spec{Name: "thin", Block: true, Params: from.Params, FromVolume: from.ID}, "n2")
	if wantBytes(t, thin.Path(), data); stat(t, thin.Path()).Blocks*512 > 2*rig.MiB {
		t.Fatal("a thin copy has lost its holes")
	}
	rig.WantError(t, second(nodes[0].TryCreateAmong(rig.Spec{Name: "files", FromVolume: from.ID}, "n2")), codes.InvalidArgument, "raw block")
}

func TestAMountedImageIsRestoredAndClonedOnAnotherNode(t *testing.T) {
	f := newFleet(t)
	sandbox.NeedRoot(t)
	nodes := f.StartIdle(2)
	from := nodes[0].CreateOn(rig.Spec{Name: "v", Bytes: 32 * rig.MiB, Params: rig.Params{"plugin": "image"}}, "n1")
	data := noise(2 * rig.MiB)
	rig.Write(t, filepath.Join(from.Mount(), "data"), string(data))
	for _, v := range copies(t, nodes[0], nodes[1], from) {
		wantBytes(t, filepath.Join(v.Mount(), "data"), data)
		v.Unmount()
	}
	from.Unmount()
	if left := nodes[0].Entries("snapshots"); len(left) != 1 {
		t.Fatalf("the source's node is left with the snapshots %q", left)
	}
}

func TestALargeCopyTakesLittleMemory(t *testing.T) {
	nodes := newFleet(t).StartIdle(2)
	const size = 384 * rig.MiB
	from, block := nodes[0].CreateOn(rig.Spec{Name: "v"}, "n1"), noise(rig.MiB)
	file, err := os.Create(filepath.Join(from.Path(), "data"))
	rig.Check(t, err)
	for range size / rig.MiB {
		rig.Check(t, second(file.Write(block)))
	}
	rig.Check(t, file.Close())
	peak := func(in *rig.Node) int {
		text, err := os.ReadFile(filepath.Join("/proc", strconv.Itoa(in.PID()), "status"))
		rig.Check(t, err)
		kib, err := strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(text)[1]))
		rig.Check(t, err)
		return kib << 10
	}
	before := []int{peak(nodes[0]), peak(nodes[1])}
	clone := nodes[1].CreateOn(rig.Spec{Name: "clone", FromVolume: from.ID}, "n2")
	if got := stat(t, filepath.Join(clone.Path(), "data")).Size; got != size {
		t.Fatalf("copied %d bytes", got)
	}
	for i, node := range nodes {
		grown := peak(node) - before[i]
		if t.Logf("%s grew by %d MiB", node.NodeID, grown/rig.MiB); grown > size/2 {
			t.Fail()
		}
	}
}

// startCopy starts a clone from n1 to n2 and holds it in mid-stream.
func startCopy(t *testing.T) (nodes []*rig.Node, from rig.Volume, clone, release func() error) {
	nodes = newFleet(t).StartIdle(2)
	from = nodes[0].CreateOn(rig.Spec{Name: "v"}, "n1")
	rig.Write(t, filepath.Join(from.Path(), "data"), string(noise(2*rig.MiB)))
	clone = func() error {
		return second(nodes[1].TryCreateAmong(rig.Spec{Name: "clone", FromVolume: from.ID}, "n2"))
	}
	return nodes, from, clone, nodes[0].Hold("peer-send-chunk", clone)
}

func TestACopyWhoseSenderDiesOrHangsLeavesNoVolumeAndCanBeRetried(t *testing.T) {
	for name, signal := range map[string]syscall.Signal{"dies": syscall.SIGKILL, "hangs": syscall.SIGSTOP} {
		t.Run(name, func(t *testing.T) {
			nodes, _, clone, release := startCopy(t)
			nodes[0].Signal(signal)
			rig.WantError(t, release(), codes.Unavailable, "n1")
			wantNoVolume(t, nodes[1])
			nodes[0].Restart()
			sandbox.Await(t, "the retry succeeds", func() bool { return clone() == nil })
		})
	}
}

func TestASourceIsPinnedOnlyWhileItsReceiverLives(t *testing.T) {
	nodes, from, _, release := startCopy(t)
	rig.WantError(t, from.Delete(), codes.FailedPrecondition, "copied")
	nodes[1].Signal(syscall.SIGKILL)
	rig.WantError(t, release(), codes.Unavailable)
	nodes[1].Wait()
	sandbox.Await(t, "the source can be deleted", func() bool { return from.Delete() == nil })
	nodes[1].Start().AwaitReplay()
	wantNoVolume(t, nodes[1])
}

func TestAReceiverThatIsKilledFinishesTheCopyAtItsNextStart(t *testing.T) {
	nodes, from, _, release := startCopy(t)
	nodes[1].Signal(syscall.SIGKILL)
	rig.WantError(t, release(), codes.Unavailable)
	nodes[1].Wait()
	nodes[1].Start().AwaitReplay()
	data, err := os.ReadFile(filepath.Join(from.Path(), "data"))
	rig.Check(t, err)
	if ids := nodes[1].List(); len(ids) != 2 {
		t.Fatal(ids)
	}
	wantBytes(t, filepath.Join(nodes[1].DataDir, "volumes", nodes[1].Entries("volumes")[0], "data"), data)
}

func TestTheSendersRefusalsKeepTheirCodes(t *testing.T) {
	nodes, from, _, release := startCopy(t)
	rig.Write(t, filepath.Join(from.Path(), "data"), string(noise(2*rig.MiB)))
	rig.WantError(t, release(), codes.FailedPrecondition, "n1", "changed")
	wantNoVolume(t, nodes[1])

	for _, topology := range []*csi.TopologyRequirement{nil, {Requisite: rig.Topologies("n2")}} {
		for _, id := range []string{from.ID, "a-name"} {
			rig.WantError(t, second(nodes[1].TryPlace(rig.Spec{Name: "w", FromSnapshot: id}, topology)), codes.NotFound)
		}
		rig.WantError(t, second(nodes[1].TryPlace(rig.Spec{Name: "w", Limit: rig.MiB, FromVolume: from.ID}, topology)), codes.OutOfRange)
	}
}
