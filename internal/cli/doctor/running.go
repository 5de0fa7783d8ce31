package doctor

import (
	"cmp"
	"context"
	"path/filepath"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/support/version"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// mostListed keeps a report readable when one cause hits thousands of volumes.
const mostListed = 20

// Driver is what a running driver says of itself.
type Driver struct {
	Nodes      []*adminpb.Node
	Inventory  *adminpb.Inventory
	Repository *adminpb.Repository
	Volumes    []*adminpb.Volume   // those that it is a home of, in any role, with their status
	Snapshots  []*adminpb.Snapshot // its own
	// Everywhere holds the volumes of all nodes that answer, each once, if there are several.
	Everywhere []*adminpb.Volume
}

// Running examines a node whose driver runs.
func Running(ctx context.Context, d Driver) (r Report) {
	if i := slices.IndexFunc(d.Nodes, (*adminpb.Node).GetLocal); i < 0 {
		r.addf(OK, "driver", "running, as a gateway")
	} else {
		r.node(ctx, d.Nodes[i], d)
		r.repository(d.Repository)
	}
	r.peers(d.Nodes, Fail)
	r.sharedNames(d.Everywhere)
	return r
}

func (r *Report) node(ctx context.Context, self *adminpb.Node, d Driver) {
	if self.GetVersion() == version.String() {
		r.addf(OK, "driver", "running as node %s, version %s", self.GetKey(), self.GetVersion())
	} else {
		r.addf(Note, "driver", "node %s runs %s, but this binary is %s: restart the driver to upgrade it", self.GetKey(), self.GetVersion(), version.String())
	}
	var dirs []string
	for _, disk := range self.GetDisks() {
		dirs = append(dirs, disk.GetDir())
	}
	r.machine(dirs)
	r.tracking(d.Inventory.GetTrackingError())
	for _, disk := range self.GetDisks() {
		r.disk(disk)
	}
	r.plugins(self.GetPlugins(), d.Volumes)
	r.executables(ctx, d.Inventory.GetPluginDir(), self.GetPlugins())
	if problem := d.Inventory.GetStateProblem(); problem != nil {
		r.addf(Fail, "state", "%s", problem.GetMessage())
	} else {
		r.addf(OK, "state", "open in the driver; volumes: %d", len(d.Volumes))
	}
	if n := d.Inventory.GetReplaying(); n > 0 {
		r.addf(Note, "replay", "%d volumes are still being restored since the start: run this again later", n)
	}
	for _, problem := range d.Inventory.GetNodeProblems() {
		r.addf(Fail, "node", "%s", problem.GetMessage())
	}
	r.tenancy(d.Inventory.GetTenancy())
	r.volumes(d.Volumes)
	r.homes(self.GetKey(), d.Volumes)
	r.divergences(self.GetKey(), d)
	r.directIO(d.Volumes)
	r.copiesOnWrite(d.Volumes)
	r.strays(d.Inventory.GetStrays())
	r.leftovers(d.Inventory.GetLeftovers())
}

func (r *Report) disk(disk *wire.Disk) {
	check := "disk " + disk.GetName()
	for _, problem := range disk.GetProblems() {
		r.addf(Fail, check, "%s", problem.GetMessage())
	}
	if len(disk.GetProblems()) == 0 {
		r.addf(OK, check, "%s, %s free of %s", disk.GetDir(), volume.Human(disk.GetFreeBytes()), volume.Human(disk.GetTotalBytes()))
		r.features(disk.GetName(), disk.GetDir())
	}
}

func (r *Report) strays(paths []string) {
	if len(paths) == 0 {
		r.addf(OK, "strays", "no data without a record")
	}
	for _, path := range paths[:min(len(paths), mostListed)] {
		advice := "look into it, then import or remove it"
		if filepath.Base(filepath.Dir(filepath.Dir(path))) == "layers" {
			advice = "other snapshots may build on it, so do not remove it; if it is not wanted, add .deleted to its name"
		}
		r.addf(Fail, "strays", "%s has no record, and the driver will never remove it: %s", path, advice)
	}
	if more := len(paths) - mostListed; more > 0 {
		r.addf(Fail, "strays", "%d more: if the state was lost or is an old backup, see `hostpath-csi state rebuild --help`", more)
	}
}

func (r *Report) leftovers(leftovers []*adminpb.Leftover) {
	for _, l := range leftovers[:min(len(leftovers), mostListed)] {
		r.addf(Fail, "leftovers", "the create of %q failed (%s)\nplugin %s's delete was not run on %s, which may hold someone's data: repeat the create; or remove what is not wanted, and run `hostpath-csi volume forget %s`",
			l.GetName(), l.GetFailure(), l.GetPlugin(), cmp.Or(l.GetPath(), "what it may have made"), l.GetId())
	}
	if more := len(leftovers) - mostListed; more > 0 {
		r.addf(Fail, "leftovers", "%d more: deal with these first", more)
	}
}

func (r *Report) peers(nodes []*adminpb.Node, ifSilent Level) {
	answering := 0
	for _, node := range nodes {
		switch {
		case node.GetMissing():
			r.addf(Fail, "peers", "%s: %s", node.GetKey(), node.GetError())
		case node.GetError() != "":
			r.addf(ifSilent, "peers", "%s: %s\ncheck that its driver runs with --peer-listen and the same secret, or if it is gone for good, run `hostpath-csi node forget`",
				cmp.Or(node.GetKey(), node.GetAddress()), node.GetError())
		case !node.GetLocal():
			answering++
		}
	}
	switch {
	case len(nodes) == 0:
		r.addf(Fail, "peers", "no storage node has been discovered: check that --peers lists them")
	case answering > 0:
		r.addf(OK, "peers", "other nodes that answer: %d", answering)
	case len(nodes) == 1 && nodes[0].GetLocal():
		r.addf(OK, "peers", "none: this node stands alone")
	}
}

// tenancy judges whether a Nomad task can tell namespaces apart. A cluster with one namespace can do without.
func (r *Report) tenancy(t *adminpb.Tenancy) {
	switch {
	case t == nil:
	case t.GetListError() == "":
		r.addf(OK, "namespaces", "the job can read Nomad's list of volumes")
	case t.GetSeveralNamespaces():
		r.addf(Fail, "namespaces", "%s", t.GetListError())
	default:
		r.addf(Note, "namespaces", "%s", t.GetListError())
	}
}
