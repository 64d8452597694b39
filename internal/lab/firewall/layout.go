package firewall

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// Layout is a kind of node, and the family that it is tested in.
type Layout struct {
	Family inet.Family
	// Routed is set if each pod has an interface of its own, and no bridge.
	Routed bool
}

// Layouts returns every layout.
func Layouts() []Layout {
	return []Layout{{inet.IPv4, false}, {inet.IPv6, false}, {inet.IPv4, true}, {inet.IPv6, true}}
}

func (l Layout) String() string {
	if l.Routed {
		return fmt.Sprint(l.Family, "-routed")
	}
	return fmt.Sprint(l.Family, "-bridged")
}

func (l Layout) pick(v4, v6 string) string { return inet.PerFamily[string]{v4, v6}[l.Family] }

// IPTables returns the family's program for a variant, which is "nft" or "legacy".
func (l Layout) IPTables(variant string) string { return l.pick("iptables-", "ip6tables-") + variant }

// Ports returns the ports that every host serves. No client is ever given one of them.
func Ports() []uint16 { return []uint16{22, 53, 80, 443} }

// Place is an address that calls or is called.
type Place struct {
	Name string
	Addr netip.Addr
	// Host is equal for the addresses of one host, and empty for one that nobody has.
	Host string
	// Link is the node's interface by which its calls arrive. It is empty for the node.
	Link string
}

// Places returns the addresses in and around a node.
func (l Layout) Places() []Place {
	f := l.Family
	pod := func(i int) string {
		if l.Routed {
			return fmt.Sprint(lab.Veth, i)
		}
		return lab.Bridge
	}
	service := netip.MustParseAddr(l.pick("10.96.0.1", "fd00:10:96::1"))
	return []Place{
		{"client", lab.PodIP(f), "client", pod(0)},
		{"pod", lab.LocalIP(f, 0), "pod", pod(1)},
		{"pod2", lab.LocalIP(f, 1), "pod2", pod(2)},
		{"outside", lab.OutsideIP(f), "outside", "eth0"},
		{"far", lab.FarIP(f), "outside", "eth0"},
		{"second", lab.SecondIP(f), "outside", "eth2"},
		{"peer", lab.BackendsIP(f), "peer", "eth1"},
		{"remote", lab.EndpointIP(f, 0), "peer", "eth1"},
		{"tunnelled", lab.TunnelIP(f), "peer", lab.Tunnel(f)},
		{"node", lab.NodeIP(f), "node", ""},
		{"node2", lab.SecondIP(f).Next(), "node", ""},
		{"localhost", netip.MustParseAddr(l.pick("127.0.0.1", "::1")), "node", ""},
		{"service", service, "", ""},
		{"service2", service.Next(), "", ""},
	}
}

// Place returns the place with a name.
func (l Layout) Place(name string) Place {
	places := l.Places()
	return places[slices.IndexFunc(places, func(p Place) bool { return p.Name == name })]
}

// Call is a connection to try. From the place "node", the route chooses the source.
type Call struct {
	From, To Place
	Protocol inet.Protocol
	Port     uint16
}

func (c Call) String() string {
	return fmt.Sprintf("%s %s %d/%v", c.From.Name, c.To.Name, c.Port, c.Protocol)
}

// Calls returns every call that crosses the node, or starts or ends there.
func (l Layout) Calls() (calls []Call) {
	places := l.Places()
	for _, from := range places {
		for _, to := range places {
			staysAway := from.Host != "node" && (to.Host == from.Host || to.Addr.IsLoopback())
			if from.Host == "" || from.Name == "localhost" || staysAway {
				continue
			}
			for _, port := range Ports() {
				calls = append(calls, Call{from, to, inet.TCP, port}, Call{from, to, inet.UDP, port})
			}
		}
	}
	return calls
}

// Source returns the address that the client binds, or zero.
func (c Call) Source() netip.Addr {
	if c.From.Name == "node" {
		return netip.Addr{}
	}
	return c.From.Addr
}

// Dial makes a call as a first client. A TCP connection counts as answered once its server has accepted it.
func (n *Node) Dial(t lab.TB, c Call) lab.Result {
	t.Helper()
	if err := errors.Join(n.forgetTunnel(), n.forgetClients()); err != nil {
		t.Fatalf("%v", err)
	}
	hosts := map[string]*lab.Namespace{
		"client": n.Pod, "pod": n.LocalPod(0), "pod2": n.LocalPod(1),
		"outside": n.Outside, "peer": n.Backends, "node": n.Namespace,
	}
	return n.Call(t, lab.Connection{
		From: hosts[c.From.Host], Source: c.Source(), Protocol: c.Protocol, To: netip.AddrPortFrom(c.To.Addr, c.Port),
		Handshake: true,
	})
}
