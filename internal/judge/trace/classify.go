package trace

import (
	"hash/maphash"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"

	"github.com/cespare/xxhash/v2"
	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// classifier collects the tests that make up some [Classes].
type classifier struct {
	*Classes
	*Tracer
	others *netfilter.Plain
	// limit is the number of ranges of addresses at which it gives up.
	limit  int
	chains map[*ruleset.Chain]bool
	sets   map[*ruleset.Set]bool
}

func (t *Tracer) classify(others *netfilter.Plain, limit int) *Classes {
	c := classifier{
		Classes: &Classes{seed: maphash.MakeSeed()}, Tracer: t, others: others, limit: limit,
		chains: map[*ruleset.Chain]bool{}, sets: map[*ruleset.Set]bool{},
	}
	for _, base := range t.hooked.all {
		c.addChain(base.Table, base.Chain)
	}
	for _, a := range t.site.Local {
		c.addRange(netipx.IPRangeFrom(a, a), rand.Uint64())
	}
	if state := t.stack.Routes(); state != nil && !c.isFull() {
		c.addRoutes(state)
	}
	if c.isFull() {
		return &Classes{seed: c.seed, unknown: true}
	}
	c.settle()
	c.addresses.steps, c.ports.steps = nil, nil
	return c.Classes
}

func (c *classifier) isFull() bool { return len(c.addresses.steps)/2 > c.limit }

func (c *classifier) addRange(r netipx.IPRange, test uint64) {
	if c.site.Family.Has(r.From()) {
		c.addAddresses(r, test)
	}
}

// addChain adds a chain, and all that it leads to. kube-proxy's own tell every frontend apart, so they are left out,
// but for the one that guards the Service range, which also sees endpoints.
func (c *classifier) addChain(table *ruleset.Table, chain *ruleset.Chain) {
	if chain == nil || c.chains[chain] {
		return
	}
	c.chains[chain] = true
	if c.ownerOf(table.ID, chain.Name, otherProgram).isProxy() && chain.Name != dataplane.RangeGuardChain {
		for i := 0; chain.Base != nil && i < len(chain.Rules); i++ {
			if name, _ := ruleset.Target(chain.Rules[i].Action); name == dataplane.RangeGuardChain {
				c.addAction(table, chain.Rules[i].Action)
			}
		}
		return
	}
	if c.hasTooManyRanges(chain) {
		c.limit = -1
		return
	}
	digest, test := xxhash.Sum64String(table.ID.Name+" "+chain.Name), rand.Uint64()
	bySource := passage{side: ruleset.Src}
	for i := 0; i < len(chain.Rules) && !c.isFull(); i++ {
		r := &chain.Rules[i]
		// A run of rules that differ only in their source, such as a list of bans, is one test.
		if i == 0 || !bySource.alikeButForClient(&chain.Rules[i-1], r) || slices.ContainsFunc(r.Terms, changesPacket) {
			test = rand.Uint64()
		}
		for j, term := range r.Terms {
			c.addTerm(table, term, maphash.Comparable(c.seed, [2]uint64{test, uint64(j)}))
		}
		c.addAction(table, r.Action)
		if target, _ := ruleset.Target(r.Action); dataplane.RoleOf(table.ID, target) == dataplane.Foreign || target == "" {
			digest = digest*31 + r.Sum
		}
	}
	c.Digest += digest
}

// hasTooManyRanges spares the work of collecting them, which would be repeated at each change to the chain.
func (c *classifier) hasTooManyRanges(chain *ruleset.Chain) bool {
	n := 0
	for i := 0; i < len(chain.Rules) && len(chain.Rules) > c.limit && n <= c.limit; i++ {
		for _, term := range chain.Rules[i].Terms {
			if t, ok := term.(ruleset.AddrIn); ok && c.site.Family.Has(t.Prefix().Addr()) {
				n++
			}
		}
	}
	return n > c.limit
}

func (c *classifier) addAction(table *ruleset.Table, action ruleset.Action) {
	switch a := action.(type) {
	case *ruleset.Dispatch:
		c.addLookup(table, a.Lookup)
	case *ruleset.Pick:
		c.addLookup(table, a.Lookup)
	}
	if name, jumps := ruleset.Target(action); jumps {
		frame := netfilter.Frame{Table: table}
		c.others.Open(&frame, &netfilter.Frame{}, name, nil)
		c.addChain(table, frame.Chain)
	}
}

func (c *classifier) addTerm(table *ruleset.Table, term ruleset.Term, test uint64) {
	switch t := term.(type) {
	case ruleset.AddrIn, ruleset.AddrBetween:
		r, _, _, _ := rangeOf(term)
		c.addRange(r, test)
	case *ruleset.FieldBetween:
		c.unknown = c.unknown || t.Mask.IsValid()
		c.addRange(netipx.IPRangeFrom(t.From, t.To), test)
	case ruleset.PortIn:
		c.addPorts(t.From, t.To, test)
	case ruleset.PortAmong:
		for _, r := range t.Ranges {
			c.addPorts(r.From, r.To, test)
		}
	case ruleset.FieldIn:
		if isPort(t.Field) {
			c.unknown = c.unknown || uint16(t.Mask) != math.MaxUint16
			c.addPorts(uint16(t.From), uint16(min(t.To, math.MaxUint16)), test)
		}
	case ruleset.ViaIPVS:
		c.addRange(netipx.IPRangeFrom(t.To.Addr(), t.To.Addr()), test)
		c.addPorts(t.To.Port(), t.To.Port(), test)
	case *ruleset.AnyOf:
		for _, alternative := range t.Tests {
			c.addTerm(table, alternative, rand.Uint64())
		}
	case ruleset.Assign:
		c.unknown = c.unknown || tellsApart(t.From)
	case *ruleset.InSet:
		c.addLookup(table, t.Lookup)
	case *ruleset.AssignFromMap:
		c.addLookup(table, t.Lookup)
	case ruleset.InIPSet:
		for _, set := range (everything{c.others, &view{Tracer: c.Tracer}}).IPSet(t.Set) {
			c.addSet(table, set, set.Fields)
		}
	}
}

func isPort(f ruleset.Field) bool { return ruleset.FieldPort <= f && f <= ruleset.FieldReplySrcPort }

func tellsApart(f ruleset.Field) bool { return f.IsAddress() || isPort(f) }

func (c *classifier) addLookup(table *ruleset.Table, l ruleset.Lookup) {
	masks := l.Form != nil && l.Form.Mask != ""
	c.unknown = c.unknown || masks && slices.ContainsFunc(l.Fields, tellsApart)
	set := l.Set.Inline
	if set == nil {
		set = c.others.Set(table, l.Set.Name)
	}
	if set != nil { // one that can't be read is a maybe for all
		c.addSet(table, set, l.Fields)
	}
}

func (c *classifier) addSet(table *ruleset.Table, set *ruleset.Set, fields []ruleset.Field) {
	if c.sets[set] {
		return
	}
	c.sets[set], c.unknown = true, c.unknown || set.HasExceptions
	test, name := rand.Uint64(), xxhash.Sum64String(set.Name)
	for r := range set.Ranges(len(fields)) {
		if c.isFull() {
			return
		}
		if len(fields) > 1 || r.Element.Action != nil { // the members of a plain set are all alike
			test = rand.Uint64()
		}
		target, _ := ruleset.Target(r.Element.Action)
		verdict, _ := r.Element.Action.(ruleset.Verdict)
		c.Digest += (name | 1) * (xxhash.Sum64String(r.From+r.To+target) + uint64(verdict))
		c.addAction(table, r.Element.Action)
		for i, place := range ruleset.Layout(fields, min(len(r.From), len(r.To))) {
			from, to := r.From[place.From:place.To], r.To[place.From:place.To]
			part := maphash.Comparable(c.seed, [2]uint64{test, uint64(i)})
			switch {
			case place.Field.IsAddress():
				first, _ := netip.AddrFromSlice([]byte(from))
				last, _ := netip.AddrFromSlice([]byte(to))
				c.addRange(netipx.IPRangeFrom(first, last), part)
			case isPort(place.Field) && len(from) >= 2:
				c.addPortKeys(from, to, part)
			}
		}
	}
}

// addRoutes gives one number to routes that differ only in their addresses, and in gateways that are alike.
// So it goes from the near to the far: links, then the neighbours on them, then what lies behind those.
func (c *classifier) addRoutes(state *routing.State) {
	for _, r := range state.Rules {
		c.addRange(netipx.RangeOfPrefix(r.To), rand.Uint64())
		c.addRange(netipx.RangeOfPrefix(r.From), rand.Uint64())
		for _, ports := range []*routing.Range{r.SrcPorts, r.DstPorts} {
			if ports != nil {
				c.addPorts(uint16(ports.From), uint16(ports.To), rand.Uint64())
			}
		}
	}
	add := func(withGateway bool) {
		for i := range state.Routes {
			r := &state.Routes[i]
			if slices.ContainsFunc(r.Hops, func(h routing.Hop) bool { return h.Gateway.IsValid() }) == withGateway {
				c.addRange(netipx.RangeOfPrefix(r.To), c.numberOfRoute(state, r))
				c.addRange(netipx.RangeOfPrefix(r.From), rand.Uint64())
			}
		}
		c.settle()
	}
	add(false)
	for _, n := range state.Neighbours {
		like := [2]uint64{uint64(n.Link), c.numberOfHost(state, n.Remote)}
		c.addRange(netipx.IPRangeFrom(n.Addr, n.Addr), maphash.Comparable(c.seed, like))
	}
	c.settle()
	add(true)
}

func (c *classifier) numberOfRoute(state *routing.State, r *routing.Route) uint64 {
	type likeness struct {
		table, metric uint32
		bits          int
		from          netip.Prefix
		kind          routing.Kind
		scope         routing.Scope
		source        netip.Addr
		hops          uint64
	}
	like := likeness{r.Table, r.Metric, r.To.Bits(), r.From, r.Kind, r.Scope, r.Source, 0}
	for _, hop := range r.Hops {
		like.hops = maphash.Comparable(c.seed, [3]uint64{like.hops, uint64(hop.Link), c.numberOfHost(state, hop.Gateway)})
	}
	if len(r.Hops) > 0 && !r.Hops[0].Gateway.IsValid() && !r.To.IsSingleIP() {
		like.source = r.To.Addr() // each subnet of a link has its own address to masquerade with
	}
	return maphash.Comparable(c.seed, like)
}

// numberOfHost stands for a gateway, or the far end of a tunnel, which may be zero.
func (c *classifier) numberOfHost(state *routing.State, a netip.Addr) uint64 {
	if !a.IsValid() {
		return 0
	}
	return maphash.Comparable(c.seed, [2]uint64{c.addressClass(a), uint64(netfilter.WayFromNode(state, a).Hop.Link)})
}
