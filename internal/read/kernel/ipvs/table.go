package ipvs

import (
	"math"
	"slices"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/ipset"
)

func byAddress() []ruleset.Field { return []ruleset.Field{ruleset.FieldDst} }

func byFrontend() []ruleset.Field {
	return []ruleset.Field{ruleset.FieldDst, ruleset.FieldProtocol, ruleset.FieldPort}
}

// Table expresses the state as a table, so that it is traced like any other: after every NAT chain, a
// packet for a local address is looked up among the virtual servers. The ipsets are among its sets.
// Whatever is unchanged from previous, which may be nil, is shared with it;
// if that is everything, the result is previous.
func (s State) Table(f inet.Family, previous *ruleset.Table) *ruleset.Table {
	if previous == nil {
		previous = skeleton(f)
	}
	var addresses, servers []ruleset.Element
	for _, a := range s.Local {
		if f.Has(a) {
			addresses = append(addresses, ruleset.Element{Key: string(ruleset.Key{Dst: a}.Append(nil, byAddress()))})
		}
	}
	for _, v := range s.Servers {
		if key := (ruleset.Key{Dst: v.Address.Addr(), Protocol: v.Protocol, Port: v.Address.Port()}); f.Has(key.Dst) {
			servers = append(servers, ruleset.Element{Key: string(key.Append(nil, byFrontend())), Action: v.balance()})
		}
	}
	sets, wanted, changed := previous.Sets.Edit(), map[string]bool{}, false
	put := func(empty ruleset.Set, name string, elements []ruleset.Element) *ruleset.Set {
		empty.Name, wanted[name] = name, true
		old := previous.Sets.Get(name)
		set := fill(&empty, elements, old)
		if set != old {
			sets.Put(set)
			changed = true
		}
		return set
	}
	for _, saved := range s.IPSets {
		layout, elements := ipset.Elements(saved)
		if layout == nil {
			continue
		}
		set := put(*layout, saved.Name, elements)
		if saved.Index == nil {
			continue
		}
		// Rules refer to an ipset by its number.
		numbered := *set
		numbered.Name, numbered.CopyOf = ruleset.IPSetNumber(*saved.Index), set.Name
		wanted[numbered.Name] = true
		old := previous.Sets.Get(numbered.Name)
		if old == nil || old.CopyOf != set.Name || previous.Sets.Get(set.Name) != set {
			sets.Put(&numbered)
			changed = true
		}
	}
	put(ruleset.Set{}, dataplane.IPVSAddresses, addresses)
	put(ruleset.Set{}, dataplane.IPVSServers, servers)
	for name := range previous.Sets.All() {
		if !wanted[name] {
			sets.Delete(name)
			changed = true
		}
	}
	if !changed {
		return previous
	}
	return &ruleset.Table{ID: previous.ID, Chains: previous.Chains, Sets: sets.Freeze()}
}

func skeleton(f inet.Family) *ruleset.Table {
	addresses := ruleset.Lookup{Fields: byAddress(), Set: ruleset.SetRef{Name: dataplane.IPVSAddresses}}
	servers := ruleset.Lookup{Fields: byFrontend(), Set: ruleset.SetRef{Name: dataplane.IPVSServers}}
	lookup := ruleset.Rule{
		Terms: []ruleset.Term{&ruleset.InSet{Lookup: addresses}}, Action: &ruleset.Dispatch{Lookup: servers},
	}
	t := &ruleset.Table{ID: dataplane.BackendIPVS.Tables(f)[0]}
	chains, dispatch := t.Chains.Edit(), dataplane.BackendIPVS.DispatchChain()
	chains.Put(&ruleset.Chain{Name: dispatch, Rules: []ruleset.Rule{lookup}})
	for _, hook := range []ruleset.Hook{ruleset.Prerouting, ruleset.Output} {
		chains.Put(&ruleset.Chain{
			Name:  hook.String(),
			Base:  &ruleset.Base{Hook: hook, Priority: math.MaxInt32, NAT: true},
			Rules: []ruleset.Rule{{Action: ruleset.Jump(dispatch)}},
		})
	}
	t.Chains = chains.Freeze()
	return t
}

// fill puts elements into an empty set, and returns it. It returns old, which may be nil, if that is the same.
func fill(empty *ruleset.Set, elements []ruleset.Element, old *ruleset.Set) *ruleset.Set {
	changed := old == nil || old.Interval != empty.Interval || !slices.Equal(old.Fields, empty.Fields)
	if changed {
		old = empty
	}
	keyed, wanted := old.Keyed.Edit(), make(map[string]bool, len(elements))
	for _, e := range elements {
		id := e.ID()
		wanted[id] = true
		if have := old.Keyed.Get(id); have == nil || !sameBalance(have.Action, e.Action) {
			keyed.Put(new(e))
			changed = true
		}
	}
	for id := range old.Keyed.All() {
		if !wanted[id] {
			keyed.Delete(id)
			changed = true
		}
	}
	if !changed {
		return old
	}
	empty.Keyed = keyed.Freeze()
	return empty
}

func sameBalance(x, y ruleset.Action) bool {
	a, _ := x.(*ruleset.Balance)
	b, _ := y.(*ruleset.Balance)
	return a == b || a != nil && b != nil && a.Affinity == b.Affinity && a.Skewed == b.Skewed &&
		slices.Equal(a.Servers, b.Servers) && slices.Equal(a.Weights, b.Weights)
}
