// Package discovery finds the addresses of peers in a list, a file or DNS. It looks only when asked, so
// an idle instance does nothing.
package discovery

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"

	"github.com/hashicorp/go-hclog"
)

// Result is what a source knows.
type Result struct {
	// Addresses are sorted and distinct. If the latest look failed, they are those of the last good one.
	Addresses []string
	// Err is why the latest look failed.
	Err error
	// Blind is set if the source may list peers but has never been read. A file or a DNS name that
	// does not exist yet lists none.
	Blind bool
}

// Source yields the addresses of peers.
type Source interface {
	// Current returns the addresses as they are now.
	Current(ctx context.Context) Result
	// Known is like Current, but prefers an older result to waiting for the network.
	Known(ctx context.Context) Result
}

// Parse returns the source for "HOST:PORT,...", "file:PATH" or "dns:NAME:PORT". An empty spec lists no peers.
func Parse(spec string, log hclog.Logger) (Source, error) {
	if path, ok := strings.CutPrefix(spec, "file:"); ok {
		if path == "" {
			return nil, errors.New("write file:PATH")
		}
		return &file{path: path, memory: memory{log: log}}, nil
	}
	if target, ok := strings.CutPrefix(spec, "dns:"); ok {
		address, err := parseAddress(strings.TrimPrefix(target, "///"))
		if err != nil {
			return nil, fmt.Errorf("write dns:NAME:PORT: %w", err)
		}
		name, port, err := net.SplitHostPort(address)
		return &dns{name: name, port: port, resolve: net.DefaultResolver.LookupHost, memory: memory{log: log}}, err
	}
	addresses, err := parseList(spec)
	if err == nil && len(addresses) == 0 && spec != "" {
		err = errors.New("it holds no address")
	}
	if err != nil {
		return nil, fmt.Errorf("%w (the forms are HOST:PORT,... and file:PATH and dns:NAME:PORT)", err)
	}
	return list(distinct(addresses)), nil
}

type list []string

func (l list) Current(context.Context) Result { return Result{Addresses: l} }
func (l list) Known(context.Context) Result   { return Result{Addresses: l} }

// memory carries a source's last good addresses over its failures, and logs each spell of them once.
type memory struct {
	log    hclog.Logger
	result Result
	seen   bool
}

func (m *memory) found(addresses []string) {
	m.result, m.seen = Result{Addresses: addresses}, true
}

func (m *memory) failed(err error, absent bool) {
	if m.result.Err == nil {
		m.log.Warn("cannot discover peers; going on with those already known", "known", len(m.result.Addresses), "error", err)
	}
	m.result.Err, m.result.Blind = err, !m.seen && !absent
}
