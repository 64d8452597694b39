package nftext_test

import (
	"testing"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/gen"
	"proxyhealth_exporter/internal/node/inet"
)

// Every rule that a real kube-proxy writes, for Services with every feature, is worded as its tool words it.
func TestWordsOfKubeProxy(t *testing.T) {
	proxies := []lab.ProxyOptions{{Backend: lab.NFTables}}
	if lab.Long() {
		proxies = nil
		flags := [][]string{
			nil,
			{"--nodeport-addresses=0.0.0.0/0,::/0"},
			{"--masquerade-all", "--nodeport-addresses=192.0.2.0/24,2001:db8::/64"},
			{"--detect-local-mode=BridgeInterface", "--pod-bridge-interface=pod0"},
		}
		for i, version := range lab.ProxyVersions() {
			o := lab.ProxyOptions{Backend: lab.IPTablesNFT, Version: version, Flags: flags[i%len(flags)]}
			proxies = append(proxies, o)
			if version >= "1.30" { // present kernels refuse the rules of 1.29's nftables mode
				o.Backend = lab.NFTables
				proxies = append(proxies, o)
			}
		}
	}
	api := lab.New(t)
	gen.New(gen.Options{Seed: gen.Seed(t), Services: 40, Nodes: []string{lab.NodeName}}).Populate().Run(t, api.API)
	for _, o := range proxies {
		t.Run(string(o.Backend)+o.Version, func(t *testing.T) {
			o.NodeName = lab.NodeName
			c := api.AddNode(t, string(o.Backend)+o.Version)
			proxy := c.StartProxy(t, o)
			for _, f := range inet.Families() {
				proxy.AwaitRule(t, f, map[string]string{"nftables": "dnat to", "iptables": "DNAT"}[o.Backend.Mode()])
			}
			proxy.Kill()
			for _, f := range inet.Families() {
				if o.Backend == lab.NFTables {
					agreeWithNFT(t, c.Namespace, lab.NFTFamily(f), dataplane.ProxyTable)
				} else {
					agreeWithIPTables(t, c.Namespace, f)
				}
			}
		})
	}
}
