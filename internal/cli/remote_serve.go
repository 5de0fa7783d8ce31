package cli

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/test/bufconn"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/remotepb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
)

const (
	remoteChunk = 256 << 10
	// A caller that is silent for twice this long is taken for gone, since an exec can outlive its connection.
	remotePing = 30 * time.Second
	// How long an interrupted command may take to clean up.
	remoteGrace = 30 * time.Second
)

// remoteServer is the driver's end of kubectl-hostpath and nomad-hostpath.
type remoteServer struct {
	remotepb.UnimplementedRemoteServer
}

// serveRemote speaks gRPC on the standard input and output, until either ends.
func serveRemote() error {
	// A write to a caller that has gone must not kill a command before it has cleaned up.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	server := grpc.NewServer(grpc.UnknownServiceHandler(relayToDriver), grpc.WaitForHandlers(true),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: remotePing, Timeout: remotePing}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true}))
	remotepb.RegisterRemoteServer(server, remoteServer{})
	err := serveOnStreams(server.Serve, os.Stdin, os.Stdout)
	time.AfterFunc(remoteGrace, func() { os.Exit(exit.Interrupted) })
	server.Stop()
	return err
}

// serveOnStreams gives a server one connection, which is made of two streams. It returns when either ends.
func serveOnStreams(serve func(net.Listener) error, in io.Reader, out io.Writer) error {
	listener := bufconn.Listen(remoteChunk)
	go func() { _ = serve(listener) }()
	conn, err := listener.Dial()
	if err != nil {
		return err
	}
	ended := make(chan error, 2)
	pump := func(to io.Writer, from io.Reader) {
		_, err := io.Copy(to, from)
		ended <- err
	}
	go pump(conn, in)
	go pump(out, conn)
	return <-ended
}

// connectRemote connects to the driver of this process's environment.
func connectRemote(ctx context.Context) (*client.Client, error) {
	cmd := new(cobra.Command)
	cmd.SetContext(ctx)
	return client.Connect(cmd, client.TargetOf(cmd))
}

func relayToDriver(_ any, caller grpc.ServerStream) error {
	c, err := connectRemote(caller.Context())
	if err != nil {
		return err
	}
	defer c.Close()
	return c.Relay(caller)
}

func (remoteServer) FindVolumes(ctx context.Context, req *remotepb.VolumeQuery) (*remotepb.FoundVolumes, error) {
	c, err := connectRemote(ctx)
	if err != nil {
		return nil, err
	}
	defer c.Close()
	c.Scope = req.GetScope()
	found := new(remotepb.FoundVolumes)
	var one *adminpb.Volume
	if req.GetMatch() == "" {
		found.Volumes, err = c.GatherVolumes(ctx, client.Query{})
	} else if one, err = c.FindVolume(ctx, client.Query{Match: req.GetMatch()}); err == nil {
		found.Volumes = append(found.Volumes, one)
	}
	if err != nil {
		found.ExitCode, found.Error = int32(exit.Code(err)), exit.Message(err)
	}
	return found, nil
}

func (remoteServer) Run(stream remotepb.Remote_RunServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	ctx, interrupt := context.WithCancel(command.AsRemote(stream.Context(), first.GetCommand().GetTool()))
	defer interrupt()
	stdin, feed := io.Pipe()
	defer func() { _ = stdin.Close() }()
	go func() {
		for {
			input, err := stream.Recv()
			switch {
			case err != nil:
				interrupt()
				feed.CloseWithError(errors.New("the connection has ended"))
				return
			case input.GetEndOfStdin():
				_ = feed.Close()
			default:
				_, _ = feed.Write(input.GetStdin()) // It fails only once the command has ended.
			}
		}
	}()
	var sending sync.Mutex
	send := func(output *remotepb.Output) error {
		sending.Lock()
		defer sending.Unlock()
		return stream.Send(output)
	}
	root := remoteRoot()
	root.SetIn(stdin)
	advise := func(text string) string { return command.Advise(ctx, text) }
	root.SetOut(remoteWriter{send: send})
	if isForPeople(argumentsOf(first.GetCommand())) {
		root.SetOut(remoteWriter{send: send, advise: advise})
	}
	root.SetErr(remoteWriter{send: send, advise: advise, isStderr: true, isTerminal: first.GetCommand().GetTerminal()})
	code := execute(ctx, root, argumentsOf(first.GetCommand()))
	return send(&remotepb.Output{Kind: &remotepb.Output_ExitCode{ExitCode: int32(code)}})
}

// remoteWriter is the standard output or error on the user's machine.
type remoteWriter struct {
	send                 func(*remotepb.Output) error
	advise               func(string) string // nil for output that must stay as it is
	isStderr, isTerminal bool
}

func (w remoteWriter) IsTerminal() bool { return w.isTerminal }

func (w remoteWriter) Write(data []byte) (int, error) {
	// gRPC may keep a message after Send, and a writer may not keep its data.
	sent := slices.Clone(data)
	if w.advise != nil {
		sent = []byte(w.advise(string(data)))
	}
	for chunk := range slices.Chunk(sent, remoteChunk) {
		output := &remotepb.Output{Kind: &remotepb.Output_Stdout{Stdout: chunk}}
		if w.isStderr {
			output.Kind = &remotepb.Output_Stderr{Stderr: chunk}
		}
		if err := w.send(output); err != nil {
			return 0, err
		}
	}
	return len(data), nil
}
