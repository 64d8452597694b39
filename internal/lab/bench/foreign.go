package main

import (
	"fmt"
	"strings"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

const (
	policyRules     = 100_000
	foreignNATRules = 50_000
	foreignServices = 1000
)

func (n *node) restore(t lab.TB, f inet.Family, text string) {
	n.Pipe(t, text, n.backend.IPTables(f)+"-restore", "--noflush")
}

// addNetworkPolicy writes filter rules as Calico would: half in each family, hooked into forwarding.
func addNetworkPolicy(t lab.TB, n *node) {
	const perChain = 50
	for _, f := range inet.Families() {
		var chains, rules strings.Builder
		for i := range policyRules / 2 {
			chain, family, src := fmt.Sprint("netpol-", i/perChain), lab.NFTFamily(f), lab.EndpointIP(f, i)
			switch {
			case n.backend == lab.NFTables && i%perChain == 0:
				const jump = "add chain %[1]s netpol %[2]s\nadd rule %[1]s netpol forward iifname %[2]q jump %[2]s\n"
				fmt.Fprintf(&chains, jump, family, chain)
			case i%perChain == 0:
				fmt.Fprintf(&chains, ":%s - [0:0]\n", chain)
				fmt.Fprintf(&rules, "-A FORWARD -i %[1]s -j %[1]s\n", chain)
			}
			if n.backend == lab.NFTables {
				fmt.Fprintf(&rules, "add rule %[1]s netpol %[2]s %[1]s saddr %[3]v tcp dport 443 drop\n", family, chain, src)
			} else {
				fmt.Fprintf(&rules, "-A %s -s %v -p tcp --dport 443 -j DROP\n", chain, src)
			}
		}
		if n.backend == lab.NFTables {
			const head = "table %s netpol { chain forward { type filter hook forward priority 0; }; }\n"
			n.Pipe(t, fmt.Sprintf(head, lab.NFTFamily(f))+chains.String()+rules.String(), "nft", "-f", "-")
		} else {
			n.restore(t, f, "*filter\n"+chains.String()+rules.String()+"COMMIT\n")
		}
	}
}

// addForwardedPorts writes another program's IPv4 DNAT rules, numbered from first, in one chain ahead of kube-proxy's.
// By turns they take a port of one address, and a range of one client's ports.
func addForwardedPorts(t lab.TB, n *node, first, count int) {
	var b strings.Builder
	nft := n.backend == lab.NFTables
	switch {
	case first == 0 && nft:
		b.WriteString("table ip ports { chain forwarded { type nat hook prerouting priority -110; }; }\n")
	case first == 0:
		b.WriteString(":forwarded - [0:0]\n-I PREROUTING -j forwarded\n-I OUTPUT -j forwarded\n")
	}
	for i := first; i < first+count; i++ {
		addr, to, port := fmt.Sprintf("198.18.%d.%d", i>>8, i&0xff), lab.EndpointIP(inet.IPv4, i), 2000+i%1000
		switch {
		case nft && i%2 == 0:
			fmt.Fprintf(&b, "add rule ip ports forwarded ip daddr %s tcp dport %d dnat to %v\n", addr, port, to)
		case nft:
			fmt.Fprintf(&b, "add rule ip ports forwarded ip saddr %s tcp dport %d-%d dnat to %v\n", addr, port, port+9, to)
		case i%2 == 0:
			fmt.Fprintf(&b, "-A forwarded -d %s -p tcp --dport %d -j DNAT --to-destination %v\n", addr, port, to)
		default:
			fmt.Fprintf(&b, "-A forwarded -s %s -p tcp --dport %d:%d -j DNAT --to-destination %v\n", addr, port, port+9, to)
		}
	}
	if nft {
		n.Pipe(t, b.String(), "nft", "-f", "-")
	} else {
		n.restore(t, inet.IPv4, "*nat\n"+b.String()+"COMMIT\n")
	}
}

// insertForwardedPort puts one more such rule at an index.
func insertForwardedPort(t lab.TB, n *node, index int) {
	to := lab.EndpointIP(inet.IPv4, index)
	if n.backend == lab.NFTables {
		n.Run(t, "nft", fmt.Sprintf("insert rule ip ports forwarded index %d ip daddr 198.19.0.1 tcp dport 80 dnat to %v", index, to))
	} else {
		n.restore(t, inet.IPv4, fmt.Sprintf("*nat\n-I forwarded %d -d 198.19.0.1 -p tcp --dport 80 -j DNAT --to-destination %v\nCOMMIT\n", index+1, to))
	}
}

// foreign measures Services beside another program's NAT rules. If the cost of a start grows
// with their sum, it is no more than that of a start with each alone.
func (s settings) foreign(t lab.TB) {
	w := newWorkload(t, s.streaming)
	startCPU := func(t lab.TB, n *node) time.Duration {
		var times []time.Duration
		for range rounds {
			n.startExporter(t)
			times = append(times, n.exporter.Usage(t).CPU)
			n.stopExporter(t, 0)
		}
		return median(times)
	}
	rulesAlone := map[lab.Backend]time.Duration{}
	for _, b := range s.backends {
		n := w.addNode(t, b)
		n.startProxy(t, usualSyncPeriod)
		addForwardedPorts(t, n, 0, foreignNATRules)
		rulesAlone[b] = startCPU(t, n)
		n.proxy.Kill()
	}
	w.grow(t, foreignServices)
	s.table(t, "Another program's NAT rules", func(t lab.TB, b lab.Backend) (c column) {
		n := w.addNode(t, b)
		n.startProxy(t, usualSyncPeriod)
		servicesAlone := startCPU(t, n)
		addForwardedPorts(t, n, 0, foreignNATRules)
		c.addRatio("CPU for a start with both ÷ the sum for each alone", startCPU(t, n), servicesAlone+rulesAlone[b])

		// Legacy iptables is polled, so each figure includes a few reads that find nothing.
		const added, settle = 3, 3 * time.Second
		n.startExporter(t)
		time.Sleep(time.Second)
		measure := func(title string, add func(i int)) {
			cpu := n.exporter.Usage(t).CPU
			for i := range added {
				add(i)
				time.Sleep(settle)
			}
			c.add(title, "%s", short((n.exporter.Usage(t).CPU-cpu)/added))
		}
		measure("CPU for one more rule, appended", func(i int) { addForwardedPorts(t, n, foreignNATRules+i, 1) })
		measure("The same, inserted", func(i int) { insertForwardedPort(t, n, i*foreignNATRules/added) })
		n.stopExporter(t, 0)
		return c
	})
}
