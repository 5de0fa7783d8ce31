package discovery

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/support/textfile"
)

// The last label has a letter, so that a mistyped IP address is no host name.
var hostName = regexp.MustCompile(`^([a-z0-9_][a-z0-9_-]*\.)*[a-z0-9_-]*[a-z][a-z0-9_-]*\.?$`)

// parseFile returns the sorted, distinct addresses of a peers file, and an error for each bad line.
func parseFile(raw []byte) (addresses []string, bad []error) {
	text, err := textfile.Decode(raw)
	if err != nil {
		return nil, []error{err}
	}
	lines := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text))
	for i, line := range strings.Split(lines, "\n") {
		line, _, _ = strings.Cut(line, "#")
		found, err := parseList(line)
		if err != nil {
			bad = append(bad, fmt.Errorf("line %d: %w", i+1, err))
		}
		addresses = append(addresses, found...)
	}
	return distinct(addresses), bad
}

// parseList returns the good addresses among those separated by commas or spaces, and the first error.
func parseList(list string) (addresses []string, first error) {
	for _, field := range strings.Fields(strings.ReplaceAll(list, ",", " ")) {
		address, err := parseAddress(field)
		if err == nil {
			addresses = append(addresses, address)
		} else if first == nil {
			first = fmt.Errorf("%.80q is no address: %w", field, err)
		}
	}
	return addresses, first
}

// parseAddress returns the one spelling of a host and port.
func parseAddress(text string) (string, error) {
	host, portText, err := net.SplitHostPort(text)
	if err != nil {
		// Templates join an IPv6 address and its port without brackets. The port is never optional,
		// so it can only be the last part.
		last := strings.LastIndexByte(text, ':')
		host, portText = text[:max(last, 0)], text[last+1:]
		if _, err := netip.ParseAddr(host); err != nil {
			return "", errors.New("write HOST:PORT, or [ADDRESS]:PORT for IPv6")
		}
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil || port == 0 {
		return "", errors.New("the port must be a number from 1 to 65535")
	}
	if ip, err := netip.ParseAddr(host); err == nil && !strings.ContainsAny(ip.Zone(), "[]") {
		return netip.AddrPortFrom(ip.Unmap(), uint16(port)).String(), nil
	}
	if host = strings.ToLower(host); !hostName.MatchString(host) {
		return "", errors.New("the host must be an IP address or a DNS name")
	}
	return net.JoinHostPort(host, strconv.FormatUint(port, 10)), nil
}

func distinct(addresses []string) []string {
	slices.Sort(addresses)
	return slices.Compact(addresses)
}
