package e2e

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// A site is a rule, or an element of a named set or map, as its tool prints it.
type site struct {
	table, parent string
	index         int
	element       bool
	text          string
}

// A mutation replaces a site's text, deletes it if text is empty, or inserts a rule before it.
type mutation struct {
	kind string
	site site
	text string
}

const (
	deleteRule    = "delete"
	changeTarget  = "retarget"
	changeAddress = "address"
	changePort    = "port"
	changeVerdict = "verdict"
	insertRule    = "insert"
)

func (m mutation) String() string {
	return fmt.Sprintf("%s in %s %s, at %d\n\twas: %s\n\tnew: %s", m.kind, m.site.table, m.site.parent, m.site.index+1,
		m.site.text, m.text)
}

// writtenRules is one family of kube-proxy's rules, as it wrote them.
type writtenRules struct {
	node   *node
	family inet.Family
	sites  []site
	// chains has each table's chains that can be jumped to.
	chains       map[string][]string
	affinitySets []string
}

func readRules(t *testing.T, n *node, f inet.Family) *writtenRules {
	r := &writtenRules{node: n, family: f, chains: map[string][]string{}}
	if r.native() {
		r.parseNFT(n.rules(t, f))
	} else {
		r.parseIPTables(n.rules(t, f))
	}
	// kube-proxy writes Services in no fixed order, which would defeat the seed.
	slices.SortStableFunc(r.sites, func(a, b site) int {
		return strings.Compare(a.table+a.parent+a.text, b.table+b.parent+b.text)
	})
	for _, chains := range r.chains {
		slices.Sort(chains)
	}
	return r
}

func (r *writtenRules) native() bool { return r.node.backend == lab.NFTables }

func (r *writtenRules) parseIPTables(dump string) {
	var table string
	counts := map[string]int{}
	for line := range strings.SplitSeq(dump, "\n") {
		switch words := strings.SplitN(line, " ", 3); {
		case strings.HasPrefix(line, "*"):
			table = line[1:]
			clear(counts)
		case strings.HasPrefix(line, ":KUBE-") && !strings.Contains(line, "CANARY"):
			r.chains[table] = append(r.chains[table], words[0][1:])
		case words[0] == "-A":
			r.sites = append(r.sites, site{table: table, parent: words[1], index: counts[words[1]], text: words[2]})
			counts[words[1]]++
		}
	}
}

func (r *writtenRules) parseNFT(dump string) {
	table := lab.NFTFamily(r.family) + " kube-proxy"
	elements := regexp.MustCompile(`(?s)elements = \{(.*)\}`)
	blocks := regexp.MustCompile(`(?ms)^\t(chain|set|map) (\S+) \{\n(.*?)^\t\}`)
	for _, block := range blocks.FindAllStringSubmatch(dump, -1) {
		kind, name, body := block[1], block[2], block[3]
		switch {
		case strings.HasPrefix(name, "affinity-"):
			r.affinitySets = append(r.affinitySets, name)
		case kind == "chain":
			if !strings.Contains(body, " hook ") {
				r.chains[table] = append(r.chains[table], name)
			}
			for i, rule := range nftRules(body) {
				r.sites = append(r.sites, site{table: table, parent: name, index: i, text: rule})
			}
		case elements.MatchString(body):
			for element := range strings.SplitSeq(elements.FindStringSubmatch(body)[1], ",") {
				r.sites = append(r.sites,
					site{table: table, parent: name, element: true, text: strings.TrimSpace(element)})
			}
		}
	}
}

func nftRules(listing string) []string {
	var rules []string
	for line := range strings.SplitSeq(listing, "\n") {
		if rule, ok := strings.CutPrefix(line, "\t\t"); ok && !strings.HasPrefix(rule, "type ") &&
			!strings.HasPrefix(rule, "comment ") {
			rules = append(rules, rule)
		}
	}
	return rules
}

func (r *writtenRules) apply(t *testing.T, m mutation) error {
	s := m.site
	if !r.native() {
		command := fmt.Sprintf("-R %s %d %s", s.parent, s.index+1, m.text)
		switch m.kind {
		case deleteRule:
			command = fmt.Sprintf("-D %s %d", s.parent, s.index+1)
		case insertRule:
			command = "-I" + command[2:]
		}
		return r.node.write(r.family, fmt.Sprintf("*%s\n%s\nCOMMIT\n", s.table, command))
	}
	if s.element {
		return r.node.write(r.family, s.swapElement(s.text, m.text))
	}
	listing := r.node.Run(t, "nft", "--handle", "list chain "+s.table+" "+s.parent)
	_, handle, _ := strings.Cut(nftRules(listing)[s.index], " # ")
	verb := "replace"
	if m.kind == deleteRule || m.kind == insertRule {
		verb = m.kind
	}
	return r.node.write(r.family, fmt.Sprintf("%s rule %s %s %s %s\n", verb, s.table, s.parent, handle, m.text))
}

func (s site) swapElement(from, to string) (script string) {
	if from != "" {
		key := regexp.MustCompile(` (comment|:) .*`).ReplaceAllString(from, "")
		script = fmt.Sprintf("delete element %s %s { %s }\n", s.table, s.parent, key)
	}
	if to != "" {
		script += fmt.Sprintf("create element %s %s { %s }\n", s.table, s.parent, to)
	}
	return script
}

func (r *writtenRules) undo(t *testing.T, m mutation) {
	t.Helper()
	s := m.site
	rules := slices.DeleteFunc(slices.Clone(r.sites),
		func(o site) bool { return o.table != s.table || o.parent != s.parent })
	slices.SortFunc(rules, func(a, b site) int { return a.index - b.index })
	var script strings.Builder
	switch {
	case !r.native():
		fmt.Fprintf(&script, "*%s\n-F %s\n", s.table, s.parent)
		for _, rule := range rules {
			fmt.Fprintf(&script, "-A %s %s\n", s.parent, rule.text)
		}
		script.WriteString("COMMIT\n")
	case s.element:
		script.WriteString(s.swapElement(m.text, s.text))
	default:
		fmt.Fprintf(&script, "flush chain %s %s\n", s.table, s.parent)
		for _, rule := range rules {
			fmt.Fprintf(&script, "add rule %s %s %s\n", s.table, s.parent, rule.text)
		}
	}
	for _, set := range r.affinitySets { // A full one would stop its rule.
		fmt.Fprintf(&script, "flush set %s %s\n", s.table, set)
	}
	must(t, r.node.write(r.family, script.String()))
}

// replacements are what a mutation may put in a rule: mostly what other rules have, so that they collide.
type replacements struct {
	sources, destinations, endpoints, ports []string
}

const (
	addressPattern = `\b(\d+\.\d+\.\d+\.\d+|(?:fd00|2001):[0-9a-f:]+)(?:/\d+)?`
	portPattern    = `(?:dport |\b(?:tcp|udp) \. )(\d+)`
)

func oneOf[T any](rng *rand.Rand, choices ...T) T { return choices[rng.IntN(len(choices))] }

// draw returns a random mutation of one of the sites. The kernel may yet refuse it, as it does a loop.
func (r *writtenRules) draw(rng *rand.Rand, sites []site, values replacements) mutation {
	for {
		m := mutation{kind: oneOf(rng, deleteRule, changeTarget, changeAddress, changePort, changeVerdict, insertRule)}
		// Staying with the kind keeps those that fit few rules as common as the rest.
		for range 20 {
			m.site = oneOf(rng, sites...)
			if m.text = r.edit(rng, m, values); m.text != m.site.text {
				return m
			}
		}
	}
}

// edit returns the mutation's text, or the site's own if the kind does not fit it.
func (r *writtenRules) edit(rng *rand.Rand, m mutation, values replacements) string {
	text := m.site.text
	// replace changes the first group in one match of a pattern.
	replace := func(pattern string, choices func(before string) []string) string {
		matches := regexp.MustCompile(pattern).FindAllStringSubmatchIndex(text, -1)
		if matches == nil {
			return text
		}
		at := oneOf(rng, matches...)
		return text[:at[2]] + oneOf(rng, choices(text[:at[2]])...) + text[at[3]:]
	}
	always := func(choices []string) func(string) []string { return func(string) []string { return choices } }
	verdicts := []string{"drop", "reject", "accept", "return"}
	if !r.native() {
		verdicts = []string{"-j ACCEPT", "-j RETURN"}
		if m.site.table == "filter" {
			verdicts = append(verdicts, "-j DROP", "-j REJECT")
		}
	}
	// A verdict in a built-in filter chain would be another program's policy.
	shared := m.site.table == "filter" && !strings.HasPrefix(m.site.parent, "KUBE-")

	switch {
	case m.kind == deleteRule:
		return ""
	case m.site.isRemoteHairpin(r.family) && (m.kind == changeTarget || m.kind == changeVerdict):
		// It would concern a client on another node, whose own kube-proxy translates its connections.
	case m.kind == changeTarget:
		return replace(`(?:-j|jump|goto) (KUBE-\S+|[a-z][^\s,]+)`, always(r.chains[m.site.table]))
	case m.kind == changeAddress:
		return replace("("+addressPattern+")", func(before string) []string {
			switch {
			case regexp.MustCompile(`(-s|saddr|!=|[{,]) $`).MatchString(before):
				return values.sources
			case strings.Contains(strings.ToLower(before), "dnat "):
				return values.endpoints
			}
			return values.destinations
		})
	case m.kind == changePort && strings.Contains(strings.ToLower(text), "dnat "):
		return replace(`[\d\]]:(\d+)$`, always(values.ports))
	case m.kind == changePort:
		return replace(portPattern, always(values.ports))
	case m.kind == changeVerdict && !shared:
		return replace(`(-j .*|\b(?:jump|goto) [^\s,]+|\bdnat .*|(?:^| )(?:drop|reject|return)\b)`,
			always([]string{" " + oneOf(rng, verdicts...)}))
	case m.kind == insertRule && !shared && !m.site.element:
		to := oneOf(rng, values.destinations...)
		matches := []string{"", "", "-p udp ", "-d " + to + " "}
		if r.native() {
			matches = []string{"", "", "meta l4proto udp ", lab.NFTFamily(r.family) + " daddr " + to + " "}
		}
		return oneOf(rng, matches...) + oneOf(rng, verdicts...)
	}
	return text
}

// isRemoteHairpin reports whether the rule is for calls from an endpoint on another node to itself.
func (s site) isRemoteHairpin(f inet.Family) bool {
	match := regexp.MustCompile(`^(?:-s|ip6? saddr) ` + addressPattern).FindStringSubmatch(s.text)
	if match == nil || !strings.HasPrefix(s.parent, "KUBE-SEP-") && !strings.HasPrefix(s.parent, "endpoint-") {
		return false
	}
	source := netip.MustParseAddr(match[1])
	return source != lab.NodeIP(f) && !netip.MustParsePrefix(lab.NodePodCIDR(f)).Contains(source)
}

// newFrontend returns the address and port that the mutated rule matches, which may be no Service's.
func (m mutation) newFrontend(f inet.Family) (_ inet.Protocol, _ netip.AddrPort, ok bool) {
	port := regexp.MustCompile(portPattern).FindStringSubmatch(m.text)
	if port == nil {
		return 0, netip.AddrPort{}, false
	}
	number, _ := strconv.ParseUint(port[1], 10, 16)
	protocol, _ := inet.ParseProtocol(regexp.MustCompile(`\b(tcp|udp)\b`).FindString(m.text))
	addr := lab.NodeIP(f)
	if match := regexp.MustCompile(`(?:^|-d |daddr )` + addressPattern).FindStringSubmatch(m.text); match != nil {
		addr = netip.MustParseAddr(match[1])
	}
	if addr.IsLoopback() {
		addr = addr.Next()
	}
	return protocol, netip.AddrPortFrom(addr, uint16(number)), true
}
