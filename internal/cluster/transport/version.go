package transport

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"google.golang.org/grpc/metadata"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/peerpb"
)

// ProtocolVersion covers every service on the peer port. Raise it with any change that the last release could misread.
// Nodes of different versions tell each other who they are, and nothing else.
//
// Releases before version 1 neither send a version nor check one. They serve a call only if it names their node in
// the header "hostpath-csi-node", so that header must never be sent.
const ProtocolVersion = 1

// versionKey is the header with the caller's version, and the trailer with that of a node that has refused it.
const versionKey = "hostpath-csi-protocol"

// otherVersionError is the lack of an answer from a node that runs, and speaks another version of the protocol.
type otherVersionError struct{ error }

func (e otherVersionError) Unwrap() error { return e.error }

// OtherVersion returns the error for a node that speaks another version of the protocol.
func OtherVersion(format string, args ...any) error {
	return otherVersionError{NoAnswerForLong(format, args...)}
}

// IsOtherVersion reports whether a call has failed because the other node speaks another version of the protocol.
// IsUnanswered is then true too. But such a node is alive: its silence is no reason for a failover, nor for giving up
// anything that it holds.
func IsOtherVersion(err error) bool {
	_, is := errors.AsType[otherVersionError](err)
	return is
}

// checkVersion returns nil if another node's version is this one's.
func checkVersion(theirs uint32) error {
	switch {
	case theirs < ProtocolVersion:
		return OtherVersion("it runs an older release, and is unreachable until it is upgraded")
	case theirs > ProtocolVersion:
		return OtherVersion("it runs a newer release, and is unreachable until this node is upgraded")
	}
	return nil
}

// parseVersion returns the version in a header or a trailer, or 0 if there is none.
func parseVersion(values []string) uint32 {
	if len(values) != 1 {
		return 0
	}
	version, _ := strconv.ParseUint(values[0], 10, 32) // Text that is no number gives 0.
	return uint32(version)
}

// Identify asks who listens at an address. If that node speaks another version, both results are set.
func (p *Links) Identify(ctx context.Context, address string) (*peerpb.Identity, error) {
	node := &peerpb.Identity{}
	if err := p.Invoke(ctx, address, peerpb.Peer_Identify_FullMethodName, &peerpb.IdentifyRequest{}, node); err != nil {
		return nil, err
	}
	return node, checkVersion(node.GetProtocol())
}

// versionRefusal returns what to tell a caller of another version, or nothing if the caller has this one.
func (g gate) versionRefusal(ctx context.Context) string {
	theirs := parseVersion(metadata.ValueFromIncomingContext(ctx, versionKey))
	if theirs == ProtocolVersion {
		return ""
	}
	older := "the calling node"
	if theirs > ProtocolVersion {
		older = "it"
	}
	return fmt.Sprintf("node %q is not lost, but runs another release (%s), and is unreachable until %s is upgraded", g.self.GetNodeKey(), g.self.GetVersion(), older)
}

// versionTrailer goes with that refusal. It marks the refusal as the node's own answer, because a standby from before
// version 1 takes an unanswered request for a handover as the loss of its primary, and may promote itself.
var versionTrailer = metadata.Pairs(answeredTrailer, "1", versionKey, strconv.Itoa(ProtocolVersion))
