package e2e

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/gen"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/show/terminal"
)

// A moment is a snapshot, and what Services' connections really did then.
type moment struct {
	file  string
	calls census
}

func (m *move) snapshot(t *testing.T) string {
	t.Helper()
	file := filepath.Join(t.TempDir(), "node.tar.gz")
	m.Run(t, lab.ExporterBinary(t), "snapshot", "--file="+file, "--node-name="+lab.NodeName, "--kubeconfig="+m.kubeconfig)
	return file
}

// startDiff adds the clients that diff tells apart, and preflight's tests have no need of: further pods,
// and a neighbour on the second link, which the node has to discover. It leaves out what is for no Service.
func startDiff(t *testing.T, c *lab.Cluster, b lab.Backend) *move {
	t.Helper()
	m := migration{proxy: lab.ProxyOptions{Backend: b}}.start(t, c)
	for _, f := range inet.Families() {
		runIP(t, c.Backends, f, fmt.Sprintf("address add %v/%s dev eth0", lab.BackendsIP(f).Next(), pick(f, "24", "64 nodad")))
	}
	var flows []flow
	for _, fl := range m.flows {
		f, onSecond := inet.FamilyOf(fl.To.Addr()), fl.kind == toSecondAddress
		if fl.kind == toLocalhost || onSecond {
			fl.kind = toNodePort
		}
		from := func(host *lab.Namespace, source netip.Addr) flow {
			other := fl
			other.From, other.Source = host, source
			return other
		}
		switch {
		case fl.service == "":
			continue
		case onSecond && fl.origin == fromOutside:
			flows = append(flows, from(c.Backends, lab.BackendsIP(f).Next()))
		case fl.From == c.Pod && fl.service != "near" && fl.service != "local": // whose endpoints share those pods' namespaces
			flows = append(flows, from(c.LocalPod(0), netip.MustParseAddr(expand(f, "{server-pod}"))), from(c.LocalPod(1), lab.LocalIP(f, 1)))
		}
		flows = append(flows, fl)
	}
	m.flows = flows
	return m
}

func (m *move) now(t *testing.T) moment {
	t.Helper()
	m.Run(t, "ip", "-6", "neighbour", "flush", "dev", "eth1")
	return moment{m.snapshot(t), m.census(t)}
}

// judgeDiff requires that diff names exactly the connections that fare differently. It returns the JSON.
func (m *move) judgeDiff(t *testing.T, before, after moment) (agreement, string) {
	t.Helper()
	document, code := m.command(t, "diff", "--output=json", before.file, after.file)
	var d struct {
		Differences []struct {
			terminal.Connections
			Before, After string
		}
		Undecided []terminal.Connections
	}
	must(t, json.Unmarshal([]byte(document), &d))
	said := claims{}
	for _, x := range d.Differences {
		if x.Before != x.After {
			addClaims(said, claim{family: x.Family, from: origin(x.From), gained: x.After == "works"}, &x.Connections)
		}
	}
	want := 2 * min(len(d.Undecided), 1)
	if len(d.Differences) > 0 {
		want = 1
	}
	if code != want {
		t.Errorf("diff exits %d, and should %d:\n%s", code, want, document)
	}
	result := judge(t, said, before.calls.asClientsSee().changesTo(after.calls.asClientsSee()), d.Undecided, document)
	result.moves, result.flows = 1, len(before.calls)
	return result, document
}

// asClientsSee takes a stranger's answer for a failure.
func (all census) asClientsSee() census {
	all = maps.Clone(all)
	for fl, s := range all {
		if s.fates&diverted != 0 {
			s.fates = s.fates&^diverted | fails
			s.servers = slices.DeleteFunc(slices.Clone(s.servers), func(a netip.AddrPort) bool {
				return a == endpoint(inet.FamilyOf(a.Addr()), stranger)
			})
			all[fl] = s
		}
	}
	return all
}

// diffCases returns the faults, some changes that are none, and seeded firewalls. names is a phrase of the result.
func diffCases(b lab.Backend, firstSeed uint64) []fault {
	quick := map[lab.Backend][]string{
		lab.NFTables: {"Docker's policy", "default route lost"}, lab.IPTablesNFT: {"taken by another program"}, lab.IPTablesLegacy: {"masquerading flushed"},
	}
	all := slices.DeleteFunc(faults(), func(f fault) bool {
		return f.flags != "" || f.iptablesOnly && b == lab.NFTables || !lab.Long() && !slices.Contains(quick[b], f.name)
	})
	for i := range all {
		all[i].names = ""
	}
	if b == lab.IPTablesNFT || lab.Long() {
		all = append(all, fault{
			name: "a rule for other traffic", damage: inFilter("-I FORWARD -p tcp --dport 25 -j DROP"), names: `"differences": []`,
		})
	}
	if b == lab.NFTables || lab.Long() {
		all = append(all, fault{
			name: "a rule that can't be decided", damage: inFilter("-I FORWARD -m dscp --dscp 7 -j DROP"), names: "dscp",
		})
	}
	for seed := firstSeed; seed < firstSeed+10 && lab.Long(); seed++ {
		firewall, _ := randomFirewall(seed)
		all = append(all, fault{name: fmt.Sprint("seed ", seed), damage: firewall})
	}
	return all
}

// TestDiff compares what diff says of two snapshots with what real connections did when each was taken.
func TestDiff(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, serviceShapes()...)
	runs, seed := map[string]func(*testing.T){}, gen.Seed(t)
	for i, b := range lab.Backends() {
		runs[string(b)] = func(t *testing.T) {
			m := startDiff(t, c.AddWiredNode(t, string(b)), b)
			first, sum := m.now(t), agreement{}
			for turn, change := range diffCases(b, seed+10*uint64(i)) {
				f, fixed := inet.ParseFamily(change.family)
				if !fixed {
					f = inet.Families()[turn%2]
				}
				t.Run(change.name, func(t *testing.T) {
					t.Cleanup(m.checkpoint(t, f))
					change.damage(t, m.node, f)
					second := m.now(t)
					forth, document := m.judgeDiff(t, first, second)
					back, _ := m.judgeDiff(t, second, first)
					sum.add(forth)
					if sum.add(back); !strings.Contains(document, change.names) {
						t.Errorf("want %q in:\n%s", change.names, document)
					}
				})
			}
			t.Log(sum)
		}
	}
	together(t, runs)
}

// TestDiffOverTime has what a day brings: rollouts, a restart, a ban in an ipset, and a change of mode.
func TestDiffOverTime(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, serviceShapes()...)
	m := startDiff(t, c.AddWiredNode(t, "day"), lab.IPTablesNFT)
	ipset := func(args string) { m.Run(t, lab.Tool(t, "ipset"), strings.Fields(args)...) }
	ipset("create banned hash:net")
	inFilter("-I FORWARD -m set --match-set banned src -j DROP")(t, m.node, inet.IPv4)
	first := m.now(t)
	ipset("add banned " + lab.PodIP(inet.IPv4).String())
	if _, document := m.judgeDiff(t, first, m.now(t)); !strings.Contains(document, "--match-set banned") {
		t.Errorf("the ban is not named:\n%s", document)
	}
	ipset("flush banned")

	c.Apply(t, slices.Concat(lab.App("rolling", 2), lab.App("leaving", 1))...)
	m.restartProxy(t)
	before := m.snapshot(t)
	c.Delete(t, lab.App("leaving", 1)...)
	c.Apply(t, append(lab.App("new", 1), lab.Slice("rolling", inet.IPv4, 5, 6, 7), lab.Slice("rolling", inet.IPv6))...)
	m.restartProxy(t)
	if text, code := m.command(t, "diff", before, m.snapshot(t)); code != 0 || !strings.Contains(text, "no connection's fate differs") {
		t.Errorf("after rollouts, exit code %d:\n%s", code, text)
	}

	// A snapshot holds all that preflight needs. What is in use must not expire in between.
	m.Run(t, lab.Tool(t, "conntrack"), "--flush")
	takeCensus(t, m.Cluster, slices.DeleteFunc(slices.Clone(m.flows), func(fl flow) bool { return fl.service != "far" }))
	_, live := m.preflight(t)
	if _, saved := m.preflight(t, "--snapshot="+m.snapshot(t)); saved != live {
		t.Errorf("preflight on the node (-) and on its snapshot (+):\n%s", cmp.Diff(live, saved))
	}
	m.switchMode(t)
	if _, document := m.judgeDiff(t, first, m.now(t)); !strings.Contains(document, "127.0.0.1") {
		t.Errorf("the NodePorts on localhost are not named:\n%s", document)
	}
}
