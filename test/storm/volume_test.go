package storm_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// kind is a sort of volume.
type kind struct {
	name       string
	plugin     string
	filesystem string
	isRaw      bool
	// isAlone marks one that never has standbys, and so may lie on a disk without instant snapshots.
	isAlone bool
}

var (
	rawImage  = kind{name: "raw", plugin: "image", isRaw: true}
	ext4Image = kind{name: "ext4", plugin: "image", filesystem: "ext4"}
	subvolume = kind{name: "quota", plugin: "quota"}
	loneImage = kind{name: "lone-raw", plugin: "image", isRaw: true, isAlone: true}
	directory = kind{name: "mkdir", plugin: "mkdir", isAlone: true}
)

// isTracked reports whether the kind can have standbys on a disk that shares no blocks.
func (k kind) isTracked() bool { return k.filesystem != "" }

func (k kind) spec(name string) rig.Spec {
	spec := rig.Spec{Name: name, Bytes: 16 * rig.MiB, Block: k.isRaw, Filesystem: k.filesystem, Params: rig.Params{"plugin": k.plugin, "disk": mainDisk}}
	if k.isRaw {
		spec.Bytes = 2 * rig.MiB
	}
	return spec
}

// volume is a volume with its workload, and the model of what it must hold. One goroutine uses it at a time.
type volume struct {
	kind
	c      *cluster
	spec   rig.Spec
	id     string
	random *rand.Rand

	homes   []*node // the last known primary first
	history history
	writes  uint32

	snapshots      []*snapshot
	snapshotsTaken int
	// deletedSnapshots has the IDs of those that are deleted. A node that was down still lists one for some seconds.
	deletedSnapshots []string
	// synced has, for a standby, the place in the history that it is known to have reached.
	synced map[*node]int

	// at is the node of the workload, and power that node's count when it was mounted there.
	at    *node
	power int64
}

func (c *cluster) newVolume(k kind, name string, random *rand.Rand) *volume {
	return &volume{kind: k, c: c, spec: k.spec(name), random: random, history: history{{}}, synced: map[*node]int{}}
}

func (v *volume) String() string { return v.spec.Name }

func (v *volume) uuid() string {
	local, _, _ := ident.Split(v.id)
	return local
}

func (v *volume) staging(n *node) string { return filepath.Join(n.Dir, "stage-"+v.uuid()) }
func (v *volume) target(n *node) string  { return filepath.Join(n.Dir, "mnt-"+v.uuid()) }

// isMountedOn asks the kernel.
func (v *volume) isMountedOn(n *node) bool {
	return len(sandbox.Mounts(v.target(n)))+len(sandbox.Mounts(v.staging(n))) > 0
}

// isInUse reports whether the workload has been started, and has not lost its power since.
func (v *volume) isInUse() bool { return v.at != nil && v.at.power.Load() == v.power }

func pick[T any](random *rand.Rand, from []T) T { return from[random.IntN(len(from))] }

func without(nodes []*node, gone ...*node) []*node {
	return slices.DeleteFunc(slices.Clone(nodes), func(n *node) bool { return slices.Contains(gone, n) })
}

// create makes the volume with these homes, of which the first is the primary.
func (v *volume) create(homes ...*node) error {
	req := v.spec.Request()
	req.AccessibilityRequirements = &csi.TopologyRequirement{}
	for _, n := range homes {
		req.AccessibilityRequirements.Requisite = append(req.AccessibilityRequirements.Requisite, &csi.Topology{Segments: map[string]string{ident.TopologyKey: n.NodeID}})
	}
	req.AccessibilityRequirements.Preferred, v.homes = req.AccessibilityRequirements.Requisite[:1], homes
	return v.c.insist(fmt.Sprint(v, ": create on ", homes), func(ctx context.Context) error {
		resp, err := homes[0].client.Controller.CreateVolume(ctx, req)
		v.id = resp.GetVolume().GetVolumeId()
		return err
	})
}

// fill makes the volume, mounts it on its primary, and writes every block.
func (v *volume) fill(syncInterval string, homes ...*node) error {
	if !v.isAlone {
		v.spec.Params["standbys"], v.spec.Params["sync-interval"] = fmt.Sprint(len(homes)-1), syncInterval
		// With this a standby asks often, so one that has missed its removal soon finds out. No fault here lasts long
		// enough for it to promote itself.
		v.spec.Params["failover"] = "auto"
	}
	if err := v.create(homes...); err != nil {
		return err
	}
	v.at, v.power = homes[0], homes[0].power.Load()
	if err := v.c.insist(fmt.Sprint(v, " is ", v.id, ": mount"), func(ctx context.Context) error { return v.publish(ctx, v.at) }); err != nil {
		return err
	}
	return v.write()
}

func (v *volume) publish(ctx context.Context, n *node) error {
	// MkdirAll would look into the directory, which may be a mount of a disk that has just lost its power.
	if err := os.Mkdir(v.staging(n), 0o750); err != nil && !os.IsExist(err) {
		return err
	}
	if _, err := n.client.Node.NodeStageVolume(ctx, &csi.NodeStageVolumeRequest{VolumeId: v.id, StagingTargetPath: v.staging(n), VolumeCapability: v.spec.Capability()}); err != nil {
		return err
	}
	_, err := n.client.Node.NodePublishVolume(ctx, &csi.NodePublishVolumeRequest{VolumeId: v.id, StagingTargetPath: v.staging(n), TargetPath: v.target(n), VolumeCapability: v.spec.Capability()})
	return err
}

func (v *volume) unpublish(ctx context.Context, n *node) error {
	if _, err := n.client.Node.NodeUnpublishVolume(ctx, &csi.NodeUnpublishVolumeRequest{VolumeId: v.id, TargetPath: v.target(n)}); err != nil {
		return err
	}
	_, err := n.client.Node.NodeUnstageVolume(ctx, &csi.NodeUnstageVolumeRequest{VolumeId: v.id, StagingTargetPath: v.staging(n)})
	return err
}

// unmount stops the workload.
func (v *volume) unmount() error {
	n := v.at
	if v.at = nil; n == nil {
		return nil
	}
	return v.c.insist(fmt.Sprint(v, ": unmount on ", n), func(ctx context.Context) error { return v.unpublish(ctx, n) })
}

// start starts the workload on a node, and returns what it finds there.
func (v *volume) start(n *node) (found content, err error) {
	err = v.c.insist(fmt.Sprint(v, ": mount on ", n), func(ctx context.Context) error {
		v.at, v.power = n, n.power.Load()
		if err := v.publish(ctx, n); err != nil {
			return err
		}
		return v.use(func() (err error) {
			found, err = readContent(v.target(n), v.isRaw)
			return err
		})
	})
	return found, err
}

var errNoPower = notYet("the workload has lost its power")

// use runs what the workload does. If that has lost its power meanwhile, the outcome counts for nothing.
func (v *volume) use(fn func() error) error {
	v.at.inUse.RLock()
	defer v.at.inUse.RUnlock()
	if !v.isInUse() || v.power%2 == 1 {
		return errNoPower
	}
	if err := fn(); v.isInUse() {
		return err
	}
	return errNoPower
}

// mount moves the workload to a home, which must then be the only one with a mount, and have every write.
func (v *volume) mount(n *node) error {
	if err := v.unmount(); err != nil {
		return err
	}
	found, err := v.start(n)
	if err != nil {
		return err
	}
	for _, other := range without(v.c.nodes, n) {
		if v.isMountedOn(other) && v.isInUse() {
			return fmt.Errorf("%s is mounted on both %s and %s", v, n, other)
		}
	}
	if want := v.history.last(); !want.allows(found) {
		return fmt.Errorf("%s has lost writes on %s:\n got %v\nwant %v", v, n, found, want.before)
	}
	v.history, v.homes = v.history.withDurable(found), append([]*node{n}, without(v.homes, n)...)
	return nil
}

// ensureMounted starts the workload again where it was, if it is not running.
func (v *volume) ensureMounted() error {
	if v.isInUse() {
		return nil
	}
	return v.mount(v.homes[0])
}

// write changes some blocks, or at first all. After a power cut, the next mount shows how far it has come.
func (v *volume) write() error {
	if !v.isInUse() {
		return nil
	}
	v.writes++
	c := change{v.history.last().after, v.history.last().after}
	for block, share := 0, 2+v.random.IntN(16); block < len(c.after); block++ {
		if v.writes == 1 || v.random.IntN(share) == 0 {
			c.after[block] = v.writes
		}
	}
	v.history = append(v.history, c)
	err := v.use(func() error { return writeChange(v.target(v.at), v.isRaw, c) })
	v.c.note("%s: write %d on %s: %v", v, v.writes, v.at, err)
	switch {
	case errors.Is(err, errNoPower):
		return nil
	case err != nil:
		return fmt.Errorf("%s: write on %s: %w", v, v.at, err)
	}
	v.history = v.history.withDurable(c.after)
	v.c.acknowledged.Add(1)
	return nil
}

// intrude asks another node for a mount while the workload is running, which must not be granted.
func (v *volume) intrude(n *node) error {
	ctx, cancel := context.WithTimeout(v.c.ctx, time.Duration(20+v.random.IntN(200))*time.Millisecond)
	defer cancel()
	err := v.publish(ctx, n)
	v.c.note("%s: a second mount, on %s: %v", v, n, err)
	if (err == nil || v.isMountedOn(n)) && v.isInUse() {
		return fmt.Errorf("%s is mounted on both %s and %s", v, v.at, n)
	}
	return v.c.insist(fmt.Sprint(v, ": give up on ", n), func(ctx context.Context) error { return v.unpublish(ctx, n) })
}

func (v *volume) delete() error {
	if err := v.unmount(); err != nil {
		return err
	}
	via := pick(v.random, v.c.nodes)
	v.homes = nil
	return v.c.insist(fmt.Sprint(v, ": delete via ", via), func(ctx context.Context) error {
		_, err := via.client.Controller.DeleteVolume(ctx, &csi.DeleteVolumeRequest{VolumeId: v.id})
		return err
	})
}

// inTurn runs steps until one fails.
func inTurn(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}
