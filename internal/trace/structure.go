package trace

import (
	"fmt"
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/service"
)

// Installation is one backend's tables for one family.
type Installation struct {
	Backend ruleset.Backend
	// Tables follows [ruleset.Backend.Tables], with nil for one that is absent.
	Tables []*ruleset.Table
}

// Find picks a backend's tables.
func Find(backend ruleset.Backend, f inet.Family, all []*ruleset.Table) Installation {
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

func (in Installation) chain(table int, name string) *ruleset.Chain {
	if table >= len(in.Tables) || in.Tables[table] == nil {
		return nil
	}
	return in.Tables[table].Chains.Get(name)
}

func (in Installation) dispatch() *ruleset.Chain { return in.chain(0, in.Backend.DispatchChain()) }

// Present reports whether kube-proxy has, or had, its rules here.
func (in Installation) Present() bool {
	if !in.Backend.IPTables() {
		return len(in.Tables) > 0 && in.Tables[0] != nil
	}
	if !in.servesIPVS() {
		return in.dispatch() != nil || in.chain(1, "KUBE-SERVICES") != nil
	}
	// IPVS mode takes the nat chain over, but leaves iptables mode's rejects where they are.
	return slices.ContainsFunc([]string{"KUBE-SERVICES", "KUBE-EXTERNAL-SERVICES"}, func(name string) bool {
		c := in.chain(1, name)
		return c != nil && len(c.Rules) > 0
	})
}

// servesIPVS recognises the KUBE-SERVICES chain that IPVS mode writes for masquerading.
func (in Installation) servesIPVS() bool {
	const mostRules = 32
	c := in.dispatch()
	return c != nil && len(c.Rules) <= mostRules &&
		slices.ContainsFunc(c.Rules, func(r ruleset.Rule) bool { return r.Action == ruleset.Jump("KUBE-NODE-PORT") })
}

// KubeletSize returns the size of the filter chain that the kubelet writes, and kube-proxy only sometimes.
func (in Installation) KubeletSize() Size {
	var s Size
	s.add(in.chain(1, "KUBE-FIREWALL"), 1)
	return s
}

// Fault is damage that shows without the API. The zero value is none.
type Fault struct {
	Reason service.Reason
	Detail string
}

// Fault checks that there is a dispatch chain, and that packets from outside and
// from the node reach it. forwards tells whether any frontend is forwarded.
func (t *Tracer) Fault(in Installation, forwards bool) Fault {
	name := in.Backend.DispatchChain()
	if in.dispatch() == nil {
		return Fault{service.MissingService, "kube-proxy's rules are gone"}
	}
	for _, hook := range []ruleset.Hook{ruleset.Prerouting, ruleset.Output} {
		hooked := slices.ContainsFunc(t.stages[hook], func(s stage) bool {
			return s.table == in.Tables[0].ID && s.base.NAT && leadsTo(in.Tables[0], s.chain, name, map[string]bool{})
		})
		if !hooked {
			return Fault{service.Unhooked, fmt.Sprintf("nothing leads from the %v hook to chain %s", hook, name)}
		}
	}
	if !forwards && in.hasServiceChain(1) {
		return Fault{service.MissingService, fmt.Sprintf("chain %s leads to none of the Services' chains", name)}
	}
	return Fault{}
}

func leadsTo(table *ruleset.Table, from, to string, seen map[string]bool) bool {
	c := table.Chains.Get(from)
	if from == to || c == nil || seen[from] {
		return from == to
	}
	seen[from] = true
	jumpsThere := func(r ruleset.Rule) bool { target, _ := ruleset.Target(r.Action); return target == to }
	return slices.ContainsFunc(c.Rules, jumpsThere) || slices.ContainsFunc(c.Rules, func(r ruleset.Rule) bool {
		target, ok := ruleset.Target(r.Action)
		return ok && leadsTo(table, target, to, seen)
	})
}

// HasServiceChains reports whether any chain, even an emptied one, shows that the family has had Services.
func (in Installation) HasServiceChains() bool { return in.hasServiceChain(0) }

func (in Installation) hasServiceChain(minRules int) bool {
	if len(in.Tables) == 0 || in.Tables[0] == nil {
		return false
	}
	for name, c := range in.Tables[0].Chains.All() {
		if in.Tables[0].ID.Role(name) == ruleset.PerService && len(c.Rules) >= minRules {
			return true
		}
	}
	return false
}

// NodePortGates returns, sorted, the addresses to which the rules restrict NodePorts, or nil if they don't.
func (in Installation) NodePortGates() []netip.Addr {
	c := in.dispatch()
	if c == nil {
		return nil
	}
	var gates []netip.Addr
	for i := range c.Rules {
		r := &c.Rules[i]
		if r.Action == ruleset.Jump("KUBE-NODEPORTS") {
			if d := destinationOf(r); d.prefix.IsSingleIP() {
				gates = append(gates, d.prefix.Addr())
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
	gates = slices.DeleteFunc(gates, func(a netip.Addr) bool { return !a.IsGlobalUnicast() || !in.Tables[0].ID.Family.Has(a) })
	slices.SortFunc(gates, netip.Addr.Compare)
	return gates
}
