package e2e

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/gen"
	"proxyhealth_exporter/internal/node/inet"
)

// A mutationPlan is how many mutations of each kind one family of one backend gets.
type mutationPlan struct {
	// everyRule deletes each of kube-proxy's rules and elements in turn.
	everyRule bool
	// Random damage to kube-proxy's rules on an open node, and behind a host firewall; random drops by another program.
	open, firewalled, foreign int
}

// TestMutations changes one rule at a time. The exporter must report a mismatch
// or a block exactly when real connections show a new fate, or a new source address.
func TestMutations(t *testing.T) {
	t.Parallel()
	seed, plan := gen.Seed(t), mutationPlan{open: 10, firewalled: 3, foreign: 4}
	proxies := everyBackend(lab.ProxyOptions{})
	if lab.Long() {
		plan = mutationPlan{everyRule: true, open: 80, firewalled: 20, foreign: 30}
		proxies = append(proxies, lab.ProxyOptions{Backend: lab.NFTables, Version: "1.32"})
	}
	c := lab.New(t)
	c.Apply(t, serviceShapes()...)

	runs := map[string]func(*testing.T){}
	for i, p := range proxies {
		name := strings.TrimSuffix(string(p.Backend)+"-"+p.Version, "-")
		runs[name] = func(t *testing.T) {
			var scores inet.PerFamily[score]
			families := map[string]func(*testing.T){}
			for _, f := range inet.Families() {
				families[f.String()] = func(t *testing.T) {
					// Damage may cut off loopback, so each family has a node, whose exporter is asked in the other.
					o := lab.ExporterOptions{StaleAfter: shortStaleAfter,
						Addr: pick(f, "[::1]:19249", "127.0.0.1:19249")}
					n := startTraffic(t, c.AddWiredNode(t, strings.ToLower(name+"-"+f.String())), p, o)
					m := mutator{t: t, traffic: newTraffic(t, n, f), score: &scores[f]}
					m.rng = rand.New(rand.NewPCG(seed, uint64(2*i)+uint64(f)))
					m.run(plan)
				}
			}
			together(t, families)
			t.Logf("%s: %v", name, scores[inet.IPv4].plus(scores[inet.IPv6]))
		}
	}
	together(t, runs)
}

// A score counts mutations by whether they should be reported, and those where the exporter disagreed.
type score struct{ harmful, harmless, missed, invented int }

func (s score) plus(o score) score {
	return score{s.harmful + o.harmful, s.harmless + o.harmless, s.missed + o.missed, s.invented + o.invented}
}

func (s score) String() string {
	all := s.harmful + s.harmless
	return fmt.Sprintf("%d of %d mutations agree (%d harmful, %d harmless): %d missed, %d invented",
		all-s.missed-s.invented, all, s.harmful, s.harmless, s.missed, s.invented)
}

func (s *score) count(harmful bool) {
	if harmful {
		s.harmful++
	} else {
		s.harmless++
	}
}

// A mutator works on one family of one node.
type mutator struct {
	*traffic
	*score
	t   *testing.T
	rng *rand.Rand
	// rules and baseline are the node's rules, and what becomes of each flow, with no damage.
	rules    *writtenRules
	baseline outcomes
	// firewalled is set while hostFirewall is loaded.
	firewalled bool
}

// hostFirewall makes kube-proxy's accepts matter. It passes what a network plugin would. It also passes
// NodePorts and untranslated packets, or no client could tell its drops from kube-proxy's.
const hostFirewall = `*filter
:INPUT DROP [0:0]
:FORWARD DROP [0:0]
-A INPUT -i lo -m comment --comment host -j ACCEPT
-A INPUT -i {bridge} -m comment --comment host -j ACCEPT
-A INPUT -m conntrack --ctstate RELATED,ESTABLISHED,DNAT -m comment --comment host -j ACCEPT
-A INPUT -p tcp --dport 30100:30199 -m comment --comment host -j ACCEPT
-A INPUT -p udp --dport 30100:30199 -m comment --comment host -j ACCEPT
-A FORWARD -m conntrack ! --ctstate DNAT -m comment --comment host -j ACCEPT
-A FORWARD -i {bridge} -m comment --comment host -j ACCEPT
-A FORWARD -o {bridge} -m comment --comment host -j ACCEPT
COMMIT
`

func (m *mutator) run(plan mutationPlan) {
	m.takeBaseline()
	m.checkBaseline()
	m.damageRules(m.rules.sites, plan.everyRule, plan.open)
	for range plan.foreign {
		m.judgeDrop(drawDrop(m.rng))
	}
	if m.node.backend != lab.NFTables { // which writes no accepts
		must(m.t, m.node.write(m.family, expand(m.family, hostFirewall)))
		m.firewalled = true
		m.takeBaseline()
		sites := slices.DeleteFunc(slices.Clone(m.rules.sites), func(s site) bool {
			return strings.Contains(s.text, "--comment host") ||
				s.table != "filter" && !strings.Contains(s.parent, "POSTROUTING")
		})
		m.damageRules(sites, plan.everyRule, plan.firewalled)
	}
	if changes := m.changes(m.t, m.baseline, 1); len(changes) > 0 {
		m.t.Errorf("the damage was not undone:\n%s", strings.Join(changes, "\n"))
	}
}

func (m *mutator) takeBaseline() {
	m.rules, m.baseline = readRules(m.t, m.node, m.family), m.survey(m.t, m.flows)
}

// checkBaseline holds the connections to what these Services are known to do, or they would be no judge.
func (m *mutator) checkBaseline() {
	for f, got := range m.baseline {
		want := lab.Answered
		switch {
		case f.kind == toHealthCheck:
			want = lab.Opened
		case f.service == "empty":
			want = lab.Refused
			if m.node.backend != lab.NFTables && f.origin == fromNode && f.kind == toExternal {
				want = lab.Unreachable
			}
		case f.service == "not-here" && (f.kind == toClusterIP || f.origin == fromOutside),
			f.service == "fenced" && f.kind == toExternal &&
				!outsideRange(m.family, 0).Contains(f.Source) && !outsideRange(m.family, 1).Contains(f.Source):
			want = lab.Lost
		}
		if slices.ContainsFunc(got, func(result string) bool { return !strings.HasPrefix(result, string(want)) }) {
			m.t.Errorf("before any damage, %v: %v, want %s", f, got, want)
		}
	}
	nowhere := netip.MustParseAddrPort(pick(m.family, "198.18.9.9:80", "[2001:db8:e::999]:80"))
	for _, protocol := range []inet.Protocol{inet.TCP, inet.UDP} {
		for f, got := range m.survey(m.t, m.flowsTo(flow{service: "no Service"}, protocol, nowhere)) {
			if !got.has(unreachable) {
				m.t.Errorf("%v: %v, so an untranslated connection would pass for a dropped one", f, got)
			}
		}
	}
	if m.t.Failed() {
		m.t.FailNow()
	}
}

// replacements returns what a mutation may put in a rule.
func (m *mutator) replacements() replacements {
	f := m.family
	values := replacements{
		sources:      []string{outsideRange(f, 0).String(), outsideRange(f, 2).String(), podRange(f)},
		destinations: []string{pick(f, "10.96.9.9", "fd00:10:96::999"), pick(f, "198.18.9.9", "2001:db8:e::999")},
		ports:        []string{"81", "30099", strconv.Itoa(lab.TargetPort)},
	}
	for i := range 8 {
		values.endpoints = append(values.endpoints, lab.EndpointIP(f, 2*i).String(), lab.LocalIP(f, i).String())
	}
	for _, flow := range m.flows {
		if flow.origin == fromPod {
			values.ports = append(values.ports, strconv.Itoa(int(flow.To.Port())))
			if flow.kind != toNodePort {
				values.destinations = append(values.destinations, flow.To.Addr().String())
			}
		}
	}
	return values
}

func (m *mutator) damageRules(sites []site, deleteEach bool, count int) {
	if deleteEach {
		for _, s := range sites {
			must(m.t, m.judge(mutation{kind: deleteRule, site: s}))
		}
	}
	values := m.replacements()
	// The kernel refuses a loop, a duplicate key, and a target in the wrong hook. Nothing else is drawn again.
	for judged, refused := 0, 0; judged < count; {
		if err := m.judge(m.rules.draw(m.rng, sites, values)); err == nil {
			judged++
		} else if refused++; refused > count+10 {
			m.t.Fatalf("the kernel refused %d mutations, the last with: %v", refused, err)
		}
	}
}

// judge applies a mutation of kube-proxy's rules, and undoes it. It returns an error if the kernel refuses it.
func (m *mutator) judge(mu mutation) error {
	t := m.t
	want := m.survey(t, m.newFlows(mu))
	maps.Copy(want, m.baseline)
	if err := m.rules.apply(t, mu); err != nil {
		return err
	}
	changes := m.changes(t, want, quickLook)
	reported := m.reported(len(changes) > 0)
	if reported && len(changes) == 0 {
		changes = m.changes(t, want, closeLook)
	}
	m.count(len(changes) > 0)
	switch {
	case len(changes) > 0 && !reported:
		m.missed++
		t.Errorf("missed (firewall: %v): %v\n%s", m.firewalled, mu, strings.Join(changes, "\n"))
	case len(changes) == 0 && reported:
		m.invented++
		t.Errorf("invented (firewall: %v): %v\n%s", m.firewalled, mu, m.node.findings(t, m.family))
	}
	m.rules.undo(t, mu)
	m.awaitClear(mu)
	return nil
}

// newFlows returns the flows to an address and port that only the mutated rule serves.
func (m *mutator) newFlows(mu mutation) []flow {
	protocol, to, ok := mu.newFrontend(m.family)
	if !ok || slices.ContainsFunc(m.flows, func(f flow) bool { return f.Protocol == protocol && f.To == to }) {
		return nil
	}
	return m.flowsTo(flow{service: "no Service"}, protocol, to)
}

// missAfter is how long the exporter has to report what it should.
const missAfter = 20 * time.Second

// reported returns whether the exporter finds a mismatch or a block in the present rules.
// If one is expected, it has to be found without any further commit.
func (m *mutator) reported(expected bool) bool {
	wait := missAfter
	if !expected {
		m.node.catchUp(m.t, m.family)
		if wait = 0; m.firewalled {
			wait = blockDelay
		}
	}
	for end := time.Now().Add(wait); ; time.Sleep(pollInterval) {
		late, scrape := !time.Now().Before(end), m.node.exporter.Metrics(m.t)
		if scrape.Sum(m.t, "proxyhealth_mismatches")+scrape.Sum(m.t, "proxyhealth_blocked_frontends") > 0 {
			return true
		}
		if late {
			break
		}
	}
	if !expected { // Being unable to tell is no agreement.
		m.node.exporter.Await(m.t, lab.Healthy, lab.Healthy)
	}
	return false
}

func (m *mutator) awaitClear(undone fmt.Stringer) {
	m.node.exporter.Eventually(m.t, func() error {
		if err := nothingFound(m.t)(m.node); err != nil {
			return fmt.Errorf("a finding outlasts its cause: %v\n%w", undone, err)
		}
		return nil
	})
}
