package service

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/routing"
)

// Facts is what has been learnt about the node and its kube-proxy.
type Facts struct {
	Proxy Proxy
	// Node is nil until the API has given it.
	Node *Node
	// Addresses lists the node's own addresses, of both families.
	Addresses []netip.Addr
	// Host is nil for saved rules.
	Host *network.Host
	// Earlier holds each family's site of the last comparison, or nil.
	Earlier inet.PerFamily[*Site]
}

// Site is what the service table of one family depends on, beside the Services.
type Site struct {
	Family inet.Family
	Mode   Mode
	Zone   string
	// NodeAddr is the source of the node's own traffic.
	NodeAddr netip.Addr
	// NodePortAddrs lists the addresses on which NodePorts are checked.
	NodePortAddrs []netip.Addr
	// Listeners holds all on which kube-proxy is set to serve NodePorts and healthCheckNodePorts.
	Listeners Listeners
	// LocalhostNodePortAddr is the one of them whose NodePorts 127.0.0.1 must serve too, or zero.
	LocalhostNodePortAddr netip.Addr
	// SpareNodePortAddrs lists the Service addresses on which IPVS mode serves NodePorts too,
	// because nodePortAddresses happens to cover them.
	SpareNodePortAddrs []netip.Addr
	// Unserved lists the addresses that nodePortAddresses covers, but that the node gained after kube-proxy
	// last looked. It doesn't watch addresses, and nothing in the API calls for them.
	Unserved []netip.Addr
	// Local lists the addresses that are taken to be the node's. Service
	// addresses that some program has bound to an interface are left out.
	Local []netip.Addr
	// Pods says how kube-proxy recognises pods.
	Pods     PodSources
	PodCIDRs []netip.Prefix
	// NodeCIDRs holds the range that the Node gives its pods, which a CNI is free to ignore.
	NodeCIDRs []netip.Prefix
	// ClusterCIDRs holds the range of all pods, if kube-proxy has been given it.
	ClusterCIDRs []netip.Prefix
	// broadcasts lists the broadcast addresses of the node's subnets. Only IPVS mode treats them differently.
	broadcasts []netip.Addr
	// MasqueradeAll is kube-proxy's setting, or false if that is unknown.
	MasqueradeAll bool
	// Excluded holds the virtual servers that IPVS mode leaves to others.
	Excluded   []netip.Prefix
	behaviours []behaviour
}

// PodSources is a way to tell pods' traffic from the rest.
type PodSources uint8

// The ways.
const (
	PodsUnknown PodSources = iota
	PodsByAddress
	PodsByInterface
)

// Listeners is some of the node's addresses.
type Listeners struct {
	// All stands for every one but loopback.
	All  bool
	Some []netip.Addr
}

// Has reports whether an address of the node's is among them.
func (l Listeners) Has(a netip.Addr) bool {
	return l.All && !a.IsLoopback() || slices.Contains(l.Some, a)
}

// maxNodePortAddrs bounds the work on a node with an address for each pod.
const maxNodePortAddrs = 8

// Placeholder is the address that stands for a node whose own is unknown.
func Placeholder(f inet.Family) netip.Addr {
	if f == inet.IPv4 {
		return netip.AddrFrom4([4]byte{192, 0, 0, 8}) // the dummy address of RFC 7600
	}
	return netip.AddrFrom16([16]byte{0: 0x01, 15: 1}) // in the discard prefix of RFC 6666
}

// NewSite works out a family's site. gates lists the addresses to which the
// kernel's rules restrict NodePorts, and is nil if they don't.
func NewSite(f inet.Family, mode Mode, facts Facts, gates []netip.Addr) Site {
	s := Site{Family: f, Mode: mode, behaviours: facts.Proxy.behaviours(mode)}
	config := facts.Proxy.Config
	if facts.Proxy.Mode != "" && facts.Proxy.Mode != mode {
		config = nil // these rules were written under another configuration
	}
	var named []netip.Addr
	if facts.Node != nil {
		s.Zone, named = facts.Node.Zone, ofFamily(f, facts.Node.Addresses)
		s.NodeCIDRs = prefixesOfFamily(f, facts.Node.PodCIDRs)
	}
	if state := facts.Host.Of(f).Routes(); state != nil && mode == ModeIPVS {
		for i := range state.Routes {
			if route := &state.Routes[i]; route.Kind == routing.Broadcast && !route.To.Addr().IsLoopback() {
				s.broadcasts = append(s.broadcasts, route.To.Addr())
			}
		}
	}
	own := ofFamily(f, facts.Addresses)
	// A bind address takes the place of the node's primary one: see detectNodeIPs in
	// https://github.com/kubernetes/kubernetes/blob/v1.30.3/cmd/kube-proxy/app/server.go.
	primary := named[:min(len(named), 1)]
	if config != nil && f.Has(config.BindAddress) && !config.BindAddress.IsUnspecified() {
		primary = slices.DeleteFunc([]netip.Addr{config.BindAddress}, netip.Addr.IsLoopback)
	}
	s.NodeAddr = slices.Concat(primary, named, own, gates, []netip.Addr{Placeholder(f)})[0]

	if config == nil {
		s.NodePortAddrs = s.guessNodePortAddrs(facts, named, own, gates)
	} else {
		s.NodePortAddrs = s.nodePortAddrs(config, facts.Proxy.Version, primary, own)
		s.configure(config, facts, slices.Concat(primary, named), gates)
	}
	s.Listeners.Some = slices.Concat(s.NodePortAddrs, s.Unserved)
	s.Local = slices.Concat(named, s.Listeners.Some, []netip.Addr{s.NodeAddr})
	return s
}

// everywhere notes that NodePorts are unrestricted, and returns the addresses on which they are checked.
// IPVS mode has a virtual server for each address, while the others match any local one.
func (s *Site) everywhere(own []netip.Addr) []netip.Addr {
	if s.Listeners.All = true; s.Mode == ModeIPVS {
		return own
	}
	return []netip.Addr{s.NodeAddr}
}

// guessNodePortAddrs accepts any restriction that some setting would call for. None leaves a node
// that has an address of the family without NodePorts, or serves them only on addresses that it lacks.
func (s *Site) guessNodePortAddrs(facts Facts, named, own, gates []netip.Addr) []netip.Addr {
	if gates == nil {
		return s.everywhere(own)
	}
	if len(own) > 0 {
		gates = slices.DeleteFunc(slices.Clone(gates), func(a netip.Addr) bool {
			return !slices.Contains(own, a) && !slices.Contains(named, a)
		})
	}
	if len(gates) > 0 || facts.Node != nil && len(named) == 0 {
		return gates
	}
	return []netip.Addr{s.NodeAddr}
}

func (s *Site) nodePortAddrs(config *ProxyConfig, version Version, primary, own []netip.Addr) []netip.Addr {
	var addrs []netip.Addr
	byDefault := s.Mode == ModeNFTables && len(config.NodePortCIDRs) == 0 && version.Minor != 29
	cidrs := prefixesOfFamily(s.Family, config.NodePortCIDRs)
	switch {
	case slices.ContainsFunc(cidrs, func(p netip.Prefix) bool { return p.Bits() == 0 }):
		return s.everywhere(own)
	case config.NodePortPrimary || byDefault || len(cidrs) == 0 && s.Mode == ModeNFTables && version.Minor == 30:
		addrs = slices.Clone(primary)
	case len(cidrs) == 0:
		return s.everywhere(own)
	}
	for _, a := range own {
		if contains(cidrs, a) && !slices.Contains(addrs, a) && (len(addrs) < maxNodePortAddrs || s.Mode == ModeIPVS) {
			addrs = append(addrs, a)
		}
	}
	return addrs
}

// configure applies the rest of kube-proxy's settings.
func (s *Site) configure(config *ProxyConfig, facts Facts, named, gates []netip.Addr) {
	s.podSources(config, facts.Node)
	s.MasqueradeAll, s.ClusterCIDRs = config.MasqueradeAll, prefixesOfFamily(s.Family, config.ClusterCIDRs)
	cidrs := prefixesOfFamily(s.Family, config.NodePortCIDRs)
	restricted := len(cidrs) > 0 && !slices.ContainsFunc(cidrs, func(p netip.Prefix) bool { return p.Bits() == 0 })
	switch stack := facts.Host.Of(s.Family); {
	case s.Mode == ModeIPVS: // it looks at the addresses in every sync
		if s.Excluded = config.ExcludeCIDRs; restricted && stack != nil {
			s.SpareNodePortAddrs = slices.DeleteFunc(slices.Clone(stack.Bound), func(a netip.Addr) bool {
				return !contains(cidrs, a)
			})
		}
	case restricted:
		s.setAsideNewAddrs(named, gates, facts.Earlier[s.Family])
	}
	onLoopback := contains(cidrs, inet.Localhost()) || len(cidrs) == 0 && !config.NodePortPrimary
	if s.Mode == ModeIPTables && s.Family == inet.IPv4 && onLoopback && !config.NoLocalhostNodePorts &&
		len(s.NodePortAddrs) > 0 {
		s.LocalhostNodePortAddr = s.NodePortAddrs[0]
	}
}

// setAsideNewAddrs moves to Unserved the addresses that only the kernel knows, such as a floating one, for
// as long as the rules have never served them. Without an earlier site, rules that serve no address at all
// are taken for damaged.
func (s *Site) setAsideNewAddrs(named, gates []netip.Addr, earlier *Site) {
	served := func(a netip.Addr) bool { return slices.Contains(gates, a) }
	if earlier == nil && !slices.ContainsFunc(s.NodePortAddrs, served) {
		return
	}
	s.NodePortAddrs = slices.DeleteFunc(s.NodePortAddrs, func(a netip.Addr) bool {
		if served(a) || slices.Contains(named, a) || earlier != nil && slices.Contains(earlier.NodePortAddrs, a) {
			return false
		}
		s.Unserved = append(s.Unserved, a)
		return true
	})
}

func (s *Site) podSources(config *ProxyConfig, node *Node) {
	var cidrs []netip.Prefix
	switch config.DetectLocal {
	case DetectBridge, DetectInterfacePrefix:
		s.Pods = PodsByInterface
		return
	case DetectClusterCIDR:
		cidrs = config.ClusterCIDRs
	case DetectNodeCIDR:
		if node == nil {
			return
		}
		cidrs = node.PodCIDRs
	default:
		return
	}
	cidrs = prefixesOfFamily(s.Family, cidrs)
	s.Pods, s.PodCIDRs = PodsByAddress, cidrs[:min(len(cidrs), 1)]
}

// Equal reports whether two sites give the same tables.
func (s Site) Equal(t Site) bool {
	return s.Family == t.Family && s.Mode == t.Mode && s.Zone == t.Zone && s.NodeAddr == t.NodeAddr &&
		s.Pods == t.Pods && s.LocalhostNodePortAddr == t.LocalhostNodePortAddr && s.MasqueradeAll == t.MasqueradeAll &&
		slices.Equal(s.NodePortAddrs, t.NodePortAddrs) && slices.Equal(s.SpareNodePortAddrs, t.SpareNodePortAddrs) &&
		s.Listeners.All == t.Listeners.All && slices.Equal(s.Unserved, t.Unserved) && slices.Equal(s.Local, t.Local) &&
		slices.Equal(s.PodCIDRs, t.PodCIDRs) && slices.Equal(s.NodeCIDRs, t.NodeCIDRs) &&
		slices.Equal(s.ClusterCIDRs, t.ClusterCIDRs) && slices.Equal(s.Excluded, t.Excluded) &&
		slices.Equal(s.broadcasts, t.broadcasts) && slices.Equal(s.behaviours, t.behaviours)
}

// isOneHost reports whether an address can stand for one host, as seen from others. The API accepts the rest too.
func (s Site) isOneHost(a netip.Addr) bool {
	return (a.IsGlobalUnicast() || a.IsLinkLocalUnicast()) && !slices.Contains(s.broadcasts, a)
}

// Excludes reports whether kube-proxy leaves an address to other programs.
func (s Site) Excludes(a netip.Addr) bool { return contains(s.Excluded, a) }

func ofFamily(f inet.Family, addrs []netip.Addr) []netip.Addr {
	return slices.DeleteFunc(slices.Clone(addrs), func(a netip.Addr) bool { return !f.Has(a) })
}

func prefixesOfFamily(f inet.Family, prefixes []netip.Prefix) []netip.Prefix {
	return slices.DeleteFunc(slices.Clone(prefixes), func(p netip.Prefix) bool { return !f.Has(p.Addr()) })
}

func contains(prefixes []netip.Prefix, a netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(a) })
}
