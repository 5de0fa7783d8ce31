package tool

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/remotepb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
)

const (
	connectTimeout = 20 * time.Second
	// A driver that is silent for twice this long is taken for dead.
	pingInterval = 20 * time.Second
	// How long an interrupted command gets for its last words.
	interruptGrace = 3 * time.Second
	closeGrace     = 500 * time.Millisecond
	execAttempts   = 5
	inputChunk     = 64 << 10
)

var errExecEnded = errors.New("the orchestrator did not run the command in the driver")

// session is a gRPC connection to one driver, through one exec.
type session struct {
	remote remotepb.RemoteClient
	admin  adminpb.AdminClient
	plan   *remotepb.Plan
	tool   string
	close  func()
}

// connect opens a session, and asks for the plan of a command.
func (in invocation) connect(ctx context.Context, d driver) (s *session, err error) {
	// Under Docker, Nomad's exec now and then ends with 0 before its command has begun. Nothing has run by then.
	for range execAttempts {
		if s, err = connectOnce(ctx, in.orchestrator, d, in.args); !errors.Is(err, errExecEnded) {
			break
		}
	}
	if err != nil {
		return nil, fmt.Errorf("node %s: %w", d.nodeName, err)
	}
	s.tool = in.tool
	return s, nil
}

func connectOnce(ctx context.Context, o orchestrator, d driver, args []string) (*session, error) {
	near, far := net.Pipe()
	// Once the pipe is closed, gRPC's attempts to connect again fail, so no call is ever repeated in another exec.
	conn, err := grpc.NewClient("passthrough:///driver", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return near, nil }), grpc.WithIdleTimeout(0),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: pingInterval, Timeout: pingInterval}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)))
	if err != nil {
		return nil, err
	}
	// The exec outlives an interruption, so that the command can say what it has left undone.
	serving, end := context.WithCancelCause(context.WithoutCancel(ctx))
	go func() {
		var stderr lockedBuffer
		err := o.serve(serving, d, far, &stderr)
		if said := stderr.text(); said != "" {
			err = errors.New(said)
		} else if err == nil {
			err = errExecEnded
		}
		end(err)
		_ = far.Close()
	}()
	s := &session{remote: remotepb.NewRemoteClient(conn), admin: adminpb.NewAdminClient(conn), close: func() {
		// The far end stops by itself when its input ends.
		_ = near.Close()
		_ = conn.Close()
		select {
		case <-serving.Done():
		case <-time.After(closeGrace):
			end(nil)
		}
	}}
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	if s.plan, err = s.remote.Prepare(ctx, commandOf("", args)); err == nil {
		return s, nil
	}
	if err = errors.New(exit.Message(err)); serving.Err() != nil {
		err = context.Cause(serving)
	}
	s.close()
	return nil, err
}

func commandOf(tool string, args []string) *remotepb.Command {
	command := &remotepb.Command{Tool: strings.ToValidUTF8(tool, "?"), Terminal: display.IsTerminal(os.Stderr) && os.Getenv("TERM") != "dumb"}
	for _, arg := range args {
		command.Args = append(command.Args, []byte(arg))
	}
	return command
}

// run runs a command, whose stdin may be nil. It returns nil only if all output has arrived, and then the exit code 0.
func (s *session) run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	running, abort := context.WithCancelCause(context.WithoutCancel(ctx))
	defer abort(nil)
	defer context.AfterFunc(ctx, func() { time.AfterFunc(interruptGrace, func() { abort(context.Canceled) }) })()
	stream, err := s.remote.Run(running)
	if err != nil {
		return exit.Errorf(exit.Unavailable, "the connection broke before the command began: try again")
	}
	go func() {
		if err := feed(ctx, stream, commandOf(s.tool, args), stdin); err != nil {
			abort(err)
		}
		select {
		case <-ctx.Done():
			_ = stream.CloseSend()
		case <-running.Done():
		}
	}()
	for {
		output, err := stream.Recv()
		if running.Err() != nil {
			return context.Cause(running)
		} else if err != nil {
			return exit.Errorf(exit.Unavailable, "the connection broke while the command ran: see what it has done before you repeat it")
		}
		switch output := output.GetKind().(type) {
		case *remotepb.Output_Stdout:
			if _, err := stdout.Write(output.Stdout); err != nil {
				return fmt.Errorf("cannot write the output: %w", err)
			}
		case *remotepb.Output_Stderr:
			_, _ = stderr.Write(output.Stderr)
		case *remotepb.Output_ExitCode:
			if output.ExitCode != 0 {
				return exited(output.ExitCode)
			}
			return nil
		}
	}
}

// feed sends a command and its input. It fails only if that cannot be read: why a send has failed shows in the answer.
func feed(ctx context.Context, stream remotepb.Remote_RunClient, command *remotepb.Command, stdin io.Reader) error {
	_ = stream.Send(&remotepb.Input{Kind: &remotepb.Input_Command{Command: command}})
	for stdin != nil {
		chunk := make([]byte, inputChunk)
		n, err := stdin.Read(chunk)
		// An interruption may have ended the program that was writing the input, which is then not whole.
		if ctx.Err() != nil || n > 0 && stream.Send(&remotepb.Input{Kind: &remotepb.Input_Stdin{Stdin: chunk[:n]}}) != nil {
			return nil //nolint:nilerr // The caller interrupts the command.
		}
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return fmt.Errorf("cannot read the input: %w", err)
		}
	}
	_ = stream.Send(&remotepb.Input{Kind: &remotepb.Input_EndOfStdin{EndOfStdin: true}})
	return nil
}

// lockedBuffer takes an exec's standard error, to which a library may still write after it has returned.
type lockedBuffer struct {
	mu     sync.Mutex
	buffer bytes.Buffer
}

func (b *lockedBuffer) Write(data []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.Write(data)
}

func (b *lockedBuffer) text() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return strings.TrimSpace(b.buffer.String())
}
