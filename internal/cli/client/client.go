// Package client connects to a driver, asks all nodes of its cluster, and resolves the names and IDs that users give.
package client

import (
	"context"
	"net"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/cobra"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/transport"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// Client is a connection to a driver.
type Client struct {
	conn       *grpc.ClientConn
	Admin      adminpb.AdminClient
	Identity   csi.IdentityClient
	Controller csi.ControllerClient
	Groups     csi.GroupControllerClient
	Node       csi.NodeClient
	Scope      string // the key of the one node to look at, if --node was given
	Discovered bool   // nobody named the socket: it is that of a process on this machine
	Warn       func(text string)
}

// Connect dials the driver at an endpoint, or if none is named, the one on this machine. The command's flags give the scope.
func Connect(cmd *cobra.Command, want Target) (*Client, error) {
	socket, err := want.await(cmd.Context())
	if err != nil {
		return nil, err
	}
	connect := func(ctx context.Context, _ string) (net.Conn, error) { return socket.Dial(ctx) }
	conn, err := grpc.NewClient("passthrough:///localhost",
		grpc.WithContextDialer(connect), grpc.WithUnaryInterceptor(asAdministrator), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return nil, err
	}
	c := &Client{
		conn:       conn,
		Admin:      adminpb.NewAdminClient(conn),
		Identity:   csi.NewIdentityClient(conn),
		Controller: csi.NewControllerClient(conn),
		Groups:     csi.NewGroupControllerClient(conn),
		Node:       csi.NewNodeClient(conn),
		Discovered: socket.PID != 0,
		Warn:       func(string) {},
	}
	if node, _ := cmd.Flags().GetString("node"); node != "" {
		c.Scope = ident.NodeKey(node)
	}
	return c, nil
}

// asAdministrator exempts a call from the checks that keep Nomad's namespaces apart.
func asAdministrator(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	return invoke(transport.AsAdministrator(ctx), method, req, reply, conn, opts...)
}

func (c *Client) Close() { _ = c.conn.Close() }

// Unscoped returns a client that looks at every node.
func (c *Client) Unscoped() *Client { return c.scopedTo("") }

func (c *Client) scopedTo(node string) *Client {
	scoped := *c
	scoped.Scope = node
	return &scoped
}
