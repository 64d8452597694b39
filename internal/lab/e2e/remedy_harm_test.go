package e2e

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// TestRemediesDoNoHarm pastes the commands late and twice, beside rules and routes that they must leave alone.
func TestRemediesDoNoHarm(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, lab.App("web", 2)...)
	c.Apply(t, withNodePort(lab.Service("web"), webNodePort))
	runs := map[string]func(*testing.T){}
	for _, p := range everyBackend(lab.ProxyOptions{NodeName: lab.NodeName}) {
		runs[string(p.Backend)] = func(t *testing.T) {
			n := startNode(t, c.AddWiredNode(t, string(p.Backend)), p,
				lab.ExporterOptions{NodeName: lab.NodeName, StaleAfter: shortStaleAfter})
			for turn, test := range harmTests(p.Backend) {
				inFamilies(t, turn, test.name, func(t *testing.T, f inet.Family) {
					group{n}.await(t, allClear(t))
					t.Cleanup(n.checkpoint(t, f))
					test.run(t, n, f)
				})
			}
		}
	}
	together(t, runs)
}

type harmTest struct {
	name string
	run  func(*testing.T, *node, inet.Family)
}

func harmTests(b lab.Backend) []harmTest {
	switch b {
	case lab.NFTables:
		return []harmTest{
			{"table loaded again", testTableLoadedAgain}, {"native table named nat", testNativeTable},
			{"table that nft can't name", testUnspellableTable},
		}
	case lab.IPTablesNFT:
		return []harmTest{{"rule has moved", testRuleHasMoved}, {"closed ports", testClosedPorts}, {"wide rule", testWideRule}}
	default:
		return []harmTest{
			{"blackhole of a VPN", testBlackholeOfAVPN}, {"rule has moved", testRuleHasMoved},
			{"forwarding by interface", testForwardingByInterface},
		}
	}
}

// awaitAdvice waits for advice that holds a phrase.
func (n *node) awaitAdvice(t *testing.T, f inet.Family, phrase string) (a advice) {
	t.Helper()
	group{n}.await(t, func(n *node) error {
		if a = n.advice(t, f); a.Advice == "" || !strings.Contains(a.Advice, phrase) {
			return fmt.Errorf("want advice with %q, got %+v", phrase, a)
		}
		return nil
	})
	return a
}

func (n *node) callWeb(t *testing.T, from *lab.Namespace, f inet.Family) lab.Result {
	t.Helper()
	return dial(t, n.Cluster, from, n.Frontend(t, "web", f).Addr(), lab.Port)
}

func (n *node) requireWebWorks(t *testing.T, f inet.Family) {
	t.Helper()
	if r := n.callWeb(t, n.Pod, f); r.Server != endpoint(f, 0) && r.Server != endpoint(f, 1) {
		t.Errorf("a pod's connection was %v", r)
	}
}

func testRuleHasMoved(t *testing.T, n *node, f inet.Family) {
	const other = "PREROUTING -p tcp -m tcp --dport 2222 -j ACCEPT"
	n.damage(t, f, "", fmt.Sprintf(`-I PREROUTING -d %v -p tcp -m comment --comment "it's \"$(mine)\"; *" --dport 80 -j DNAT --to %v`,
		n.Frontend(t, "web", f).Addr(), endpoint(f, 99)))
	remedy := n.awaitAdvice(t, f, "another program").Remedy
	n.damage(t, f, "", "-I "+other)
	n.carryOut(t, remedy)
	n.paste(remedy)
	n.requireWebWorks(t, f)
	if !strings.Contains(n.rules(t, f), other) {
		t.Errorf("%q deleted another rule", remedy)
	}
}

// A rule for all traffic may be what keeps the outside from the rules behind it.
func testWideRule(t *testing.T, n *node, f inet.Family) {
	n.damage(t, f, "", "-I PREROUTING -j ACCEPT")
	if a := n.awaitAdvice(t, f, "another program"); len(a.Remedy) > 0 || !strings.Contains(a.Advice, "Decide") {
		t.Errorf("got %+v", a)
	}
}

// natTable is a native table whose one rule translates an address.
func natTable(f inet.Family, name string, from netip.Addr) string {
	const table = "table %[1]s %[2]s { chain early { type nat hook prerouting priority -150; %[1]s daddr %[3]v tcp dport 80 counter dnat to %[4]v; }; }"
	return fmt.Sprintf(table, lab.NFTFamily(f), name, from, endpoint(f, 99))
}

func testTableLoadedAgain(t *testing.T, n *node, f inet.Family) {
	web, private := n.Frontend(t, "web", f).Addr(), outsideRange(f, 0).Addr().Next()
	load := func(from netip.Addr) {
		must(t, n.write(f, fmt.Sprintf("add table %[1]s mesh\ndelete table %[1]s mesh\n%s", lab.NFTFamily(f), natTable(f, "mesh", from))))
	}
	load(web)
	remedy := n.awaitAdvice(t, f, "another program").Remedy
	load(private) // which now has the rule's handle
	n.paste(remedy)
	must(t, dial(t, n.Cluster, n.Pod, private, lab.Port).Err())
	load(web)
	n.carryOut(t, remedy)
	n.requireWebWorks(t, f)
}

func testNativeTable(t *testing.T, n *node, f inet.Family) {
	must(t, n.write(f, natTable(f, "nat", n.Frontend(t, "web", f).Addr())))
	n.carryOut(t, n.awaitAdvice(t, f, "another program").Remedy)
	n.requireWebWorks(t, f)

	const filter = "table %s filter { chain guard { type filter hook forward priority 0; policy drop; }; }"
	must(t, n.write(f, fmt.Sprintf(filter, lab.NFTFamily(f))))
	n.awaitAdvice(t, f, "firewall")
	if rule := n.findings(t, f).Blocks[0].Rule; !strings.Contains(string(rule), `"nftables"`) {
		t.Errorf("the block names the wrong tool: %s", rule)
	}
	if text := n.trace(t, 1, "--to=default/web", "--from=pod"); strings.Contains(text, "iptables") {
		t.Errorf("the trace names the wrong tool:\n%s", text)
	}
}

func testUnspellableTable(t *testing.T, n *node, f inet.Family) {
	family := lab.NFTFamily(f)
	must(t, n.write(f, natTable(f, "my_fw", n.Frontend(t, "web", f).Addr())))
	asJSON := n.Run(t, "nft", "--json", "list", "table", family, "my_fw")
	must(t, n.write(f, "delete table "+family+" my_fw\n"+natTable(f, "my_fw", outsideRange(f, 0).Addr())))
	asJSON = regexp.MustCompile(`, "handle": \d+`).ReplaceAllString(strings.ReplaceAll(asJSON, "my_fw", "my fw"), "")
	n.Pipe(t, asJSON, "nft", "--json", "-f", "-")
	defer n.Run(t, "nft", "--json", `{"nftables": [{"delete": {"table": {"family": "`+family+`", "name": "my fw"}}}]}`)

	if a := n.awaitAdvice(t, f, "another program"); len(a.Remedy) > 0 {
		t.Errorf("got %+v", a)
	}
	if text := n.trace(t, 1, "--to=default/web", "--from=pod"); !strings.Contains(text, "in nft list ruleset "+family+":") {
		t.Errorf("the trace gives no command that shows the table:\n%s", text)
	}
}

func testClosedPorts(t *testing.T, n *node, f inet.Family) {
	inFilter("-I FORWARD -i eth0 -j DROP", "-I FORWARD -j REJECT")(t, n, f)
	remedy := n.awaitAdvice(t, f, "firewall").Remedy
	n.paste(remedy)
	for _, r := range []lab.Result{n.callWeb(t, n.Outside, f), dial(t, n.Cluster, n.Outside, lab.NodeIP(f), webNodePort)} {
		if r.Fate == lab.Answered {
			t.Errorf("%q opened the node to the outside", remedy)
		}
	}
}

func testBlackholeOfAVPN(t *testing.T, n *node, f inet.Family) {
	version := pick(f, "-4", "-6")
	routing("add", "delete", func(f inet.Family) string { return "blackhole " + pick(f, "0.0.0.0/0", "::/0") + " table 51820" })(t, n, f)
	routing("add", "delete", func(f inet.Family) string { return "blackhole " + serviceRange(f) })(t, n, f)
	remedy := n.awaitAdvice(t, f, "route").Remedy
	n.paste(remedy)
	if !strings.Contains(n.Run(t, "ip", version, "route", "show", "table", "all"), "table 51820") {
		t.Errorf("%q removed the VPN's blackhole", remedy)
	}
}

func testForwardingByInterface(t *testing.T, n *node, f inet.Family) {
	switchingOff("net/ipv4/ip_forward", "net/ipv6/conf/all/forwarding")(t, n, f)
	if f == inet.IPv4 {
		n.Sysctl(t, "net/ipv4/conf/eth1/forwarding", "1")
	}
	if a := n.awaitAdvice(t, f, pick(f, "only some interfaces", "accept_ra=2")); len(a.Remedy) > 0 {
		t.Errorf("got %+v", a)
	}
}

// TestAdviceOnLeftovers has two rulesets on a node, of which a command may only ever remove the one not in use.
func TestAdviceOnLeftovers(t *testing.T) {
	t.Parallel()
	const f = inet.IPv4
	c := lab.New(t)
	c.Apply(t, slices.Concat(lab.App("web", 1), lab.App("gone", 1))...)
	wired := c.AddWiredNode(t, "switched")
	old := wired.StartProxy(t, lab.ProxyOptions{Backend: lab.IPTablesLegacy})
	old.AwaitRule(t, f, "default/gone:http cluster IP")
	old.AwaitRule(t, f, "default/web:http cluster IP")
	old.Kill()
	c.Delete(t, lab.App("gone", 1)...)
	c.Apply(t, lab.Slice("web", f, 1))
	options := lab.ExporterOptions{StaleAfter: shortStaleAfter, NoAPI: true}
	n := startNode(t, wired, lab.ProxyOptions{Backend: lab.IPTablesNFT}, options)

	// Without the API the old ruleset, which is the larger, looks like the one in use.
	if a := n.awaitAdvice(t, f, ""); len(a.Remedy) > 0 || !strings.Contains(a.Advice, "Find out which") {
		t.Errorf("with no API: %+v", a)
	}
	options.NoAPI = false
	n.exporter = wired.StartExporter(t, options)
	remedy := n.awaitAdvice(t, f, "keeping the iptables-legacy rules").Remedy

	// Before anyone pastes that, the change is rolled back.
	n.proxy.Kill()
	n.Run(t, "nft", "flush", "ruleset")
	wired.StartProxy(t, lab.ProxyOptions{Backend: lab.IPTablesLegacy}).AwaitRule(t, f, endpoint(f, 1).String())
	n.paste(remedy)
	n.requireWebWorks(t, f)
}

// TestAdviceOnFailingWrites requires one answer from /status, which knows the node's history, and from check and a
// snapshot, which don't.
func TestAdviceOnFailingWrites(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, lab.App("web", 2)...)
	nodes := startNodes(t, c, []lab.ProxyOptions{{Backend: lab.NFTables}, {Backend: lab.NFTables, Version: "1.32"}},
		lab.ExporterOptions{StaleAfter: shortStaleAfter})
	nodes.settle(t)
	agreed := func(n *node, f inet.Family, phrase string) advice {
		t.Helper()
		want := n.awaitAdvice(t, f, phrase)
		checked, _ := n.Try("", lab.ExporterBinary(t), "check", "--output=json", "--settle=1s",
			"--node-name="+lab.NodeName, "--kubeconfig="+n.exporter.Kubeconfig)
		for _, document := range []string{checked, checkSaved(t, takeSnapshot(t, n.Cluster, n.exporter, lab.NodeName))} {
			var got struct{ Families map[string]advice }
			must(t, json.Unmarshal([]byte(document), &got))
			if diff := cmp.Diff(want, got.Families[f.String()]); diff != "" {
				t.Errorf("%s: /status (-) and check (+) differ:\n%s", n.Name, diff)
			}
		}
		return want
	}

	allow := nodes.failWrites(t, inet.IPv6)
	c.Apply(t, lab.Slice("web", inet.IPv6, 5))
	for _, n := range nodes {
		n.awaitAdvice(t, inet.IPv6, "writes")
		for _, f := range inet.Families() {
			n.damage(t, f, "flush map TABLE service-ips", "")
		}
		n.exporter.Await(t, lab.Stale, lab.Stale)
	}
	n := nodes[0]
	if a := agreed(n, inet.IPv6, "will not fix this: it is trying"); slices.Contains(a.Remedy, restartCommand) {
		t.Errorf("got %+v", a)
	}
	// IPv4 needs the restart, which loses the log that IPv6 needs.
	for _, a := range []advice{n.awaitAdvice(t, inet.IPv4, "should fix"), agreed(nodes[1], inet.IPv6, "may not fix")} {
		if len(a.Remedy) != 2 || !strings.HasPrefix(a.Remedy[0], logCommand) || a.Remedy[1] != restartCommand {
			t.Errorf("want the log and then the restart, got %+v", a)
		}
	}

	// Failures that are over don't count.
	allow()
	c.Apply(t, lab.Slice("web", inet.IPv6, 6))
	n.exporter.Await(t, lab.Stale, lab.Healthy)
	n.damage(t, inet.IPv6, "flush map TABLE service-ips", "")
	agreed(n, inet.IPv6, "should fix")
}
