package preflight

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/cow"
	"proxyhealth_exporter/internal/node/ruleset"
)

// The model is a table that does what nftables mode's would, at the same hooks and priorities. It is not laid out as
// kube-proxy's, which changes with each version. The lab holds it to the real one.
//
//	prerouting, output   -110  drop clients outside a load balancer's source ranges
//	prerouting, output   -100  pick an endpoint, and mark for masquerading
//	input, forward, output  0  refuse what has no endpoint, and the rest of the Service range
//	postrouting           100  masquerade what is marked
//
// It accepts nothing, so other programs' firewalls have the last word.

// The names of its maps and sets.
const (
	sourcesMap     = "sources"
	frontendsMap   = "frontends"
	nodePortsMap   = "node-ports"
	refusedMap     = "refused"
	refusedPortMap = "refused-node-ports"
	clusterIPsSet  = "cluster-ips"
	nodeAddrsSet   = "node-port-addresses"
)

func natChain(hook ruleset.Hook) string { return "nat-" + hook.String() }

func byFrontend() []ruleset.Field {
	return []ruleset.Field{ruleset.FieldDst, ruleset.FieldProtocol, ruleset.FieldPort}
}

func byPort() []ruleset.Field    { return byFrontend()[1:] }
func byAddress() []ruleset.Field { return byFrontend()[:1] }

// modeller builds the table.
type modeller struct {
	*move
	site     *service.Site
	chains   cow.Builder[*ruleset.Chain]
	elements map[string]*cow.Builder[*ruleset.Element]
	// chainOf holds the chain that sends each want's connections on.
	chainOf map[*service.Want]ruleset.Action
}

func (m *move) model(claims []service.Claim) *ruleset.Table {
	b := modeller{
		move: m, site: &m.After.Site, chainOf: map[*service.Want]ruleset.Action{},
		elements: map[string]*cow.Builder[*ruleset.Element]{},
	}
	for _, name := range []string{sourcesMap, frontendsMap, nodePortsMap, refusedMap, refusedPortMap, clusterIPsSet, nodeAddrsSet} {
		b.elements[name] = &cow.Builder[*ruleset.Element]{}
	}
	// Where Services share an address, kube-proxy's choice is arbitrary. This one is at least the same each time.
	slices.SortStableFunc(claims, func(a, b service.Claim) int { return a.Want.Service.Compare(b.Want.Service) })
	for _, c := range claims {
		b.addFrontend(c.Frontend, c.Want)
	}
	for _, a := range b.site.Listeners.Some {
		b.put(nodeAddrsSet, byAddress(), service.Frontend{Addr: a}, nil)
	}
	b.addBaseChains()

	var sets cow.Builder[*ruleset.Set]
	for name, elements := range b.elements {
		sets.Put(&ruleset.Set{Name: name, Keyed: elements.Freeze()})
	}
	return &ruleset.Table{ID: dataplane.BackendNFTables.Tables(m.family)[0], Chains: b.chains.Freeze(), Sets: sets.Freeze()}
}

// put adds an element, unless its key has one.
func (b *modeller) put(set string, fields []ruleset.Field, fe service.Frontend, action ruleset.Action) {
	key := ruleset.Key{Dst: fe.Addr, Protocol: fe.Protocol, Port: fe.Port}.Append(nil, fields)
	if b.elements[set].GetBytes(key) == nil {
		b.elements[set].Put(&ruleset.Element{Key: string(key), Action: action})
	}
}

// chain adds one of a single Service's, and returns the action that leads there.
func (b *modeller) chain(rules ...ruleset.Rule) ruleset.Action {
	name := "service/" + strconv.Itoa(b.chains.Len())
	b.chains.Put(&ruleset.Chain{Name: name, Rules: rules})
	return ruleset.Goto(name)
}

func rule(action ruleset.Action, terms ...ruleset.Term) ruleset.Rule {
	return ruleset.Rule{Terms: terms, Action: action}
}

func lookup(set string, fields []ruleset.Field) ruleset.Lookup {
	return ruleset.Lookup{Fields: fields, Set: ruleset.SetRef{Name: set}}
}

func dispatch(set string, fields []ruleset.Field) ruleset.Action {
	return &ruleset.Dispatch{Lookup: lookup(set, fields)}
}

func (b *modeller) mark() ruleset.Term { return ruleset.SetMark{Keep: ^b.Mark, Flip: b.Mark} }

func (b *modeller) addBaseChains() {
	base := func(name string, hook ruleset.Hook, priority int32, rules ...ruleset.Rule) {
		b.chains.Put(&ruleset.Chain{Name: name + "-" + hook.String(), Base: &ruleset.Base{Hook: hook, Priority: priority}, Rules: rules})
	}
	// The kernel runs the latest chain of a priority first, and at the move that is kube-proxy's: see nf_hook_entries_grow
	// in https://github.com/torvalds/linux/blob/v6.1/net/netfilter/core.c.
	nat := func(hook ruleset.Hook, priority int32, rules ...ruleset.Rule) {
		b.chains.Put(&ruleset.Chain{Name: natChain(hook), Base: &ruleset.Base{Hook: hook, Priority: priority, NAT: true, Turn: -1}, Rules: rules})
	}
	isNew := ruleset.StateIn{New: true}
	onNode := []ruleset.Term{&ruleset.InSet{Lookup: lookup(nodeAddrsSet, byAddress())}}
	if b.site.Listeners.All {
		loopback := []string{"127.0.0.0/8", "::1/128"}[b.family]
		onNode = []ruleset.Term{ruleset.AddrLocal{}, ruleset.NewAddrIn(netip.MustParsePrefix(loopback), ruleset.Dst, true)}
	}

	const beforeDNAT, afterDNAT = ruleset.DNATPriority - 10, ruleset.DNATPriority + 10
	refusals, rangeOnOutput := int32(0), int32(0)
	if b.Report.KubeProxy.Proxy.Version.Before(33, 6) { // https://github.com/kubernetes/kubernetes/pull/132456
		refusals, rangeOnOutput = beforeDNAT, afterDNAT
	}
	for _, hook := range []ruleset.Hook{ruleset.Prerouting, ruleset.Output} {
		base("sources", hook, beforeDNAT, rule(dispatch(sourcesMap, byFrontend()), isNew))
		nat(hook, ruleset.DNATPriority, rule(dispatch(frontendsMap, byFrontend())), rule(dispatch(nodePortsMap, byPort()), onNode...))
	}
	refuse, guard := rule(dispatch(refusedMap, byFrontend()), isNew), rule(ruleset.Jump(dataplane.RangeGuardChain), isNew)
	base("refuse", ruleset.Input, refusals, rule(dispatch(refusedPortMap, byPort()), append([]ruleset.Term{isNew}, onNode...)...), refuse)
	base("refuse", ruleset.Forward, refusals, refuse, guard)
	base("refuse", ruleset.Output, refusals, refuse)
	base("range", ruleset.Output, rangeOnOutput, guard)
	nat(ruleset.Postrouting, ruleset.SNATPriority,
		rule(ruleset.SNAT{Random: true}, ruleset.MarkIs{Mask: b.Mark, Value: b.Mark}, ruleset.SetMark{Keep: ^b.Mark}))

	guards := []ruleset.Rule{rule(ruleset.Reject, &ruleset.InSet{Lookup: lookup(clusterIPsSet, byAddress())})}
	for _, p := range b.After.ServiceRanges {
		guards = append(guards, rule(ruleset.Drop, ruleset.NewAddrIn(p, ruleset.Dst, false)))
	}
	b.chains.Put(&ruleset.Chain{Name: dataplane.RangeGuardChain, Rules: guards})
}

func (b *modeller) addFrontend(fe service.Frontend, w *service.Want) {
	frontends, refused, fields := frontendsMap, refusedMap, byFrontend()
	switch w.Kind {
	case service.NodePort:
		frontends, refused, fields = nodePortsMap, refusedPortMap, byPort()
	case service.ClusterIP:
		b.put(clusterIPsSet, byAddress(), fe, nil)
	default:
	}
	if w.Inside[0].Verdict == service.Forward {
		if b.chainOf[w] == nil {
			b.chainOf[w] = b.chain(b.rulesOf(w)...)
		}
		b.put(frontends, fields, fe, b.chainOf[w])
	}
	if verdict := w.Outside[0].Verdict; verdict != service.Forward {
		b.put(refused, fields, fe, map[bool]ruleset.Action{true: ruleset.Reject, false: ruleset.Drop}[verdict == service.Reject])
	}
	if w.Firewall == nil {
		return
	}
	var rules []ruleset.Rule
	for _, p := range w.Firewall.Allowed {
		rules = append(rules, rule(ruleset.Accept, ruleset.NewAddrIn(p, ruleset.Src, false)))
		for i := 0; p.Contains(b.site.NodeAddr) && i < len(w.Firewall.Exempt); i++ {
			rules = append(rules, rule(ruleset.Accept, isFrom(w.Firewall.Exempt[i])))
		}
	}
	b.put(sourcesMap, fields, fe, b.chain(append(rules, rule(ruleset.Drop))...))
}

func isFrom(a netip.Addr) ruleset.Term {
	return ruleset.NewAddrIn(netip.PrefixFrom(a, a.BitLen()), ruleset.Src, false)
}

// isPod returns the test by which kube-proxy tells pods from other clients, or nil if it has none.
func (b *modeller) isPod(not bool) ruleset.Term {
	switch {
	case b.site.Pods == service.PodsByInterface:
		return ruleset.OnInterface{Name: b.config.PodInterface, Prefix: b.config.DetectLocal == service.DetectInterfacePrefix, Not: not}
	case len(b.site.PodCIDRs) > 0:
		return ruleset.NewAddrIn(b.site.PodCIDRs[0], ruleset.Src, not)
	}
	return nil
}

// rulesOf returns those for a frontend that has endpoints.
func (b *modeller) rulesOf(w *service.Want) (rules []ruleset.Rule) {
	isLocalPolicy := w.Kind != service.ClusterIP && w.Masquerade[service.FromOutside] == service.Forbidden
	switch {
	case isLocalPolicy: // which doesn't hold for the node and its pods
		inside := b.chain(b.spread(w.Inside[0], w.Local)...)
		if b.isPod(false) != nil {
			rules = append(rules, rule(inside, b.isPod(false)))
		}
		rules = append(rules, rule(inside, ruleset.AddrLocal{Side: ruleset.Src}, b.mark()))
	case w.Kind != service.ClusterIP || b.site.MasqueradeAll:
		rules = append(rules, rule(nil, b.mark()))
	case b.isPod(true) != nil:
		rules = append(rules, rule(nil, b.isPod(true), b.mark()))
	}
	return append(rules, b.spread(w.Outside[0], w.Local)...)
}

// spread returns the rules that pick one of some endpoints. One on this node has its own connections masqueraded.
func (b *modeller) spread(c service.Choice, local []netip.AddrPort) (rules []ruleset.Rule) {
	all := c.Endpoints
	if len(c.AtMost) > 0 {
		all = c.AtMost
	}
	others := all
	if len(local) > 0 {
		others = slices.DeleteFunc(slices.Clone(all), func(e netip.AddrPort) bool { return slices.Contains(local, e) })
	}
	left := len(all)
	for _, e := range local {
		if _, picked := slices.BinarySearchFunc(all, e, netip.AddrPort.Compare); picked {
			pick := rule(b.chain(rule(nil, isFrom(e.Addr()), b.mark()), rule(ruleset.DNAT(e))))
			if chance := ruleset.Probability(1 / float64(left)); chance != nil {
				pick.Terms = []ruleset.Term{chance}
			}
			rules, left = append(rules, pick), left-1
		}
	}
	if len(others) > 0 {
		rules = append(rules, rule(&ruleset.Balance{Servers: others}))
	}
	return rules
}

// wantOfRules stands in for the API where there is none: it takes a frontend's present rules to be right.
func wantOfRules(r *compare.Route, site service.Site) *service.Want {
	choiceOf := func(o *service.Outcome) service.Policy {
		if o.Verdicts&service.Forward != 0 {
			return service.Policy{{Verdict: service.Forward, Endpoints: o.Endpoints}}
		}
		return service.Policy{{Verdict: cmp.Or(o.Verdicts&service.Drop, service.Reject)}}
	}
	// Source ranges show as some outside clients that are forwarded, beside others that aren't.
	var allowed netipx.IPSetBuilder
	spans := r.Actual.Outside
	outside, inside := spans[0].Outcome, r.Actual.Node
	for i, span := range spans {
		if span.Verdicts&service.Forward == 0 {
			continue
		}
		last := netipx.PrefixLastIP(netip.PrefixFrom(span.From, 0))
		if i+1 < len(spans) {
			last = spans[i+1].From.Prev()
		}
		allowed.AddRange(netipx.IPRangeFrom(span.From, last))
		if !slices.ContainsFunc(site.PodCIDRs, func(p netip.Prefix) bool { return p.Contains(span.From) }) {
			outside = span.Outcome
		}
		if inside.Verdicts&service.Forward == 0 {
			inside = span.Outcome
		}
	}
	w := &service.Want{Owner: r.Owner, Inside: choiceOf(inside), Outside: choiceOf(outside)}
	if !outside.Masqueraded && (outside.Unmasqueraded || outside.Verdicts&service.Forward == 0) {
		w.Masquerade[service.FromOutside] = service.Forbidden
	}
	if set, _ := allowed.IPSet(); outside.Verdicts&service.Forward != 0 && set.Prefixes()[0].Bits() > 0 {
		w.Firewall = &service.Firewall{Allowed: set.Prefixes()}
	}
	return w
}
