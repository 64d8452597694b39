package kubeproxy

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	netutils "k8s.io/utils/net"

	"proxyhealth_exporter/internal/judge/service"
)

// configz is the union of the three shapes of /configz: Go's field names until
// 1.30, the same with some fields moved until 1.35, and the public v1alpha1
// since. encoding/json ignores case, which covers the renaming.
type configz struct {
	Mode               string
	HostnameOverride   string
	BindAddress        string
	HealthzBindAddress string
	FeatureGates       map[string]bool
	NodePortAddresses  []string
	DetectLocalMode    string
	ClusterCIDR        string    // except in 1.31 to 1.35
	Conntrack          conntrack // except in 1.31 to 1.35
	// These two are of 1.31 to 1.35.
	periods
	Linux struct {
		MasqueradeAll bool
		Conntrack     conntrack
	}

	DetectLocal struct {
		ClusterCIDRs                         []string // 1.31 to 1.35
		BridgeInterface, InterfaceNamePrefix string
	}
	IPTables struct {
		periods
		MasqueradeAll      bool // for IPVS mode too, as is the bit
		MasqueradeBit      *int
		LocalhostNodePorts *bool
	}
	NFTables struct {
		periods
		MasqueradeAll bool
		MasqueradeBit *int
	}
	IPVS struct {
		periods
		ExcludeCIDRs []string
		Scheduler    string
		StrictARP    bool
	}
}

type (
	periods   struct{ SyncPeriod, MinSyncPeriod duration }
	conntrack struct{ TCPBeLiberal bool }
)

type duration time.Duration

func (d *duration) UnmarshalText(text []byte) error {
	parsed, err := time.ParseDuration(string(text))
	*d = duration(parsed)
	return err
}

// decodeConfigz reads the body of kube-proxy's /configz.
func decodeConfigz(data []byte) (*configz, error) {
	var body struct {
		Config *configz `json:"kubeproxy.config.k8s.io"`
	}
	if err := json.Unmarshal(data, &body); err != nil {
		return nil, fmt.Errorf("parse kube-proxy's configuration: %w", err)
	}
	if body.Config == nil {
		return nil, errors.New("parse kube-proxy's configuration: no kubeproxy.config.k8s.io section")
	}
	return body.Config, nil
}

// mode is unknown if it is one that this package has not heard of.
func (z *configz) mode() service.Mode { return parseMode(cmp.Or(z.Mode, string(service.ModeIPTables))) }

func parseMode(text string) service.Mode {
	switch mode := service.Mode(strings.TrimSpace(text)); mode {
	case service.ModeIPTables, service.ModeNFTables, service.ModeIPVS:
		return mode
	}
	return ""
}

func (z *configz) config() *service.ProxyConfig {
	active := cmp.Or(z.periods, map[service.Mode]periods{
		service.ModeIPTables: z.IPTables.periods,
		service.ModeNFTables: z.NFTables.periods,
		service.ModeIPVS:     z.IPVS.periods,
	}[z.mode()])
	clusterCIDRs := append(strings.Split(z.ClusterCIDR, ","), z.DetectLocal.ClusterCIDRs...)
	c := &service.ProxyConfig{
		NodeName:              strings.ToLower(strings.TrimSpace(z.HostnameOverride)),
		SyncPeriod:            time.Duration(active.SyncPeriod),
		MinSyncPeriod:         time.Duration(active.MinSyncPeriod),
		MasqueradeBit:         z.IPTables.MasqueradeBit,
		NFTablesMasqueradeBit: z.NFTables.MasqueradeBit,
		Scheduler:             z.IPVS.Scheduler,
		StrictARP:             z.IPVS.StrictARP,
		TCPBeLiberal:          z.Conntrack.TCPBeLiberal || z.Linux.Conntrack.TCPBeLiberal,
		DetectLocal:           cmp.Or(service.DetectLocal(z.DetectLocalMode), service.DetectClusterCIDR),
		ClusterCIDRs:          parsePrefixes(clusterCIDRs...),
		NoLocalhostNodePorts:  z.IPTables.LocalhostNodePorts != nil && !*z.IPTables.LocalhostNodePorts,
		ExcludeCIDRs:          parsePrefixes(z.IPVS.ExcludeCIDRs...),
	}
	c.MasqueradeAll = z.Linux.MasqueradeAll || z.IPTables.MasqueradeAll
	if z.mode() == service.ModeNFTables {
		c.MasqueradeAll = z.Linux.MasqueradeAll || z.NFTables.MasqueradeAll
	}
	c.PodInterface = map[service.DetectLocal]string{
		service.DetectBridge:          z.DetectLocal.BridgeInterface,
		service.DetectInterfacePrefix: z.DetectLocal.InterfaceNamePrefix,
	}[c.DetectLocal]
	if addr, ok := netip.AddrFromSlice(netutils.ParseIPSloppy(z.BindAddress)); ok && !addr.Unmap().IsUnspecified() {
		c.BindAddress = addr.Unmap()
	}
	if len(z.FeatureGates) > 0 {
		c.FeatureGates = z.FeatureGates
	}
	for _, text := range z.NodePortAddresses {
		switch text {
		case "primary":
			c.NodePortPrimary = true
		case "all":
			c.NodePortCIDRs = append(c.NodePortCIDRs, parsePrefixes("0.0.0.0/0", "::/0")...)
		case "localhost":
			c.NodePortCIDRs = append(c.NodePortCIDRs, parsePrefixes("127.0.0.0/8", "::1/128")...)
		default:
			c.NodePortCIDRs = append(c.NodePortCIDRs, parsePrefixes(text)...)
		}
	}
	return c
}

// parsePrefixes is as lenient as kube-proxy, which skips what it can't parse.
func parsePrefixes(texts ...string) []netip.Prefix {
	var out []netip.Prefix
	for _, text := range texts {
		if _, network, err := netutils.ParseCIDRSloppy(strings.TrimSpace(text)); err == nil {
			if p, err := netip.ParsePrefix(network.String()); err == nil {
				out = append(out, p)
			}
		}
	}
	return out
}
