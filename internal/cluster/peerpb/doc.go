// Package peerpb is the protocol between instances. `make generate` writes its code from peer.proto.
package peerpb
