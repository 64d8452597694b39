package lab

import (
	"context"
	"fmt"
	"io"
	"net/netip"
	"os"
	"strings"
	"time"

	"proxyhealth_exporter/internal/node/inet"
)

// The cluster's address ranges, as Kubernetes flags take them.
const (
	ServiceCIDRs = "10.96.0.0/16,fd00:10:96::/112"
	PodCIDRs     = "10.244.0.0/16,fd00:10:244::/56"
)

func pick(f inet.Family, v4, v6 string) string { return inet.PerFamily[string]{v4, v6}[f] }

func pickAddr(f inet.Family, v4, v6 string) netip.Addr { return netip.MustParseAddr(pick(f, v4, v6)) }

// NodeIP returns the node's address on eth0.
func NodeIP(f inet.Family) netip.Addr { return pickAddr(f, "192.0.2.10", "2001:db8::10") }

// OutsideIP returns the address of [Cluster.Outside], which is the node's gateway.
func OutsideIP(f inet.Family) netip.Addr { return pickAddr(f, "192.0.2.1", "2001:db8::1") }

// PodIP returns the address of [Cluster.Pod], which is in the Node's pod CIDR.
func PodIP(f inet.Family) netip.Addr { return pickAddr(f, "10.244.0.2", "fd00:10:244::2") }

// EndpointIP returns the i-th of 65,000 addresses in [PodCIDRs] that lead to [Cluster.Backends].
func EndpointIP(f inet.Family, i int) netip.Addr {
	i += 257
	return pickAddr(f, fmt.Sprintf("10.244.%d.%d", i>>8, i&0xff), fmt.Sprintf("fd00:10:244:1::%x", i-256))
}

// HasIPv6 reports whether the kernel has IPv6. Without it, nodes get IPv4 addresses alone.
func HasIPv6() bool {
	_, err := os.Stat("/proc/sys/net/ipv6/conf")
	return err == nil
}

// wire gives the node its three neighbours.
func (c *Cluster) wire(t TB) {
	t.Helper()
	c.Outside, c.Pod, c.Backends = NewNamespace(t), NewNamespace(t), NewNamespace(t)
	families := []inet.Family{inet.IPv4}
	c.Sysctl(t, "net/ipv4/ip_forward", "1")
	if HasIPv6() {
		families = append(families, inet.IPv6)
		c.Sysctl(t, "net/ipv6/conf/all/forwarding", "1")
		for _, n := range []*Namespace{c.Namespace, c.Outside, c.Pod, c.Backends} {
			// Until link-local addresses pass this check, neighbours cannot be found.
			n.Sysctl(t, "net/ipv6/conf/all/accept_dad", "0")
			n.Sysctl(t, "net/ipv6/conf/default/accept_dad", "0")
		}
	}

	var node strings.Builder
	peers := map[*Namespace]string{}
	link := func(device string, peer *Namespace, nodeSide, peerSide func(inet.Family) netip.Addr) {
		fmt.Fprintf(&node, "link add %s type veth peer name eth0 netns %s\nlink set %[1]s up\n", device, peer.Path())
		peers[peer] = "link set eth0 up\n"
		for _, f := range families {
			length := pick(f, "24", "64 nodad")
			fmt.Fprintf(&node, "address add %s/%s dev %s\n", nodeSide(f), length, device)
			peers[peer] += fmt.Sprintf("address add %s/%s dev eth0\nroute add default via %s\n", peerSide(f), length,
				nodeSide(f))
		}
	}
	link("eth0", c.Outside, NodeIP, OutsideIP)
	link("pod0", c.Pod, func(f inet.Family) netip.Addr { return PodIP(f).Prev() }, PodIP)
	link("eth1", c.Backends, func(f inet.Family) netip.Addr { return BackendsIP(f).Prev() }, BackendsIP)
	for _, f := range families {
		pods := strings.Split(PodCIDRs, ",")[f]
		fmt.Fprintf(&node, "route add default via %s\nroute add %s via %s\n", OutsideIP(f), pods, BackendsIP(f))
		// Every pod address is local there, but for the node's own pods.
		peers[c.Backends] += fmt.Sprintf("route add local %s dev lo table main\nroute add %s via %s\n",
			pods, NodePodCIDR(f), BackendsIP(f).Prev())
	}
	c.Pipe(t, node.String(), Tool(t, "ip"), "-batch", "-")
	for peer, script := range peers {
		peer.Pipe(t, script, "ip", "-batch", "-")
	}
}

// BackendsIP returns the address of [Cluster.Backends] on its link to the node.
func BackendsIP(f inet.Family) netip.Addr { return pickAddr(f, "172.31.255.2", "fd00:172:31::2") }

// NodePodCIDR returns the part of [PodCIDRs] that is on the node.
func NodePodCIDR(f inet.Family) string { return pick(f, "10.244.0.0/24", "fd00:10:244::/64") }

// ServeEndpoints answers TCP connections to port at every [EndpointIP], for [Namespace.Reach].
func (c *Cluster) ServeEndpoints(t TB, port int) {
	t.Helper()
	l := c.Backends.Listen(t, fmt.Sprintf(":%d", port))
	go func() {
		for {
			conn, err := l.Accept()
			if err != nil {
				return
			}
			fmt.Fprint(conn, conn.LocalAddr())
			conn.Close()
		}
	}()
}

// Reach opens a TCP connection to a frontend, and returns the endpoint that
// answered. It needs [Cluster.ServeEndpoints].
func (n *Namespace) Reach(frontend netip.AddrPort, timeout time.Duration) (netip.AddrPort, error) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	conn, err := n.DialContext(ctx, "tcp", frontend.String())
	if err != nil {
		return netip.AddrPort{}, err
	}
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		return netip.AddrPort{}, err
	}
	answer, err := io.ReadAll(conn)
	if err != nil {
		return netip.AddrPort{}, err
	}
	return netip.ParseAddrPort(string(answer))
}
