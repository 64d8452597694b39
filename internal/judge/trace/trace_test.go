package trace

import (
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/iptsave"
)

func testSite() service.Site {
	config := &service.ProxyConfig{
		DetectLocal: service.DetectClusterCIDR, ClusterCIDRs: []netip.Prefix{netip.MustParsePrefix("10.244.0.0/14")},
	}
	node := &service.Node{Addresses: []netip.Addr{netip.MustParseAddr("192.0.2.10")}}
	return service.NewSite(
		inet.IPv4, service.ModeIPTables, service.Facts{Node: node, Proxy: service.Proxy{Config: config}}, nil)
}

func tablesOf(t testing.TB, text string) []*ruleset.Table {
	dumps, err := iptsave.ParseDumps(text)
	if err != nil {
		t.Fatal(err)
	}
	return dumps[0].Tables
}

func tracerOf(tables []*ruleset.Table) *Tracer {
	t := New(dataplane.BackendOf(tables[0].ID), testSite(), nil)
	t.Update(tables, func(service.Frontend) {})
	t.Check(math.MaxInt, func(service.Frontend) {})
	return t
}

// withOneService is a nat table in which 10.96.0.1:80 goes to two endpoints, with
// extra rules ahead of the jump from the hook and at the top of the Service's chain.
func withOneService(ahead, inside string) string {
	return `*nat
:PREROUTING ACCEPT [0:0]
:OUTPUT ACCEPT [0:0]
:OTHER - [0:0]
:KUBE-SERVICES - [0:0]
:KUBE-SVC-A - [0:0]
` + ahead + `
-A PREROUTING -j KUBE-SERVICES
-A OUTPUT -j KUBE-SERVICES
-A KUBE-SERVICES -d 10.96.0.1/32 -p tcp -m tcp --dport 80 -j KUBE-SVC-A
` + inside + `
-A KUBE-SVC-A -m statistic --mode random --probability 0.5 -j DNAT --to-destination 10.244.0.1:80
-A KUBE-SVC-A -j DNAT --to-destination 10.244.0.2:80
COMMIT
`
}

// at returns the outcome for one source.
func at(spans []service.Span, source string) (o *service.Outcome) {
	for _, s := range spans {
		if !netip.MustParseAddr(source).Less(s.From) {
			o = s.Outcome
		}
	}
	return o
}

func TestWhatTakesTraffic(t *testing.T) {
	const normal, stolen, steal = "[10.244.0.1:80 10.244.0.2:80]", "[10.9.9.9:80] by chain",
		" -j DNAT --to-destination 10.9.9.9"
	cases := []struct{ name, ahead, inside, outside, pod, obstacle string }{
		{name: "nothing", outside: normal},
		{name: "a certain rule", ahead: "-A PREROUTING -d 10.96.0.0/12" + steal, outside: stolen},
		{name: "a rule for all pods", ahead: "-A PREROUTING -s 10.0.0.0/8" + steal, outside: normal, pod: stolen},
		{
			name: "a rule for all but pods", ahead: "-A PREROUTING ! -s 10.244.0.0/14" + steal, outside: stolen,
			pod: normal,
		},
		{name: "a rule for one pod", ahead: "-A PREROUTING -s 10.244.1.1/32" + steal, outside: normal},
		{
			name: "a rule for another port", ahead: "-A PREROUTING -p tcp -m multiport --dports 81,90:99" + steal,
			outside: normal,
		},
		{
			name: "a rule for local addresses", ahead: "-A PREROUTING -m addrtype --dst-type LOCAL" + steal,
			outside: normal,
		},
		{name: "a rule that can't be judged", ahead: "-A PREROUTING -m set --match-set s dst" + steal, outside: normal},
		{
			name:  "a rule behind one that can't be judged",
			ahead: "-A PREROUTING -j OTHER\n-A OTHER -m time -j RETURN\n-A OTHER" + steal, outside: normal,
		},
		{name: "an accept", ahead: "-A PREROUTING -j ACCEPT", outside: "[]"},
		{name: "an unknown test with no effect", inside: "-A KUBE-SVC-A -m limit --limit 1/s -j LOG", outside: normal},
		{
			name: "an unknown test", inside: "-A KUBE-SVC-A -m time --weekdays Mon -j RETURN", outside: normal,
			obstacle: "match time in rule 1 of chain KUBE-SVC-A",
		},
		{
			name: "a limit that only the first clients are under", outside: normal,
			inside: "-A KUBE-SVC-A -m hashlimit --hashlimit-above 1/sec --hashlimit-name a -j DROP", obstacle: "rate limit in rule 1",
		},
		{name: "an unknown target", inside: "-A KUBE-SVC-A -j NFQUEUE", outside: "[]", obstacle: "a queue"},
		{name: "a loop", inside: "-A KUBE-SVC-A -j KUBE-SERVICES", outside: "[]", obstacle: "a loop of jumps"},
	}
	for _, c := range cases {
		a := tracerOf(tablesOf(t, withOneService(c.ahead,
			c.inside))).Peek(service.Frontend{Addr: netip.MustParseAddr("10.96.0.1"), Port: 80,
			Protocol: inet.TCP}).Actual
		show := func(o *service.Outcome) string {
			if o.TakenBy != nil {
				return fmt.Sprint(o.Endpoints, " by chain")
			}
			return fmt.Sprint(o.Endpoints)
		}
		if c.pod == "" {
			c.pod = c.outside
		}
		outside, pod := show(at(a.Outside, "198.51.100.1")), show(at(a.Pod, "10.244.3.3"))
		obstacle := ""
		if o := a.Untraceable; o != nil {
			obstacle = fmt.Sprintf("%s in rule %d of chain %s", o.What, o.Rule.Position, o.Rule.Chain)
		}
		if outside != c.outside || pod != c.pod || !strings.HasPrefix(obstacle, c.obstacle) ||
			c.obstacle == "" && obstacle != "" {
			t.Errorf(
				"%s: from outside %s, from pods %s, obstacle %q; want %s, %s, %q", c.name, outside, pod, obstacle,
				c.outside, c.pod, c.obstacle)
		}
	}
}

// listing is a table as "iptables -S" prints it, which tests can edit and read again as a poller would.
type listing struct {
	head, rules []string
	table       *ruleset.Table
}

func (l *listing) read(t testing.TB) *ruleset.Table {
	parsed, err := iptsave.ParseListing(slices.Concat(l.head, l.rules))
	if err == nil {
		l.table, err = parsed.Table(l.table.ID, l.table)
	}
	if err != nil {
		t.Fatal(err)
	}
	return l.table
}

func captured(t testing.TB) (nat, filter *listing) {
	text, err := os.ReadFile("../../lab/testdata/kube-proxy-1.36/ipv4.iptables")
	if err != nil {
		t.Fatal(err)
	}
	ids := dataplane.BackendLegacy.Tables(inet.IPv4)
	nat, filter = &listing{table: &ruleset.Table{ID: ids[0]}}, &listing{table: &ruleset.Table{ID: ids[1]}}
	l := &listing{}
	for line := range strings.SplitSeq(string(text), "\n") {
		switch {
		case line == "*nat":
			l = nat
		case line == "*filter":
			l = filter
		case strings.HasPrefix(line, ":"):
			l.head = append(l.head, line)
		case strings.HasPrefix(line, "-A"):
			l.rules = append(l.rules, line)
		}
	}
	return nat, filter
}

func (l *listing) damage(r *rand.Rand) {
	i, j := r.IntN(len(l.rules)), r.IntN(len(l.rules))
	chain := strings.Fields(l.rules[i])[1]
	switch r.IntN(4) {
	case 0:
		l.rules = slices.Delete(l.rules, i, i+1)
	case 1:
		l.rules[i], l.rules[j] = l.rules[j], l.rules[i]
	case 2:
		match := [...]string{"", "-d 10.96.8.0/28", "-d 10.244.1.48/32", "-p tcp --dport 8080", "-s 192.0.2.0/25",
			"-m mark --mark 0x4000"}[r.IntN(6)]
		l.rules = slices.Insert(
			l.rules, i, fmt.Sprintf("-A %s %s -j %s", chain, match, [...]string{"DROP", "RETURN", "ACCEPT"}[r.IntN(3)]))
	default:
		r.Shuffle(len(l.rules), func(i, j int) {
			if strings.HasPrefix(l.rules[i], "-A "+chain+" ") && strings.HasPrefix(l.rules[j], "-A "+chain+" ") {
				l.rules[i], l.rules[j] = l.rules[j], l.rules[i]
			}
		})
	}
}

func TestUpdatesGiveWhatAFreshTraceGives(t *testing.T) {
	for seed := range uint64(12) {
		r := rand.New(rand.NewPCG(seed, 0))
		nat, filter := captured(t)
		tracer := tracerOf([]*ruleset.Table{nat.read(t), filter.read(t)})
		var census Census
		for step := range 25 {
			before := map[service.Frontend]*service.Actual{}
			for fe, row := range tracer.Rows() {
				before[fe] = row.Actual
			}
			[]*listing{nat, nat, filter}[r.IntN(3)].damage(r)
			tables := []*ruleset.Table{nat.read(t), filter.read(t)}
			reported := map[service.Frontend]bool{}
			tracer.Update(tables, func(fe service.Frontend) { reported[fe] = true })
			tracer.Check(math.MaxInt, func(fe service.Frontend) { reported[fe] = true })

			fresh := tracerOf(tables)
			for fe, row := range tracer.Rows() {
				if want := fresh.Row(fe); !want.Actual.Identical(row.Actual) || want.Declared != row.Declared {
					t.Fatalf(
						"seed %d, step %d: %v is %+v, but a fresh trace gives %+v", seed, step, fe, row.Actual.Node,
						want.Actual.Node)
				}
				if !reported[fe] && !before[fe].Identical(row.Actual) {
					t.Fatalf("seed %d, step %d: %v changed unreported", seed, step, fe)
				}
			}
			var freshCensus Census
			census.Update(tables[0])
			if freshCensus.Update(tables[0]); census.Size != freshCensus.Size {
				t.Fatalf("seed %d, step %d: counted %v, but afresh %v", seed, step, census.Size, freshCensus.Size)
			}
		}
	}
}

func TestAShuffledDispatchChainRetracesNothing(t *testing.T) {
	nat, filter := captured(t)
	tracer := tracerOf([]*ruleset.Table{nat.read(t), filter.read(t)})
	before := map[service.Frontend]*service.Actual{}
	for fe, row := range tracer.Rows() {
		before[fe] = row.Actual
	}
	first := slices.IndexFunc(nat.rules, func(r string) bool { return strings.HasPrefix(r, "-A KUBE-SERVICES ") })
	slices.Reverse(nat.rules[first : first+20])
	if tracer.Update([]*ruleset.Table{nat.read(t), filter.read(t)},
		func(fe service.Frontend) { t.Errorf("%v changed", fe) }) {
		t.Error("the rules changed in effect")
	}
	for fe, row := range tracer.Rows() {
		if row.Actual != before[fe] {
			t.Errorf("%v was traced again", fe)
		}
	}
}

func FuzzTrace(f *testing.F) {
	f.Add("-A PREROUTING -j OTHER\n-A OTHER -g OTHER", "-A KUBE-SVC-A -m statistic --probability 0.5 -j KUBE-SVC-A")
	f.Add(
		"-A OUTPUT -j REDIRECT", "-A KUBE-SVC-A -s 255.255.255.255 -m recent --rcheck --name x -j KUBE-SERVICES\n-A KUBE-SVC-A ! -s ::1 -j DROP")
	f.Fuzz(func(t *testing.T, ahead, inside string) {
		dumps, err := iptsave.ParseDumps(withOneService(ahead, inside))
		if err != nil || len(dumps[0].Tables) == 0 {
			return
		}
		tracer := tracerOf(dumps[0].Tables)
		tracer.Fault(dataplane.Find(dataplane.BackendLegacy, inet.IPv4, dumps[0].Tables), false)
		(&Census{}).Update(dumps[0].Tables[0])
		for fe, row := range tracer.Rows() {
			if row.Actual.Untraceable == nil &&
				row.Actual.Any(func(o *service.Outcome) bool { return o.Verdicts == 0 }) {
				t.Errorf("%v has neither a verdict nor an obstacle", fe)
			}
		}
	})
}

// A DNAT to the address that a packet already has leaves no trace in conntrack's status, yet its mark counts.
func TestEndpointThatIsItsOwnFrontendIsMasqueraded(t *testing.T) {
	tracer := tracerOf(tablesOf(t, `*nat
:PREROUTING ACCEPT [0:0]
:POSTROUTING ACCEPT [0:0]
:KUBE-SERVICES - [0:0]
:KUBE-POSTROUTING - [0:0]
:KUBE-SVC-A - [0:0]
-A PREROUTING -j KUBE-SERVICES
-A POSTROUTING -j KUBE-POSTROUTING
-A KUBE-POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE
-A KUBE-SERVICES -d 10.244.0.1/32 -p tcp -m tcp --dport 80 -j KUBE-SVC-A
-A KUBE-SVC-A -j MARK --set-xmark 0x4000/0x4000
-A KUBE-SVC-A -j DNAT --to-destination 10.244.0.1:80
COMMIT
`))
	fe := service.Frontend{Addr: netip.MustParseAddr("10.244.0.1"), Port: 80, Protocol: inet.TCP}
	if o := at(tracer.Row(fe).Actual.Outside, "198.51.100.1"); !o.Masqueraded || o.Unmasqueraded {
		t.Errorf("want it masqueraded, got %+v", o)
	}
}
