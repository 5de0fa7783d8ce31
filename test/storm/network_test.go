package storm_test

import (
	"fmt"
	"net"
	"os/exec"

	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// The rules here are in the tests' own network namespace. Each node has a table, whose output chain marks its packets.
// They are dropped on input, so that the sender sees them leave.

func (n *node) host() string {
	host, _, _ := net.SplitHostPort(n.Address)
	return host
}

func (n *node) table() string { return fmt.Sprint("ip storm", n.group) }

// heal takes the node's rules away, if it has any.
func (n *node) heal() error {
	if out, err := exec.Command("nft", fmt.Sprintf("add table %[1]s; delete table %[1]s", n.table())).CombinedOutput(); err != nil {
		return fmt.Errorf("nft: %w\n%s", err, out)
	}
	return nil
}

// filter gives the node rules for arriving packets.
func (n *node) filter(rules ...string) {
	n.t.Helper()
	script := fmt.Sprintf(`add table %[1]s
		add chain %[1]s leaving { type filter hook output priority 0; }
		add chain %[1]s arriving { type filter hook input priority 0; }
		add rule %[1]s leaving meta skgid %[2]d meta mark set %[2]d`, n.table(), n.group)
	for _, rule := range rules {
		script += fmt.Sprintf("; add rule %s arriving %s", n.table(), rule)
	}
	sandbox.Run(n.t, "nft", script)
}

// What may become of a packet.
const (
	dropped = "drop"
	refused = "meta l4proto tcp reject with tcp reset"
)

// isolate cuts the node off from all others.
func (n *node) isolate(fate string) {
	n.filter(fmt.Sprintf("meta mark %d %s", n.group, fate), fmt.Sprintf("ip daddr %s tcp flags & rst == 0 %s", n.host(), fate))
}

// mute loses all that the node sends, so that requests reach it and its answers get lost.
func (n *node) mute() { n.filter(fmt.Sprintf("meta mark %d %s", n.group, dropped)) }

// block keeps the node from calling another, which can still call it.
func (n *node) block(other *node, fate string) {
	n.filter(fmt.Sprintf("meta mark %d ip daddr %s %s", n.group, other.host(), fate))
}
