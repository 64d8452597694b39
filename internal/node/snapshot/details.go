package snapshot

import (
	"net/netip"

	"proxyhealth_exporter/internal/judge/traffic"
	"proxyhealth_exporter/internal/node/inet"
)

// Details is what the verdict doesn't need to know of a node: what its kernel can do, and what is in use. A snapshot
// file holds it as JSON. A part that could not be read is nil, and one that was read and found empty is not.
type Details struct {
	// Kernel is the release. The file has it in its manifest.
	Kernel string `json:"-"`
	// KernelOptions says, for some options of the kernel's configuration, whether it was built with them.
	KernelOptions map[string]bool `json:"kernel_options"`
	// Counters holds the packets of kube-proxy's nfacct objects.
	Counters map[string]uint64 `json:"counters"`
	// Flows counts the connections in conntrack that may have to do with Services. It has no client's address.
	Flows []Flows `json:"flows"`
	// Traffic is what recent connections did, for IPv4 and then IPv6.
	Traffic inet.PerFamily[traffic.Summary] `json:"traffic"`
	// VirtualServers holds those of IPVS. One that goes by a firewall mark is zero.
	VirtualServers []Destination `json:"virtual_servers"`
	// ServiceRanges holds the API's ServiceCIDRs.
	ServiceRanges []netip.Prefix `json:"service_ranges"`
}

// Destination converts to and from a service.Frontend.
type Destination struct {
	Addr     netip.Addr    `json:"address,omitzero"`
	Port     uint16        `json:"port,omitempty"`
	Protocol inet.Protocol `json:"protocol,omitempty"`
}

// Flows is the connections that were made to one destination.
type Flows struct {
	Destination
	// Translated counts those with a DNAT, and Direct those without that were answered.
	Translated int `json:"translated,omitempty"`
	Direct     int `json:"direct,omitempty"`
}
