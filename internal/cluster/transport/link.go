package transport

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cluster/secret"
)

const (
	// idleAfter is how long a connection outlives its last call.
	idleAfter = 10 * time.Second
	// A peer that owes an answer is asked for a sign of life after each quiet beat, and given up after
	// quietBeats in a row. gRPC's own keepalive waits at least 10 s before it first asks.
	beat       = time.Second
	quietBeats = 5
	// Silence is how long that takes.
	Silence = quietBeats * beat

	// maxAnswerBytes has room for an unpaged list of a node's volumes.
	maxAnswerBytes = 256 << 20
)

// Links holds a connection for each address that is in use or lately was.
type Links struct {
	secrets *secret.Ring

	mu     sync.Mutex
	open   map[string]*link
	closed bool
}

// link is one connection. One that has failed is replaced, so gRPC's back-off never delays a call.
type link struct {
	address string
	conn    *grpc.ClientConn
	heard   atomic.Bool // bytes have come since the last beat
	silent  atomic.Bool // it was closed because none came
	state   atomic.Pointer[tls.ConnectionState]
	refusal atomic.Pointer[string] // why it could not be made

	calls int // guarded by Links.mu, like used
	used  time.Time
}

// NewLinks returns Links without a connection.
func NewLinks(secrets *secret.Ring) *Links {
	return &Links{secrets: secrets, open: map[string]*link{}}
}

// Invoke makes one unary call. An error that is not the peer's own answer is from NoAnswer.
func (p *Links) Invoke(ctx context.Context, address, method string, req, reply any, opts ...grpc.CallOption) error {
	l, err := p.acquire(address)
	if err != nil {
		return err
	}
	defer p.release(l)
	var trailer metadata.MD
	err = l.conn.Invoke(ctx, method, req, reply, append(opts, grpc.Trailer(&trailer))...)
	return p.classify(ctx, l, err, trailer)
}

// NewStream opens a stream, which holds its link until it has been read to its end or its context is done.
// explain is given each error of the stream, which is from NoAnswer unless it is the peer's own.
func (p *Links) NewStream(ctx context.Context, address string, desc *grpc.StreamDesc, method string, explain func(error) error, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	l, err := p.acquireOwn(address)
	if err != nil {
		return nil, err
	}
	err = l.startHeartbeat(ctx)
	var stream grpc.ClientStream
	if err == nil {
		stream, err = l.conn.NewStream(ctx, desc, method, opts...)
	}
	if err != nil {
		defer p.release(l)
		return nil, explain(p.classify(ctx, l, err, nil))
	}
	context.AfterFunc(stream.Context(), func() { p.release(l) })
	return classifiedStream{stream, func(err error) error { return explain(p.classify(ctx, l, err, stream.Trailer())) }}, nil
}

type classifiedStream struct {
	grpc.ClientStream
	classify func(error) error
}

func (s classifiedStream) RecvMsg(message any) error {
	err := s.ClientStream.RecvMsg(message)
	if err == nil || errors.Is(err, io.EOF) {
		return err
	}
	return s.classify(err)
}

// classify tells a peer's own error from a failure of the link, after which the link is not used again.
func (p *Links) classify(ctx context.Context, l *link, err error, trailer metadata.MD) error {
	if refusedBy := trailer.Get(versionKey); len(refusedBy) > 0 {
		return cmp.Or(checkVersion(parseVersion(refusedBy)), err)
	}
	if err == nil || len(trailer.Get(answeredTrailer)) > 0 || ctx.Err() != nil {
		return err
	}
	p.mu.Lock()
	p.retire(l)
	p.mu.Unlock()
	if l.silent.Load() {
		return NoAnswer("nothing came from it for %s", Silence)
	}
	if refusal := l.refusal.Load(); refusal != nil {
		return NoAnswer("%s", *refusal)
	}
	return NoAnswer("%s", Message(err))
}

// acquire returns the link that all short calls to an address share.
func (p *Links) acquire(address string) (*link, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	l := p.open[address]
	if l != nil {
		if state := l.state.Load(); state != nil && !p.secrets.Trusts(*state) {
			p.retire(l)
			l = nil
		}
	}
	if l == nil {
		var err error
		if l, err = p.dial(address); err != nil {
			return nil, err
		}
		p.open[address] = l
	}
	l.calls++
	return l, nil
}

// acquireOwn returns a new link for one stream. Releasing the link closes it.
func (p *Links) acquireOwn(address string) (*link, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	l, err := p.dial(address)
	if err != nil {
		return nil, err
	}
	l.calls++
	return l, nil
}

func (p *Links) release(l *link) {
	p.mu.Lock()
	defer p.mu.Unlock()
	l.calls--
	l.used = time.Now()
	if p.open[l.address] != l {
		p.retire(l)
	}
}

// retire keeps new calls off a link, and closes it unless calls still run on it. It needs p.mu.
func (p *Links) retire(l *link) {
	if p.open[l.address] == l {
		delete(p.open, l.address)
	}
	if l.calls == 0 {
		go func() { _ = l.conn.Close() }() // Closing takes seconds if the peer is stuck.
	}
}

// watch closes a link once it is idle, or once the peer has gone silent. It counts beats rather than
// reading the clock, so that a pause of this process is not held against the peer.
func (p *Links) watch(l *link) {
	for beats, quiet := 1, 0; quiet < quietBeats; beats++ {
		time.Sleep(beat)
		p.mu.Lock()
		busy := l.calls > 0
		done := !busy && (p.open[l.address] != l || time.Since(l.used) > idleAfter)
		if done {
			p.retire(l)
		}
		p.mu.Unlock()
		switch {
		case done:
			return
		case l.heard.Swap(false) || !busy:
			// The peer must hear from this end too, since its own ping would wait behind a long answer.
			quiet = 0
			if busy && beats%quietBeats == 0 {
				go l.ping()
			}
		default:
			quiet++
			go l.ping()
		}
	}
	l.silent.Store(true)
	p.mu.Lock()
	p.retire(l)
	p.mu.Unlock()
	_ = l.conn.Close()
}

// Close ends the connections, once their calls have.
func (p *Links) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	for _, l := range p.open {
		p.retire(l)
	}
}

// dial returns a new link, which is watched until it is closed. It needs p.mu.
func (p *Links) dial(address string) (*link, error) {
	if p.closed {
		return nil, NoAnswerForLong("this instance is stopping")
	}
	l := &link{address: address}
	var err error
	// With a dialer of our own, gRPC neither parses the address nor looks for a proxy.
	l.conn, err = grpc.NewClient("passthrough:///peer",
		grpc.WithContextDialer(l.connect),
		grpc.WithTransportCredentials(handshaker{credentials.NewTLS(nil), l, p.secrets}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxAnswerBytes)))
	if err == nil {
		go p.watch(l)
	}
	return l, err
}

func (l *link) connect(ctx context.Context, _ string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", l.address)
	if err != nil {
		cause := err
		if op, ok := errors.AsType[*net.OpError](err); ok {
			cause = op.Err // without the address, which the caller names
		}
		l.refusal.Store(new(cause.Error()))
		return nil, err
	}
	return heardConn{conn, &l.heard}, nil
}

// ping makes the peer send some bytes. Any bytes are a sign of life, so the answer does not matter.
func (l *link) ping() {
	ctx, cancel := context.WithTimeout(context.Background(), Silence)
	defer cancel()
	_, _ = peerpb.NewPeerClient(l.conn).Identify(ctx, &peerpb.IdentifyRequest{})
}

type heardConn struct {
	net.Conn
	heard *atomic.Bool
}

func (c heardConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 {
		c.heard.Store(true)
	}
	return n, err
}

// handshaker takes the secrets as they are at each handshake, and keeps the outcome on its link.
type handshaker struct {
	credentials.TransportCredentials
	link    *link
	secrets *secret.Ring
}

func (h handshaker) Clone() credentials.TransportCredentials { return h }

func (h handshaker) ClientHandshake(ctx context.Context, _ string, raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	config := h.secrets.ClientConfig()
	conn, info, err := credentials.NewTLS(config).ClientHandshake(ctx, config.ServerName, raw)
	if err != nil {
		h.link.refusal.Store(new(fmt.Sprintf("the TLS handshake failed (%v): check that it is a peer port and shares a secret with this instance", err)))
		return nil, nil, err
	}
	if secured, ok := info.(credentials.TLSInfo); ok {
		h.link.state.Store(&secured.State)
	}
	return conn, info, nil
}
