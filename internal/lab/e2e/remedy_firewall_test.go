package e2e

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// A closedNode has a firewall that stops pods, and for which there must be a remedy.
type closedNode struct {
	name    string
	backend lab.Backend
	// close starts the firewall. If that is a real program, it returns how to follow advice in it and reload it.
	close func(*testing.T, *node) (follow func(advice string))
	says  string
	// onlyIPv6 is set where IPv4's Services work, so that nothing is said of that family.
	onlyIPv6 bool
	long     bool
}

func closedBy(d damage) func(*testing.T, *node) func(string) {
	return func(t *testing.T, n *node) func(string) {
		for _, f := range inet.Families() {
			d(t, n, f)
		}
		return nil
	}
}

func closedNodes() []closedNode {
	return []closedNode{
		{name: "Docker", backend: lab.IPTablesLegacy, close: closedBy(installing("docker.iptables")), says: "ip-forward-no-drop"},
		{name: "ufw that rejects", backend: lab.NFTables, close: realUFW("reject"), says: "ufw route allow from"},
		{name: "ufw that denies", backend: lab.IPTablesNFT, close: realUFW("deny"), says: "ufw route allow from", long: true},
		{name: "Docker beside nftables mode", backend: lab.NFTables, close: closedBy(installing("docker.iptables")), long: true},
		{
			// It accepts what is translated, but not the neighbour discovery that the replies need.
			name: "firewalld", backend: lab.IPTablesNFT, says: "firewall-cmd --zone=trusted", onlyIPv6: true,
			close: closedBy(inTurn(installing("firewalld.nft"), func(t *testing.T, n *node, _ inet.Family) {
				n.Run(t, "nft", "flush chain inet firewalld filter_FORWARD_POLICIES")
			})),
		},
		{
			name: "one firewall behind another", backend: lab.IPTablesNFT, says: "program that wrote it",
			close: closedBy(inTurn(inFilter("-A FORWARD -j REJECT"), forwardChain("ct state established accept\ncounter drop"))),
		},
		{
			name: "bridge netfilter off under a policy of drop", backend: lab.IPTablesNFT, long: true,
			close: closedBy(inTurn(inFilter(":FORWARD DROP [0:0]", "-A FORWARD -m conntrack --ctstate DNAT -j ACCEPT"),
				switchingOff("net/bridge/bridge-nf-call-iptables", "net/bridge/bridge-nf-call-ip6tables"))),
		},
	}
}

// TestRemediesForFirewalls runs the commands twice and late, and compares every connection.
func TestRemediesForFirewalls(t *testing.T) {
	t.Parallel()
	runClosedNodes(t, slices.DeleteFunc(closedNodes(), func(c closedNode) bool { return c.long && !lab.Long() }))
}

func runClosedNodes(t *testing.T, all []closedNode) {
	c := lab.New(t)
	c.Apply(t, serviceShapes()...)
	runs := map[string]func(*testing.T){}
	for i, closed := range all {
		runs[closed.name] = func(t *testing.T) {
			closed.run(t, migration{proxy: lab.ProxyOptions{Backend: closed.backend}}.start(t, c.AddWiredNode(t, fmt.Sprint("closed-", i))))
		}
	}
	together(t, runs)
}

// checked returns check's exit code, commands and advice.
func (m *move) checked(t *testing.T) (code int, commands []string, text string) {
	t.Helper()
	document, code := m.command(t, "check", "--output=json", "--settle=0s", "--node-name="+lab.NodeName, "--kubeconfig="+m.kubeconfig)
	var status struct{ Families map[string]advice }
	must(t, json.Unmarshal([]byte(document), &status))
	for _, f := range inet.Families() {
		commands, text = append(commands, status.Families[f.String()].Remedy...), text+status.Families[f.String()].Advice+"\n"
	}
	return code, commands, text
}

func (c closedNode) run(t *testing.T, m *move) {
	calls := func() census {
		t.Helper()
		for _, host := range []*lab.Namespace{m.Namespace, m.Pod, m.LocalPod(0), m.LocalPod(1)} {
			host.Run(t, "ip", "-6", "neighbour", "flush", "dev", map[bool]string{true: lab.Bridge, false: "eth0"}[host == m.Namespace])
		}
		return m.census(t)
	}
	forgetNeighbours(t, m.node, inet.IPv6)
	open := calls()
	follow := c.close(t, m.node)
	closed := calls()
	code, commands, advice := m.checked(t)
	t.Logf("%s%q", advice, commands)
	if code != 1 || len(commands) == 0 || !strings.Contains(advice, c.says) || len(open.changesTo(closed)) == 0 {
		t.Fatalf("want exit code 1 for lost connections, commands, and %q; got %d", c.says, code)
	}
	// The node's own ports are not the pods' to reach, unless a Service leads there.
	ofPods := func(of census) census {
		of = maps.Clone(of)
		maps.DeleteFunc(of, func(fl flow, _ seen) bool {
			to := fl.To.Addr()
			return fl.origin != fromPod || fl.service == "" && to == lab.NodeIP(inet.FamilyOf(to)) || c.onlyIPv6 && to.Is4()
		})
		return of
	}
	requireMended := func(when string, now census) {
		t.Helper()
		lost := closed.changesTo(now).without(func(c claim) bool { return c.gained })
		if pods := ofPods(open).changesTo(now); len(pods)+len(lost) > 0 {
			t.Errorf("%s, pods differ from an open node's:\n%v\nand these have been lost:\n%v", when, pods, lost)
		}
		if code, commands, advice := m.checked(t); code != 0 {
			t.Errorf("%s, check exits %d: %s%s", when, code, advice, commands)
		}
	}

	m.carryOut(t, commands)
	rules, mended := m.allRules(t), calls()
	requireMended("after the commands", mended)
	for fl, was := range closed {
		if is := mended[fl]; fl.origin != fromPod && fl.kind != toExternal && is.String() != was.String() {
			t.Errorf("%v was %v, and is %v", fl, was, is)
		}
	}
	if m.paste(commands); m.allRules(t) != rules {
		t.Errorf("a second run changes the rules")
	}
	if follow != nil {
		follow(advice)
		requireMended("with the lasting settings", calls())
	}

	// Late, the firewall is another, which has the old one's tables and chains and closes them to all.
	m.node.proxy.Kill()
	m.Run(t, "nft", "flush", "ruleset")
	closedBy(inTurn(inFilter("-I FORWARD -m comment --comment another -j DROP"), forwardChain("counter\ncounter reject")))(t, m.node)
	before := calls()
	m.paste(commands)
	if changes := before.changesTo(calls()); len(changes) > 0 {
		t.Errorf("run late, the commands change:\n%v", changes)
	}
}

// realUFW enables Debian's ufw, with its files in a directory of the test's.
func realUFW(routed string) func(*testing.T, *node) func(string) {
	return func(t *testing.T, n *node) func(string) {
		root := t.TempDir()
		must(t, os.CopyFS(root, os.DirFS(filepath.Join(lab.CacheDir(t), "ufw"))))
		n.Run(t, "sh", "-c", `cd "$0" && cp usr/share/ufw/ufw.conf usr/share/ufw/iptables/*.rules etc/ufw && chmod -R go-w .`, root)
		ufw := func(command string) {
			t.Helper()
			n.Run(t, "env", append([]string{
				"PYTHONPATH=" + root + "/usr/lib/python3/dist-packages", lab.Tool(t, "python3"), root + "/usr/sbin/ufw",
				"--rootdir=" + root, "--datadir=" + root,
			}, strings.Fields(command)...)...)
		}
		ufw("default " + routed + " routed")
		ufw("--force enable")
		return func(advice string) {
			for _, command := range regexp.MustCompile("`ufw ([^`]+)`").FindAllStringSubmatch(advice, -1) {
				ufw(command[1])
			}
			for _, line := range regexp.MustCompile("`(-A [^`]+)` ahead of COMMIT in (\\S+rules)").FindAllStringSubmatch(advice, -1) {
				n.Run(t, "sed", "-i", "/^COMMIT/i "+line[1], root+line[2])
			}
			for _, f := range inet.Families() { // as a boot would
				n.Run(t, "sh", "-c", `"$0"-save | grep -v proxyhealth- | "$0"-restore`, lab.IPTablesNFT.IPTables(f))
			}
			ufw("reload")
		}
	}
}
