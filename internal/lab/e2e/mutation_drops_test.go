package e2e

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// A match is one test of a packet, as iptables and as nft spell it.
type match struct{ iptables, nft string }

// matches returns tests that the node can judge, and that single out no pod or Service.
func matches(hook string) []match {
	all := []match{
		{"-p tcp", "meta l4proto tcp"},
		{"-p udp", "meta l4proto udp"},
		{"-p tcp --dport 8080", "tcp dport 8080"},
		{"-p udp --sport 8080", "udp sport 8080"},
		{"-p tcp --dport 22", "tcp dport 22"},
		{"-i {bridge}", "iifname {bridge}"},
		{"! -i {bridge}", "iifname != {bridge}"},
		{"-i eth0", "iif eth0"},
		{"-i eth+", `iifname "eth*"`},
		{"-i docker0", "iifname docker0"},
		{"-s {pods}", "{ip} saddr {pods}"},
		{"! -s {pods}", "{ip} saddr != {pods}"},
		{"-m conntrack --ctstate NEW", "ct state new"},
		{"-m conntrack --ctstate INVALID", "ct state invalid"},
		{"-m conntrack --ctstate DNAT", "ct status dnat"},
		{"-m mark --mark 0x4000/0x4000", "meta mark & 0x4000 == 0x4000"},
	}
	if hook == "forward" {
		all = append(all,
			match{"-o {bridge}", "oifname {bridge}"}, match{"-o eth1", "oif eth1"},
			match{"-d {pods}", "{ip} daddr {pods}"})
	}
	return all
}

// A drop is another program's firewall: some accepts, and then a rule or a policy that stops the rest.
type drop struct {
	backend lab.Backend
	// table is an iptables table's name, or the family of a new nftables one.
	table, hook string
	accepts     []match
	// verdict is "drop", "reject" or "policy". Only the first two have a match, which may be empty.
	verdict string
	match   match
	// first puts iptables rules ahead of kube-proxy's.
	first bool
}

func drawDrop(rng *rand.Rand) drop {
	d := drop{
		backend: oneOf(rng, lab.Backends()...),
		hook:    oneOf(rng, "forward", "forward", "input"),
		verdict: oneOf(rng, "drop", "reject", "policy"),
		first:   oneOf(rng, true, false),
		table:   "filter",
	}
	if d.backend == lab.NFTables {
		d.table = oneOf(rng, "inet", "{ip}")
	} else if d.verdict != "reject" {
		d.table = oneOf(rng, "filter", "filter", "mangle")
	}
	if d.hook == "input" {
		d.accepts = append(d.accepts, match{"-i lo", "iif lo"})
	}
	if oneOf(rng, true, true, false) {
		d.accepts = append(d.accepts,
			match{"-m conntrack --ctstate RELATED,ESTABLISHED", "ct state established,related"})
	}
	for range rng.IntN(3) {
		d.accepts = append(d.accepts, oneOf(rng, matches(d.hook)...))
	}
	if d.verdict != "policy" {
		d.match = oneOf(rng, append(matches(d.hook), match{})...)
	}
	return d
}

func (d drop) String() string { return fmt.Sprintf("in %s:\n%s", d.backend, d.script()) }

func (d drop) script() string {
	if d.backend == lab.NFTables {
		policy, rules := "accept", []string{"meta nfproto != ipv{v} accept"}
		if d.table != "inet" {
			rules = nil
		}
		for _, m := range d.accepts {
			rules = append(rules, m.nft+" accept")
		}
		if d.verdict == "policy" {
			policy = "drop"
		} else {
			rules = append(rules, d.match.nft+" "+d.verdict)
		}
		return fmt.Sprintf("table %s other { chain c { type filter hook %s priority 10; policy %s\n\t%s\n}; }\n",
			d.table, d.hook, policy, strings.Join(rules, "\n\t"))
	}
	chain := strings.ToUpper(d.hook)
	script, rules := "*"+d.table+"\n", []string(nil)
	for _, m := range d.accepts {
		rules = append(rules, m.iptables+" -j ACCEPT")
	}
	if d.verdict == "policy" {
		script += ":" + chain + " DROP [0:0]\n"
	} else {
		rules = append(rules, d.match.iptables+" -j "+strings.ToUpper(d.verdict))
	}
	for i, rule := range rules {
		if d.first {
			script += fmt.Sprintf("-I %s %d %s\n", chain, i+1, rule)
		} else {
			script += fmt.Sprintf("-A %s %s\n", chain, rule)
		}
	}
	return script + "COMMIT\n"
}

// judgeDrop loads another program's firewall, and removes it. The exporter must
// find no mismatch, and blocks from just those origins that have lost a frontend altogether.
func (m *mutator) judgeDrop(d drop) {
	t := m.t
	restore := m.node.checkpoint(t, m.family)
	must(t, m.node.writeTo(d.backend, m.family, expand(m.family, d.script())))
	lost := m.lostFrontends()
	want := slices.Sorted(maps.Keys(lost))
	m.count(len(want) > 0)

	wait := missAfter
	if len(want) == 0 {
		m.node.catchUp(t, m.family)
		wait = blockDelay
	}
	var found familyStatus
	for end := time.Now().Add(wait); ; time.Sleep(pollInterval) {
		late := time.Now().After(end)
		found = m.node.findings(t, m.family)
		if late || len(found.Mismatches) > 0 || len(found.Blocks) > 0 && slices.Equal(found.blockedOrigins(), want) {
			break
		}
	}
	got := found.blockedOrigins()
	switch {
	case slices.ContainsFunc(want, func(o origin) bool { return !slices.Contains(got, o) }):
		m.missed++
		t.Errorf("missed: %vlost: %v\n%v", d, lost, found)
	case len(got) > len(want) || len(found.Mismatches) > 0:
		m.invented++
		t.Errorf("invented: %vlost: %v\n%v", d, lost, found)
	}
	restore()
	m.awaitClear(d)
}

// lostFrontends counts, for each origin, the frontends that answered it before and now never do.
func (m *mutator) lostFrontends() map[origin]int {
	type pair struct {
		origin   origin
		protocol inet.Protocol
		to       netip.AddrPort
	}
	answers := map[pair]bool{}
	for _, f := range m.flows {
		// Many nodes offer the outside no NodePorts on purpose, and a pod that calls itself is a single client.
		counts := f.origin != fromEndpoint && (f.origin != fromOutside || f.kind == toExternal)
		if p := (pair{f.origin, f.Protocol, f.To}); counts && m.baseline[f].has(string(lab.Answered)) {
			answers[p] = answers[p] || m.answers(m.t, f)
		}
	}
	lost := map[origin]int{}
	for p, answered := range answers {
		if !answered {
			lost[p.origin]++
		}
	}
	return lost
}
