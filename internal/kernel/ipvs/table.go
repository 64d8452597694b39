package ipvs

import (
	"math"
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/ruleset"
)

const (
	addressSet = "local-addresses"
	serverMap  = "virtual-servers"
)

// buildTable expresses a family's IPVS state as a table, so that it is traced
// like any other: after every NAT chain, a packet for a local address is looked
// up among the virtual servers. It returns previous if nothing changed.
func buildTable(f inet.Family, servers map[ruleset.Key]*ruleset.Balance, local []netip.Addr, previous *ruleset.Table) *ruleset.Table {
	byAddress := []ruleset.Field{ruleset.FieldDst}
	byFrontend := []ruleset.Field{ruleset.FieldDst, ruleset.FieldProtocol, ruleset.FieldPort}
	if previous == nil {
		previous = skeleton(f, ruleset.Rule{
			Terms:  []ruleset.Term{&ruleset.InSet{Lookup: ruleset.Lookup{Fields: byAddress, Set: ruleset.SetRef{Name: addressSet}}}},
			Action: &ruleset.Dispatch{Lookup: ruleset.Lookup{Fields: byFrontend, Set: ruleset.SetRef{Name: serverMap}}},
		})
	}

	addresses, actions := map[string]*ruleset.Balance{}, map[string]*ruleset.Balance{}
	for _, a := range local {
		if f.Has(a) {
			addresses[string(ruleset.Key{Dst: a}.Append(nil, byAddress))] = nil
		}
	}
	for key, b := range servers {
		if f.Has(key.Dst) {
			actions[string(key.Append(nil, byFrontend))] = b
		}
	}
	oldAddresses, oldServers := previous.Sets.Get(addressSet), previous.Sets.Get(serverMap)
	newAddresses, newServers := updateSet(oldAddresses, addresses), updateSet(oldServers, actions)
	if newAddresses == oldAddresses && newServers == oldServers {
		return previous
	}
	sets := previous.Sets.Edit()
	sets.Set(addressSet, newAddresses)
	sets.Set(serverMap, newServers)
	return &ruleset.Table{ID: previous.ID, Chains: previous.Chains, Sets: sets.Freeze()}
}

func skeleton(f inet.Family, lookup ruleset.Rule) *ruleset.Table {
	t := &ruleset.Table{ID: ruleset.BackendIPVS.Tables(f)[0]}
	chains, dispatch := t.Chains.Edit(), ruleset.BackendIPVS.DispatchChain()
	chains.Set(dispatch, &ruleset.Chain{Name: dispatch, Rules: []ruleset.Rule{lookup}})
	for _, hook := range []ruleset.Hook{ruleset.Prerouting, ruleset.Output} {
		chains.Set(hook.String(), &ruleset.Chain{
			Name:  hook.String(),
			Base:  &ruleset.Base{Hook: hook, Priority: math.MaxInt32, NAT: true},
			Rules: []ruleset.Rule{{Action: ruleset.Jump(dispatch)}},
		})
	}
	t.Chains = chains.Freeze()
	return t
}

// updateSet returns old, which may be nil, if it holds exactly the wanted keys and values.
func updateSet(old *ruleset.Set, wanted map[string]*ruleset.Balance) *ruleset.Set {
	changed := old == nil
	if old == nil {
		old = &ruleset.Set{}
	}
	elements := old.Keyed.Edit()
	for key := range old.Keyed.All() {
		if _, ok := wanted[key]; !ok {
			elements.Set(key, nil)
			changed = true
		}
	}
	for key, b := range wanted {
		if e := old.Keyed.Get(key); e != nil && (b == nil || sameBalance(e.Action.(*ruleset.Balance), b)) {
			continue
		}
		e := &ruleset.Element{Key: key}
		if b != nil {
			e.Action = b
		}
		elements.Set(key, e)
		changed = true
	}
	if !changed {
		return old
	}
	return &ruleset.Set{Keyed: elements.Freeze()}
}

func sameBalance(a, b *ruleset.Balance) bool {
	return a.Affinity == b.Affinity && a.Skewed == b.Skewed && slices.Equal(a.Servers, b.Servers)
}
