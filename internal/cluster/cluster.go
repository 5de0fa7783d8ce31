// Package cluster lets any instance answer any controller call, by sending it to the node that owns the
// volume. Discovery gives addresses, and a node tells its key when called. All that instances share is a
// roster of the nodes that hold anything.
package cluster

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/discovery"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/secret"
	"github.com/hostpath-csi/hostpath-csi/internal/ident"
	"github.com/hostpath-csi/hostpath-csi/internal/version"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
)

// Config describes this instance. A single node leaves Peers and SecretFile empty.
type Config struct {
	NodeID     string
	NodePool   string
	Gateway    bool
	Peers      string // HOST:PORT,... or file:PATH or dns:NAME:PORT
	SecretFile string
	Log        hclog.Logger
}

// Volumes is what the cluster needs of this node's volume manager.
type Volumes interface {
	Holds(name string) bool
	HoldsSnapshot(name string) bool
	Room(hostvol.Spec) error
	Describe(hostvol.Source) (hostvol.Content, error)
	Send(context.Context, hostvol.Source, io.Writer) error
	Plugins() []hostvol.PluginStatus
	Disks() []hostvol.DiskStatus
}

// Local is this instance's own part of the controller service. A gateway has no Volumes or Controller.
type Local struct {
	Volumes    Volumes
	Controller csi.ControllerServer
	// HoldsAny reports whether there is a volume or a snapshot.
	HoldsAny func() bool
	// Spec validates and translates a create.
	Spec func(*csi.CreateVolumeRequest) (hostvol.Spec, error)
	// Capabilities are those of the controller service.
	Capabilities []*csi.ControllerServiceCapability
}

// Cluster is one instance's view of all of them.
type Cluster struct {
	self      *peerpb.Identity
	peers     string
	log       hclog.Logger
	secrets   *secret.Ring // nil without a secret file
	links     *links
	directory *directory // nil without peers
	local     Local
}

// New checks the settings and reads the secrets. It calls no peer and waits for none.
func New(cfg Config) (*Cluster, error) {
	if cfg.Gateway && cfg.Peers == "" {
		return nil, errors.New("a gateway has no storage of its own: give --peers")
	}
	if cfg.Peers != "" && cfg.SecretFile == "" {
		return nil, errors.New("--peers needs --peer-secret-file: make a secret with `hostpath-csi secret`")
	}
	c := &Cluster{peers: cfg.Peers, log: cfg.Log, self: &peerpb.Identity{
		NodeId:   cfg.NodeID,
		NodeKey:  ident.NodeKey(cfg.NodeID),
		NodePool: cfg.NodePool,
		Version:  version.String(),
		Instance: rand.Text(),
		Gateway:  cfg.Gateway,
	}}
	if c.log == nil {
		c.log = hclog.NewNullLogger()
	}
	if cfg.SecretFile != "" {
		var err error
		if c.secrets, err = secret.Load(cfg.SecretFile, c.log); err != nil {
			return nil, err
		}
	}
	if cfg.Peers != "" {
		source, err := discovery.Parse(cfg.Peers, c.log)
		if err != nil {
			return nil, fmt.Errorf("--peers: %w", err)
		}
		c.links = newLinks(c.secrets)
		c.directory = &directory{self: c.self, source: source, links: c.links, log: c.log}
		c.directory.members = &members{directory: c.directory}
		// A mistake in a peers file should show in the log now, not at the first call.
		go source.Current(context.Background())
	}
	return c, nil
}

// Bind gives the cluster its local part, and must precede every use but Remote. It is apart from New
// because the volume manager needs Remote in order to open.
func (c *Cluster) Bind(local Local) {
	if c.local = local; c.directory != nil {
		c.directory.members.holdsAny = local.HoldsAny
	}
}

// Controller returns the controller service for the CSI socket.
func (c *Cluster) Controller() csi.ControllerServer {
	if c.directory == nil {
		return c.local.Controller
	}
	return &router{Cluster: c}
}

// Remote returns the volume manager's way to sources on other nodes, or nil if there are no peers.
func (c *Cluster) Remote() hostvol.Remote {
	if c.directory == nil {
		return nil
	}
	return remote{c}
}

// Close ends the connections to peers.
func (c *Cluster) Close() {
	if c.links != nil {
		c.links.close()
	}
}

func (c *Cluster) isLocal(key string) bool { return !c.self.GetGateway() && key == c.self.GetNodeKey() }
