package cluster_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestWhatOneNodeCannotDoIsTriedOnAnother(t *testing.T) {
	plugin := rig.Params{"plugin": "lvm"}
	for name, c := range map[string]struct {
		script string // of the plugin on n1
		params rig.Params
	}{
		"no space":      {rig.Script(`echo 'Volume group "vg" has insufficient free space' >&2; exit 5`, ""), plugin},
		"other failure": {rig.Script(`echo 'Volume group "vg" not found' >&2; exit 5`, ""), plugin},
		"unhealthy":     {"#!/bin/sh\nexit 1\n", plugin},
		"no plugin":     {"", plugin},
		"no such disk":  {"", rig.Params{"disk": "fast"}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			unable, able := f.Prepare("n1"), f.Prepare("n2", "--disk", "fast="+sandbox.Dir(t))
			if able.Plugin("lvm", rig.Script("", "")); c.script != "" {
				unable.Plugin("lvm", c.script)
			}
			f.List(unable.Start(), able.Start())
			for _, front := range []*rig.Node{unable, f.PrepareGateway().Start()} {
				spec := rig.Spec{Name: "via-" + front.NodeID, Params: c.params}
				rig.WantError(t, second(front.TryCreateAmong(spec, "n1")), codes.ResourceExhausted)
				v, err := front.TryPlace(spec, &csi.TopologyRequirement{Preferred: rig.Topologies("n1")})
				rig.Check(t, err)
				wantOn(t, v, "n2")
			}
			// What no node can do is the request's fault.
			rig.WantError(t, second(unable.TryCreateAmong(rig.Spec{Name: "typo", Params: rig.Params{"plugin": "lmv"}}, "n1")), codes.InvalidArgument, "lmv")
		})
	}
}

func TestARestoreHasOneResultOnEveryNode(t *testing.T) {
	nodes := newFleet(t).StartIdle(2)
	for name, script := range map[string]string{"many": "seq 6000 | xargs mkdir", "overfull": "head -c 20M /dev/urandom >big"} {
		source := nodes[0].CreateOn(rig.Spec{Name: name, Bytes: 16 * rig.MiB}, "n1")
		sandbox.Run(t, "sh", "-ec", `cd "$0"; `+script, source.Path())
		req := &csi.CreateSnapshotRequest{Name: name, SourceVolumeId: source.ID}
		taken, err := nodes[0].Controller.CreateSnapshot(nodes[0].Context(), req)
		for status.Code(err) == codes.Aborted { // On a busy machine it outlasts the call.
			taken, err = nodes[0].Controller.CreateSnapshot(nodes[0].Context(), req)
		}
		rig.Check(t, err)
		for _, node := range nodes {
			for _, spec := range []rig.Spec{
				{Name: name + "-restored-" + node.NodeID, Bytes: taken.GetSnapshot().GetSizeBytes(), FromSnapshot: taken.GetSnapshot().GetSnapshotId()},
				{Name: name + "-cloned-" + node.NodeID, Bytes: source.Bytes, FromVolume: source.ID},
			} {
				sandbox.Run(t, "diff", "-r", source.Path(), node.CreateOn(spec, node.NodeID).Path())
			}
		}
	}
}

func TestMembersOfASetGoToDifferentNodes(t *testing.T) {
	nodes := newFleet(t).StartIdle(3)
	for set := range 21 {
		homes := make([]string, 3)
		var creates errgroup.Group
		for i := range homes {
			creates.Go(func() error {
				v, err := nodes[(set+i)%2].TryCreate(named(fmt.Sprintf("db%d[%d]", set, i)))
				homes[i] = nodeOf(v)
				return err
			})
		}
		rig.Check(t, creates.Wait())
		if slices.Sort(homes); !slices.Equal(homes, []string{"n1", "n2", "n3"}) {
			t.Errorf("set %d is on %q", set, homes)
		}
	}
	// A member that was put somewhere by hand is avoided.
	for _, pinned := range nodes {
		nodes[0].CreateOn(named(pinned.NodeID+"[0]"), pinned.NodeID)
		for _, index := range []string{"[1]", "[2]"} {
			if made := nodes[0].Run("volume", "create", pinned.NodeID+index); strings.Contains(made, "@"+pinned.NodeID) {
				t.Error(made)
			}
		}
	}
}
