package transfer_test

import (
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// slowWire is one direction of a link of 1 Mbit/s, which all connections share.
type slowWire struct{ sync.Mutex }

func (w *slowWire) carry(from, to net.Conn) {
	defer func() { _, _ = from.Close(), to.Close() }()
	const timePerByte = 8 * time.Microsecond
	for packet := make([]byte, 4096); ; {
		n, err := from.Read(packet)
		if err != nil {
			return
		}
		w.Lock()
		time.Sleep(time.Duration(n) * timePerByte)
		w.Unlock()
		if _, err := to.Write(packet[:n]); err != nil {
			return
		}
	}
}

// slowProxy returns an address that leads to a node over two wires.
func slowProxy(t *testing.T, n *rig.Node, towards, back *slowWire) string {
	listener, err := net.Listen("tcp", rig.FreeAddress(t))
	rig.Check(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := net.Dial("tcp", n.Address)
			if err != nil {
				_ = client.Close()
				continue
			}
			go towards.carry(client, server)
			go back.carry(server, client)
		}
	}()
	return listener.Addr().String()
}

func TestASlowLinkIsNotSilent(t *testing.T) {
	t.Parallel()
	fleet := rig.NewFleet(t)
	first, second := fleet.Add(rig.OnBtrfs), fleet.Add(rig.OnBtrfs)
	var toFirst, toSecond slowWire
	rig.Write(t, fleet.PeersFile, fmt.Sprintf("%s\n%s\n", slowProxy(t, first, &toFirst, &toSecond), slowProxy(t, second, &toSecond, &toFirst)))
	fleet.Start()
	v := first.CreateOn(quotaVolume("db", "1"), "n1", "n2")
	data := make([]byte, 2*rig.MiB) // That takes 17 s.
	_, _ = rand.Read(data)
	rig.Check(t, os.WriteFile(v.Mount()+"/file", data, 0o600))

	// While a sync fills the link, other calls get through, and then a handover waits its turn.
	synced := make(chan error, 1)
	go func() {
		_, err := v.ChangeHomes(adminpb.ChangeHomesRequest_SYNC, "")
		synced <- err
	}()
	for i := range 3 {
		other := first.CreateOn(rig.Spec{Name: fmt.Sprint("other", i), Bytes: rig.MiB}, "n2")
		rig.Check(t, other.Delete())
		time.Sleep(time.Second) // This spreads the calls over the time in which the buffers fill.
	}
	if len(synced) > 0 {
		t.Fatalf("the calls have waited for the sync, which gave %v", <-synced)
	}
	v.Unmount()
	rig.WantFile(t, v.On(second).Mount()+"/file", string(data))
	rig.Check(t, <-synced)
	for _, n := range fleet.Nodes {
		sandbox.Await(t, "both nodes answer", func() bool { return n.Reaches() == 2 })
		if log := n.Log(); strings.Contains(log, "nothing came from it") || strings.Contains(log, "a sync has failed") {
			t.Errorf("%s took the slow link for a dead one", n.NodeID)
		}
	}
}
