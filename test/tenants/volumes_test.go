package tenants

import (
	"os"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestOnlyTheOwnerMountsChangesAndDeletes(t *testing.T) {
	n := newNomad(t, withPolicy)
	nodes := n.start(2, rig.OnPlain)
	entry, home := nodes[0], nodes[1]
	own := n.create("shop", home, data)

	foreign := n.register("analytics", "data", own.On(entry))
	foreign.on(home).wantNoMount()
	own.write()
	_, err := entry.TryCreate(data)
	rig.WantError(t, err, codes.AlreadyExists, "choose another name")
	_, err = foreign.Expand(32 * rig.MiB)
	rig.WantError(t, err, codes.FailedPrecondition, "several Nomad namespaces")
	rig.WantError(t, foreign.delete(), codes.FailedPrecondition, "nomad volume deregister")
	rig.WantRefusal(t, entry.Driver, "status", 1, "OtherNamespace", "registered in analytics")
	entry.Run("volume", "expand", "data", "--size", "20MiB")

	// The owner deregisters a volume in order to move it.
	own.deregister()
	rig.WantError(t, foreign.delete(), codes.FailedPrecondition, "another Nomad namespace")
	_, err = foreign.Snapshot("monday", nil)
	rig.WantError(t, err, codes.FailedPrecondition, "another Nomad namespace")
	foreign.deregister()
	recreated := n.create("analytics", home, data)
	recreated.wantNoMount()
	recreated.deregister()

	own = n.register("shop", "data", own.Volume)
	own.wantData()
	rig.Check(t, own.on(entry).delete())
	own.awaitPurged()
}

func TestADeleteThatTheOwnerDidNotAskForIsTakenBack(t *testing.T) {
	n := newNomad(t, withPolicy)
	node := n.start(1, rig.OnPlain)[0]
	own := n.create("shop", node, data).write()
	foreign := n.register("analytics", "data", own.Volume)
	foreign.deregister() // Its delete is still on the way.
	rig.Check(t, foreign.Delete())
	node.AwaitOutput("volume list", own.ID)
	own.wantData()
}

func TestWithoutNomadsListNoDeleteInDoubtIsForGood(t *testing.T) {
	for name, job := range map[string]access{"no policy": withoutPolicy, "no identity": withoutIdentity} {
		t.Run(name, func(t *testing.T) {
			n := newNomad(t, job)
			node := n.start(1, rig.OnPlain)[0]
			own := n.create("shop", node, data).write()
			foreign := n.create("analytics", node, data)
			rig.WantError(t, foreign.delete(), codes.FailedPrecondition)
			foreign.wantNoMount()
			rig.WantRefusal(t, node.Driver, "doctor", 1, "namespaces", "hostpath-csi.policy.hcl")
			rig.WantRefusal(t, node.Driver, "status", 1, "NomadListUnreadable")

			rig.WantError(t, foreign.delete(), codes.FailedPrecondition, "nomad volume deregister", "hostpath-csi.policy.hcl")

			// A restart forgets the second create, so the delete is only kept.
			node.Restart()
			rig.Check(t, foreign.delete())
			node.Restart()
			rig.WantError(t, foreign.stage(), codes.NotFound)
			second := n.create("analytics", node, data)
			second.use(func(file string) {
				if _, err := os.Stat(file); err == nil {
					t.Error("the new volume has the deleted one's file")
				}
			})
			own.wantData()

			// Only its creator has ever registered this one.
			rig.Check(t, second.delete())
			if kept := node.Deleted(); len(kept) > 0 {
				t.Errorf("%q is kept", kept)
			}
		})
	}
}

func TestVolumesFromBeforeGetTheirOwners(t *testing.T) {
	n := newNomad(t, withPolicy)
	fleet := rig.StartFleet(t, 2, rig.OnPlain)
	home, other := fleet.Nodes[0], fleet.Nodes[1]
	v := home.CreateOn(data, home.NodeID)
	rig.Write(t, v.Mount()+"/file", "orders")
	v.Unmount()
	snapshot, err := v.Snapshot("monday", nil)
	rig.Check(t, err)
	own, foreign := n.record("shop", "data", v), n.record("analytics", "data", v)
	for _, node := range fleet.Nodes {
		node.Stop()
		node.Env = n.env
	}
	fleet.Start()

	home.AwaitOutput("volume inspect --json data", `"owner": "shop"`)
	foreign.wantNoMount()
	n.create("analytics", other, rig.Spec{Name: "copy", Bytes: data.Bytes, FromSnapshot: snapshot}).wantNoMount()
	own.wantData()
}

func TestAStrangersMountOnAStandbyMovesNothing(t *testing.T) {
	sandbox.NeedRoot(t)
	n := newNomad(t, withPolicy)
	nodes := n.start(2, rig.OnXFS)
	primary, standby := nodes[0], nodes[1]
	spec := rig.Spec{Name: "data", Bytes: 32 * rig.MiB, Params: rig.Params{"plugin": "image", "standbys": "1"}}
	own := n.record("shop", "data", primary.CreateOn(spec, "n1", "n2")).write()
	_, err := own.ChangeHomes(adminpb.ChangeHomesRequest_SYNC, "")
	rig.Check(t, err)

	foreign := n.register("analytics", "data", own.On(standby))
	foreign.wantNoMount()
	if out := primary.Run("volume", "inspect", "--json", "data"); !strings.Contains(out, "\n  \"node\": \"n1\"") {
		t.Errorf("the volume has been handed over:\n%s", out)
	}
	own.on(standby).wantData()
	foreign.wantNoMount()

	foreign.deregister()
	rig.Check(t, own.delete())
	own.on(standby).awaitPurged()
	sandbox.Await(t, "no home keeps a copy", func() bool {
		return len(primary.Entries("volumes"))+len(primary.Entries("moments"))+len(standby.Entries("moments")) == 0
	})
}

func TestSharingAcrossNamespacesTakesAnAdministrator(t *testing.T) {
	n := newNomad(t, withPolicy)
	node := n.start(1, rig.OnPlain, "--static", "media="+sandbox.Dir(t))[0]
	media := rig.Volume{ID: "media@n1", Driver: node.Driver}
	n.register("shop", "media", media).write()
	n.register("analytics", "media", media).wantData()

	own := n.create("shop", node, rig.Spec{Name: "common", Bytes: data.Bytes, Params: rig.Params{"shared": "true"}}).write()
	guest := n.register("analytics", "common", own.Volume)
	guest.wantNoMount()
	own.use(func(string) {
		rig.WantRefusal(t, node.Driver, "volume give common analytics", 4, "stop that job first")
	})
	rig.WantRefusal(t, node.Driver, "volume give common a/b", 2, "cannot be a Nomad namespace")
	node.Run("volume", "give", "common", "*")
	guest.wantData()
	own.wantData()
	rig.WantError(t, guest.delete(), codes.FailedPrecondition, "several Nomad namespaces")

	private := n.create("analytics", node, rig.Spec{Name: "private", Bytes: data.Bytes, FromVolume: own.ID})
	private.wantData()
	n.register("shop", "private", private.Volume).wantNoMount()
}

func TestAnIDWithDotsIsNotMounted(t *testing.T) {
	n := newNomad(t, withPolicy)
	own := n.create("shop", n.start(1, rig.OnPlain)[0], data).write()
	for _, id := range []string{"../shop/data", "../data", "../../data", "../../staging/shop/data"} {
		rig.WantError(t, n.register("analytics", id, own.Volume).publish(), codes.InvalidArgument, `without ".."`)
	}
}

func TestANameThatNomadGivesToAnotherVolumeIsRefused(t *testing.T) {
	for name, job := range map[string]access{"from the list": withPolicy, "from a stage": withoutIdentity} {
		t.Run(name, func(t *testing.T) {
			n := newNomad(t, job)
			node := n.start(1, rig.OnPlain)[0]
			node.Run("volume", "create", "accounts", "--size", "16MiB")
			restored := n.register("shop", "accounts", node.Create(rig.Spec{Name: "restored", Bytes: data.Bytes}))
			if job != withPolicy {
				restored.write()
			}
			node.AwaitOutput("volume inspect shop/accounts", restored.ID)
			for _, command := range []string{"backup create accounts", "snapshot create accounts monday", "volume delete accounts"} {
				rig.WantRefusal(t, node.Driver, command, 4, "means more than one", restored.ID)
			}
			node.AwaitOutput("volume manifest restored --for nomad", "namespace   = \"shop\"\nid          = \"accounts\"")
		})
	}
}
