package lab

import (
	"fmt"
	"net/netip"

	"proxyhealth_exporter/internal/node/inet"
)

// TunnelPort is the UDP port of a bare node's VXLAN interfaces.
const TunnelPort = 8472

// Tunnel returns the name of a bare node's VXLAN interface.
func Tunnel(f inet.Family) string { return pick(f, "flannel.1", "flannel-v6.1") }

// TunnelCIDR returns the pods of [Cluster.Backends] that a bare node reaches by its [Tunnel].
func TunnelCIDR(f inet.Family) netip.Prefix {
	return netip.MustParsePrefix(pick(f, "10.244.2.0/24", "fd00:10:244:2::/64"))
}

// TunnelIP returns a pod in [TunnelCIDR].
func TunnelIP(f inet.Family) netip.Addr { return TunnelCIDR(f).Addr().Next() }

// SecondIP returns the address of [Cluster.Outside] on its second link to a bare node. The node has the next one.
func SecondIP(f inet.Family) netip.Addr { return pickAddr(f, "198.51.100.1", "2001:db8:2::1") }

// FarIP returns an address of [Cluster.Outside] that is on no link of a bare node.
func FarIP(f inet.Family) netip.Addr { return pickAddr(f, "203.0.113.7", "2001:db8:7::7") }

// NewBareNode returns a node like that of [API.AddWiredNode], or [API.AddRoutedNode], with no control plane.
//
//	        ┌─ eth0 ─┐          ┌─ eth1 ───┐
//	Outside ┤        ├ the node ┤          ├ Backends
//	        └─ eth2 ─┘          └─ Tunnel ─┘
//
// Every host serves the given ports, and answers any address by the link that the call came by. Clients have
// ephemeral ports. Those with the source [SecondIP] call by eth2, and those with [TunnelIP] through the tunnel.
func NewBareNode(t TB, routed bool, ports ...uint16) *Cluster {
	t.Helper()
	layout := scripts.bridgePods
	if routed {
		layout = scripts.routePods
	}
	c := newWired(t, layout)
	c.UseEphemeralPorts()
	for _, n := range append([]*Namespace{c.Namespace, c.Outside, c.Pod, c.Backends}, c.localPods...) {
		for _, port := range ports {
			c.Serve(t, n, port)
		}
		// A call that fails must leave nothing behind that could meet a later one.
		n.Sysctl(t, "net/ipv4/tcp_synack_retries", "0")
		if n != c.Namespace {
			n.Sysctl(t, "net/ipv4/tcp_syncookies", "2")
			n.Sysctl(t, "net/ipv4/conf/all/accept_redirects", "0")
			n.Sysctl(t, "net/ipv4/conf/eth0/accept_redirects", "0")
			n.Sysctl(t, "net/ipv6/conf/eth0/accept_redirects", "0")
		}
	}

	s := scripts{}
	s.add(c.Namespace, "link add eth2 type veth peer name eth1 netns %s", c.Outside.Path())
	nodeSide := func(f inet.Family) netip.Addr { return SecondIP(f).Next() }
	s.address(
		attachment{c.Namespace, "eth2", bothFamilies(nodeSide)},
		attachment{c.Outside, "eth1", bothFamilies(SecondIP)})
	for _, f := range inet.Families() {
		s.tunnel(c, f)
		s.add(c.Outside, "address add %v dev lo", FarIP(f))
		s.add(c.Outside, "route add default via %v table 1", NodeIP(f))
		s.add(c.Outside, "route add default via %v table 2", nodeSide(f))
		s.add(c.Backends, "address add %v dev lo", EndpointIP(f, 0))
		s.add(c.Backends, "address add %v dev lo", TunnelIP(f))
		s.add(c.Backends, "route add default via %v table 1", BackendsIP(f).Prev())
	}
	for _, n := range append([]*Namespace{c.Namespace, c.Outside, c.Backends, c.Pod}, c.localPods...) {
		n.Pipe(t, s[n], "ip", "-batch", "-")
	}
	for _, n := range []*Namespace{c.Outside, c.Backends} {
		n.Pipe(t, markByLink, Tool(t, "nft"), "-f", "-")
	}
	for _, f := range inet.Families() {
		c.Outside.Pipe(t, fmt.Sprintf(routeByMark, TunnelPort, SecondIP(f)), "ip", pick(f, "-4", "-6"), "-batch", "-")
		c.Backends.Pipe(t, fmt.Sprintf(routeByMark, TunnelPort, TunnelIP(f)), "ip", pick(f, "-4", "-6"), "-batch", "-")
		c.Run(t, "bridge", "fdb", "add", "02:00:00:00:01:02", "dev", Tunnel(f), "dst", BackendsIP(f).String())
		for _, to := range []netip.Addr{SecondIP(f), TunnelIP(f)} {
			direct := Connection{From: c.Pod, Protocol: inet.UDP, To: netip.AddrPortFrom(to, ports[0])}
			Eventually(t, func() error { return c.Call(t, direct).Err() })
		}
	}
	return c
}

// markByLink gives a host's answers the mark 1 if the call came by eth0, and otherwise 2.
const markByLink = `table inet answers {
	chain calls {
		type filter hook input priority 0
		ct direction original ct mark set 2 iifname "eth0" ct mark set 1
	}
	chain answers {
		type route hook output priority 0
		ct direction reply meta mark set ct mark
	}
}`

// routeByMark has a host send by its tables 1 and 2: answers by their marks, and calls by their source.
const routeByMark = `rule add priority 1 iif lo ipproto udp dport %d table 1
rule add priority 2 iif lo fwmark 1 table 1
rule add priority 3 iif lo fwmark 2 table 2
rule add priority 4 iif lo from %v table 2
rule add priority 5 iif lo table 1
`

// tunnel sets the node's end up as flannel does.
func (s scripts) tunnel(c *Cluster, f inet.Family) {
	const add = "link add %s address 02:00:00:00:01:0%d up type vxlan id 1 dstport %d nolearning local %v dev %s"
	device, underlay, gateway := Tunnel(f), BackendsIP(f), TunnelCIDR(f).Addr()
	s.add(c.Namespace, add, device, 1, TunnelPort, underlay.Prev(), "eth1")
	s.add(c.Namespace, "address add %v dev %s", PodGateway(f).Prev(), device)
	s.add(c.Namespace, "neighbour add %v lladdr 02:00:00:00:01:02 dev %s", gateway, device)
	s.add(c.Namespace, "route add %v via %v dev %s onlink metric 1", TunnelCIDR(f), gateway, device)

	for _, pod := range append([]*Namespace{c.Pod}, c.localPods...) { // they have no fixed neighbour for that address
		s.add(pod, "route add %v via %v dev eth0 onlink", PodGateway(f).Prev(), PodGateway(f))
	}

	back := pick(f, "169.254.0.1", "fe80::1")
	s.add(c.Backends, add+" remote %v", device, 2, TunnelPort, underlay, "eth0", underlay.Prev())
	s.add(c.Backends, "neighbour add %s lladdr 02:00:00:00:01:01 dev %s", back, device)
	s.add(c.Backends, "route add default via %s dev %s onlink table 2", back, device)
}
