package host

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/routing"
)

func TestMain(m *testing.M) { lab.Main(m) }

func addr(s string) netip.Addr { return netip.MustParseAddr(s) }

// node is a namespace with an uplink, and the Poller that reads it.
type node struct {
	*lab.Namespace
	t *testing.T
	// other holds the far end of every interface.
	other  *lab.Namespace
	object *service.Node
	poller *Poller
}

func newNode(t *testing.T) *node {
	if !lab.HasIPv6() {
		t.Skip("the kernel has no IPv6")
	}
	n := &node{Namespace: lab.NewNamespace(t), other: lab.NewNamespace(t), t: t, object: &service.Node{
		Addresses: []netip.Addr{addr("192.0.2.10"), addr("2001:db8::10")},
		PodCIDRs:  []netip.Prefix{netip.MustParsePrefix("10.244.0.0/24"), netip.MustParsePrefix("fd00:244::/64")},
	}}
	n.poller = New(time.Second, time.Second, func() *service.Node { return n.object }, nil)
	t.Cleanup(n.poller.hangUp)
	// Link-local addresses appear in their own time, and each is a change.
	n.Sysctl(t, "net/ipv6/conf/default/addr_gen_mode", "1")
	n.Sysctl(t, "net/ipv4/ip_forward", "1")
	n.Sysctl(t, "net/ipv4/conf/all/rp_filter", "1")
	n.Sysctl(t, "net/ipv6/conf/all/forwarding", "1")
	n.plug("eth0", "address add 192.0.2.10/24 dev eth0", "address add 2001:db8::10/64 dev eth0 nodad",
		"route add default via 192.0.2.1", "route add default via 2001:db8::1")
	return n
}

func (n *node) ip(commands ...string) {
	n.t.Helper()
	n.Pipe(n.t, strings.Join(commands, "\n")+"\n", "ip", "-batch", "-")
}

// plug adds an interface that leads to another namespace, and then runs commands.
func (n *node) plug(name string, commands ...string) {
	n.t.Helper()
	n.ip(fmt.Sprintf("link add %s type veth peer name %[1]s netns %s", name, n.other.Path()))
	n.other.Run(n.t, "ip", "link", "set", name, "up")
	n.ip(append([]string{"link set " + name + " up"}, commands...)...)
}

func (n *node) bridge(name, port string, addresses ...string) {
	n.t.Helper()
	n.ip("link add "+name+" type bridge", "link set "+name+" up")
	n.plug(port, "link set "+port+" master "+name)
	for _, a := range addresses {
		n.ip("address add " + a + " dev " + name)
	}
}

func (n *node) podBridge() { n.bridge("cni0", "veth1", "10.244.0.1/24", "fd00:244::1/64 nodad") }

func (n *node) read() *network.Host {
	n.t.Helper()
	if err := n.Do(func() error { return n.poller.loop.Once(n.t.Context()).Err }); err != nil {
		n.t.Fatal(err)
	}
	return n.poller.Latest().Value
}

// wantRoutes takes, for each destination, the interface by which the node sends to it, or else the kind of route.
func (n *node) wantRoutes(want map[string]string) {
	n.t.Helper()
	h := n.read()
	for to, route := range want {
		state := h.Of(inet.FamilyOf(addr(to))).Routing
		way := netfilter.WayFromNode(state, addr(to))
		got := string(way.Kind)
		if way.Kind == routing.Unicast && way.Hop.Link != 0 {
			got = state.Link(way.Hop.Link).Name
		}
		if got != route {
			n.t.Errorf("the route to %s is %q, want %q", to, got, route)
		}
	}
}

func (n *node) wantPods(f inet.Family, want *network.Entrance) {
	n.t.Helper()
	if got := n.read().Of(f).Pods; (got == nil) != (want == nil) || got != nil && *got != *want {
		n.t.Errorf("%v pods arrive by %+v, want %+v", f, got, want)
	}
}

func TestRoutesFollowTheKernel(t *testing.T) {
	n := newNode(t)
	n.podBridge()
	n.wantRoutes(map[string]string{
		"10.96.0.1": "eth0", "10.244.0.7": "cni0", "192.0.2.10": "local",
		"fd00:96::1": "eth0", "fd00:244::7": "cni0", "2001:db8::10": "local",
	})
	state, pod := n.state(inet.IPv6), addr("fd00:244::7")
	if got := netfilter.WayFromNode(state, pod).SourceFor(state, pod); got != addr("fd00:244::1") {
		t.Errorf("the node sends to its pods from %v", got)
	}

	n.ip("route add blackhole 10.96.0.0/16", "route add 10.96.1.0/24 via 192.0.2.1",
		"route add blackhole fd00:96::/112",
		"route add prohibit 10.97.0.0/16", "route add unreachable fd00:97::/112")
	const blackhole, unreachable = "blackhole", "unreachable"
	n.wantRoutes(map[string]string{
		"10.95.255.255": "eth0", "10.96.0.1": blackhole,
		"10.96.1.1": "eth0", "10.96.2.0": blackhole,
		"10.97.0.1": "prohibit", "fd00:96::1": blackhole, "fd00:97::1": unreachable, "fd00:96::1:0": "eth0",
	})

	n.ip("route del default via 192.0.2.1", "route del default via 2001:db8::1")
	n.wantRoutes(map[string]string{"10.98.0.1": unreachable, "fd00:98::1": unreachable, "10.244.0.7": "cni0"})
}

func TestPolicyRoutingCounts(t *testing.T) {
	n := newNode(t)
	n.podBridge()
	n.plug("eth1", "address add 198.51.100.10/24 dev eth1", "route add 10.1.0.0/16 via 198.51.100.1 table 7",
		"route add 10.5.0.0/16 nexthop via 192.0.2.1 nexthop via 198.51.100.1",
		"route add blackhole 10.3.0.0/16", "route add 10.3.0.0/16 via 198.51.100.1 table 8",
		"route add blackhole 10.4.0.0/16", "route add 10.4.0.0/16 via 198.51.100.1 table 9")
	n.wantRoutes(map[string]string{"10.1.0.1": "eth0", "10.3.0.1": "blackhole"})
	n.ip("rule add iif cni0 to 10.1.0.0/17 table 7", "rule add to 10.2.0.0/16 blackhole",
		"rule add fwmark 0x4000/0x4000 table 8", "rule add ipproto tcp table 9", "rule add fwmark 0x80000 table main")
	n.wantRoutes(map[string]string{
		"10.1.0.1": "eth0", "10.1.128.1": "eth0", "10.2.0.1": "blackhole", "10.3.0.1": "blackhole",
		"10.4.0.1": "unicast", "10.5.0.1": "unicast", // these depend on more than the address
	})
	for to, want := range map[string]string{"10.1.0.1": "eth1", "10.1.128.1": "eth0"} {
		state := n.state(inet.IPv4)
		evaluator := netfilter.New(netfilter.Node{Family: inet.IPv4, Routing: state, Source: &netfilter.Plain{}})
		fates := evaluator.Evaluate(netfilter.Question{
			Protocol: inet.UDP, From: addr("10.244.0.7"), To: netip.AddrPortFrom(addr(to), 53), RequestOnly: true,
			Arrival: netfilter.InterfaceOf(state.LinkNamed("cni0")),
		}).Fates
		if len(fates) != 1 || fates[0].Exit.Hop.Link != state.LinkNamed(want).Index {
			t.Errorf("a pod's packet to %s ends as %+v, want it to leave by %s", to, fates, want)
		}
	}
}

func TestWherePodsArrive(t *testing.T) {
	n := newNode(t)
	n.bridge("docker0", "veth0", "172.17.0.1/16")
	n.plug("eth1", "address add 198.51.100.10/24 dev eth1", "route add 10.244.0.0/16 via 198.51.100.1")
	n.wantPods(inet.IPv4, nil)

	// As Calico does it, outside the Node's range.
	n.plug("cali1", "route add 172.20.0.5/32 dev cali1", "route add blackhole 172.20.0.0/26")
	n.plug("cali2", "route add 172.20.0.4/32 dev cali2")
	n.wantPods(inet.IPv4, &network.Entrance{Interface: "cali1", PerPod: true, Client: addr("172.20.0.5")})
	n.wantPods(inet.IPv6, nil)
	n.wantRoutes(map[string]string{"172.20.0.4": "cali2", "172.20.0.6": "blackhole"})
	if s := n.state(inet.IPv4); !s.LinkNamed("cali2").PerPod || s.LinkNamed("eth1").PerPod {
		t.Error("a pod's interface and an uplink are not told apart")
	}
	n.Sysctl(t, "net/ipv4/conf/cali1/forwarding", "0")
	n.wantPods(inet.IPv4, &network.Entrance{Interface: "cali2", PerPod: true, Client: addr("172.20.0.4")})

	n.ip("link del cali1", "link del cali2")
	n.podBridge()
	for _, n.object = range []*service.Node{n.object, nil} {
		s := n.read().IPv4
		if s.Pods == nil || s.Pods.Interface != "cni0" || !s.Pods.Bridge || s.Outside.Interface != "eth0" {
			t.Errorf("with Node %v, pods arrive by %+v and the outside by %+v", n.object, s.Pods, s.Outside)
		}
	}
	n.ip("link del veth1")
	n.wantPods(inet.IPv4, nil)
}

func TestForwarding(t *testing.T) {
	n := newNode(t)
	n.podBridge()
	for _, step := range []struct {
		key, value string
		family     inet.Family
		want       string
	}{
		{"ipv4/conf/cni0/forwarding", "0", inet.IPv4, "net.ipv4.conf.cni0.forwarding"},
		{"ipv4/ip_forward", "0", inet.IPv4, "net.ipv4.ip_forward"},
		{"ipv4/conf/cni0/forwarding", "1", inet.IPv4, "net.ipv4.ip_forward"},
		{"ipv4/conf/eth0/forwarding", "1", inet.IPv4, ""}, // off globally, and on for each interface
		{"ipv6/conf/cni0/forwarding", "0", inet.IPv6, ""},
		{"ipv6/conf/all/forwarding", "0", inet.IPv6, "net.ipv6.conf.all.forwarding"},
	} {
		n.Sysctl(t, "net/"+step.key, step.value)
		s := n.read().Of(step.family)
		forwards := s.Routing.LinkNamed("cni0").Forwards && s.Routing.LinkNamed("eth0").Forwards
		if got := s.ForwardingOff(); got != step.want || forwards != (got == "") {
			t.Errorf("after %s=%s: got %q and forwarding %v, want %q", step.key, step.value, got, forwards, step.want)
		}
		n.wantRoutes(map[string]string{"10.96.0.1": "eth0", "fd00:96::1": "eth0"})
	}
}

func TestBridgeNetfilter(t *testing.T) {
	n := newNode(t)
	n.podBridge()
	want := func(v4, v6 string) {
		t.Helper()
		if h := n.read(); h.IPv4.Pods.BridgeNetfilterOff != v4 || h.IPv6.Pods.BridgeNetfilterOff != v6 {
			t.Errorf("got %+v and %+v, want %q and %q", h.IPv4.Pods, h.IPv6.Pods, v4, v6)
		}
	}
	const v4, v6 = "net.bridge.bridge-nf-call-iptables", "net.bridge.bridge-nf-call-ip6tables"
	if _, err := os.Stat("/proc/sys/net/bridge"); err != nil {
		want(v4, v6)
		return
	}
	want("", "")
	n.Sysctl(t, "net/bridge/bridge-nf-call-ip6tables", "0")
	want("", v6)
	n.ip("link set cni0 type bridge nf_call_ip6tables 1")
	want("", "")
}

func TestAddressesAndReplacements(t *testing.T) {
	n := newNode(t)
	n.ip("link add "+dataplane.IPVSDevice+" type bridge", "address add 10.96.0.1/32 dev "+dataplane.IPVSDevice,
		"address add 169.254.20.10/32 dev eth0", "address add 192.0.2.10/32 dev "+dataplane.IPVSDevice)
	h := n.read()
	if got, want := h.Addresses(), n.object.Addresses; !slices.Equal(got, want) || h.Replacement != "" {
		t.Errorf("got %v and replacement %q, want %v and none", got, h.Replacement, want)
	}
	if s := h.IPv4; !s.IsBound(addr("10.96.0.1")) || s.InterfaceOf(addr("169.254.20.10")) != "eth0" {
		t.Errorf("own addresses %v, bound %v", s.Own, s.Bound)
	}
	for name, want := range map[string]network.Replacement{
		"cilium_host": network.Cilium, "ovn-k8s-mp0": network.OVNKubernetes,
	} {
		n.ip("link add " + name + " type bridge")
		if got := n.read().Replacement; got != want {
			t.Errorf("%s shows %q, want %q", name, got, want)
		}
		n.ip("link del " + name)
	}
}

func TestALargeClustersRoutes(t *testing.T) {
	n := newNode(t)
	n.plug("cali1", "route add 10.244.0.5/32 dev cali1")
	var routes []string
	for i := range 5000 {
		routes = append(routes, fmt.Sprintf("route add 100.%d.%d.0/26 via 192.0.2.%d", 64+i/256, i%256, 11+i%200))
	}
	n.ip(routes...)
	n.settle()
	first := n.read()
	n.ip("route del 100.64.0.0/26")
	change := n.read().IPv4.Since(first.IPv4)
	if change.AnyFate || !change.Touches(addr("100.64.0.1")) || change.Touches(addr("100.64.1.1")) {
		t.Errorf("a node that left changed %+v", change)
	}
	if n.read().IPv6 != first.IPv6 {
		t.Error("the other family got a new value")
	}

	n.plug("cali2", "route add 10.244.0.6/32 dev cali2")
	n.wantRoutes(map[string]string{"10.244.0.6": "cali2", "100.64.1.0": "eth0"})
	second := n.read()
	change = second.IPv4.Since(first.IPv4)
	if change.AnyFate || !change.Touches(addr("10.244.0.6")) || change.Touches(addr("10.244.0.5")) {
		t.Errorf("a new pod changed %+v", change)
	}
	if !second.IPv6.Since(first.IPv6).None() {
		t.Error("the other family changed")
	}
}

func TestAPodOnTheBridgeChangesNothing(t *testing.T) {
	n := newNode(t)
	n.podBridge()
	n.settle()
	before := n.read()
	n.plug("veth2", "link set veth2 master cni0")
	n.settle()
	for _, f := range inet.Families() {
		if change := n.read().Of(f).Since(before.Of(f)); !change.None() {
			t.Errorf("%v changed: %+v", f, change)
		}
	}
}
