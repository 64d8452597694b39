package trace

import (
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// saved leaves only what a saved file shows.
func saved(n *node) { n.config, n.stack = nil, nil }

const (
	// pods is the rule with which a CNI lets its traffic through a policy of drop.
	pods     = "filter -A FORWARD -s 10.244.0.0/16 -j ACCEPT\nfilter -A FORWARD -d 10.244.0.0/16 -j ACCEPT\n"
	hostPort = "PREROUTING -m addrtype --dst-type LOCAL -p tcp -m multiport --dports 80 " +
		"-j DNAT --to-destination 10.244.1.9:80"
)

func TestMasquerade(t *testing.T) {
	runScenarios(t, dataplane.BackendLegacy, []scenario{
		{name: "a working node"},
		{name: "a working node, saved", change: saved},
		{name: "postrouting flushed", edits: "-D KUBE-POSTROUTING", want: "masquerade: near near/lb web web/lb web/np"},
		{
			name: "postrouting unhooked, saved", edits: "-D POSTROUTING", change: saved,
			want: "masquerade: near near/lb web web/lb web/np",
		},
		{name: "no external mark", edits: "-D KUBE-EXT-WEB -j KUBE-MARK", want: "masquerade: web/lb web/np"},
		{
			name: "no external mark, saved", edits: "-D KUBE-EXT-WEB -j KUBE-MARK", change: saved,
			want: "masquerade: web/lb web/np",
		},
		{name: "no ClusterIP mark", edits: "-D KUBE-SVC-WEB ! -s", want: "masquerade: web"},
		{name: "no ClusterIP mark, which some setting calls for", edits: "-D KUBE-SVC-WEB ! -s", change: saved},
		{name: "no mark for an endpoint on the host", edits: "-D KUBE-SVC-API ! -s\n-D KUBE-SEP-API -s"},
		{
			name: "no mark for the node under the policy Local", edits: "-D KUBE-EXT-NEAR .*MARK",
			want: "masquerade: near/lb",
		},
		{
			name: "a mark under the policy Local", edits: "nat -I KUBE-SVL-NEAR -j KUBE-MARK-MASQ",
			want: "masquerade: near/lb",
		},
		{name: "a mark for pods", edits: "nat -I KUBE-SVC-WEB -j KUBE-MARK-MASQ", want: "masquerade: web"},
		{name: "no hairpin here", edits: "-D KUBE-SEP-HERE -s", want: "hairpin: web"},
		{name: "a hairpin for another address", edits: "-R -s 10.244.1.5/32 => -s 10.244.1.7/32", want: "hairpin: web"},
		{name: "no hairpin on another node", edits: "-D KUBE-SEP-THERE -s"},
		{
			name: "masqueradeAll not applied", change: func(n *node) { n.config.MasqueradeAll = true },
			want: "masquerade: near web",
		},
		{
			name: "masqueradeAll", edits: "-R ! -s 10.244.0.0/16 -d => -d",
			change: func(n *node) { n.config.MasqueradeAll = true },
		},
		{name: "no detection", edits: "-D .*-s 10.244.0.0/16", change: func(n *node) { n.config.ClusterCIDRs = nil }},
		{
			name: "detection by interface", edits: "-R -s 10.244.0.0/16 => -i cni0",
			change: func(n *node) { n.config.DetectLocal = service.DetectBridge },
		},
		{name: "another program masquerades instead", edits: "-D KUBE-POSTROUTING\nnat -A POSTROUTING -j MASQUERADE"},
		{
			name: "an accept ahead of the jump", edits: "nat -I POSTROUTING -o eth1 -j ACCEPT",
			want: "masquerade at nat POSTROUTING 1: web web/lb web/np",
		},
		{
			name:  "another program wipes the mark",
			edits: "mangle -A FORWARD -o eth1 -j MARK --set-xmark 0x0/0xffffffff",
			want:  "masquerade at mangle FORWARD 1: web web/lb web/np",
		},
	})
}

func TestOtherProgramsJumpToKubeProxysChains(t *testing.T) {
	const vpn = "nat -I PREROUTING -i wg0 -j KUBE-MARK-MASQ\n"
	runScenarios(t, dataplane.BackendLegacy, []scenario{
		{name: "a mark by interface", edits: vpn},
		{name: "a mark by interface, saved", edits: vpn, change: saved},
		{name: "a mark by source", edits: "nat -I PREROUTING -s 100.64.0.0/10 -j KUBE-MARK-MASQ"},
		{name: "a mark by ipset", edits: "nat -I PREROUTING -m set --match-set peers src -j KUBE-MARK-MASQ"},
		{name: "a mark by owner", edits: "nat -I OUTPUT -m owner --uid-owner 7 -j KUBE-MARK-MASQ"},
		{name: "a mark on the way out", edits: "nat -I POSTROUTING -o eth1 -j KUBE-MARK-MASQ"},
		{
			name:  "a mark in a chain of its own",
			edits: "-R (:KUBE-MARK-MASQ .*)(\\n) => $1${2}:VPN - [0:0]$2\nnat -A VPN -i wg0 -j KUBE-MARK-MASQ\nnat -I PREROUTING -j VPN",
		},
		{name: "a second jump to the Services", edits: "nat -I PREROUTING -i wg0 -j KUBE-SERVICES"},
		{name: "a jump to the NodePorts", edits: "nat -I PREROUTING -i wg0 -j KUBE-NODEPORTS"},
		{name: "a second jump in filter", edits: "filter -I FORWARD -m time -j KUBE-SERVICES"},
		{
			name: "damage beside it", edits: vpn + "-D KUBE-EXT-WEB -j KUBE-MARK",
			want: "masquerade: web/lb web/np",
		},
		{
			name: "the only jump can't be judged", edits: "-R PREROUTING -j => PREROUTING -i wg0 -j",
			want: "untraceable: api empty empty/lb near near/lb web web/lb web/np",
		},
	})
}

func TestForwardWeightsAndHealthPort(t *testing.T) {
	const drop = "filter -P FORWARD DROP\nfilter -A FORWARD -i cni0 -m conntrack --ctstate NEW -j ACCEPT\n" +
		"filter -A FORWARD -o cni0 -m conntrack --ctstate NEW -j ACCEPT\n"
	const input = "filter -P INPUT DROP\nfilter -A INPUT -m conntrack --ctstate ESTABLISHED,DNAT -j ACCEPT\n"
	runScenarios(t, dataplane.BackendLegacy, []scenario{
		{name: "flushed under accept", edits: "-D KUBE-FORWARD"},
		{name: "whole under drop", edits: drop},
		{name: "no accept of marks", edits: drop + "-D KUBE-FORWARD -m mark", want: "forward: web web/lb web/np"},
		{
			name: "no accept of replies", edits: drop + "-D KUBE-FORWARD .*ESTABLISHED",
			want: "forward: near near/lb web web/lb web/np",
		},
		{name: "no jump", edits: drop + "-D FORWARD -j KUBE-FORWARD", want: "forward: near near/lb web web/lb web/np"},
		{
			name: "a drop of its own", edits: "filter -I KUBE-FORWARD -d 10.244.2.5/32 -j DROP",
			want: "forward: near near/lb web web/lb web/np", // near's replies to that address are dropped too
		},
		{
			name: "a drop of its own for the endpoints' port", edits: "filter -I KUBE-FORWARD -p tcp --dport 8080 -j DROP",
			want: "forward: near near/lb web web/lb web/np",
		},
		{
			name:  "a reject that no Service calls for, at an endpoint",
			edits: "filter -I KUBE-FORWARD -d 10.244.2.5/32 -p tcp --dport 8080 -j REJECT", want: "stale_service: 10.244.2.5:8080/TCP",
		},
		{name: "just half a share", edits: "-R 0.50000000000 => 0.25"},
		{name: "under half a share", edits: "-R 0.50000000000 => 0.24", want: "weights: web web/lb web/np"},
		{name: "a host firewall", edits: input},
		{
			name: "the health port not admitted", edits: input + "-D KUBE-NODEPORTS .*ACCEPT",
			want: "health_check: health port",
		},
		{name: "the health port not admitted, and no firewall", edits: "-D KUBE-NODEPORTS .*ACCEPT"},
		{
			name: "the health port closed", edits: "filter -I INPUT -p tcp --dport 32000 -j DROP",
			want: "closed at filter INPUT 1: health port",
		},
	})
}

func TestFirewalls(t *testing.T) {
	const docker = "filter -P FORWARD DROP\nfilter -A FORWARD -i docker0 -j ACCEPT\n"
	everything := func(place string) string {
		return "firewall from outside at " + place + ": near/lb web/lb\n" +
			"firewall from pods at " + place + ": near near/lb web web/lb web/np"
	}
	runScenarios(t, dataplane.BackendLegacy, []scenario{
		{
			name: "a reject ahead of the accepts", edits: "filter -I FORWARD -j REJECT",
			want: everything("filter FORWARD 1"),
		},
		{
			name: "the same, saved", edits: "filter -I FORWARD -j REJECT", change: saved,
			want: everything("filter FORWARD 1"),
		},
		{name: "a drop in mangle", edits: "mangle -A FORWARD -j DROP", want: everything("mangle FORWARD 1")},
		{
			name: "a drop of replies", edits: "filter -I FORWARD -m state --state ESTABLISHED -j DROP",
			want: everything("filter FORWARD 1"),
		},
		{
			name: "a drop behind a jump", edits: "filter -I FORWARD -j OTHER\nfilter -A OTHER -p tcp -j DROP",
			want: everything("filter OTHER 1"),
		},
		{name: "Docker's policy", edits: docker, want: `
			firewall from outside at filter FORWARD 0: near/lb
			firewall from pods at filter FORWARD 0: near near/lb web`},
		{name: "Docker's policy, saved", edits: docker, change: saved},
		{name: "a bare policy, saved", edits: "filter -P FORWARD DROP", change: saved, want: `
			firewall from outside at filter FORWARD 0: near/lb
			firewall from pods at filter FORWARD 0: near near/lb web`},
		{name: "Docker's policy with a CNI's accepts", edits: docker + pods},
		{
			name: "Docker's policy on a node without pods", edits: docker, change: func(n *node) { n.stack.Pods = nil },
			want: "firewall from outside at filter FORWARD 0: near/lb",
		},
		{
			name:  "an accept that can't be judged",
			edits: docker + "filter -A FORWARD -m set --match-set pods dst -j ACCEPT",
		},
		{name: "an accept for one client", edits: docker + "filter -A FORWARD -s 10.244.1.2/32 -j ACCEPT", want: `
			firewall from outside at filter FORWARD 0: near/lb`},
		{
			name: "an accept for one client that only a mark set in between lets match",
			edits: strings.Repeat("mangle -A FORWARD -s 10.244.1.2/32 -m mark --mark 0x1/0x1 -j ACCEPT\n", fewRules) + `
				mangle -A FORWARD -d 0.0.0.0/1 -j MARK --set-xmark 0x1/0x1
				mangle -A FORWARD -s 10.244.1.3/32 -m mark --mark 0x1/0x1 -j ACCEPT
				mangle -A FORWARD -s 10.0.0.0/8 -m state --state NEW -j DROP`,
		},
		{name: "a queue", edits: docker + "filter -A FORWARD -j NFQUEUE --queue-num 1"},
		{name: "a drop that can't be judged", edits: "filter -I FORWARD -m set --match-set bad src -j DROP"},
		{name: "a drop after a return that can't be judged", edits: `
			filter -I FORWARD -j OTHER
			filter -A OTHER -m limit --limit 9/s -j RETURN
			filter -A OTHER -j DROP`},
		{name: "policy for one pod", edits: "filter -I FORWARD -d 10.244.1.6/32 -j DROP"},
		{
			name:  "policy in a chain for one pod",
			edits: "filter -I FORWARD -d 10.244.1.6/32 -j OTHER\nfilter -A OTHER -j DROP",
		},
		{name: "a drop for the whole pod range", edits: "filter -I FORWARD -s 10.0.0.0/8 -m state --state NEW -j DROP", want: `
			firewall from pods at filter FORWARD 1: near near/lb web web/lb web/np`},
		{name: "a drop on the way to some endpoints", edits: "filter -I FORWARD -o eth1 -j DROP"},
		{name: "a mark from another table", edits: `
			raw -A PREROUTING -i eth0 -j MARK --set-xmark 0x1/0x1
			filter -I FORWARD -m mark --mark 0x1/0x1 -j DROP`, want: "firewall from outside at filter FORWARD 1: near/lb web/lb"},
		{name: "a mark that may be set", edits: `
			raw -A PREROUTING -m set --match-set good src -j MARK --set-xmark 0x1/0x1
			filter -I FORWARD -m mark ! --mark 0x1/0x1 -j DROP`},
		{name: "an input policy", edits: `
			filter -P INPUT DROP
			filter -A INPUT -i lo -j ACCEPT
			filter -A INPUT -m state --state ESTABLISHED -j ACCEPT`, want: "firewall from pods at filter INPUT 0: api"},
		{
			name:   "a wildcard for every pod's interface",
			edits:  "filter -I FORWARD -i cali+ -m state --state NEW -j DROP\nfilter -I FORWARD -o cali1+ -j DROP",
			change: (*node).routePods,
			want:   "firewall from pods at filter FORWARD 2: near near/lb web web/lb web/np",
		},
		{
			name: "one pod's interface", edits: "filter -I FORWARD -i cali1a2b -j DROP",
			change: (*node).routePods,
		},
	})
}

// In iptables mode, clients that one Service's source ranges leave out fall through to another on the same address.
func TestABlockOnASharedAddressMustStopEveryClient(t *testing.T) {
	const shared = "nat -I KUBE-SERVICES -s 198.51.100.0/24 -d 203.0.113.3/32 -p tcp -m tcp --dport 80 -j KUBE-SEP-HERE"
	for lost, want := range map[string]int{"10.244.1.5/32": 0, "10.244.1.6/32": 0, "10.244.1.4/30": 1} {
		n := newNode(t, dataplane.BackendLegacy)
		n.edit(shared)
		n.route(blackhole(lost))
		blocks := slices.DeleteFunc(slices.Clone(n.tracer().Row(frontend("203.0.113.3:80")).Actual.Blocks),
			func(b service.Block) bool { return b.Origin != service.FromOutside })
		if len(blocks) != want {
			t.Errorf("with no route to %s: blocks %v", lost, blocks)
		}
	}
}

// A load balancer's source ranges may send others to its pods than the clients that are blocked.
func TestABlockIsOfTheEndpointsThatItsClientsAreSentTo(t *testing.T) {
	// No client of the outside has the first. The node has the second, but its route chooses another.
	for sources, from := range map[string]service.Origin{"127.0.0.0/8": service.FromOutside, "192.0.2.10/32": service.FromNode} {
		n := newNode(t, dataplane.BackendLegacy)
		n.text = strings.Replace(n.text, ":KUBE-EXT-NEAR", ":KUBE-FW-WEB - [0:0]\n:KUBE-EXT-NEAR", 1)
		n.edit("nat -I KUBE-SERVICES -d 203.0.113.3/32 -p tcp -m tcp --dport 80 -j KUBE-FW-WEB")
		n.edit("nat -A KUBE-FW-WEB -s " + sources + " -j KUBE-SEP-HERE")
		n.route(blackhole("10.244.1.6/32"), via("203.0.113.3/32", eth1, "172.16.0.2"))
		got := n.tracer().Row(frontend("203.0.113.3:80")).Actual.BlockedEndpoints(from)
		if want := []netip.AddrPort{netip.MustParseAddrPort("10.244.1.6:8080")}; !slices.Equal(got, want) {
			t.Errorf("from %v: got %v, want %v", from, got, want)
		}
	}
}

func TestAnInterfaceGivenByIndex(t *testing.T) {
	// Another table drops whatever is forwarded, but for what leaves by one interface.
	withIndexes := func(index routing.LinkIndex, known bool) func(*node) {
		return func(n *node) {
			text := "*filter\n:FORWARD DROP [0:0]\n-A FORWARD -m state --state ESTABLISHED -j ACCEPT\n" +
				"-A FORWARD -o placeholder -j ACCEPT\nCOMMIT\n"
			table := tablesOf(n.t, text)[0]
			table.ID = ruleset.TableID{Name: "other"}
			table.Chains.Get("FORWARD").Rules[1].Terms[0] = ruleset.OnInterface{Index: uint32(index), Out: true}
			if n.more = append(n.more, table); !known {
				saved(n)
			}
		}
	}
	runScenarios(t, dataplane.BackendLegacy, []scenario{
		{name: "unknown", change: withIndexes(eth1, false)},
		{name: "the bridge", change: withIndexes(cni0, true)},
		{name: "another", change: withIndexes(eth1, true), want: `
			firewall from outside at other FORWARD 0: near/lb
			firewall from pods at other FORWARD 0: near near/lb`},
	})
}

func TestHostSettings(t *testing.T) {
	// The replies of local pods leave by a second interface.
	secondExit := func(n *node) {
		back := via("0.0.0.0/0", eth1, "172.16.0.2")
		back.Table = 100
		n.route(back)
		n.stack.Routing.Rules = []routing.Rule{
			{Table: routing.LocalTable}, {From: prefixes("10.244.1.0/24")[0], To: prefixes("198.51.100.0/24")[0], Table: 100},
			{Table: routing.MainTable},
		}
	}
	everyReply := func(n *node) {
		secondExit(n)
		n.route(routing.Route{Table: 100, To: prefixes("10.0.0.0/8")[0], Kind: routing.Throw})
		n.stack.Routing.Rules[1].To = netip.Prefix{}
	}
	filter := func(mode routing.RPFilter, change func(*node)) func(*node) {
		return func(n *node) {
			change(n)
			n.link(eth0).RPFilter = mode
		}
	}
	runScenarios(t, dataplane.BackendLegacy, []scenario{
		{
			name: "forwarding off for the outside", change: func(n *node) { n.link(eth0).Forwards = false },
			want: "forwarding_off from outside net.ipv4.conf.eth0.forwarding: near/lb web/lb",
		},
		{
			name:   "forwarding off on the bridge",
			change: func(n *node) { n.link(cni0).Forwards = false },
			want: `forwarding_off from outside net.ipv4.conf.cni0.forwarding: near/lb
				forwarding_off from pods net.ipv4.conf.cni0.forwarding: near near/lb web web/lb web/np`,
		},
		{
			name: "bridge netfilter off", change: func(n *node) { n.link(cni0).CallsNetfilter = false },
			want: "bridge_netfilter_off from pods net.bridge.bridge-nf-call-iptables: near near/lb",
		},
		{
			name: "a blackhole over the Service range", change: func(n *node) { n.route(blackhole("10.96.0.0/16")) },
			want: "no_route from the node: api near web",
		},
		{
			name: "a blackhole over a local pod", change: func(n *node) { n.route(blackhole("10.244.1.6/32")) },
			want: `no_route from outside: near/lb
				no_route from pods: near near/lb
				no_route from the node: near near/lb`,
		},
		{name: "a blackhole that a routing rule leads past", change: func(n *node) {
			pods := via("10.244.1.6/32", cni0, "")
			pods.Table = 100
			n.route(pods, blackhole("10.244.1.6/32"))
			n.stack.Routing.Rules = []routing.Rule{
				{Table: routing.LocalTable}, {From: prefixes("0.0.0.0/1")[0], Table: 100},
				{From: prefixes("128.0.0.0/1")[0], Table: 100}, {Table: routing.MainTable},
			}
		}},
		{
			name: "replies by another interface, and strict rp_filter", change: filter(routing.RPFilterStrict, everyReply),
			want: "reverse_path from outside net.ipv4.conf.eth0.rp_filter: near/lb",
		},
		{name: "the same, with loose rp_filter", change: filter(routing.RPFilterLoose, everyReply)},
		{name: "the same for only some clients", change: filter(routing.RPFilterStrict, secondExit)},
	})
}

func TestBlocksInEveryHook(t *testing.T) {
	const notrack = " -j CT --notrack"
	const output = "filter -P OUTPUT DROP\nfilter -A OUTPUT -o lo -j ACCEPT\nfilter -A OUTPUT -m state --state ESTABLISHED -j ACCEPT"
	const toPods = "near near/lb web web/lb web/np"
	tunnel := func(n *node) {
		vxlan := routing.Link{Index: 9, Name: "flannel.1", Forwards: true, Tunnel: &routing.Tunnel{Protocol: inet.UDP, Port: 8472}}
		n.stack.Routing.Links = append(n.stack.Routing.Links, vxlan)
		n.stack.Routing.Neighbours = []routing.Neighbour{{Link: 9, Addr: addr("10.244.2.0"), Remote: addr("192.0.2.11")}}
		n.route(via("10.244.2.0/24", 9, "10.244.2.0"))
		n.text = regexp.MustCompile(".*-j KUBE-SEP-HERE\n").ReplaceAllString(n.text, "")
		n.slices["web"].Endpoints = n.slices["web"].Endpoints[1:]
	}
	const input = "filter -A INPUT -m state --state ESTABLISHED -j ACCEPT\nfilter -A INPUT -p tcp -j ACCEPT\nfilter -P INPUT DROP\n"
	runScenarios(t, dataplane.BackendLegacy, []scenario{
		{name: "behind --syn", edits: "filter -I FORWARD -p tcp -m tcp --tcp-flags FIN,SYN,RST,ACK SYN -j REJECT", want: `
			firewall from outside at filter FORWARD 1: near/lb web/lb
			firewall from pods at filter FORWARD 1: ` + toPods},
		{
			name: "a chain behind the pod range", edits: "filter -I FORWARD -s 10.244.0.0/14 -p tcp -j OTHER\nfilter -A OTHER -j LOG\nfilter -A OTHER -j DROP",
			want: "firewall from outside at filter OTHER 2: near/lb web/lb\nfirewall from pods at filter OTHER 2: " + toPods,
		},
		{name: "the output policy", edits: output, want: "firewall from the node at filter OUTPUT 0: api near near/lb web web/lb"},
		{
			name: "the ACK alone", edits: "mangle -A FORWARD -i cni0 -p tcp -m tcp --tcp-flags SYN,ACK ACK -j DROP",
			want: "firewall from pods at mangle FORWARD 1: " + toPods,
		},
		{
			name: "ahead of the DNAT", edits: "raw -A PREROUTING -i cni0 -p tcp -m tcp --tcp-flags SYN,ACK SYN -j DROP",
			want: "firewall from pods at raw PREROUTING 1: api near web",
		},
		{name: "NodePorts closed ahead of the DNAT", edits: "raw -A PREROUTING -p tcp -m tcp --dport 30000:31000 -j DROP"},
		{name: "NodePorts closed after it", edits: "filter -I FORWARD -p tcp -m conntrack --ctorigdstport 30000:32767 -j DROP"},
		{name: "one Service closed", edits: "raw -A PREROUTING -d 10.96.0.2/32 -j DROP"},
		{name: "a range that only a load balancer is in", edits: "raw -A PREROUTING -d 203.0.113.0/24 -j DROP"},
		{name: "one pod marked for a drop", edits: `
			mangle -A FORWARD -d 10.244.1.6/32 -j MARK --set-xmark 0x1/0x1
			filter -I FORWARD -m mark --mark 0x1/0x1 -j DROP`},
		{name: "pods untracked", edits: "raw -A PREROUTING -i cni0" + notrack, want: `
			untracked from outside at raw PREROUTING 1: near/lb
			untracked from pods at raw PREROUTING 1: api near web web/np
			untracked from the node at raw PREROUTING 1: near near/lb`},
		{
			name: "a zone for one direction", edits: "raw -A PREROUTING -i eth0 -j CT --zone 1",
			want: "untracked from outside at raw PREROUTING 1: near/lb web/lb",
		},
		{
			name: "one Service untracked", edits: "raw -A PREROUTING -d 10.96.0.2/32" + notrack,
			want: "untracked from pods at raw PREROUTING 1: web",
		},
		{name: "a cache that holds the address", edits: "raw -A PREROUTING -d 10.96.0.2/32" + notrack, change: func(n *node) {
			n.route(routing.Route{Table: routing.LocalTable, To: prefixes("10.96.0.2/32")[0], Kind: routing.Local})
		}},
		{name: "a tunnel's port admitted", edits: input + "filter -A INPUT -p udp -m udp --dport 8472 -j ACCEPT", change: tunnel},
		{name: "a tunnel's port closed", edits: input, change: tunnel, want: `
			firewall from outside at filter INPUT 0 flannel.1: web/lb
			firewall from pods at filter INPUT 0 flannel.1: web web/lb web/np
			firewall from the node at filter INPUT 0 flannel.1: web web/lb web/np`},
		{
			name: "a mark that a program may have set", edits: "filter -I FORWARD -m mark ! --mark 0x1000000/0x1000000 -j DROP",
			change: func(n *node) { n.link(eth0).Programs, n.link(veth0).Programs = true, true },
		},
	})
}

// inTable makes another program's nf_tables table of a NAT rule.
func inTable(priority int32, rule string) func(*node) {
	return func(n *node) {
		table := tablesOf(n.t, "*nat\n:PREROUTING ACCEPT [0:0]\n-A "+rule+"\nCOMMIT\n")[0]
		table.ID = ruleset.TableID{Name: "other"}
		table.Chains.Get("PREROUTING").Base.Priority = priority
		n.more = append(n.more, table)
	}
}

func TestOtherProgramsNAT(t *testing.T) {
	const steal = "PREROUTING -d 10.96.0.2/32 -j DNAT --to-destination 10.9.9.9"
	runScenarios(t, dataplane.BackendLegacy, []scenario{
		{name: "a hostPort on a frontend with no endpoints", edits: "nat -A " + hostPort},
		{name: "the same, ahead of the jump", edits: "nat -I " + hostPort},
		{
			name: "an accept ahead of the jump", edits: "nat -I PREROUTING -d 10.96.0.2/32 -j ACCEPT",
			want: "unhooked at nat PREROUTING 1: web",
		},
		{
			name: "an accept, and no jump", edits: "-D PREROUTING\nnat -I PREROUTING -j ACCEPT",
			want: "unhooked: api near near/lb web web/lb web/np",
		},
		{name: "an earlier table", change: inTable(-101, steal), want: "wrong_verdict at other PREROUTING 1: web"},
		{name: "a table at the same priority", change: inTable(-100, steal), want: "competing DNAT at other PREROUTING 1: web"},
		{name: "a later table", change: inTable(-99, steal)},
	})
}

func TestUnfamiliarRules(t *testing.T) {
	const rename = "-R KUBE-SEP- => KUBE-POD-\n"
	runScenarios(t, dataplane.BackendLegacy, []scenario{
		{name: "a new prefix", edits: rename},
		{
			name: "a new prefix and a wrong endpoint", edits: rename + "-R 1.6:8080 => 1.7:8080",
			want: "stale_endpoint: near near/lb",
		},
		{
			name: "a new prefix and an unknown test", edits: rename + "nat -I KUBE-POD-NEAR -m time -j RETURN",
			want: "untraceable: near near/lb",
		},
		{
			name:   "a new prefix and a deleted Service",
			edits:  rename,
			change: func(n *node) { delete(n.services, "api") },
			want:   "stale_service: 10.96.0.1:80/TCP",
		},
		{
			name: "a range with the right top", edits: "-R n 10.244.1.6: => n 10.244.1.5-10.244.1.6:",
			want: "stale_endpoint: near near/lb",
		},
		{
			name: "a range of ports with the right top", edits: "-R 1.6:8080 => 1.6:8079-8080",
			want: "stale_endpoint: near near/lb",
		},
		{
			name: "a range of every address", edits: "-R n 10.244.1.6: => n 0.0.0.1-255.255.255.255:",
			want: "stale_endpoint: near near/lb",
		},
	})
}

func TestIPVS(t *testing.T) {
	weights := func(w ...uint32) func(*node) { return func(n *node) { n.ipvs.Servers[1].Weights = w } }
	const input = "filter -A INPUT -p tcp --dport 32000 -j DROP\n"
	runScenarios(t, dataplane.BackendIPVS, []scenario{
		{name: "a working node"},
		{name: "a working node with unknown settings", change: func(n *node) { n.config = nil }},
		{name: "no ClusterIPs in their set", edits: "flush KUBE-CLUSTER-IP", want: "forward: api near web"},
		{name: "no NodePorts in their set", edits: "flush KUBE-NODE-PORT-TCP", want: "masquerade: web/np"},
		{name: "no hairpins", edits: "flush KUBE-LOOP-BACK", want: "hairpin: near near/lb web"},
		{name: "the policy Local lost", edits: "flush KUBE-LOAD-BALANCER-LOCAL", want: "masquerade: near/lb"},
		{name: "no source allowed", edits: "flush KUBE-LOAD-BALANCER-SOURCE-CIDR", want: "source_ranges: web/lb"},
		{name: "every source allowed", edits: "flush KUBE-LOAD-BALANCER-FW", want: "source_ranges: web/lb"},
		{name: "a source range that holds the load balancer but not the node", change: func(n *node) {
			n.services["web"].SourceRanges = prefixes("203.0.113.0/24")
			i := slices.IndexFunc(n.ipvs.IPSets, func(s ruleset.IPSet) bool {
				return strings.HasSuffix(s.Name, "SOURCE-CIDR")
			})
			n.ipvs.IPSets[i].Members[0].Second = n.services["web"].SourceRanges[0]
		}},
		{name: "a frontend that Services with either policy share", edits: "flush KUBE-LOAD-BALANCER-LOCAL", change: func(n *node) {
			n.services["empty"].Ingress = append(n.services["empty"].Ingress, n.services["near"].Ingress...)
		}},
		{name: "source ranges, and an endpoint that is a Service's address", change: func(n *node) {
			n.ipvs.Local = append(n.ipvs.Local, addr("10.244.2.5"))
		}},
		{name: "a version that lets the node in", edits: "-D KUBE-IPVS-OUT-FILTER"},
		{
			name: "no detection", edits: "-R ! -s \\S+ (.*) dst,dst => $1 src,dst",
			change: func(n *node) { n.config.ClusterCIDRs = nil },
		},
		{
			name: "bridge netfilter off", change: func(n *node) { n.link(cni0).CallsNetfilter = false },
			want: "bridge_netfilter_off from pods net.bridge.bridge-nf-call-iptables: near near/lb",
		},
		{name: "just half a share", change: weights(1, 3)},
		{name: "under half a share", change: weights(1, 4), want: "weights: web"},
		{name: "the health port admitted", edits: input},
		{
			name: "the health port not admitted", edits: input + "flush KUBE-HEALTH-CHECK-NODE-PORT",
			want: "health_check: health port",
		},
		{name: "a hostPort behind the jump", edits: "nat -A " + hostPort},
		{
			name: "a hostPort ahead of the jump", edits: "nat -I " + hostPort,
			want: "wrong_verdict at nat PREROUTING 1: api near near/lb web web/lb",
		},
		{name: "a forward policy", edits: "filter -P FORWARD DROP"},
		{
			name: "a forward policy and no accepts", edits: "filter -P FORWARD DROP\n-D KUBE-FORWARD",
			want: "forward: near near/lb web web/lb web/np",
		},
		{name: "an input rule", edits: "filter -I INPUT -i cni0 -m state --state NEW -j DROP", want: `
			firewall from pods at filter INPUT 1: api near web`},
		{name: "NodePorts on a load balancer's address", change: func(n *node) {
			n.config.NodePortCIDRs = append(prefixes("192.0.2.0/24"), prefixes("203.0.113.0/24")...)
			n.stack.Bound = []netip.Addr{addr("10.96.0.2"), addr("203.0.113.2"), addr("203.0.113.3")}
			spare := n.ipvs.Servers[3]
			spare.Address = netip.MustParseAddrPort("203.0.113.3:30002")
			n.ipvs.Servers = append(n.ipvs.Servers, spare)
		}},
	})
}

func TestALeftoverRejectCountsOnlyAheadOfTranslation(t *testing.T) {
	const leftover = `*filter
:INPUT ACCEPT [0:0]
:FORWARD ACCEPT [0:0]
:OUTPUT ACCEPT [0:0]
:KUBE-SERVICES - [0:0]
:KUBE-EXTERNAL-SERVICES - [0:0]
-A INPUT -j KUBE-EXTERNAL-SERVICES
-A FORWARD -j KUBE-SERVICES
-A OUTPUT -j KUBE-SERVICES
-A KUBE-SERVICES -d 10.96.0.2/32 -p tcp --dport 80 -j REJECT
-A KUBE-EXTERNAL-SERVICES -m addrtype --dst-type LOCAL -p tcp --dport 30002 -j REJECT
COMMIT
`
	shadowed := map[dataplane.Backend]string{dataplane.BackendNFTables: "", dataplane.BackendIPVS: "192.0.2.10:30002"}
	for primary, want := range shadowed {
		n := newNode(t, dataplane.BackendIPVS)
		n.text, n.backend = leftover, primary
		tracer := New(dataplane.BackendLegacy, n.site(), nil)
		tracer.Update(n.tables(), func(service.Frontend) {})
		var wrong []string
		for _, to := range []string{"10.96.0.2:80", "192.0.2.10:30002"} {
			fe := frontend(to)
			q := service.Question{Wants: n.wants()[fe], Actual: tracer.Peek(fe).Actual, Leftover: true}
			if !service.Satisfied(q, n.site()) {
				wrong = append(wrong, to)
			}
		}
		if got := strings.Join(wrong, " "); got != want {
			t.Errorf("beside %s it shadows %q, want %q", primary, got, want)
		}
	}
}

// Cilium and Tailscale put rules for marks ahead of the main table on every node.
func TestEndpointHasNoRouteUnlessARuleGivesItOne(t *testing.T) {
	for _, ruleLeadsThere := range []bool{false, true} {
		n := newNode(t, dataplane.BackendLegacy)
		n.route(blackhole("10.244.1.6/32"))
		if there := via("10.244.1.6/32", cni0, ""); ruleLeadsThere {
			there.Table = 100
			n.route(there)
		}
		n.stack.Routing.Rules = []routing.Rule{
			{Table: routing.LocalTable}, {Priority: 1, Mark: 0x200, MarkMask: 0xf00, Table: 100},
			{Priority: 2, Table: routing.MainTable},
		}
		unreachable := false
		for _, row := range n.tracer().Rows() {
			unreachable = unreachable || row.Actual.Any(func(o *service.Outcome) bool { return len(o.Unreachable) > 0 })
		}
		if unreachable == ruleLeadsThere {
			t.Errorf("the rule has a route: %v; the endpoint is unreachable: %v", ruleLeadsThere, unreachable)
		}
	}
}
