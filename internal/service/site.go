package service

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/inet"
)

// Facts is what has been learnt about the node and its kube-proxy.
type Facts struct {
	Proxy Proxy
	// Node is nil until the API has given it.
	Node *Node
	// Addresses lists the node's own addresses, of both families.
	Addresses []netip.Addr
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
	// LoopbackTwin is the one of them whose NodePorts 127.0.0.1 must serve too, or zero.
	LoopbackTwin netip.Addr
	// Local lists the addresses that are taken to be the node's. Service
	// addresses that some program has bound to an interface are left out.
	Local []netip.Addr
	// Pods says how kube-proxy recognises pods.
	Pods     PodSources
	PodCIDRs []netip.Prefix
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
// kernel's rules restrict NodePorts, and is used if kube-proxy's own list is unknown.
func NewSite(f inet.Family, mode Mode, facts Facts, gates []netip.Addr) Site {
	s := Site{Family: f, Mode: mode, behaviours: facts.Proxy.behaviours(mode)}
	var named []netip.Addr
	if facts.Node != nil {
		s.Zone, named = facts.Node.Zone, ofFamily(f, facts.Node.Addresses)
	}
	own := ofFamily(f, facts.Addresses)
	s.NodeAddr = slices.Concat(named, own, gates, []netip.Addr{Placeholder(f)})[0]

	config := facts.Proxy.Config
	if facts.Proxy.Mode != "" && facts.Proxy.Mode != mode {
		config = nil // these rules were written under another configuration
	}
	s.NodePortAddrs = s.nodePortAddrs(config, facts.Proxy.Version, named, own, gates)
	s.Local = slices.Concat(named, s.NodePortAddrs, []netip.Addr{s.NodeAddr})
	if config != nil {
		s.podSources(config, facts.Node)
		cidrs := prefixesOfFamily(f, config.NodePortCIDRs)
		onLoopback := contains(cidrs, inet.Localhost()) || len(cidrs) == 0 && !config.NodePortPrimary
		if mode == ModeIPTables && f == inet.IPv4 && onLoopback && !config.NoLocalhostNodePorts && len(s.NodePortAddrs) > 0 {
			s.LoopbackTwin = s.NodePortAddrs[0]
		}
		if mode == ModeIPVS {
			s.Excluded = config.ExcludeCIDRs
		}
	}
	return s
}

func (s *Site) nodePortAddrs(config *ProxyConfig, version Version, named, own, gates []netip.Addr) []netip.Addr {
	// IPVS mode has a virtual server for each address, while the others match any local one.
	everywhere := []netip.Addr{s.NodeAddr}
	if s.Mode == ModeIPVS {
		everywhere = own
	}
	if config == nil {
		if gates != nil {
			return gates
		}
		return everywhere
	}
	var addrs []netip.Addr
	primary := config.NodePortPrimary || s.Mode == ModeNFTables && len(config.NodePortCIDRs) == 0 && version.Minor != 29
	cidrs := prefixesOfFamily(s.Family, config.NodePortCIDRs)
	switch {
	case primary || len(cidrs) == 0 && s.Mode == ModeNFTables && version.Minor == 30:
		addrs = slices.Clone(named[:min(len(named), 1)])
	case len(cidrs) == 0:
		return everywhere
	}
	if slices.ContainsFunc(cidrs, func(p netip.Prefix) bool { return p.Bits() == 0 }) {
		return everywhere
	}
	for _, a := range own {
		if contains(cidrs, a) && !slices.Contains(addrs, a) && (len(addrs) < maxNodePortAddrs || s.Mode == ModeIPVS) {
			addrs = append(addrs, a)
		}
	}
	return addrs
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
	return s.Family == t.Family && s.Mode == t.Mode && s.Zone == t.Zone && s.NodeAddr == t.NodeAddr && s.Pods == t.Pods && s.LoopbackTwin == t.LoopbackTwin &&
		slices.Equal(s.NodePortAddrs, t.NodePortAddrs) && slices.Equal(s.Local, t.Local) && slices.Equal(s.PodCIDRs, t.PodCIDRs) &&
		slices.Equal(s.Excluded, t.Excluded) && slices.Equal(s.behaviours, t.behaviours)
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
