package host

import (
	"encoding/json"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/routing"
)

// brief is a value's JSON without the quotes.
func brief(value any) string {
	text, _ := json.Marshal(value)
	return strings.ReplaceAll(string(text), `"`, "")
}

func (n *node) state(f inet.Family) *routing.State { return n.read().Of(f).Routing }

// wantLink takes a part of the link's JSON, which after "!" must be absent. It allows two beats.
func (n *node) wantLink(f inet.Family, name, want string) {
	n.t.Helper()
	n.read()
	part, absent := strings.CutPrefix(want, "!")
	if got := brief(n.state(f).LinkNamed(name)); strings.Contains(got, part) == absent {
		n.t.Errorf("%v link is %s, want %s", f, got, want)
	}
}

// settle waits for the carriers, whose events the kernel delays.
func (n *node) settle() {
	lab.Eventually(n.t, func() error {
		if out := n.Run(n.t, "ip", "-brief", "link", "show", "up"); strings.Contains(out, "DOWN") {
			return fmt.Errorf("not all are up:\n%s", out)
		}
		return nil
	})
	n.read()
}

func TestSettingsShowWithoutEvents(t *testing.T) {
	n := newNode(t)
	n.plug("cali1", "route add 10.244.0.5/32 dev cali1")
	n.settle()
	n.wantLink(inet.IPv4, "cali1", "per_pod:true,forwards:true")
	n.wantLink(inet.IPv4, "eth0", "!per_pod")
	for _, setting := range []string{"accept_local", "route_localnet", "src_valid_mark"} {
		for where, link := range map[string]string{"all": "eth0", "eth0": "eth0", "cali1": "cali1"} {
			for _, step := range [][2]string{{"1", setting}, {"0", "!" + setting}} {
				n.Sysctl(t, "net/ipv4/conf/"+where+"/"+setting, step[0])
				n.wantLink(inet.IPv4, link, step[1])
			}
		}
	}
	n.Sysctl(t, "net/ipv4/conf/eth0/rp_filter", "2")
	n.Sysctl(t, "net/ipv4/conf/cali1/rp_filter", "0")
	n.wantLink(inet.IPv4, "eth0", "rp_filter:2")
	n.wantLink(inet.IPv4, "cali1", "rp_filter:1")
	n.wantLink(inet.IPv6, "eth0", "!rp_filter")
	n.Sysctl(t, "net/netfilter/nf_conntrack_tcp_loose", "0")
	if !n.state(inet.IPv6).StrictTCP {
		t.Error("nf_conntrack_tcp_loose=0 doesn't show")
	}
}

func TestLinks(t *testing.T) {
	n := newNode(t)
	n.podBridge()
	const filter = " u32 match u32 0 0 classid 1:1"
	for _, step := range [][3]string{
		{"true", "veth1", "!hairpin"},
		{"bridge link set dev veth1 hairpin on", "veth1", "hairpin"},
		{"true", "cni0", "!hairpin"},
		{"ip link set cni0 promisc on", "cni0", "hairpin"},
		{"tc qdisc add dev eth0 clsact", "eth0", "!programs"},
		{"tc filter add dev eth0 egress" + filter, "eth0", "!programs"},
		{"tc filter add dev eth0 ingress" + filter, "eth0", "programs"},
		{"tc filter del dev eth0 ingress", "eth0", "!programs"},
		{"tc qdisc add dev veth1 ingress", "veth1", "!programs"},
		{"tc filter add dev veth1 parent ffff:" + filter, "veth1", "programs"},
		{"true", "eth0", "!down"},
		{"ip link set eth0 arp off down", "eth0", "down:true,no_neighbours:true"},
		{"ip link add vx type vxlan id 1 dstport 8472 local 192.0.2.10", "vx",
			"{protocol:17,port:8472,local:192.0.2.10}"},
		{"ip link add vx6 type vxlan id 2 dstport 4789 remote fd00::2", "vx6",
			"{protocol:17,port:4789,remote:fd00::2}"},
	} {
		n.Run(t, "sh", "-c", step[0])
		n.wantLink(inet.IPv4, step[1], step[2])
	}
	if _, err := n.Try("", "ip", "link", "add", "tun", "type", "ipip", "local", "192.0.2.10"); err == nil {
		n.wantLink(inet.IPv4, "tun", "{protocol:4,local:192.0.2.10}")
	}
}

func TestAddressesRulesAndHops(t *testing.T) {
	n := newNode(t)
	n.plug("eth1", "address add 198.51.100.10/24 dev eth1", "route add 10.9.0.0/16 via 198.51.100.1")
	n.settle()
	n.ip("address add 192.0.2.11/24 dev eth0", "address add fd00::1/64 dev eth0 nodad preferred_lft 0",
		"rule add pref 1 not from 10.0.0.0/8 to 11.0.0.0/8 iif lo oif eth0 fwmark 0x13/0x11 table 1000",
		"rule add pref 2 ipproto tcp sport 1-2 dport 80 uidrange 5-6 prohibit",
		"rule add pref 3 tos 0x10 goto 4", "rule add pref 4 table main suppress_prefixlength 0",
		"rule add pref 5 goto 6",
		"route add 10.1.0.0/16 via inet6 2001:db8::1 dev eth0 src 192.0.2.11 metric 7",
		"route add 10.2.0.0/16 nexthop via 192.0.2.1 nexthop via 198.51.100.1",
		"route add 10.3.0.0/16 encap ip id 1 dst 192.0.2.7 dev eth0",
		"nexthop add id 1 via 192.0.2.1 dev eth0", "nexthop add id 2 via 192.0.2.2 dev eth0",
		"nexthop add id 3 group 1/2", "route add 10.4.0.0/16 nhid 3")
	n.Sysctl(t, "net/ipv4/conf/all/ignore_routes_with_linkdown", "1")
	n.other.Run(t, "ip", "link", "set", "eth1", "down")
	lab.Eventually(t, func() error {
		if got := brief(n.state(inet.IPv4).Routes); strings.Contains(got, "10.9.0.0") {
			return fmt.Errorf("a dead route is among %s", got)
		}
		return nil
	})
	for _, compatible := range []string{"1", "0"} {
		n.Sysctl(t, "net/ipv4/nexthop_compat_mode", compatible)
		var h *network.Host
		if err := n.Do(func() (err error) { h, err = Read(t.Context(), nil); return err }); err != nil {
			t.Fatal(err)
		}
		got := brief(h.IPv4.Routing) + brief(h.IPv6.Routing)
		for _, want := range []string{
			"{prefix:127.0.0.1/8,link:1,scope:254}", "{prefix:192.0.2.11/24,ETH0,secondary:true}",
			"{prefix:fd00::1/64,ETH0,deprecated:true}",
			"{priority:1,not:true,from:10.0.0.0/8,to:11.0.0.0/8,iif:lo,oif:eth0,mark:17,mark_mask:17,table:1000}",
			"{priority:2,protocol:6,sports:{from:1,to:2},dports:{from:80,to:80},uids:{from:5,to:6},kind:prohibit}",
			"{priority:3,other:tos,kind:goto,goto:4}", "{priority:4,table:254,suppress_prefixlength:0}",
			"{priority:5,kind:nop,goto:6}",
			"10.1.0.0/16,metric:7,kind:unicast,source:192.0.2.11,hops:[{ETH0,gateway:2001:db8::1}]",
			"10.2.0.0/16,kind:unicast,hops:[{ETH0,gateway:192.0.2.1}]", "10.3.0.0/16,kind:unicast,scope:253}",
			"10.4.0.0/16,kind:unicast,hops:[{ETH0,gateway:192.0.2.1},{ETH0,gateway:192.0.2.2}]",
		} {
			want = strings.ReplaceAll(want, "ETH0", fmt.Sprint("link:", h.IPv4.Routing.LinkNamed("eth0").Index))
			if !strings.Contains(got, want) {
				t.Errorf("%s is not in %s", want, got)
			}
		}
	}
}

func TestOnlyFixedNeighboursCount(t *testing.T) {
	n := newNode(t)
	n.ip("link add flannel.1 up type vxlan id 1 dstport 8472 nolearning")
	n.settle()
	const neighbour, mac = " 10.244.1.0 dev flannel.1", " 02:00:00:00:00:01 "
	for _, step := range [][2]string{
		{"ip neighbour add" + neighbour + " lladdr" + mac, "10.244.1.0 invalid IP"},
		{"bridge fdb add" + mac + "dev flannel.1 dst 192.0.2.11", "10.244.1.0 192.0.2.11"},
		{"bridge fdb replace" + mac + "dev flannel.1 dst 192.0.2.12", "10.244.1.0 192.0.2.12"},
		{"ip neighbour replace" + neighbour + " nud stale lladdr" + mac, ""},
		{"ip neighbour replace" + neighbour + " nud noarp lladdr" + mac, "10.244.1.0 192.0.2.12"},
		{"bridge fdb del" + mac + "dev flannel.1", "10.244.1.0 invalid IP"},
		{"ip neighbour del" + neighbour, ""},
	} {
		n.Run(t, "sh", "-c", step[0])
		var got []string
		for _, e := range n.state(inet.IPv4).Neighbours {
			got = append(got, fmt.Sprint(e.Addr, e.Remote))
		}
		if strings.Join(got, ", ") != step[1] {
			t.Errorf("after %q: got %q, want %q", step[0], got, step[1])
		}
	}

	// The kernel resolves a peer, makes an entry for a multicast address, and is told of a dynamic one.
	n.other.Run(t, "ip", "address", "add", "192.0.2.1/24", "dev", "eth0")
	for _, to := range []string{"192.0.2.1:9", "224.0.0.9:9"} {
		if err := n.Do(func() error {
			conn, err := net.Dial("udp", to)
			if err != nil {
				return err
			}
			defer conn.Close()
			_, err = conn.Write([]byte{0})
			return err
		}); err != nil {
			t.Fatal(err)
		}
	}
	n.ip("neighbour add 192.0.2.7 dev eth0 nud stale lladdr"+mac, "neighbour del 192.0.2.7 dev eth0")
	last := n.poller.Latest().Value
	if changed, err := n.poller.drain(t.Context(), last); changed || err != nil {
		t.Errorf("dynamic neighbours call for a read: %v, %v", changed, err)
	}
	n.ip("route add 10.1.0.0/16 dev eth0", "route del 10.1.0.0/16")
	if n.read() != last {
		t.Errorf("a read that found nothing new gave a new value, with %v", n.state(inet.IPv4).Neighbours)
	}
	n.ip("route add 10.1.0.0/16 dev eth0")
	if now, was := n.state(inet.IPv4), last.IPv4.Routing; &now.Links[0] != &was.Links[0] ||
		slices.EqualFunc(now.Routes, was.Routes, func(a, b routing.Route) bool { return a.Equal(&b) }) {
		t.Error("a new route did not change the routes alone")
	}
}
