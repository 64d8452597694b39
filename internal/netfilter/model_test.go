package netfilter_test

import (
	"fmt"
	"math"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"testing"
	"unsafe"
	"weak"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/iptsave"
	"proxyhealth_exporter/internal/read/kernel/ipvs"
)

// These tests are of what a kernel can't show, on a node that is only a value.

// unknowable is a match that always answers maybe.
const unknowable = `-m bpf --bytecode "1,6 0 0 1"`

// model returns a node with a pod's link, an uplink, the local address 10.96.0.1, and the rules of some
// tables. Each text is a table's name and then its rules.
func model(t *testing.T, extra *ruleset.Table, texts ...string) (*netfilter.Evaluator, netfilter.Question) {
	t.Helper()
	route := func(table uint32, to string, kind routing.Kind, link routing.LinkIndex) routing.Route {
		return routing.Route{Table: table, To: netip.MustParsePrefix(to), Kind: kind, Hops: []routing.Hop{{Link: link}}}
	}
	state := &routing.State{
		Links: []routing.Link{
			{Index: 1, Name: "lo"}, {Index: 2, Name: "eth0", Forwards: true}, {Index: 3, Name: "pod0", Forwards: true},
		},
		Addresses: []routing.Address{{Prefix: netip.MustParsePrefix("192.0.2.10/24"), Link: 2}},
		Routes: []routing.Route{
			route(routing.MainTable, "0.0.0.0/0", routing.Unicast, 2),
			route(routing.MainTable, "10.244.0.0/24", routing.Unicast, 3),
			route(routing.LocalTable, "192.0.2.10/32", routing.Local, 2),
			route(routing.LocalTable, "10.96.0.1/32", routing.Local, 1),
		},
	}
	routing.SortRoutes(state.Routes)
	var tables []*ruleset.Table
	if extra != nil {
		tables = append(tables, extra)
	}
	for _, text := range texts {
		tables = append(tables, tableOf(t, text))
	}
	node := netfilter.Node{Routing: state, Chains: baseChains(inet.IPv4, tables), Source: &netfilter.Plain{}}
	return netfilter.New(node), netfilter.Question{
		Protocol: inet.TCP, To: netip.MustParseAddrPort("10.96.0.2:80"), From: netip.MustParseAddr("10.244.0.2"),
		Arrival: netfilter.Interface{Link: state.Link(3)},
	}
}

// tableOf declares the chains that the rules are in, and decodes them all.
func tableOf(t *testing.T, text string) *ruleset.Table {
	t.Helper()
	lines := strings.Split(strings.TrimSpace(text), "\n")
	var names, declarations []string
	for i, line := range lines[1:] {
		lines[i+1] = strings.TrimSpace(line)
		switch name := strings.Fields(line)[1]; {
		case slices.Contains(names, name):
		case name == strings.ToUpper(name):
			names, declarations = append(names, name), append(declarations, "-P "+name+" ACCEPT")
		default:
			names, declarations = append(names, name), append(declarations, "-N "+name)
		}
	}
	listing, err := iptsave.ParseListing(append(declarations, lines[1:]...))
	if err != nil {
		t.Fatal(err)
	}
	table := &ruleset.Table{ID: ruleset.TableID{Engine: ruleset.XTables, Name: lines[0]}}
	chains, decode := table.Chains.Edit(), listing.Decoder(table.ID)
	for _, name := range names {
		chains.Put(decode(name))
	}
	table.Chains = chains.Freeze()
	return table
}

func byCause(f *netfilter.Fate) uint8 { return uint8(f.Cause) }

func causes(r *netfilter.Result) (all []netfilter.Cause) {
	for _, f := range r.Fates {
		all = append(all, f.Cause)
	}
	slices.Sort(all)
	return slices.Compact(all)
}

func expect(t *testing.T, r *netfilter.Result, undecided bool, want ...netfilter.Cause) {
	t.Helper()
	if got := causes(r); !slices.Equal(got, want) {
		t.Errorf("got the causes %v, want %v", got, want)
	}
	if got := r.Undecided(byCause); (len(got) > 0) != undecided {
		t.Errorf("%d steps are undecided", len(got))
	}
}

func TestChainsThatEachJumpTwice(t *testing.T) {
	const depth, fewMilliseconds = 30, 20_000
	completed, dropped := netfilter.Completed, netfilter.Dropped
	for _, c := range []struct {
		name, jump, last, after string
		want                    []netfilter.Cause
	}{
		{"certain", "", "-j LOG", "-j ACCEPT", []netfilter.Cause{completed}},
		{"certain, then a drop", "", "-j LOG", "-j DROP", []netfilter.Cause{dropped}},
		{"maybes that only log", unknowable, "-j LOG", "-j ACCEPT", []netfilter.Cause{completed}},
		{"random choices that only log", "-m statistic --mode random --probability 0.5", "-j LOG", "-j ACCEPT",
			[]netfilter.Cause{completed}},
		{"maybes that may drop", unknowable, "-j DROP", "-j ACCEPT", []netfilter.Cause{completed, dropped}},
		{"one maybe that may drop", "", unknowable + " -j DROP", "-j ACCEPT", []netfilter.Cause{completed, dropped}},
		{"maybes ahead of a drop", unknowable, "-j DROP", "-j DROP", []netfilter.Cause{dropped}},
		{"maybes that may accept", unknowable, "-j ACCEPT", "-j DROP", []netfilter.Cause{completed, dropped}},
		{"maybes that mark", unknowable, "-j MARK --set-xmark 1/1", "-m mark --mark 1 -j DROP",
			[]netfilter.Cause{completed, dropped}},
		{"maybes that mark in vain", unknowable, "-j MARK --set-xmark 1/1", "-m mark --mark 2 -j DROP",
			[]netfilter.Cause{completed}},
	} {
		t.Run(c.name, func(t *testing.T) {
			var text strings.Builder
			text.WriteString("filter\n-A FORWARD -j c0\n-A FORWARD " + c.after + "\n")
			for i := range depth {
				text.WriteString(strings.Repeat(fmt.Sprintf("-A c%d %s -j c%d\n", i, c.jump, i+1), 2))
			}
			e, q := model(t, nil, text.String()+fmt.Sprintf("-A c%d %s", depth, c.last))
			r := e.Evaluate(q)
			expect(t, r, len(c.want) > 1, c.want...)
			if r.Work > fewMilliseconds || len(r.Steps) > fewMilliseconds {
				t.Errorf("it took %d units of work, and %d steps", r.Work, len(r.Steps))
			}
		})
	}
}

func TestALoopOfJumpsIsUnknown(t *testing.T) {
	e, q := model(t, nil, "filter\n-A FORWARD -j a\n-A a -j b\n-A a -j b\n-A b "+unknowable+" -j a\n-A b -g a")
	r := e.Evaluate(q)
	expect(t, r, true, netfilter.Unknown)
	if r.Work > 20_000 {
		t.Errorf("it took %d units of work", r.Work)
	}
}

func TestAChainThatWasNotReadMayListTheClient(t *testing.T) {
	mangle := tableOf(t, "mangle\n-A PREROUTING -j unread\n-A unread -j RETURN")
	chains := mangle.Chains.Edit()
	chains.Delete("unread")
	mangle.Chains = chains.Freeze()
	e, q := model(t, mangle, "filter\n-A FORWARD -m recent --name known ! --rcheck -j DROP")
	expect(t, e.Evaluate(q), true, netfilter.Completed, netfilter.Dropped)
}

func TestDoneEndsTheWork(t *testing.T) {
	e, q := model(t, nil, "filter\n"+strings.Repeat("-A FORWARD -s 203.0.113.1 -j DROP\n", 30_000))
	done := make(chan struct{})
	e.Done = done
	expect(t, e.Evaluate(q), false, netfilter.Completed)
	close(done)
	r := e.Evaluate(q)
	expect(t, r, true, netfilter.Unknown)
	if r.Work > 100 {
		t.Errorf("it took %d units of work", r.Work)
	}
}

// balanced has three servers. The ways of its first choice and of its maybes join again.
const balanced = `nat
	-A PREROUTING -m statistic --mode random --probability 0.3 -j logged
	-A PREROUTING ` + unknowable + ` -j logged
	-A PREROUTING -m statistic --mode random --probability 0.25 -j first
	-A PREROUTING -m statistic --mode random --probability 0.5 -j DNAT --to-destination 10.244.1.2
	-A PREROUTING -j DNAT --to-destination 10.244.1.3
	-A first ` + unknowable + ` -j logged
	-A first -j DNAT --to-destination 10.244.1.1
	-A logged -m statistic --mode random --probability 0.1 -j RETURN
	-A logged -j LOG`

func TestSharesAddUp(t *testing.T) {
	e, q := model(t, nil, balanced, "filter\n-A FORWARD "+unknowable+" -j ACCEPT")
	r := e.Evaluate(q)
	expect(t, r, false, netfilter.Completed)
	shares := map[string]float64{}
	for _, f := range r.Fates {
		shares[f.Server.Addr().String()] += f.Share
	}
	for server, want := range map[string]float64{"10.244.1.1": 0.25, "10.244.1.2": 0.375, "10.244.1.3": 0.375} {
		if math.Abs(shares[server]-want) > 1e-6 {
			t.Errorf("%s has the share %v, want %v", server, shares[server], want)
		}
	}
}

func TestUntilEndsAtAFate(t *testing.T) {
	e, q := model(t, nil, balanced)
	asked := 0
	q.Until = func(*netfilter.Result, *netfilter.Fate) bool {
		asked++
		return asked == 2
	}
	if r := e.Evaluate(q); len(r.Fates) != 2 || asked != 2 {
		t.Errorf("got %d fates, of which %d were shown", len(r.Fates), asked)
	}
}

func TestTooManyForksLoseOnlyTheBitsThatDiffer(t *testing.T) {
	var rules strings.Builder
	for bit := range 20 {
		fmt.Fprintf(&rules, "-A FORWARD %s -j MARK --set-xmark %d/%[2]d\n", unknowable, 1<<bit)
		fmt.Fprintf(&rules, "-A FORWARD %s -m recent --set --name list%d\n", unknowable, bit)
	}
	text := "filter\n-A FORWARD -j MARK --set-xmark 0x1000000/0x1000000\n" + rules.String()
	e, q := model(t, nil, text+"-A FORWARD -m mark --mark 0/0x1000000 -j DROP")
	r := e.Evaluate(q)
	expect(t, r, false, netfilter.Completed)
	if r.Work > 500_000 {
		t.Errorf("it took %d units of work", r.Work)
	}
	for _, test := range []string{"-m mark --mark 0x80005/0xfffff", "-m recent --rcheck --name list3"} {
		e, q = model(t, nil, text+"-A FORWARD "+test+" -j DROP")
		t.Run(test, func(t *testing.T) { expect(t, e.Evaluate(q), true, netfilter.Completed, netfilter.Dropped) })
	}
}

func TestClientsThatARuleTellsApart(t *testing.T) {
	set := func(prefix string) *netipx.IPSet {
		var b netipx.IPSetBuilder
		b.AddPrefix(netip.MustParsePrefix(prefix))
		s, _ := b.IPSet()
		return s
	}
	for _, c := range []struct {
		source string
		among  string
		want   []netfilter.Cause
	}{
		{"10.0.0.0/8", "", []netfilter.Cause{netfilter.Dropped}},
		{"10.245.0.0/16", "", []netfilter.Cause{netfilter.Completed}},
		{"10.244.0.128/25", "", []netfilter.Cause{netfilter.Completed, netfilter.Dropped}},
		{"10.244.0.128/25", "10.244.0.192/26", []netfilter.Cause{netfilter.Dropped}},
		{"10.244.0.128/25", "10.244.0.0/25", []netfilter.Cause{netfilter.Completed}},
		{"10.244.0.128/25", "10.244.0.0/24", []netfilter.Cause{netfilter.Completed, netfilter.Dropped}},
	} {
		t.Run(c.source+" among "+c.among, func(t *testing.T) {
			e, q := model(t, nil, "filter\n-A FORWARD -s "+c.source+" -j DROP")
			if q.Clients = set("10.244.0.0/24"); c.among != "" {
				q.Assume = func(u *netfilter.Uncertainty) netfilter.Answer { return u.Among(set(c.among)) }
			}
			expect(t, e.Evaluate(q), len(c.want) > 1, c.want...)
		})
	}
}

func TestIPVS(t *testing.T) {
	frontend := netip.MustParseAddrPort("10.96.0.1:80")
	const masquerade = "nat\n-A POSTROUTING -m ipvs --vaddr 10.96.0.1 --vproto 6 --vport 80 -j MASQUERADE"
	const seen = "mangle\n-A INPUT -j ACCEPT\n-A FORWARD -j ACCEPT\n-A OUTPUT -j ACCEPT"
	for _, c := range []struct {
		name, server, client, hooks string
		fromNode, masqueraded       bool
	}{
		{name: "pod", server: "10.244.1.1:8080", client: "10.244.0.2", hooks: "input output forward input output"},
		{name: "pod, masqueraded", server: "10.244.1.1:8080", client: "192.0.2.10", masqueraded: true,
			hooks: "input output forward input output"},
		{name: "pod to the node", server: "192.0.2.10:8080", client: "10.244.0.2", hooks: "input output input"},
		{name: "node", server: "10.244.1.1:8080", client: "192.0.2.10", fromNode: true, masqueraded: true,
			hooks: "output output input output output"},
		{name: "node to itself", server: "192.0.2.10:8080", client: "10.96.0.1", fromNode: true,
			hooks: "output input output input output input"},
	} {
		t.Run(c.name, func(t *testing.T) {
			server := netip.MustParseAddrPort(c.server)
			state := ipvs.State{
				Local:   []netip.Addr{frontend.Addr()},
				Servers: []ipvs.VirtualServer{{Address: frontend, Protocol: inet.TCP, Real: []netip.AddrPort{server}}},
			}
			texts := []string{seen}
			if c.masqueraded {
				texts = append(texts, masquerade)
			}
			e, q := model(t, state.Table(inet.IPv4, nil), texts...)
			if q.To = frontend; c.fromNode {
				q.From, q.Arrival = netip.Addr{}, netfilter.Interface{}
			}
			r := e.Evaluate(q)
			expect(t, r, false, netfilter.Completed)
			f := &r.Fates[0]
			if f.Server != server || f.Client.Addr.String() != c.client || f.Role != netfilter.Ack || !f.Translated {
				t.Errorf("got %+v", *f)
			}
			var hooks []string
			for _, at := range r.Path(f) {
				if s := &r.Steps[at]; s.Table != nil && s.Table.ID.Name == "mangle" {
					hooks = append(hooks, s.Hook.String())
				}
			}
			if got := strings.Join(hooks, " "); got != c.hooks {
				t.Errorf("got the hooks %s, want %s", got, c.hooks)
			}
		})
	}
}

// Random choices that end differently don't join, so only the bound ends this.
func TestMemoryIsBounded(t *testing.T) {
	const depth, mostBytes = 30, 64 << 20
	var text strings.Builder
	for i := range depth {
		text.WriteString(strings.Repeat(fmt.Sprintf("-A c%d -m statistic --mode random --probability 0.5 -j c%d\n", i, i+1), 2))
	}
	e, q := model(t, nil, fmt.Sprintf("filter\n-A FORWARD -j c0\n%s-A c%d -j DROP", &text, depth))
	r := e.Evaluate(q)
	if size := len(r.Steps) * int(unsafe.Sizeof(r.Steps[0])); size > mostBytes {
		t.Errorf("its steps take %d MiB", size>>20)
	}
	if !slices.ContainsFunc(r.Fates, func(f netfilter.Fate) bool { return f.Cause == netfilter.Unknown }) {
		t.Error("no fate is unknown, though not every way was followed")
	}
	steps := weak.Make(&r.Steps[0])
	if runtime.GC(); steps.Value() != nil {
		t.Error("the evaluator still holds the steps")
	}
	runtime.KeepAlive(e)
}
