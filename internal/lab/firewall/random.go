package firewall

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/node/inet"
)

// Case is a random firewall, and calls to try it with.
type Case struct {
	Setup Setup
	Calls []Call
	// Unknowable holds those of the commands whose effect can't be told from the node's state.
	Unknowable Setup
}

// LayoutOf returns the layout that a seed's case is for.
func LayoutOf(seed uint64) Layout { return Layouts()[seed%uint64(len(Layouts()))] }

// generator writes one case.
type generator struct {
	Case
	Layout
	rng   *rand.Rand
	words words
	// unsure allows what is unknowable, and guessed is set while the next command has some.
	unsure, guessed bool
	// early is set in a chain that runs ahead of conntrack.
	early  bool
	chains int
	// priorities holds those that are taken.
	priorities map[int]bool
}

// Random returns a seed's case. calls is [Layout.Calls].
func Random(seed uint64, calls []Call) Case {
	const callsPerCase = 24
	g := &generator{Layout: LayoutOf(seed), rng: rand.New(rand.NewPCG(seed, 0)), priorities: map[int]bool{}}
	g.words = g.Layout.words()
	maps.Copy(g.words, vocabulary())
	g.unsure = g.oneIn(6)

	variants := [][]string{{"nft"}, {"legacy"}, {"nft", "legacy"}, nil, nil}[g.rng.IntN(5)]
	if variants != nil {
		g.iptables(variants)
	}
	if variants == nil || g.oneIn(4) {
		g.nftables()
	}
	if g.oneIn(2) {
		g.routing()
	}
	for _, setting := range g.some(settings, 'P', g.rng.IntN(4)) {
		g.add(setting)
	}
	for len(g.Case.Calls) < callsPerCase {
		// Most are to an address that may be translated, or from the node, which has few addresses to be drawn by.
		c := calls[g.rng.IntN(len(calls))]
		if c.To.Host == "" || c.From.Host == "node" || g.oneIn(2) {
			g.Case.Calls = append(g.Case.Calls, c)
		}
	}
	return g.Case
}

func (g *generator) oneIn(n int) bool { return g.rng.IntN(n) == 0 }

func (g *generator) fill(template string) string { return g.words.fill(template, g.rng) }

// add adds the commands of a template, which has " && " between them.
func (g *generator) add(template string) {
	for command := range strings.SplitSeq(g.fill(template), " && ") {
		command = strings.Join(strings.Fields(command), " ")
		g.Setup = append(g.Setup, command)
		if g.guessed {
			g.Unknowable = append(g.Unknowable, command)
		}
	}
	g.guessed = false
}

// some draws up to n different templates of a table, from those that suit a hook and the node.
func (g *generator) some(table string, hook byte, n int) (templates []string) {
	lines := strings.Split(strings.TrimSpace(table), "\n")
	g.rng.Shuffle(len(lines), func(i, j int) { lines[i], lines[j] = lines[j], lines[i] })
	for _, line := range lines {
		if len(templates) == n {
			break
		}
		tags, template, _ := strings.Cut(line, " ")
		tags = strings.Replace(tags, "*", "PIFOS", 1)
		has := func(tag string) bool { return strings.Contains(tags, tag) }
		unknowable := has("?") || has("c") && g.early
		suitsNode := !has(g.pick("6", "4")) && (!g.Routed || !has("b"))
		suitsRule := (!has("t") || g.words["l"] == "tcp") && (!has("p") || g.words["l"] != "")
		if has(string(hook)) && suitsNode && suitsRule && (g.unsure || !unknowable) {
			templates = append(templates, strings.TrimSpace(template))
			g.guessed = g.guessed || unknowable
		}
	}
	return templates
}

// dialect is how one program's rules are written in one base chain.
type dialect struct {
	hook byte
	// declare and rule are formats for a chain's name.
	declare, rule string
	// protocol starts a rule that is for the protocol $l, and end ends every rule.
	protocol, end          string
	matches, actions, jump string
}

// chain writes some rules of a chain, and the chains that they lead to.
func (g *generator) chain(d dialect, name string, depth int) {
	var next string
	for range 1 + g.rng.IntN(4) {
		jumps := depth < 2 && g.oneIn(5)
		if jumps && (next == "" || g.oneIn(2)) {
			g.chains++
			next = fmt.Sprint("c", g.chains)
			g.add(fmt.Sprintf(d.declare, next))
			g.chain(d, next, depth+1)
		}
		g.words["l"], g.words["next"] = g.fill("<tcp|tcp|udp||>"), next
		parts := g.some(d.matches, d.hook, []int{0, 1, 1, 1, 1, 2, 2, 3}[g.rng.IntN(8)])
		actions := d.actions
		if jumps {
			actions = d.jump
		}
		action := g.some(actions, d.hook, 1)[0]
		if len(parts) == 0 && strings.Contains(strings.ToLower(action), "drop") {
			parts = g.some(d.matches, d.hook, 2)
		}
		if g.words["l"] != "" {
			parts = slices.Insert(parts, 0, d.protocol)
		}
		g.add(fmt.Sprintf(d.rule, name) + strings.Join(append(parts, action), " ") + d.end)
	}
}

// hookNames returns the names of the hooks, by their letters in the tables of templates.
func hookNames() map[byte]string {
	return map[byte]string{
		'P': "prerouting", 'I': "input", 'F': "forward", 'O': "output", 'S': "postrouting",
		'N': "ingress", 'E': "egress",
	}
}

func (g *generator) iptables(variants []string) {
	start := len(g.Setup)
	for _, table := range []struct{ name, hooks, actions string }{
		{"raw", "PO", iptablesRaw}, {"mangle", "PIFOS", iptablesMangle}, {"nat", "PIOS", iptablesNAT},
		{"filter", "IFO", iptablesFilter}, {"security", "IFO", iptablesMangle},
	} {
		g.rng.Shuffle(len(variants), func(i, j int) { variants[i], variants[j] = variants[j], variants[i] })
		for i, variant := range variants {
			if i > 0 && !g.unsure { // the two variants' chains have one priority
				break
			}
			for _, hook := range []byte(table.hooks) {
				if (table.name != "nat" || hook == 'I') && !g.oneIn(3) {
					continue
				}
				first := len(g.Setup)
				g.iptablesChain(g.IPTables(variant)+" -t "+table.name, hook, table.actions)
				if i > 0 {
					g.Unknowable = append(g.Unknowable, g.Setup[first:]...)
				}
			}
		}
	}
	if strings.Contains(g.Setup[start:].String(), "--match-set") {
		g.add(strings.ReplaceAll(strings.TrimSpace(ipsets), "\n", " && "))
	}
}

func (g *generator) iptablesChain(program string, hook byte, actions string) {
	d := dialect{
		hook: hook, declare: program + " -N %s", rule: program + " -A %s ", protocol: "-p $l",
		matches: iptablesMatches, actions: actions, jump: "* <-j|-j|-g> $next",
	}
	g.early = strings.HasSuffix(program, "raw")
	if g.early || strings.HasSuffix(program, "mangle") {
		d.matches += iptablesEarlyMatches
	}
	name := strings.ToUpper(hookNames()[hook])
	g.chain(d, name, 0)
	switch {
	case actions == iptablesNAT && (hook == 'P' || hook == 'O'):
		g.add(program + " -A " + name + " -d $services -j DNAT --to-destination $server")
	case actions != iptablesNAT && g.oneIn(12):
		g.add(program + " -A " + name + " -m conntrack --ctstate <ESTABLISHED|NEW|DNAT,ESTABLISHED> -j ACCEPT")
		g.add(program + " -P " + name + " DROP")
	}
}

func (g *generator) nftables() {
	for _, family := range []string{g.fill("<$ip|inet>"), g.fill("<$ip|$ip|inet|inet|netdev|netdev|bridge>")} {
		g.chains++
		table := fmt.Sprint(family, " t", g.chains)
		g.add("nft 'add table " + table + "'")
		sets := len(g.Setup)
		hooks := g.fill("<P|PO|S|POS|PO>") + g.fill("<pi|f|o|s|pf|io|fo|po|is>")
		switch {
		case family == "netdev":
			hooks = g.fill("<n|n|nn|ne>")
		case family == "bridge":
			hooks = g.fill("<p|pf|is|fs|os>")
		case g.oneIn(4):
			hooks += g.fill("<I|p|o>")
		}
		for _, hook := range []byte(hooks) {
			g.nftablesChain(table, hook&^' ', hook < 'a')
		}
		rules := slices.Clone(g.Setup[sets:])
		g.Setup = g.Setup[:sets]
		for line := range strings.Lines(strings.TrimSpace(nftablesSets)) {
			if kind, rest, _ := strings.Cut(line, " "); strings.Contains(rules.String(), "@"+strings.Fields(rest)[0]) {
				g.add("nft 'add " + kind + " " + table + " " + strings.TrimSpace(rest) + "'")
			}
		}
		g.Setup = append(g.Setup, rules...)
	}
}

func (g *generator) nftablesChain(table string, hook byte, nat bool) {
	d := dialect{
		hook: hook, declare: "nft 'add chain " + table + " %s'", rule: "nft 'add rule " + table + " %s ",
		protocol: "meta l4proto $l", end: "'", matches: nftablesMatches, actions: nftablesActions, jump: nftablesJumps,
	}
	kind, device, priority := "filter", "", g.priority(nat)
	switch {
	case strings.HasPrefix(table, "bridge"):
		d.hook = 'B'
		if hook == 'P' && priority > 0 { // the evaluator takes such a chain to come before a translated packet's route
			d.actions = "B <drop|accept>"
			d.matches = "B $ip $end $ne $net\nB th <dport|sport> $ne $span"
		}
	case nat:
		kind, d.actions = "nat", nftablesNAT
	case hook == 'O' && g.oneIn(2):
		kind = "route"
	case hook == 'N' || hook == 'E':
		device = " device <eth0|eth1|$podlink|$clientlink|$tunnel|lo>"
	}
	if g.early = priority < -200; g.early && d.hook != 'B' {
		d.actions += nftablesRaw
	}
	g.chains++
	name := fmt.Sprint("b", g.chains)
	drops := !nat && g.oneIn(16)
	g.add(fmt.Sprintf("nft 'add chain %s %s { type %s hook %s%s priority %d; policy %s; }'",
		table, name, kind, hookNames()[hook], device, priority, map[bool]string{true: "drop", false: "accept"}[drops]))
	g.chain(d, name, 0)
	switch last := fmt.Sprintf(d.rule, name); {
	case nat && (hook == 'P' || hook == 'O'):
		g.add(last + "$ip daddr $services dnat $ip to $server'")
	case drops:
		g.add(last + "<meta l4proto tcp|th dport != $port|meta mark 0> accept'")
	}
}

// priority returns one that nothing else has, unless the case may be unknowable. NAT chains come after conntrack.
func (g *generator) priority(nat bool) int {
	if g.unsure && g.oneIn(3) {
		g.guessed = true
		return []int{-150, -100, 0, 100}[g.rng.IntN(4)]
	}
	for {
		priority := 10*(g.rng.IntN(60)-35) + 3
		if !g.priorities[priority] && (!nat || priority > -200) {
			g.priorities[priority] = true
			return priority
		}
	}
}

// routing writes two tables, and rules. Every route leads to where its addresses are, or refuses them.
func (g *generator) routing() {
	// Kernels differ on whether IPv6's fib expression goes on from a throw, or from a suppressed route,
	// and on the interface that it gives when it asks for a source's type.
	uses := func(text string) bool { return g.Family == inet.IPv6 && strings.Contains(g.Setup.String(), text) }
	usesFIB, asksType := uses(" fib "), uses(" fib saddr . iif type ")
	for _, table := range []string{"101", "102"} {
		g.words["table"] = table
		for _, route := range g.some(routes, 'P', 1+g.rng.IntN(3)) {
			route = g.fill(route)
			g.guessed = strings.Contains(route, "nexthop") || usesFIB && strings.Contains(route, "throw")
			g.add(route)
		}
	}
	count := 1 + g.rng.IntN(4)
	for i := range count {
		g.words["later"] = fmt.Sprint([]int{32766, 101 + i}[min(g.rng.IntN(2), count-1-i)])
		rule := g.fill(fmt.Sprintf("ip rule add priority %d <||||not> %s %s",
			100+i, strings.Join(g.some(ruleTests, 'P', 1+g.rng.IntN(2)), " "), ruleActions))
		g.guessed = g.guessed || usesFIB && strings.Contains(rule, "suppress") || asksType && strings.Contains(rule, "iif")
		g.add(rule)
	}
}
