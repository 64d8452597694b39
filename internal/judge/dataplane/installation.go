package dataplane

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Installation is one backend's tables for one family.
type Installation struct {
	Backend Backend
	// Tables follows [Backend.Tables], with nil for one that is absent.
	Tables []*ruleset.Table
}

// Find picks a backend's tables.
func Find(backend Backend, f inet.Family, all []*ruleset.Table) Installation {
	in := Installation{Backend: backend}
	for _, id := range backend.Tables(f) {
		var found *ruleset.Table
		if i := slices.IndexFunc(all, func(t *ruleset.Table) bool { return t.ID == id }); i >= 0 {
			found = all[i]
		}
		in.Tables = append(in.Tables, found)
	}
	return in
}

// The places of an iptables backend's tables in [Installation.Tables].
const natAt, filterAt = 0, 1

func (in Installation) chain(table int, name string) *ruleset.Chain {
	if table >= len(in.Tables) || in.Tables[table] == nil {
		return nil
	}
	return in.Tables[table].Chains.Get(name)
}

// Dispatch returns the chain that sorts packets by destination, or nil.
func (in Installation) Dispatch() *ruleset.Chain { return in.chain(0, in.Backend.DispatchChain()) }

// KubeletChain returns the filter chain that the kubelet writes, and kube-proxy only sometimes, or nil.
func (in Installation) KubeletChain() *ruleset.Chain { return in.chain(filterAt, kubeletFirewallChain) }

// Present reports whether kube-proxy has, or had, its rules here.
func (in Installation) Present() bool {
	if !in.Backend.IPTables() {
		return len(in.Tables) > 0 && in.Tables[0] != nil
	}
	if !in.ServesIPVS() {
		return in.Dispatch() != nil || in.chain(filterAt, servicesChain) != nil
	}
	// IPVS mode takes the nat chain over, but leaves iptables mode's rejects where they are.
	return slices.ContainsFunc([]string{servicesChain, externalServicesChain}, func(name string) bool {
		c := in.chain(filterAt, name)
		return c != nil && len(c.Rules) > 0
	})
}

// ServesIPVS reports whether these are the iptables tables in which IPVS mode masquerades and filters.
func (in Installation) ServesIPVS() bool {
	hasChain := in.chain(natAt, ipvsNodePortChain) != nil || in.chain(filterAt, ipvsNodePortChain) != nil
	if !in.Backend.IPTables() || !hasChain {
		return false
	}
	c := in.Dispatch()
	return c == nil || !slices.ContainsFunc(c.Rules, func(r ruleset.Rule) bool {
		target, _ := ruleset.Target(r.Action)
		return target == nodePortsChain || iptablesRole(target) == PerService
	})
}

// HasServiceChains reports whether any chain, even an emptied one, shows that the family has had Services.
func (in Installation) HasServiceChains() bool { return in.hasServiceChain(0) }

// HasServiceRules reports whether any Service's chain holds a rule.
func (in Installation) HasServiceRules() bool { return in.hasServiceChain(1) }

func (in Installation) hasServiceChain(minRules int) bool {
	if len(in.Tables) == 0 || in.Tables[0] == nil {
		return false
	}
	for name, c := range in.Tables[0].Chains.All() {
		if RoleOf(in.Tables[0].ID, name) == PerService && len(c.Rules) >= minRules {
			return true
		}
	}
	// A map that many Services share stands in for their chains.
	for _, set := range in.Tables[0].Sets.All() {
		for e := range set.Elements() {
			if _, translates := e.Action.(ruleset.DNAT); translates {
				return true
			}
		}
	}
	return false
}

// NodePortGates returns, sorted, the addresses to which the rules restrict NodePorts, or nil if they don't.
func (in Installation) NodePortGates() []netip.Addr {
	c := in.Dispatch()
	if c == nil {
		return nil
	}
	var gates []netip.Addr
	for i := range c.Rules {
		r := &c.Rules[i]
		if r.Action == ruleset.Jump(nodePortsChain) {
			if d := r.Destination(); d.Prefix.IsSingleIP() {
				gates = append(gates, d.Prefix.Addr())
			}
		}
		if dispatch, ok := r.Action.(*ruleset.Dispatch); !ok || slices.Contains(dispatch.Fields, ruleset.FieldDst) {
			continue
		}
		for _, term := range r.Terms {
			if test, ok := term.(*ruleset.InSet); ok && !test.Not && in.Tables[0].Sets.Get(test.Set.Name) != nil {
				gates = slices.Grow(gates, 1) // an empty set restricts them to nothing
				for e := range in.Tables[0].Sets.Get(test.Set.Name).Elements() {
					gates = append(gates, ruleset.ParseKey(test.Fields, e.Key).Dst)
				}
			}
		}
	}
	family := in.Tables[0].ID.Family
	gates = slices.DeleteFunc(gates, func(a netip.Addr) bool { return !a.IsGlobalUnicast() || !family.Has(a) })
	slices.SortFunc(gates, netip.Addr.Compare)
	return gates
}

// Ownership says which chains are one backend's.
type Ownership struct {
	Backend Backend
	// withLegacy and withNFT tell which iptables backends hold IPVS mode's chains.
	withLegacy, withNFT bool
}

// OwnershipOf works out a backend's chains among a family's tables.
func OwnershipOf(backend Backend, f inet.Family, all []*ruleset.Table) Ownership {
	serves := func(b Backend) bool { return backend == BackendIPVS && Find(b, f, all).ServesIPVS() }
	return Ownership{backend, serves(BackendLegacy), serves(BackendIPTNFT)}
}

// Uses reports whether the backend keeps chains in a table.
func (o Ownership) Uses(id ruleset.TableID) bool {
	b := BackendOf(id)
	return b == o.Backend || b == BackendLegacy && o.withLegacy || b == BackendIPTNFT && o.withNFT
}

// Owns reports whether a chain with a role is the backend's. Another of kube-proxy's is a leftover.
func (o Ownership) Owns(id ruleset.TableID, chain string, role Role) bool {
	switch {
	case role == Foreign || !o.Uses(id):
		return false
	case BackendOf(id) == o.Backend:
		return role != ForIPVS
	}
	switch chain {
	case postroutingChain, markMasquerade, ForwardChain, proxyFirewallChain, kubeletFirewallChain:
		return true
	}
	return role == ForIPVS || chain == servicesChain && id.Name == NATTable
}
