package ipvs

import (
	"cmp"
	"math"
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/ipset"
)

// State is what IPVS mode keeps outside iptables for one family, in a form that can be saved as JSON.
type State struct {
	// Local lists the addresses of every interface. Only a packet for one of them reaches IPVS.
	Local   []netip.Addr    `json:"local_addresses"`
	Servers []VirtualServer `json:"virtual_servers"`
	IPSets  []ruleset.IPSet `json:"ipsets"`
}

// VirtualServer is one frontend.
type VirtualServer struct {
	Address  netip.AddrPort `json:"address"`
	Protocol inet.Protocol  `json:"protocol"`
	// Real lists, in order, the real servers that get new connections.
	Real []netip.AddrPort `json:"real_servers,omitempty"`
	// Weights follows Real. It is nil if they are equal, or the scheduler ignores them.
	Weights         []uint32 `json:"weights,omitempty"`
	AffinitySeconds uint32   `json:"affinity_seconds,omitempty"`
	// NotNAT is set when some real server is reached by tunnel or direct routing.
	NotNAT bool `json:"not_nat,omitempty"`
}

func (v VirtualServer) balance() *ruleset.Balance {
	b := &ruleset.Balance{Servers: v.Real, Affinity: time.Duration(v.AffinitySeconds) * time.Second, Skewed: v.NotNAT}
	if len(v.Weights) == len(v.Real) { // a file may have been edited
		b.Weights = v.Weights
	}
	return b
}

// Save is the reverse of [State.Table]. Its lists are sorted.
func Save(t *ruleset.Table) State {
	var s State
	indexes := map[string]*uint16{}
	for index := range uint16(math.MaxUint16) {
		if set := t.Sets.Get(ruleset.IPSetNumber(index)); set != nil {
			indexes[set.CopyOf] = &index
		}
	}
	for name, set := range t.Sets.All() {
		switch {
		case name == dataplane.IPVSAddresses:
			for e := range set.Elements() {
				s.Local = append(s.Local, ruleset.ParseKey(byAddress(), e.Key).Dst)
			}
		case name == dataplane.IPVSServers:
			for e := range set.Elements() {
				key, b := ruleset.ParseKey(byFrontend(), e.Key), e.Action.(*ruleset.Balance)
				s.Servers = append(s.Servers, VirtualServer{
					Address: netip.AddrPortFrom(key.Dst, key.Port), Protocol: key.Protocol, Real: b.Servers,
					Weights: b.Weights, AffinitySeconds: uint32(b.Affinity / time.Second), NotNAT: b.Skewed,
				})
			}
		case set.CopyOf == "":
			saved := ipset.FromRuleset(set)
			saved.Name, saved.Index = name, indexes[name]
			s.IPSets = append(s.IPSets, saved)
		}
	}
	slices.SortFunc(s.Local, netip.Addr.Compare)
	slices.SortFunc(s.Servers, func(a, b VirtualServer) int {
		return cmp.Or(a.Address.Compare(b.Address), cmp.Compare(a.Protocol, b.Protocol))
	})
	slices.SortFunc(s.IPSets, func(a, b ruleset.IPSet) int { return cmp.Compare(a.Name, b.Name) })
	return s
}
