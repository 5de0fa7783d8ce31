//go:build e2e

package bench

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// client drives any CSI driver.
type client struct {
	b          *testing.B
	controller csi.ControllerClient
	node       csi.NodeClient
	stages     bool
	dir        string // for targets
	params     rig.Params
	topology   *csi.TopologyRequirement
	keeps      bool
	made       []string
}

func dial(b *testing.B, endpoint string) *client {
	conn, err := grpc.NewClient(endpoint, grpc.WithTransportCredentials(insecure.NewCredentials()))
	rig.Check(b, err)
	b.Cleanup(func() { _ = conn.Close() })
	c := &client{b: b, controller: csi.NewControllerClient(conn), node: csi.NewNodeClient(conn), dir: sandbox.Dir(b)}
	capabilities, err := c.node.NodeGetCapabilities(b.Context(), &csi.NodeGetCapabilitiesRequest{})
	rig.Check(b, err)
	for _, capability := range capabilities.GetCapabilities() {
		c.stages = c.stages || capability.GetRpc().GetType() == csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME
	}
	return c
}

// start runs a driver in a mount namespace of its own, so that its mounts weigh on no other.
func start(b *testing.B, args ...string) (*rig.Driver, *client) {
	sandbox.NeedMounts(b)
	d := rig.New(b, args...)
	d.Wrapper = []string{"unshare", "--mount"}
	d.Start()
	return d, dial(b, "unix://"+d.Socket)
}

func (c *client) create() (string, error) {
	req := rig.Spec{Name: "bench-" + rand.Text(), Bytes: rig.MiB, Params: c.params}.Request()
	req.AccessibilityRequirements = c.topology
	resp, err := c.controller.CreateVolume(context.Background(), req)
	return resp.GetVolume().GetVolumeId(), err
}

func (c *client) delete(id string) error {
	_, err := c.controller.DeleteVolume(context.Background(), &csi.DeleteVolumeRequest{VolumeId: id})
	return err
}

// mount stages and publishes a volume, and returns what undoes that.
func (c *client) mount(id string) (unmount func() error, err error) {
	ctx, capability := context.Background(), rig.Spec{}.Capability()
	target := filepath.Join(c.dir, rand.Text())
	var staging string
	if c.stages {
		staging = target + ".staging"
		if err := os.Mkdir(staging, 0o750); err != nil {
			return nil, err
		}
		if _, err := c.node.NodeStageVolume(ctx, &csi.NodeStageVolumeRequest{VolumeId: id, StagingTargetPath: staging, VolumeCapability: capability}); err != nil {
			return nil, err
		}
	}
	_, err = c.node.NodePublishVolume(ctx, &csi.NodePublishVolumeRequest{VolumeId: id, StagingTargetPath: staging, TargetPath: target, VolumeCapability: capability})
	return func() error {
		if _, err := c.node.NodeUnpublishVolume(ctx, &csi.NodeUnpublishVolumeRequest{VolumeId: id, TargetPath: target}); err != nil || !c.stages {
			return err
		}
		_, err := c.node.NodeUnstageVolume(ctx, &csi.NodeUnstageVolumeRequest{VolumeId: id, StagingTargetPath: staging})
		return errors.Join(err, unix.Rmdir(staging))
	}, err
}

// creates times count creates, and then deletes what they made unless the client keeps it.
func (c *client) creates(clients, count int) side {
	return func() float64 {
		ids := make([]string, count)
		unix.Sync()
		perSecond := rate(c.b, clients, count, func(i int) (err error) {
			ids[i], err = c.create()
			return err
		})
		if c.made = append(c.made, ids...); !c.keeps {
			c.deleteMade()
		}
		return perSecond
	}
}

func (c *client) deleteMade() {
	rate(c.b, 32, len(c.made), func(i int) error { return c.delete(c.made[i]) })
	c.made = nil
}

func (c *client) lifeCycles(clients, count int) side {
	return func() float64 {
		unix.Sync()
		return rate(c.b, clients, count, func(int) error {
			id, err := c.create()
			if err != nil {
				return err
			}
			unmount, err := c.mount(id)
			if err != nil {
				return err
			}
			return errors.Join(unmount(), c.delete(id))
		})
	}
}
