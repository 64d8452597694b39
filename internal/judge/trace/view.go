package trace

import (
	"cmp"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// view is the [netfilter.Source] for the verdict. It skips the rules that can't
// match, and notes everything that an evaluation has looked at.
type view struct {
	*Tracer
	purpose   purpose
	evaluator netfilter.Evaluator

	// These describe the question in hand. clients is nil for the node's own.
	to      service.Frontend
	origin  service.Origin
	clients *netipx.IPSet
	// alone leaves out other programs' NAT, and toNode is as in [Connection].
	alone, toNode bool

	reads
	// set stands for the set that was given out last. While notesSources is set, its ranges of clients are noted.
	set          dep
	notesSources bool
	sourceRanges []netipx.IPRange

	// These only save allocations and lookups. ownSource is the address that the node sends to the frontend from.
	opened     []opened
	nextOpened int
	ownSource  netip.Addr
	empty      ruleset.Chain
	ipset      [1]*ruleset.Set
	key        []byte
	shapeKeys  shapeKeys
}

// Open is part of [netfilter.Source].
func (v *view) Open(f, caller *netfilter.Frame, name string, p *netfilter.Packet) bool {
	id, from := f.Table.ID, otherProgram
	if caller != nil {
		from = owner(caller.Label)
	}
	if chain := v.reopen(f.Table, name); chain != nil && from.isProxy() {
		f.Chain, f.Label, f.Splits = chain, uint8(oneService), true
		return true
	}
	c := v.callee(f.Table, name, from)
	f.Chain, f.Label, f.Splits = c.chain, uint8(c.owner), c.owner.isProxy()
	onlyProxy := v.purpose == forProxy && (!f.Base.NAT || v.alone)
	switch {
	case c.owner == otherBackend && v.purpose == forProxy, c.owner == otherProgram && onlyProxy && caller != nil:
		f.Chain = &v.empty
		return true
	case v.purpose == forProxy && f.Base.NAT && f.Base.Hook == ruleset.Postrouting && !p.IsTranslated():
		f.Chain, f.IgnorePolicy = &v.empty, true // only what has been translated needs masquerading
		return true
	case c.chain == nil:
		v.depend(orderDep(id, name))
		f.Chain = &v.empty
		return v.purpose == forProxy || c.owner != otherProgram
	case c.owner == oneService:
		v.depend(orderDep(id, name))
		v.opened = append(v.opened[:v.nextOpened], opened{f.Table, c.chain})
		v.nextOpened++
		v.noteRules(f, p)
		return true
	}
	x := c.index
	if x == nil || v.purpose == forBlocks && c.owner != allServices {
		x = v.indexOf(id, c.chain, v.purpose)
	}
	v.pick(f, x, p)
	if c.owner == otherProgram && v.purpose == forProxy {
		f.IgnorePolicy = onlyProxy || !f.Base.Redirects()
		if v.alone {
			f.Only = x.toProxy
		}
	}
	if x.readsMore || v.isToFrontend(p) {
		v.noteRules(f, p)
	}
	return true
}

// opened is a chain of one Service's that the trace of the frontend in hand has looked at.
type opened struct {
	table *ruleset.Table
	chain *ruleset.Chain
}

// reopen returns such a chain if it is the next that an earlier client's packet entered. Most enter the same ones.
func (v *view) reopen(table *ruleset.Table, name string) *ruleset.Chain {
	if v.nextOpened == len(v.opened) {
		return nil
	}
	next := v.opened[v.nextOpened]
	if next.table != table || next.chain.Name != name {
		return nil
	}
	v.nextOpened++
	return next.chain
}

// aim starts the questions about a frontend.
func (v *view) aim(to service.Frontend) {
	v.to, v.opened, v.nextOpened, v.ownSource = to, v.opened[:0], 0, netip.Addr{}
}

// pick leaves in f.Only the rules of an indexed chain that a packet must be tested against.
func (v *view) pick(f *netfilter.Frame, x *index, p *netfilter.Packet) {
	v.depend(x.whole)
	narrows := owner(f.Label) == otherProgram
	if p.Dst.Any || p.Dst.Ports.From != p.Dst.Ports.To || !p.Dst.Addr.IsValid() { // there is no key to look up
		v.depend(x.order)
		switch {
		case v.purpose == forProxy && narrows:
			f.Only = x.toProxy
		case narrows && len(x.chain.Rules) > fewRules && p.Role == netfilter.Reply && p.Tunnel == nil:
			f.Only = x.narrow(passageOf(p, v.clients), true)
		}
		return
	}
	wild := x.wild
	if narrows && len(wild) > fewRules {
		wild = x.narrow(passageOf(p, v.clients), false)
	}
	if v.isToFrontend(p) {
		v.ask(question{index: x})
	}
	keyed := v.keyedFor(x, p.Dst.AddrPort(), p.Protocol)
	if len(keyed) == 0 && len(wild) > 0 {
		f.Only = wild
		return
	}
	f.Room = slices.Grow(f.Room[:0], 1)
	for _, k := range keyed {
		before, _ := slices.BinarySearch(wild, k.at())
		f.Room, wild = append(append(f.Room, wild[:before]...), k.at()), wild[before:]
	}
	f.Room = append(f.Room, wild...)
	f.Only = f.Room
}

func (v *view) keyedFor(x *index, to netip.AddrPort, protocol inet.Protocol) (keyed []keyedRule) {
	last := &v.shapeKeys
	if last.to != to || last.protocol != protocol {
		last.to, last.protocol = to, protocol
		for i := range last.keys {
			last.keys[i] = x.shapes[i].key(to.Addr(), protocol, to.Port())
		}
	}
	for i, s := range x.shapes {
		var key dep
		if i < len(last.keys) {
			key = last.keys[i]
		} else {
			key = s.key(to.Addr(), protocol, to.Port())
		}
		if v.depend(key); x.counts[i] == 0 {
			continue
		}
		switch found := x.find(key); {
		case len(keyed) == 0:
			keyed = found
		case len(found) > 0:
			// The order between keys is in no key's digest.
			v.depend(x.order)
			keyed = slices.Concat(keyed, found)
			slices.SortFunc(keyed, func(a, b keyedRule) int { return cmp.Compare(a.at(), b.at()) })
			keyed = slices.CompactFunc(keyed, func(a, b keyedRule) bool { return a.at() == b.at() })
		}
	}
	return keyed
}

// Set is part of [netfilter.Source].
func (v *view) Set(table *ruleset.Table, name string) *ruleset.Set {
	set := table.Sets.Get(name)
	v.set = setDep(table.ID, name)
	own := v.ownership.Uses(table.ID)
	if set == nil || set.Interval || set.Unread || !own {
		v.depend(v.set)
	}
	switch {
	case set == nil && own:
		return &ruleset.Set{}
	case set == nil || set.Unread:
		return nil
	}
	return set
}

// IPSet is part of [netfilter.Source]. Only kube-proxy's own are known, in IPVS mode.
func (v *view) IPSet(name string) []*ruleset.Set {
	if v.ipset[0] = v.ipvsSet(name); v.ipset[0] == nil {
		return nil
	}
	return v.ipset[:]
}

// ipvsSet returns a set of the table that stands for IPVS, or nil.
func (v *view) ipvsSet(name string) (set *ruleset.Set) {
	if v.ipvs != nil {
		set = v.ipvs.Sets.Get(name)
	}
	if v.set = setDep(v.ipvsID, name); set == nil || set.Interval {
		v.depend(v.set)
	}
	return set
}

// Find is part of [netfilter.Source].
func (v *view) Find(set *ruleset.Set, fields []ruleset.Field, key []byte) *ruleset.Element {
	if v.purpose == forProxy {
		v.noteLookup(set, fields, key)
	}
	return set.Find(fields, key)
}

// Local is part of [netfilter.Source]. To kube-proxy's rules, a Service's address that some
// other program has bound to an interface is not the node's, so that no NodePort is expected on it.
func (v *view) Local(a netip.Addr) netfilter.Answer {
	switch isFrontend := a == v.to.Addr; {
	case a.IsLoopback() || slices.Contains(v.site.Local, a), isFrontend && (v.toNode || v.isBound(a)):
		return netfilter.Yes
	case isFrontend && v.purpose == forProxy:
		return netfilter.No
	}
	return netfilter.Maybe
}

func (v *view) inIPVSSet(name string, key ruleset.Key, fields ...ruleset.Field) bool {
	set := v.ipvsSet(name)
	v.key = key.Append(v.key[:0], fields)
	v.depend(elementDep(v.key))
	return set != nil && set.Find(fields, v.key) != nil
}

func (v *view) hasVirtualServer(to netip.AddrPort) bool {
	key := ruleset.Key{Dst: to.Addr(), Protocol: v.to.Protocol, Port: to.Port()}
	return v.inIPVSSet(dataplane.IPVSServers, key, ruleset.FieldDst, ruleset.FieldProtocol, ruleset.FieldPort)
}

// isBound reports whether an address is the node's in IPVS mode, which binds each Service's.
func (v *view) isBound(a netip.Addr) bool {
	return v.site.Mode == service.ModeIPVS && v.inIPVSSet(dataplane.IPVSAddresses, ruleset.Key{Dst: a}, ruleset.FieldDst)
}

// nodeSource returns the address from which kube-proxy's rules expect the node to send to a frontend.
func (v *view) nodeSource(to netip.Addr) netip.Addr {
	if to.IsLoopback() || v.isBound(to) { // a local address is its own source
		return to
	}
	return v.site.NodeAddr
}

// ref returns a step's rule, and has the trace repeated if that moves.
func (v *view) ref(s *netfilter.Step) *ruleset.RuleRef {
	v.depend(placeDep(s.Table.ID, s.Chain.Name))
	return new(s.Ref())
}
