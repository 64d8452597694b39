package trace

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/routing"
)

// retraced returns the frontends that an update traces again.
func retraced(t *Tracer, update func(changed func(service.Frontend))) (again []string) {
	before := map[service.Frontend]*service.Actual{}
	for fe, row := range t.Rows() {
		before[fe] = row.Actual
	}
	update(func(service.Frontend) {})
	for fe, row := range t.Rows() {
		if row.Actual != before[fe] {
			again = append(again, fe.String())
		}
	}
	slices.Sort(again)
	return again
}

func TestAPodsRouteRetracesOnlyItsFrontends(t *testing.T) {
	n := newNode(t, dataplane.BackendLegacy)
	tracer := n.tracer()
	n.route(via("10.244.1.6/32", cni0, ""))
	got := retraced(tracer, func(changed func(service.Frontend)) { tracer.UseHost(n.host(), changed) })
	if want := []string{"10.96.0.3:80/TCP", "203.0.113.3:80/TCP"}; !slices.Equal(got, want) {
		t.Errorf("traced %v again, want %v", got, want)
	}
}

func TestPolicyAndBansRetraceNothing(t *testing.T) {
	n := newNode(t, dataplane.BackendLegacy)
	n.edit("filter -P FORWARD DROP\nfilter -A FORWARD -i cali+ -j OTHER\n" + pods)
	tracer := n.tracer()
	n.edit(
		"filter -A OTHER -j DROP\nfilter -I INPUT -s 198.51.100.7/32 -j REJECT\nfilter -I FORWARD -d 10.244.1.5/32 -j DROP")
	if got := retraced(tracer, func(changed func(service.Frontend)) { n.update(tracer, changed) }); got != nil {
		t.Errorf("traced %v again", got)
	}
}

// IPVS mode rewrites its iptables chains at every sync, and some firewalls reload theirs as often.
func TestRewritingTheSameRulesSearchesForNoBlocks(t *testing.T) {
	for _, backend := range []dataplane.Backend{dataplane.BackendIPVS, dataplane.BackendLegacy} {
		n := newNode(t, backend)
		tracer := n.tracer()
		tables := tablesOf(t, n.text)
		if tracer.ipvs != nil {
			tables = append(tables, tracer.ipvs)
		}
		tracer.Update(tables, func(service.Frontend) {})
		// In IPVS mode a drop enforces this one's source ranges, and its row names that rule by a handle.
		namesRule := func(fe service.Frontend) bool { return tracer.ipvs != nil && fe == frontend("203.0.113.2:80") }
		if waiting := slices.DeleteFunc(tracer.checker.waiting, namesRule); len(waiting) > 0 {
			t.Errorf("%s: %v are to be checked again", backend, waiting)
		}
	}
}

// randomEdit adds a rule to the filters or to postrouting, deletes one, or changes a setting.
func (n *node) randomEdit(r *rand.Rand) {
	pick := func(from ...string) string { return from[r.IntN(len(from))] }
	match := pick("", "-i cni0", "-o eth1", "! -i eth0", "-d 10.244.0.0/16", "-d 10.244.1.5/32", "-s 10.244.0.0/16",
		"-m limit",
		"-p tcp --dport 8080", "-m state --state ESTABLISHED", "-m mark --mark 0x4000/0x4000", "-m mark --mark 0x1/0x1")
	switch lines := strings.SplitAfter(n.text, "\n"); r.IntN(8) {
	case 0, 1, 2:
		if i := r.IntN(len(lines)); strings.HasPrefix(lines[i], "-A") {
			n.text = strings.Join(slices.Delete(lines, i, i+1), "")
		}
	case 3:
		n.edit(
			fmt.Sprintf("nat %s POSTROUTING %s -j %s", pick("-I", "-A"), match, pick("ACCEPT", "MASQUERADE", "RETURN")))
	case 4:
		route := via(pick("10.244.1.6/32", "10.244.2.0/24", "10.244.1.0/25"), eth0, "")
		route.Kind = routing.Kind(pick(string(routing.Blackhole), string(routing.Local), string(routing.Unicast)))
		n.stack.Routing = newRouting()
		n.route(route)
		n.link(eth0 + routing.LinkIndex(r.IntN(4))).Forwards = false
	case 5:
		if n.ipvs != nil {
			n.ipvs = ipvsState()
			n.edit("flush " + n.ipvs.IPSets[r.IntN(len(n.ipvs.IPSets))].Name)
			return
		}
		n.edit(fmt.Sprintf("filter %s OTHER %s -j %s", pick("-I", "-A"), match, pick("DROP", "ACCEPT", "RETURN")))
		n.edit(fmt.Sprintf("filter %s FORWARD %s %s OTHER", pick("-I", "-A"), pick("", match), pick("-j", "-g")))
	default:
		target := pick("DROP", "DROP", "ACCEPT", "RETURN", "MARK --set-xmark 0x1/0x4001")
		n.edit(fmt.Sprintf("filter %s %s %s -j %s", pick("-I", "-A"), pick("FORWARD", "INPUT"), match, target))
	}
}

func TestFirewallChangesGiveWhatAFreshTraceGives(t *testing.T) {
	for seed := range uint64(60) {
		r := rand.New(rand.NewPCG(seed, 1))
		n := newNode(t, []dataplane.Backend{dataplane.BackendLegacy, dataplane.BackendIPVS}[seed%2])
		tracer := n.tracer()
		for step := range 20 {
			before, reported := map[service.Frontend]*service.Actual{}, map[service.Frontend]bool{}
			for fe, row := range tracer.Rows() {
				before[fe] = row.Actual
			}
			n.randomEdit(r)
			n.update(tracer, func(fe service.Frontend) { reported[fe] = true })
			fresh := n.tracer()
			for fe, row := range tracer.Rows() {
				if want := fresh.Row(fe).Actual; !want.Identical(row.Actual) {
					t.Fatalf(
						"seed %d, step %d: %v is %+v, but a fresh trace gives %+v\n%s", seed, step, fe, row.Actual,
						want, n.text)
				}
				if !reported[fe] && !before[fe].Identical(row.Actual) {
					t.Fatalf("seed %d, step %d: %v changed unreported", seed, step, fe)
				}
			}
		}
	}
}

// largeService returns the rules of one Service with many endpoints, each with its rule for hairpins.
func largeService(endpoints int) string {
	var chains, rules strings.Builder
	for i := range endpoints {
		ip := fmt.Sprintf("10.244.%d.%d", i/200, i%200+2)
		fmt.Fprintf(&chains, ":KUBE-SEP-%d - [0:0]\n", i)
		fmt.Fprintf(
			&rules, "-A KUBE-SVC-A -m statistic --mode random --probability %.11f -j KUBE-SEP-%d\n",
			1/float64(endpoints-i), i)
		fmt.Fprintf(
			&rules, "-A KUBE-SEP-%d -s %s/32 -j KUBE-MARK-MASQ\n-A KUBE-SEP-%[1]d -j DNAT --to-destination %s:80\n",
			i, ip)
	}
	return withOneService(
		":KUBE-MARK-MASQ - [0:0]\n-A KUBE-MARK-MASQ -j MARK --set-xmark 0x4000/0x4000\n"+chains.String(),
		rules.String())
}

func TestWorkGrowsWithEndpointsAndNotTheirSquare(t *testing.T) {
	const endpoints = 5000
	tracer := tracerOf(tablesOf(t, largeService(endpoints)))
	a := tracer.surveyor.survey(frontend("10.96.0.1:80"))
	if steps := tracer.surveyor.work; len(a.Node.Endpoints) != endpoints || a.Node.Uneven || steps > 400*endpoints {
		t.Errorf("found %d endpoints (uneven: %v) in %d steps", len(a.Node.Endpoints), a.Node.Uneven, steps)
	}
}

// A wide Service is evaluated in parts. Damage must show in whichever it falls, and nothing may count twice.
func TestAWideServiceIsTracedInLittleMemory(t *testing.T) {
	const endpoints = 3000
	for _, c := range []struct {
		name, edit string
		found      int
		verdicts   service.Verdicts
		uneven     bool
	}{
		{"whole", "", endpoints, service.Forward, false},
		{"an emptied chain", "-D KUBE-SEP-1500 ", endpoints - 1, service.Forward, false},
		{"a drop", "-R KUBE-SEP-700 -j DNAT.* => KUBE-SEP-700 -j DROP", endpoints - 1, service.Forward | service.Drop, false},
		{"a tripled share", `-R probability \S+ -j KUBE-SEP-2000\b => probability 0.003 -j KUBE-SEP-2000`, endpoints, service.Forward, true},
		{"no probability for the last", `-R -m statistic \S+ random \S+ 1\.0+ -j => -j`, endpoints, service.Forward, false},
	} {
		n := &node{t: t, text: largeService(endpoints)}
		n.edit(c.edit)
		tracer := tracerOf(tablesOf(t, n.text))
		o := tracer.surveyor.survey(frontend("10.96.0.1:80")).Node
		if len(o.Endpoints) != c.found || o.Verdicts != c.verdicts || o.Uneven != c.uneven {
			t.Errorf("%s: %d endpoints, verdicts %b, uneven: %v", c.name, len(o.Endpoints), o.Verdicts, o.Uneven)
		}
		s, share := &tracer.surveyor, 0.0
		for r := range s.evaluator.EvaluateInParts(s.questionFor(service.FromNode, s.site.NodeAddr)) {
			if len(r.Fates) > endpoints/2 && c.found == endpoints {
				t.Errorf("%s: one part has %d fates", c.name, len(r.Fates))
			}
			for _, f := range r.Fates {
				share += f.Share
			}
		}
		if math.Abs(share-1) > 1e-6 {
			t.Errorf("%s: the shares add up to %v", c.name, share)
		}
	}
}

func TestWorkDoesNotGrowWithOtherProgramsRules(t *testing.T) {
	const rules = 2000
	shapes := map[string]func(i int) string{
		"hostPorts": func(i int) string {
			return fmt.Sprintf("PREROUTING -p tcp -m multiport --dports %d,9 -j REDIRECT", 1000+i)
		},
		"port ranges": func(i int) string {
			return fmt.Sprintf("OUTPUT -p tcp --dport %d:%d -j REDIRECT", 31000+i*17, 31016+i*17)
		},
		"address ranges": func(i int) string {
			return fmt.Sprintf(
				"PREROUTING -m iprange --dst-range 172.16.%d.1-172.16.%[1]d.9 -j DNAT --to-destination 10.9.9.9", i%256)
		},
		"sources": func(i int) string {
			return fmt.Sprintf("POSTROUTING -s 10.244.%d.%d/32 -j MASQUERADE", i/256, i%256)
		},
		"interfaces": func(i int) string { return fmt.Sprintf("POSTROUTING -o tap%d -j MASQUERADE", i) },
	}
	for name, shape := range shapes {
		n := newNode(t, dataplane.BackendLegacy)
		all := []string{shape(0)}
		for i := 1; i < rules; i++ {
			all = append(all, "-A "+shape(i))
		}
		n.editTable("nat", "-I", strings.Join(all, "\n"))
		tracer := n.tracer()
		if tracer.surveyor.survey(frontend("10.96.0.2:80")); tracer.surveyor.work > rules || n.findings() != "" {
			t.Errorf("%s: a trace took %d steps, and found %q", name, tracer.surveyor.work, n.findings())
		}
	}
}

func TestASharedRowIsWhatItsOwnTraceGives(t *testing.T) {
	cases := map[string]int{
		"": 1,
		"-R (.5/32 -p tcp -m tcp --dport 80 -j) KUBE-EXT-WEB => $1 KUBE-SVC-WEB":   2,
		"-R -d 198.18.0.5/32 => -s 10.0.0.0/8 $0":                                  2,
		"nat -I KUBE-SVC-WEB -d 198.18.0.4/30 -j KUBE-SEP-HERE":                    2,
		"nat -I KUBE-SVC-WEB -d 198.18.0.5/32 -j RETURN":                           2,
		"nat -I PREROUTING -m iprange --dst-range 198.18.0.5-198.18.0.6 -j ACCEPT": 3,
		"raw -A PREROUTING ! -d 198.18.0.5/32 -j MARK --set-xmark 0x1/0x1\n" +
			"filter -I FORWARD -m mark ! --mark 0x1/0x1 -j DROP": 1,
	}
	for edits, want := range cases {
		n := newNode(t, dataplane.BackendLegacy)
		n.edit("-D KUBE-SERVICES -d (203|10.96.0.[123])")
		for i := range 20 {
			n.edit(fmt.Sprintf("nat -I KUBE-SERVICES -d 198.18.0.%d/32 -p tcp -m tcp --dport 80 -j KUBE-EXT-WEB", i))
		}
		n.edit(edits)
		tracer, rows := n.tracer(), map[*service.Actual]bool{}
		for i := range 20 {
			fe := frontend(fmt.Sprintf("198.18.0.%d:80", i))
			row := tracer.Peek(fe)
			own, deps := tracer.surveyor.survey(fe), tracer.surveyor.sortedDeps()
			lacking := func(d dep) bool { return !slices.Contains(row.deps, d) }
			if rows[row.rules] = true; !own.Identical(row.rules) || slices.ContainsFunc(deps, lacking) {
				t.Errorf("%q: %v has the row of a frontend that differs", edits, fe)
			}
		}
		if len(rows) != want {
			t.Errorf("%q: %d frontends were traced, want %d", edits, len(rows), want)
		}
	}
}

func TestAlikeFrontendsGetWhatTheirOwnEvaluationGives(t *testing.T) {
	var shared, alone int
	for seed := range uint64(150) {
		r := rand.New(rand.NewPCG(seed, 2))
		n := manyServices(t, 6)
		if seed%2 == 0 {
			n.edit("filter -P FORWARD DROP")
		}
		for range 3 {
			n.randomEdit(r)
			match := []string{"-d 10.244.2.0/29", "-d 10.244.2.8/29", "-s 10.244.2.16/28", "-d 10.97.0.0/30", "-p udp"}
			n.edit(fmt.Sprintf("filter -I %s %s%s -j %s", []string{"FORWARD", "OUTPUT"}[r.IntN(2)],
				[]string{"", "! "}[r.IntN(2)], match[r.IntN(len(match))], []string{"ACCEPT", "DROP"}[r.IntN(2)]))
		}
		tracer := n.tracer()
		c := &tracer.checker
		shared += c.work
		c.classes, c.work = nil, 0
		for fe, row := range tracer.Rows() {
			if c.check(fe, row) {
				t.Fatalf("seed %d: %v has other findings when it is evaluated: %+v\n%s", seed, fe, row.findings, n.text)
			}
		}
		alone += c.work
	}
	if 10*shared > 9*alone {
		t.Errorf("sharing took %d units of work, against %d without", shared, alone)
	}
}
