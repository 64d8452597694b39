package service

import (
	"net/netip"
	"time"
)

// Mode is a kube-proxy mode.
type Mode string

// The modes. The zero Mode is unknown.
const (
	ModeIPTables Mode = "iptables"
	ModeNFTables Mode = "nftables"
	ModeIPVS     Mode = "ipvs"
)

// Version is a kube-proxy release, 1.Minor.Patch. The zero Version is unknown.
type Version struct{ Minor, Patch int }

// Before reports whether the version is known, and older than another.
func (v Version) Before(minor, patch int) bool {
	return v != Version{} && (v.Minor < minor || v.Minor == minor && v.Patch < patch)
}

// DetectLocal is how kube-proxy recognises traffic from pods.
type DetectLocal string

// The ways to recognise pods.
const (
	DetectClusterCIDR     DetectLocal = "ClusterCIDR"
	DetectNodeCIDR        DetectLocal = "NodeCIDR"
	DetectBridge          DetectLocal = "BridgeInterface"
	DetectInterfacePrefix DetectLocal = "InterfaceNamePrefix"
)

// Proxy is what is known of the running kube-proxy. Any part may be unknown.
type Proxy struct {
	Version Version
	Mode    Mode
	Config  *ProxyConfig
}

// ProxyConfig is the part of kube-proxy's configuration that decides its rules.
type ProxyConfig struct {
	// NodeName is the hostname override, if any.
	NodeName string
	// SyncPeriod is that of the active mode.
	SyncPeriod   time.Duration
	DetectLocal  DetectLocal
	ClusterCIDRs []netip.Prefix
	// PodInterface is the bridge's name, or the prefix of the names, by which DetectLocal recognises pods.
	PodInterface string
	// MasqueradeAll is that of the active mode.
	MasqueradeAll bool
	// BindAddress is zero unless it names one address, which then replaces the node's in some versions.
	BindAddress netip.Addr
	// NodePortCIDRs and NodePortPrimary hold nodePortAddresses. The keyword
	// "all" appears as the two /0 prefixes, and "localhost" as the loopback ones.
	NodePortCIDRs   []netip.Prefix
	NodePortPrimary bool
	// NoLocalhostNodePorts is set when iptables.localhostNodePorts is false.
	NoLocalhostNodePorts bool
	ExcludeCIDRs         []netip.Prefix
	// MinSyncPeriod is that of the active mode.
	MinSyncPeriod time.Duration
	// MasqueradeBit is that of iptables and IPVS mode, and NFTablesMasqueradeBit that of nftables mode. Either may be nil.
	MasqueradeBit, NFTablesMasqueradeBit *int
	// Scheduler and StrictARP are IPVS mode's. TCPBeLiberal is conntrack's.
	Scheduler               string
	StrictARP, TCPBeLiberal bool
	// FeatureGates holds the gates whose state is known. Any other has its default.
	FeatureGates map[string]bool
}
