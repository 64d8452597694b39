package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/judge/follow"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/ruleset"
)

// walkPrinter prints the steps of traces that agree: first those that every branch takes, then each branch's own.
type walkPrinter struct {
	*tracePrinter
	group []*follow.Trace
	// number is that of the last row printed, and table the command that lists its table.
	number int
	table  string
	// printed holds the rows of each branch so far, so that a later one can refer to them.
	printed [][]row
}

// row is a step that one or more origins take.
type row struct {
	rowText
	from   []string
	faulty bool
	number int
}

// rowText is comparable, and equal for steps that read alike.
type rowText struct {
	ref                    ruleset.RuleRef
	rule, element, assumed string
	// packet says which packet takes the step, unless it is the first.
	packet string
}

// shape is how a branch ends, apart from its endpoint.
type shape struct {
	verdict            service.Verdicts
	masquerade, wanted bool
	cause              service.Cause
	blocker            ruleset.RuleRef
}

func shapeOf(t *follow.Trace, e trace.End) shape {
	s := shape{verdict: e.Verdict, masquerade: e.Masquerade, wanted: t.Wanted(e)}
	if e.Block != nil {
		s.cause, s.blocker = e.Block.Cause, e.Block.Rule
	}
	return s
}

// branches sorts a trace's ends into those that end alike, the unwanted first. With few, each stands alone.
func branches(t *follow.Trace) (alike [][]int) {
	const few = 3
	byShape := map[shape]int{}
	for i, e := range t.Ends {
		s := shapeOf(t, e)
		if _, ok := byShape[s]; !ok || len(t.Ends) <= few {
			byShape[s], alike = len(alike), append(alike, nil)
		}
		alike[byShape[s]] = append(alike[byShape[s]], i)
	}
	rank := func(ends []int) int { return map[bool]int{true: 1}[t.Wanted(t.Ends[ends[0]])] }
	slices.SortStableFunc(alike, func(a, b []int) int { return cmp.Compare(rank(a), rank(b)) })
	return alike
}

// trunk returns how many steps every branch starts with.
func trunk(t *follow.Trace) int {
	first := t.Ends[0].Steps
	n := len(first)
	for _, e := range t.Ends {
		for n = min(n, len(e.Steps)); n > 0 && e.Steps[n-1] != first[n-1]; {
			n--
		}
	}
	return n
}

func (p *walkPrinter) print() {
	t := p.group[0]
	if len(t.Ends) == 0 {
		return
	}
	p.Line("")
	all := branches(t)
	p.rows(p.merged(all[0][0], true), "  ")
	if len(t.Ends) == 1 {
		p.end(t.Ends[0], "  ")
		return
	}
	table := p.table
	for _, alike := range all[:min(len(all), textLimit)] {
		e := t.Ends[alike[0]]
		if e.Guessed {
			p.Line("  perhaps %s of connections:", percent(e.Share))
		} else {
			p.Line("  %s of connections:", percent(e.Share))
		}
		p.table = table
		p.branch(p.merged(alike[0], false))
		p.end(e, "      ")
		if len(alike) > 1 {
			p.likewise(alike[1:])
		}
	}
	if len(all) > textLimit {
		p.Line("  And more branches; --output=json has them all.")
	}
}

func (p *walkPrinter) end(e trace.End, indent string) {
	p.Line("%s=> %s", indent, p.ending(p.group[0], e, e.Endpoint.String()))
	if server := realServer(p.group[0], e); server != "" {
		p.Line("%s   by the real server %s", indent, server)
	}
}

// likewise sums up branches that end as the last one did.
func (p *walkPrinter) likewise(ends []int) {
	const shown = 3
	t := p.group[0]
	var endpoints []netip.AddrPort
	least, most := 1.0, 0.0
	for _, i := range ends {
		endpoints = append(endpoints, t.Ends[i].Endpoint)
		least, most = min(least, t.Ends[i].Share), max(most, t.Ends[i].Share)
	}
	share := percent(least)
	if percent(most) != share {
		share += " to " + percent(most)
	}
	p.Line("  %s like it, %s each:", count(len(ends), "more branch", "more branches"), share)
	p.Line("      => %s", p.ending(t, t.Ends[ends[0]], few(endpoints, shown)))
}

// merged returns the rows of a branch's trunk, or of the rest of it, for all origins at once.
func (p *walkPrinter) merged(end int, inTrunk bool) (rows []row) {
	for _, t := range p.group {
		e := t.Ends[end]
		steps, faulty, deciding := e.Steps[trunk(t):], t.FaultyStep(e), t.DecidingSteps(e)
		if inTrunk {
			steps = e.Steps[:trunk(t)]
		}
		// A step that no earlier origin takes goes just before the next one that some do.
		at := 0
		var waiting []row
		for _, i := range steps {
			if !deciding[i] {
				continue
			}
			s := t.Steps[i]
			r := row{rowText: rowText{s.Rule, p.rule(t, s), element(s), assumption(s), packetName(s)}}
			r.from, r.faulty = []string{clientName(t)}, i == faulty
			j := slices.IndexFunc(rows[at:], func(other row) bool { return other.rowText == r.rowText })
			if j < 0 {
				waiting = append(waiting, r)
				continue
			}
			same := &rows[at+j]
			same.from, same.faulty = append(same.from, r.from...), same.faulty || r.faulty
			rows, at, waiting = slices.Insert(rows, at+j, waiting...), at+j+len(waiting)+1, nil
		}
		rows = append(rows, waiting...)
	}
	return rows
}

func packetName(s trace.Step) string {
	name := [...]string{
		netfilter.Request: "", netfilter.Reply: "the reply, ", netfilter.Ack: "the ACK, ",
		netfilter.Discovery: "neighbour discovery, ",
	}[s.Packet]
	if s.Tunnel {
		name += "wrapped by the tunnel, "
	}
	return name
}

// branch prints a branch's rows, and refers to an earlier branch for a tail that they share.
func (p *walkPrinter) branch(rows []row) {
	const indent = "      "
	var tail []row
	for _, earlier := range p.printed {
		n := 0
		for n < min(len(rows), len(earlier)) && rows[len(rows)-1-n].equal(earlier[len(earlier)-1-n]) {
			n++
		}
		if n > max(len(tail), 1) {
			tail = earlier[len(earlier)-n:]
		}
	}
	p.rows(rows[:len(rows)-len(tail)], indent)
	if tail == nil {
		p.printed = append(p.printed, rows)
		return
	}
	p.Line("%sthen as in steps %d to %d", indent, tail[0].number, tail[len(tail)-1].number)
}

func (r row) equal(s row) bool {
	return r.rowText == s.rowText && r.faulty == s.faulty && slices.Equal(r.from, s.from)
}

func (p *walkPrinter) rows(rows []row, indent string) {
	for i := range rows {
		r := &rows[i]
		if i > 0 && r.assumed != "" && r.assumed == rows[i-1].assumed && r.ref.Chain == rows[i-1].ref.Chain &&
			!r.faulty {
			if r.number = p.number; i < 2 || rows[i-2].number != p.number {
				p.Line("%s       (and likewise for further rules of this chain)", indent)
			}
			continue
		}
		table := r.packet + "in " + p.listCommand(r.ref) + ":"
		if table != p.table && r.ref.Chain != "" {
			p.table = table
			p.Line("%s%s", indent, table)
		}
		p.number++
		r.number = p.number
		only := ""
		if len(r.from) < len(p.group) {
			only = "(from " + joinAnd(r.from) + ") "
		}
		p.Line("%s%3d. %s%s%s", indent, r.number, only, r.place(), r.rule)
		note := func(format string, args ...any) { p.Line("%s       %s", indent, fmt.Sprintf(format, args...)) }
		if r.element != "" {
			note("%s", r.element)
		}
		if r.assumed != "" {
			note("(%s)", r.assumed)
		}
		if r.faulty {
			note("^^^ IT GOES WRONG HERE")
		}
	}
}

// place names the chain, unless the rule's own words do.
func (r row) place() string {
	if r.ref.Chain == "" || r.ref.Table.Engine == ruleset.IPVS || strings.HasPrefix(r.rule, "-A ") ||
		strings.HasPrefix(r.rule, ":") {
		return ""
	}
	return r.ref.Chain + ": "
}
