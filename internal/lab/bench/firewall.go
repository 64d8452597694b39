package main

import (
	"fmt"
	"net/netip"
	"strings"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

const (
	exemptedClients = 50_000
	policySets      = 5000
)

// firewalls measures Services beside long or branching firewalls, each on a node of its own.
func (s settings) firewalls(t lab.TB) {
	w := newWorkload(t, s.streaming)
	w.grow(t, foreignServices)
	s.table(t, "Another program's firewall", func(t lab.TB, b lab.Backend) (c column) {
		for _, measure := range []func(lab.TB, *node, *column){s.admitted, exempted, doubled, policies} {
			n := w.addNode(t, b)
			n.startProxy(t, usualSyncPeriod)
			measure(t, n, &c)
			n.proxy.Kill()
		}
		return c
	})
}

// client returns the i-th of many addresses outside the cluster. No two are neighbours, so they make no range.
func client(f inet.Family, i int) netip.Addr {
	if i *= 2; f == inet.IPv4 {
		return netip.AddrFrom4([4]byte{100, 64 + byte(i>>16), byte(i >> 8), byte(i)})
	}
	return netip.MustParseAddr(fmt.Sprintf("2001:db8:100::%x:%x", i>>16, i&0xffff))
}

// forClients fills in a rule for each of some clients.
func forClients(f inet.Family, first, count int, rule string) string {
	var b strings.Builder
	for i := first; i < first+count; i++ {
		fmt.Fprintf(&b, rule+"\n", client(f, i))
	}
	return b.String()
}

// admitted has FORWARD accept a growing list of clients, then the cluster's traffic, and drop the rest.
func (s settings) admitted(t lab.TB, n *node, c *column) {
	const f = inet.IPv4
	pods := strings.Split(lab.PodCIDRs, ",")[f]
	const last = "*filter\n-A FORWARD -s %s -j ACCEPT\n-A FORWARD -d %[1]s -j ACCEPT\n-A FORWARD -j DROP\nCOMMIT\n"
	n.restore(t, f, fmt.Sprintf(last, pods))
	clients := 0
	admit := func(count int) {
		n.restore(t, f, "*filter\n"+forClients(f, clients, count, "-I FORWARD -s %v -j ACCEPT")+"COMMIT\n")
		clients += count
	}
	for _, size := range []int{2000, 20_000} {
		admit(size - clients)
		n.startExporter(t)
		time.Sleep(warmUp)
		used := n.sharesDuring(t, func() { repeat(s.churn, time.Second, func() { admit(1) }) })
		admit(1)
		shown := (&run{node: n}).reaction(t, f, false)
		c.add(fmt.Sprint(size, " accepts in FORWARD, and one inserted each second: CPU; a deleted DNAT to metrics"),
			"%.1f%%; %s", 100*used.exporter, short(shown))
		n.stopExporter(t, 1)
	}
}

// exempted has both families' NAT return early for a long list of clients.
func exempted(t lab.TB, n *node, c *column) {
	const added, settle, rule = 3, 5 * time.Second, "-A exempted -s %v -j RETURN"
	for _, f := range inet.Families() {
		const hooks = "*nat\n:exempted - [0:0]\n-I PREROUTING -j exempted\n-I OUTPUT -j exempted\n"
		n.restore(t, f, hooks+forClients(f, 0, exemptedClients, rule)+"COMMIT\n")
	}
	n.startExporter(t)
	start := n.exporter.Usage(t).CPU
	time.Sleep(settle)
	cpu := n.exporter.Usage(t).CPU
	for i := range added {
		for _, f := range inet.Families() {
			n.restore(t, f, "*nat\n"+forClients(f, exemptedClients+i, 1, rule)+"COMMIT\n")
		}
		time.Sleep(settle)
	}
	c.add(fmt.Sprint(exemptedClients, " returns on each family's NAT path: CPU for a start; for one more in each"),
		"%s; %s", short(start), short((n.exporter.Usage(t).CPU-cpu)/added))
	n.stopExporter(t, 0)
}

// doubled has a row of chains, each of which jumps twice to the next behind a test that can't be decided.
// nf_tables allows 16 levels, and checks every way through them.
func doubled(t lab.TB, n *node, c *column) {
	const levels = 15
	var b strings.Builder
	for i := range levels {
		fmt.Fprintf(&b, ":level-%d - [0:0]\n", i)
	}
	for i := range levels - 1 {
		for _, day := range []string{"Mon", "Tue"} {
			fmt.Fprintf(&b, "-A level-%d -m time --weekdays %s -j level-%d\n", i, day, i+1)
		}
	}
	alone := n.startExporter(t)
	n.stopExporter(t, 0)
	n.restore(t, inet.IPv4, "*nat\n"+b.String()+"-I PREROUTING -j level-0\n-I OUTPUT -j level-0\nCOMMIT\n")
	n.restore(t, inet.IPv4, "*filter\n"+b.String()+"-I FORWARD -j level-0\nCOMMIT\n")
	c.addRatio("Chains that each jump twice to the next: start ÷ that without them", n.startExporter(t), alone)
	n.stopExporter(t, 0)
}

// policies traces one pod beside a policy engine's rules and ipsets. The pod's own chain tests every set.
func policies(t lab.TB, n *node, c *column) {
	const f, members = inet.IPv4, 20
	addNetworkPolicy(t, n)
	var sets, rules strings.Builder
	for i := range policySets {
		fmt.Fprintf(&sets, "create netpol-%d hash:ip\n", i)
		sets.WriteString(forClients(f, i*members, members, fmt.Sprintf("add netpol-%d %%v", i)))
		fmt.Fprintf(&rules, "-A pod -m set --match-set netpol-%d src -j DROP\n", i)
	}
	n.Pipe(t, sets.String(), lab.Tool(t, "ipset"), "restore")
	n.restore(t, f, fmt.Sprintf("*filter\n:pod - [0:0]\n-I FORWARD -s %v -j pod\n%sCOMMIT\n", lab.PodIP(f), &rules))
	n.startExporter(t)
	memory, took := n.command(t, "trace", "--kubeconfig="+n.exporter.Kubeconfig, "--to=default/"+serviceName(1),
		fmt.Sprint("--from=", lab.PodIP(f)))
	name := fmt.Sprintf("`trace` of a pod beside %d rules and %d ipsets", policyRules, policySets)
	c.add(name+": time; peak memory with the exporter's", "%s; %d MiB", short(took), (n.peak()+memory)>>20)
	n.stopExporter(t, 0)
}
