package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/hostpath-csi/hostpath-csi/internal/ident"
)

const (
	// retryFor rides out a peer's restart, since Nomad retries nothing. It is short because Nomad holds
	// one lock for the whole plugin meanwhile.
	retryFor   = 4 * time.Second
	retryEvery = 100 * time.Millisecond
)

// Conn returns a connection to the peer port of the node that owns a volume or snapshot ID. Instead, it
// reports local if this node is the one to answer: it is the owner, there are no peers, or no node can
// have issued the ID. A gateway is never local. Calls on the connection must be safe to repeat, and
// fail with UNAVAILABLE if the node cannot be reached. It needs no closing.
func (c *Cluster) Conn(ctx context.Context, id string) (conn grpc.ClientConnInterface, local bool, err error) {
	if c.directory == nil {
		return nil, true, nil
	}
	_, key, ok := ident.Split(id)
	switch {
	case ok:
		return c.reach(ctx, key)
	case !c.self.GetGateway():
		return nil, true, nil
	}
	// Every node gives the same answer, which a gateway thus need not know.
	keys, err := c.directory.answeringNodes(ctx)
	if err != nil {
		return nil, false, err
	}
	return c.reach(ctx, keys[0])
}

func (c *Cluster) reach(ctx context.Context, key string) (conn grpc.ClientConnInterface, local bool, err error) {
	if !c.isLocal(key) {
		return nodeConn{c.directory, key}, false, nil
	}
	_, err = c.directory.locate(ctx, key) // another node may have this one's ID
	return nil, err == nil, err
}

// retry repeats an attempt for a short while, for as long as it gets no answer.
func retry(ctx context.Context, attempt func() error) error {
	end := time.Now().Add(retryFor)
	if deadline, ok := ctx.Deadline(); ok && deadline.Add(-grace).Before(end) {
		end = deadline.Add(-grace) // in time for the caller to hear which node it is
	}
	for {
		err := attempt()
		var silence *noAnswerError
		if !errors.As(err, &silence) || silence.lasting || time.Now().After(end) {
			return err
		}
		select {
		case <-ctx.Done():
			return err
		case <-time.After(retryEvery):
		}
	}
}

// nodeConn carries calls to another node, at whichever address it has.
type nodeConn struct {
	directory *directory
	key       string
}

func (n nodeConn) Invoke(ctx context.Context, method string, req, reply any, opts ...grpc.CallOption) error {
	return retry(ctx, func() error {
		address, err := n.locate(ctx)
		if err != nil {
			return err
		}
		return n.blame(address, n.directory.links.invoke(addressTo(ctx, n.key), address, method, req, reply, opts...))
	})
}

func (n nodeConn) locate(ctx context.Context) (string, error) {
	address, err := n.directory.locate(ctx, n.key)
	return address, n.directory.unlessForgotten(ctx, n.key, err)
}

// NewStream retries only the opening of a stream. The stream holds its link until it has been read to
// its end or its context is done.
func (n nodeConn) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	var opened grpc.ClientStream
	err := retry(ctx, func() error {
		address, err := n.locate(ctx)
		if err != nil {
			return err
		}
		links := n.directory.links
		l, err := links.acquire(address)
		if err != nil {
			return err
		}
		stream, err := l.conn.NewStream(addressTo(ctx, n.key), desc, method, opts...)
		if err != nil {
			defer links.release(l)
			return n.blame(address, links.judge(ctx, l, err, nil))
		}
		context.AfterFunc(stream.Context(), func() { links.release(l) })
		opened = nodeStream{stream, func(err error) error {
			return n.blame(address, links.judge(ctx, l, err, stream.Trailer()))
		}}
		return nil
	})
	return opened, err
}

// blame puts the node's name on a failure to reach it, and has its address checked before the next call.
func (n nodeConn) blame(address string, err error) error {
	if !unanswered(err) {
		return err
	}
	n.directory.doubt(address, err)
	return unreachable(n.key, address, err)
}

func addressTo(ctx context.Context, key string) context.Context {
	return metadata.NewOutgoingContext(ctx, metadata.Pairs(nodeHeader, key))
}

type nodeStream struct {
	grpc.ClientStream
	judge func(error) error
}

func (s nodeStream) RecvMsg(message any) error {
	err := s.ClientStream.RecvMsg(message)
	if err == nil || errors.Is(err, io.EOF) {
		return err
	}
	return s.judge(err)
}

// each calls ask for all the nodes at once, and returns the answers and errors in the order of the keys.
func each[T any](keys []string, ask func(key string) (T, error)) ([]T, []error) {
	answers, errs := make([]T, len(keys)), make([]error, len(keys))
	var group sync.WaitGroup
	var panicked atomic.Pointer[string]
	for i, key := range keys {
		group.Go(func() {
			defer func() {
				if cause := recover(); cause != nil {
					panicked.Store(new(fmt.Sprintf("%v\n%s", cause, debug.Stack())))
				}
			}()
			answers[i], errs[i] = ask(key)
		})
	}
	group.Wait()
	if cause := panicked.Load(); cause != nil {
		panic(*cause) // the server contains only those on a call's own goroutine
	}
	return answers, errs
}
