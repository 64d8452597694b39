package e2e

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/show/terminal"
)

// A migration is a node to move to nftables mode, and what preflight must say of it.
type migration struct {
	name  string
	proxy lab.ProxyOptions
	// routed gives each pod an interface, in place of the bridge.
	routed bool
	// setup runs in each family once kube-proxy has started, so a rule that it inserts is ahead of kube-proxy's.
	setup damage
	// inUse returns further flows, which are made before preflight is asked. With busy, all are.
	inUse func(*node, inet.Family) []flow
	busy  bool

	// code is the exit code, or -1 for any. breaks lists, in order, the causes that the node is not ready for.
	code   int
	breaks string
	// says holds phrases of the JSON.
	says []string
	// mended is set if the remedies must leave nothing to break.
	mended bool
	// then runs after the move.
	then func(*testing.T, *move)
	// long leaves it out of a quick run.
	long bool
}

// A move is a migration under way.
type move struct {
	migration
	*node
	kubeconfig string
	flows      []flow
	before     census
}

// startProxy replaces kube-proxy, and waits until the new one has synced or failed to in both families.
func (n *node) startProxy(t *testing.T, o lab.ProxyOptions) {
	t.Helper()
	if n.proxy != nil {
		n.proxy.Kill()
	}
	o.NodeName = lab.NodeName
	n.proxy = n.StartProxy(t, o)
	n.proxy.Eventually(t, func() error {
		if strings.Count(strings.ToLower(n.proxy.Log()), "syncproxyrules complete") < 2 {
			return errors.New("kube-proxy has yet to sync both families")
		}
		return nil
	})
}

// command runs one of the exporter's on the node, and returns its output and its exit code.
func (n *node) command(t *testing.T, args ...string) (string, int) {
	t.Helper()
	out, err := n.Try("", lab.ExporterBinary(t), args...)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && out != "" {
		return out, exit.ExitCode()
	}
	must(t, err)
	return out, 0
}

func (m *move) preflight(t *testing.T, args ...string) (p terminal.Preflight, document string) {
	t.Helper()
	if args == nil {
		args = []string{"--node-name=" + lab.NodeName, "--kubeconfig=" + m.kubeconfig}
	}
	document, code := m.command(t, append([]string{"preflight", "--to-mode=nftables", "--output=json"}, args...)...)
	must(t, json.Unmarshal([]byte(document), &p))
	if want := exitCodeOf(&p); code != want {
		t.Errorf("preflight exits %d, and should %d:\n%s", code, want, document)
	}
	return p, document
}

func exitCodeOf(p *terminal.Preflight) int {
	switch {
	case p.Ready == nil:
		return 2
	case *p.Ready:
		return 0
	}
	return 1
}

// predictions returns what preflight says will happen at the move.
func predictions(p *terminal.Preflight) claims {
	all := claims{}
	for _, f := range p.Findings {
		c := claim{family: f.Family, from: origin(f.From), gained: strings.Contains(f.Description, "would work, where now")}
		switch {
		case f.Cause == "localhost_nodeport":
			c.from, c.way = "", toLocalhost
		case f.Cause == "nodeport_address":
			c.from, c.way = "", toSecondAddress
		case f.From == "" || f.Severity != "breaks" && !c.gained:
			continue
		}
		addClaims(all, c, &f.Connections)
	}
	return all
}

func addClaims(all claims, c claim, of *terminal.Connections) {
	for _, name := range of.Services {
		c.service = strings.TrimPrefix(name, "default/")
		all[c] = append(all[c], of.Description)
	}
	if len(of.Services) == 0 {
		all[c] = append(all[c], of.Description)
	}
}

// agreement counts the claims that were compared with real connections.
type agreement struct{ moves, flows, agreed, undecided int }

func (a *agreement) add(b agreement) {
	*a = agreement{a.moves + b.moves, a.flows + b.flows, a.agreed + b.agreed, a.undecided + b.undecided}
}

func (a agreement) String() string {
	return fmt.Sprintf("%d comparisons, with %d flows in all: %d changes were predicted, and %d were called undecided",
		a.moves, a.flows, a.agreed, a.undecided)
}

// judge requires that exactly what was predicted has happened.
func judge(t *testing.T, predicted, actual claims, undecided []terminal.Connections, document string) agreement {
	t.Helper()
	open := claims{}
	for _, u := range undecided {
		addClaims(open, claim{family: u.Family, from: origin(u.From)}, &u)
	}
	isOpen := func(c claim) bool { return open.has(claim{family: c.family, from: c.from, service: c.service}) }
	missed := actual.without(func(c claim) bool { return predicted.has(c) || isOpen(c) })
	// The lab makes only some of the connections that are for no Service, and calls only one of the other addresses.
	wrong := predicted.without(func(c claim) bool { return actual.has(c) || c.service == "" || c.way == toSecondAddress })
	if len(missed)+len(wrong) > 0 {
		t.Errorf("not predicted:\n%v\npredicted, and not so:\n%v\n%s", missed, wrong, document)
	}
	return agreement{agreed: len(actual) - len(actual.without(predicted.has)), undecided: len(actual.without(predicted.has)) - len(missed)}
}

func (mg migration) start(t *testing.T, c *lab.Cluster) *move {
	t.Helper()
	prepareTraffic(t, c)
	c.UseEphemeralPorts()
	// Conntrack must still show a flow when preflight looks, however busy the machine is.
	c.Sysctl(t, "net/netfilter/nf_conntrack_udp_timeout", "120")
	m := &move{migration: mg, node: &node{Cluster: c, backend: mg.proxy.Backend}}
	_, m.kubeconfig = c.Connect(t, lab.ExporterToken)
	m.startProxy(t, mg.proxy)
	m.flows = everyFlow(t, m.node)
	for _, f := range inet.Families() {
		if mg.setup != nil {
			mg.setup(t, m.node, f)
		}
		if mg.inUse != nil {
			flows := mg.inUse(m.node, f)
			takeCensus(t, c, flows)
			m.flows = append(m.flows, flows...)
		}
	}
	if mg.busy {
		takeCensus(t, c, m.flows)
	}
	return m
}

// census first deletes the conntrack entries that would give a client's port the translation of earlier rules.
func (m *move) census(t *testing.T) census {
	t.Helper()
	for _, which := range []string{"-p udp", "-p tcp --state SYN_SENT"} {
		_, _ = m.Try("", lab.Tool(t, "conntrack"), strings.Fields("-D "+which)...) // which fails if there are none
	}
	return takeCensus(t, m.Cluster, m.flows)
}

// switchMode starts kube-proxy in nftables mode. It keeps the variant of iptables, as its image would.
func (m *move) switchMode(t *testing.T, flags ...string) {
	t.Helper()
	o := m.migration.proxy
	o.Flags = slices.Concat(o.Flags, flags, []string{"--proxy-mode=nftables"})
	if o.Version == "1.30" {
		o.Flags = append(o.Flags, "--feature-gates=NFTablesProxyMode=true")
	}
	m.startProxy(t, o)
}

// run predicts, moves and compares. Then it rolls back, applies the remedies, and moves again.
func (mg migration) run(t *testing.T, c *lab.Cluster) agreement {
	m := mg.start(t, c)
	p, document := m.preflight(t)
	m.checkFindings(t, &p, document)
	m.before = m.census(t)
	m.switchMode(t)
	actual, predicted := m.before.changesTo(m.census(t)), predictions(&p)
	if slices.ContainsFunc(p.Findings, func(f terminal.PreflightFinding) bool { return f.Severity == "breaks" && f.Cause == "setting" }) {
		actual, predicted = nil, nil // the whole node was said to break, which the migration's own function checks
	}
	result := judge(t, predicted, actual, p.Undecided, document)
	if result.moves, result.flows = 1, len(m.flows); mg.then != nil {
		mg.then(t, m)
	}
	hasRemedy := func(f terminal.PreflightFinding) bool {
		return !f.IsMinor() && len(f.Remedy)+len(flagsOf(t, f.Config)) > 0
	}
	if !t.Failed() && (mg.mended || slices.ContainsFunc(p.Findings, hasRemedy)) {
		m.followRemedies(t, &p, actual)
	}
	return result
}

func (m *move) checkFindings(t *testing.T, p *terminal.Preflight, document string) {
	t.Helper()
	var causes []string
	for _, f := range p.Findings {
		if !f.IsMinor() {
			causes = append(causes, f.Cause)
		}
	}
	slices.Sort(causes)
	got := strings.Join(slices.Compact(causes), " ")
	lacks := func(phrase string) bool { return !strings.Contains(document, phrase) }
	if m.code >= 0 && (exitCodeOf(p) != m.code || got != m.breaks || len(p.Undecided) > 0) || slices.ContainsFunc(m.says, lacks) {
		t.Errorf("want exit code %d for %q, and %q; got:\n%s", m.code, m.breaks, m.says, document)
	}
}

// flagsOf returns the flags for a part of kube-proxy's configuration.
func flagsOf(t *testing.T, config json.RawMessage) (flags []string) {
	t.Helper()
	var c struct {
		NodePortAddresses []string
		DetectLocalMode   string
	}
	must(t, json.Unmarshal(config, &c))
	if c.NodePortAddresses != nil {
		flags = append(flags, "--nodeport-addresses="+strings.Join(c.NodePortAddresses, ","))
	}
	if c.DetectLocalMode != "" {
		flags = append(flags, "--detect-local-mode="+c.DetectLocalMode)
	}
	return flags
}

// followRemedies requires that they change nothing before the move, and mend what they are given for.
func (m *move) followRemedies(t *testing.T, p *terminal.Preflight, unremedied claims) {
	t.Helper()
	var commands, flags []string
	left := *p
	left.Findings = nil
	for _, f := range p.Findings {
		commands, flags = append(commands, f.Remedy...), append(flags, flagsOf(t, f.Config)...)
		if len(f.Remedy) == 0 && len(flagsOf(t, f.Config)) == 0 {
			left.Findings = append(left.Findings, f)
		}
	}
	slices.Sort(flags)
	m.startProxy(t, m.migration.proxy)
	m.carryOut(t, commands)
	rules := m.allRules(t)
	if m.paste(commands); m.allRules(t) != rules {
		t.Errorf("a second run changes the rules:\n%s", strings.Join(commands, "\n"))
	}
	// kube-proxy puts its jumps first when it is rolled back, so rules that were ahead of them may now do less.
	rolledBack := m.census(t)
	if changes := m.before.changesTo(rolledBack); m.code >= 0 && len(changes) > 0 {
		t.Errorf("rolled back, and with the remedies:\n%v\n%s", changes, strings.Join(commands, "\n"))
	}

	m.switchMode(t, slices.Compact(flags)...)
	m.paste(commands) // late
	expected := predictions(&left)
	for _, u := range p.Undecided {
		addClaims(expected, claim{family: u.Family, from: origin(u.From)}, &u)
	}
	changes := m.before.changesTo(m.census(t)).without(func(c claim) bool {
		// What happens on the primary address then happens on the second too.
		onPrimary := claim{family: c.family, from: fromOutside, service: c.service, gained: c.gained}
		return c.way == toLocalhost || !m.mended && (expected.has(c) || c.way != "" && expected.has(onPrimary)) ||
			c.gained && (unremedied.has(c) || c.way != "" && unremedied.has(onPrimary))
	})
	if len(changes) > 0 {
		t.Errorf("after the remedies:\n%v\n%s %s", changes, strings.Join(commands, "\n"), flags)
	}
}

// allRules lists every program's rules, without counters.
func (n *node) allRules(t *testing.T) string {
	t.Helper()
	rules := []string{n.Run(t, "nft", "--stateless", "list", "ruleset")}
	for _, f := range inet.Families() {
		for line := range strings.Lines(n.Run(t, lab.IPTablesLegacy.IPTables(f)+"-save")) {
			if strings.HasPrefix(line, "-A") {
				rules = append(rules, line)
			}
		}
	}
	return strings.Join(rules, "")
}

// runMigrations gives each a node of its own, and logs how many changes were predicted.
func runMigrations(t *testing.T, migrations []migration) {
	c := lab.New(t)
	c.Apply(t, serviceShapes()...)
	running, results, runs := make(chan struct{}, 3), make([]agreement, len(migrations)), map[string]func(*testing.T){}
	for i, mg := range migrations {
		mg.proxy.Backend = cmp.Or(mg.proxy.Backend, []lab.Backend{lab.IPTablesNFT, lab.IPTablesLegacy}[i%2])
		runs[mg.name] = func(t *testing.T) {
			running <- struct{}{}
			t.Cleanup(func() { <-running })
			add := c.AddWiredNode
			if mg.routed {
				add = c.AddRoutedNode
			}
			results[i] = mg.run(t, add(t, fmt.Sprint("moving-", i)))
		}
	}
	together(t, runs)
	var sum agreement
	for _, r := range results {
		sum.add(r)
	}
	t.Log(sum)
}

// TestMigrations asks preflight, really moves kube-proxy to nftables mode, and compares every connection.
// A long run has each migration from both kinds of iptables.
func TestMigrations(t *testing.T) {
	t.Parallel()
	var all []migration
	for _, mg := range migrations() {
		if !lab.Long() && !mg.long {
			all = append(all, mg)
		}
		for _, b := range []lab.Backend{lab.IPTablesNFT, lab.IPTablesLegacy} {
			if other := mg; lab.Long() {
				other.name, other.proxy.Backend = mg.name+" "+string(b), b
				all = append(all, other)
			}
		}
	}
	runMigrations(t, all)
}
