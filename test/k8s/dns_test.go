//go:build e2e

package k8s

import (
	"net"
	"net/netip"
	"net/url"
	"strings"
	"testing"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// serveDNS does the part of a cluster's DNS that the driver uses: a headless Service's name gives the
// addresses of its ready endpoints.
func (c *cluster) serveDNS(t *testing.T) {
	conn, err := net.ListenPacket("udp", dnsServiceIP+":53")
	rig.Check(t, err)
	c.cleanup(func() { _ = conn.Close() })
	go func() {
		for {
			packet := make([]byte, 1500)
			n, client, err := conn.ReadFrom(packet)
			if err != nil {
				return
			}
			var query dnsmessage.Message
			if query.Unpack(packet[:n]) != nil || len(query.Questions) != 1 {
				continue
			}
			go func() {
				if reply, err := c.answer(query.ID, query.Questions[0]).Pack(); err == nil {
					_, _ = conn.WriteTo(reply, client)
				}
			}()
		}
	}()
}

func (c *cluster) answer(id uint16, question dnsmessage.Question) *dnsmessage.Message {
	reply := &dnsmessage.Message{
		Header:    dnsmessage.Header{ID: id, Response: true, Authoritative: true},
		Questions: []dnsmessage.Question{question},
	}
	addresses, err := c.endpoints(question.Name.String())
	switch {
	case err != nil:
		reply.RCode = dnsmessage.RCodeServerFailure
	case len(addresses) == 0:
		reply.RCode = dnsmessage.RCodeNameError
	case question.Type == dnsmessage.TypeA:
		for _, address := range addresses {
			reply.Answers = append(reply.Answers, dnsmessage.Resource{
				Header: dnsmessage.ResourceHeader{Name: question.Name, Class: dnsmessage.ClassINET, TTL: 5},
				Body:   &dnsmessage.AResource{A: address.As4()},
			})
		}
	}
	return reply
}

type endpointSlice struct {
	Endpoints []struct {
		Addresses  []netip.Addr
		Conditions struct{ Ready bool }
	}
}

func (c *cluster) endpoints(name string) ([]netip.Addr, error) {
	name, inCluster := strings.CutSuffix(name, ".svc.cluster.local.")
	labels := strings.Split(name, ".")
	if !inCluster || len(labels) != 2 {
		return nil, nil
	}
	found, err := list[endpointSlice](c, "/apis/discovery.k8s.io/v1/namespaces/"+labels[1]+
		"/endpointslices?labelSelector="+url.QueryEscape("kubernetes.io/service-name="+labels[0]))
	var addresses []netip.Addr
	for _, slice := range found {
		for _, endpoint := range slice.Endpoints {
			if endpoint.Conditions.Ready {
				addresses = append(addresses, endpoint.Addresses...)
			}
		}
	}
	return addresses, err
}
