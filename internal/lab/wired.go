package lab

import (
	"fmt"
	"net/netip"
	"strings"

	discoveryv1 "k8s.io/api/discovery/v1"

	"proxyhealth_exporter/internal/node/inet"
)

// Bridge joins the pods of a wired node, and Veth starts the name of each pod's own interface.
const (
	Bridge = "cni0"
	Veth   = "veth"
)

// localEndpoints is how many addresses [LocalIP] has.
const localEndpoints = 8

// LocalIP returns the i-th of eight addresses of server pods on a wired node.
func LocalIP(f inet.Family, i int) netip.Addr {
	return pickAddr(f, fmt.Sprintf("10.244.0.%d", 10+i), fmt.Sprintf("fd00:10:244::1:%d", i))
}

// LocalPod returns the pod that has a [LocalIP]. There are two, for the even and
// the odd numbers, so a Service that its own endpoints call needs one of each at most.
func (c *Cluster) LocalPod(i int) *Namespace { return c.localPods[i%len(c.localPods)] }

// WithLocal adds to a slice a ready endpoint on [NodeName] at each address, and returns it.
func WithLocal(slice *discoveryv1.EndpointSlice, addresses ...netip.Addr) *discoveryv1.EndpointSlice {
	for _, addr := range addresses {
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{
			Addresses:  []string{addr.String()},
			Conditions: discoveryv1.EndpointConditions{Ready: new(true)},
			NodeName:   new(NodeName),
		})
	}
	return slice
}

// AddWiredNode is [API.AddNode] for a node that whole connections can judge, with [Cluster.Call].
//
//	Outside ─ eth0 ─ the node ─ eth1 ─ Backends (a second node, with every EndpointIP)
//	                   cni0
//	         Pod ───────┼─────── LocalPod(0), LocalPod(1)
//
// Backends has routes to this node and its pods, and none to Outside, so its
// replies to the outside are lost unless the node has masqueraded. TCP and UDP
// servers listen on [TargetPort] in Backends, in the local pods and on the node.
//
// The kernel needs IPv6, bridge and br_netfilter.
func (a *API) AddWiredNode(t TB, name string) *Cluster {
	t.Helper()
	return a.addWired(t, name, scripts.bridgePods)
}

// AddRoutedNode is [API.AddWiredNode] with no bridge. Each pod has a route to an interface of its
// own, as with Calico or Cilium: [Veth] and 0 for Pod, 1 and 2 for the local pods.
func (a *API) AddRoutedNode(t TB, name string) *Cluster {
	t.Helper()
	return a.addWired(t, name, scripts.routePods)
}

// A podLayout gives a node's pods their links and routes.
type podLayout func(s scripts, node *Namespace, pods []attachment)

func (a *API) addWired(t TB, name string, layout podLayout) *Cluster {
	t.Helper()
	c := newWired(t, layout)
	c.API, c.Name = a, name
	c.Apply(t, Node(name))
	return c
}

func newWired(t TB, layout podLayout) *Cluster {
	t.Helper()
	c := &Cluster{Namespace: NewNamespace(t)}
	c.Outside, c.Pod, c.Backends = NewNamespace(t), NewNamespace(t), NewNamespace(t)
	c.localPods = []*Namespace{NewNamespace(t), NewNamespace(t)}
	c.tune(t)
	c.connectNeighbours(t, layout)

	c.caller = newCaller(t)
	for _, n := range append([]*Namespace{c.Namespace, c.Backends}, c.localPods...) {
		c.Serve(t, n, TargetPort)
	}
	// Links come up a moment after the command that raises them.
	for _, f := range inet.Families() {
		for _, from := range []*Namespace{c.Outside, c.Pod, c.Backends} {
			for i := range c.localPods {
				direct := Connection{From: from, Protocol: inet.UDP, To: netip.AddrPortFrom(LocalIP(f, i), TargetPort)}
				Eventually(t, func() error { return c.Call(t, direct).Err() })
			}
		}
	}
	return c
}

// tune sets what a node needs, and removes what would make a connection's fate depend on timing.
func (c *Cluster) tune(t TB) {
	t.Helper()
	for _, n := range append([]*Namespace{c.Namespace, c.Outside, c.Pod, c.Backends}, c.localPods...) {
		for _, scope := range []string{"all", "default"} {
			n.Sysctl(t, "net/ipv6/conf/"+scope+"/accept_dad", "0")
			n.Sysctl(t, "net/ipv4/conf/"+scope+"/rp_filter", "0")
		}
		// No refusal is rate-limited.
		n.Sysctl(t, "net/ipv4/icmp_ratemask", "0")
		n.Sysctl(t, "net/ipv6/icmp/ratemask", "255")
		// What is left of a connection must be gone before its port comes round again.
		n.Sysctl(t, "net/ipv4/tcp_synack_retries", "1")
	}
	for _, state := range []string{"udp_timeout", "tcp_timeout_syn_sent", "tcp_timeout_syn_recv"} {
		c.Sysctl(t, "net/netfilter/nf_conntrack_"+state, "10")
	}
	for _, key := range []string{
		"ipv4/ip_forward", "ipv6/conf/all/forwarding",
		"bridge/bridge-nf-call-iptables", "bridge/bridge-nf-call-ip6tables",
	} {
		c.Sysctl(t, "net/"+key, "1")
	}
}

// An attachment is one namespace's interface on a link.
type attachment struct {
	ns        *Namespace
	device    string
	addresses []netip.Addr
}

func bothFamilies(addr func(inet.Family) netip.Addr) []netip.Addr {
	return []netip.Addr{addr(inet.IPv4), addr(inet.IPv6)}
}

// scripts collects each namespace's commands for ip.
type scripts map[*Namespace]string

func (s scripts) add(n *Namespace, format string, args ...any) {
	s[n] += fmt.Sprintf(format+"\n", args...)
}

// address configures the interfaces of one link. Neighbours are permanent, so
// that a firewall under test cannot break their discovery at some later time.
func (s scripts) address(link ...attachment) {
	for i, a := range link {
		s.add(a.ns, "link set %s address 02:00:00:00:00:%02x up", a.device, i+1)
		for _, addr := range a.addresses {
			s.add(a.ns, "address add %v/%s dev %s", addr, pick(inet.FamilyOf(addr), "24", "64 nodad"), a.device)
		}
		for j, other := range link {
			for _, addr := range other.addresses {
				if j != i {
					s.add(a.ns, "neighbour add %v lladdr 02:00:00:00:00:%02x dev %s", addr, j+1, a.device)
				}
			}
		}
	}
}

// PodGateway returns the address that pods route by. A bridge has it, and masquerades with it.
func PodGateway(f inet.Family) netip.Addr { return PodIP(f).Prev() }

func (s scripts) bridgePods(node *Namespace, pods []attachment) {
	s.add(node, "link add %s type bridge", Bridge)
	for i := range pods {
		s.add(node, "link set %s%d master %s up", Veth, i, Bridge)
		s.add(node, "link set %s%d type bridge_slave hairpin on", Veth, i)
	}
	s.address(append(pods, attachment{node, Bridge, bothFamilies(PodGateway)})...)
	for _, pod := range pods {
		for _, f := range inet.Families() {
			s.add(pod.ns, "route add default via %v", PodGateway(f))
		}
	}
}

func (s scripts) routePods(node *Namespace, pods []attachment) {
	const nodeSide, podSide = "02:00:00:00:00:01", "02:00:00:00:00:02"
	for i, pod := range pods {
		s.add(node, "link set %s%d address %s up", Veth, i, nodeSide)
		s.add(pod.ns, "link set eth0 address %s up", podSide)
		for _, addr := range pod.addresses {
			s.add(pod.ns, "address add %v dev eth0 %s", addr, pick(inet.FamilyOf(addr), "", "nodad"))
			s.add(node, "route add %v dev %s%d", addr, Veth, i)
			s.add(node, "neighbour add %v lladdr %s dev %s%d", addr, podSide, Veth, i)
		}
		for _, f := range inet.Families() {
			s.add(pod.ns, "neighbour add %v lladdr %s dev eth0", PodGateway(f), nodeSide)
			s.add(pod.ns, "route add default via %v dev eth0 onlink", PodGateway(f))
		}
	}
	for _, f := range inet.Families() {
		s.add(node, "route add blackhole %s", NodePodCIDR(f))
	}
}

func (c *Cluster) connectNeighbours(t TB, layout podLayout) {
	t.Helper()
	node, s := c.Namespace, scripts{}
	uplink := func(f inet.Family) netip.Addr { return BackendsIP(f).Prev() }

	s.add(node, "link add eth0 type veth peer name eth0 netns %s", c.Outside.Path())
	s.add(node, "link add eth1 type veth peer name eth0 netns %s", c.Backends.Path())
	pods := []attachment{{c.Pod, "eth0", bothFamilies(PodIP)}}
	for first, pod := range c.localPods {
		a := attachment{ns: pod, device: "eth0"}
		for i := first; i < localEndpoints; i += len(c.localPods) {
			a.addresses = append(a.addresses, LocalIP(inet.IPv4, i), LocalIP(inet.IPv6, i))
		}
		pods = append(pods, a)
	}
	for i, pod := range pods {
		s.add(node, "link add %s%d type veth peer name eth0 netns %s", Veth, i, pod.ns.Path())
	}
	layout(s, node, pods)
	s.address(attachment{node, "eth0", bothFamilies(NodeIP)}, attachment{c.Outside, "eth0", bothFamilies(OutsideIP)})
	s.address(attachment{node, "eth1", bothFamilies(uplink)}, attachment{c.Backends, "eth0", bothFamilies(BackendsIP)})

	for _, f := range inet.Families() {
		podRange := strings.Split(PodCIDRs, ",")[f]
		s.add(node, "route add default via %v", OutsideIP(f))
		s.add(node, "route add %s via %v", podRange, BackendsIP(f))
		s.add(c.Outside, "route add default via %v", NodeIP(f))
		s.add(c.Backends, "route add local %s dev lo table main", podRange)
		s.add(c.Backends, "route add %s via %v", NodePodCIDR(f), uplink(f))
		s.add(c.Backends, "route add %v via %v", NodeIP(f), uplink(f))
	}
	// The node's script makes the others' interfaces.
	node.Pipe(t, s[node], Tool(t, "ip"), "-batch", "-")
	delete(s, node)
	for n, script := range s {
		n.Pipe(t, script, "ip", "-batch", "-")
	}
}
