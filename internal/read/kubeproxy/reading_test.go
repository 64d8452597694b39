package kubeproxy

import (
	"bytes"
	"fmt"
	"io"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
)

func testdata(t testing.TB, name string) []byte {
	t.Helper()
	data, err := os.ReadFile("testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func summary(r Reading) (syncs, failures string) {
	for _, d := range r.Durations {
		syncs += fmt.Sprintf(" %s/%s=%d", d.Family, d.Kind, d.Count)
	}
	for _, f := range r.Failures {
		failures += fmt.Sprintf(" %s/%s=%g", f.Family, f.Kind, f.Value)
	}
	return strings.TrimSpace(syncs), strings.TrimSpace(failures)
}

func TestEachVersion(t *testing.T) {
	const (
		merged      = "unknown/full=4 unknown/partial=4"
		mergedIPT   = "unknown/full=2 unknown/partial=1"
		mergedNFT   = "unknown/any=3 unknown/cleanup=0"
		labelled    = "IPv4/full=1 IPv4/partial=3 IPv6/full=3 IPv6/partial=1"
		labelledIPT = "IPv4/full=0 IPv4/partial=0 IPv6/full=2 IPv6/partial=1"
		labelledNFT = "IPv4/any=0 IPv4/cleanup=0 IPv6/any=3 IPv6/cleanup=0"
	)
	for _, tc := range []struct {
		minor, patch    int
		mode            service.Mode
		syncs, failures string
	}{
		{25, 3, "iptables", "unknown/any=8", "unknown/any=3"},
		{29, 4, "iptables", merged, mergedIPT},
		{30, 3, "iptables", merged, mergedIPT},
		{30, 3, "nftables", "unknown/any=8", "unknown/any=3"},
		{31, 4, "iptables", merged, mergedIPT},
		{31, 4, "nftables", merged, mergedNFT},
		{32, 3, "iptables", merged, mergedIPT},
		{32, 3, "nftables", merged, mergedNFT},
		{33, 4, "iptables", labelled, labelledIPT},
		{33, 4, "nftables", "IPv4/full=1 IPv4/partial=4 IPv6/full=3 IPv6/partial=1", labelledNFT},
		{34, 3, "iptables", labelled, labelledIPT},
		{34, 3, "nftables", labelled, labelledNFT},
	} {
		name := fmt.Sprintf("1.%d-%s", tc.minor, tc.mode)
		t.Run(name, func(t *testing.T) {
			z, err := decodeConfigz(testdata(t, name+".configz"))
			if err != nil {
				t.Fatal(err)
			}
			config, mode := z.config(), z.mode()
			if mode != tc.mode {
				t.Fatalf("mode %q, want %q", mode, tc.mode)
			}
			want := &service.ProxyConfig{
				NodeName: "node-1", SyncPeriod: 45 * time.Second, DetectLocal: service.DetectClusterCIDR,
				ClusterCIDRs:  prefixes("10.244.0.0/16", "fd00:10:244::/56"),
				MinSyncPeriod: 100 * time.Millisecond, MasqueradeBit: new(14), NFTablesMasqueradeBit: new(14),
			}
			switch {
			case tc.minor == 25:
				want.NFTablesMasqueradeBit = nil
			case name == "1.30-nftables":
				want.SyncPeriod, want.FeatureGates = 30*time.Second, map[string]bool{"NFTablesProxyMode": true}
				want.MinSyncPeriod = time.Second
			case mode == service.ModeNFTables:
				want.NodePortCIDRs = prefixes("192.0.2.10/32", "2001:db8::10/128")
			}
			if diff := cmp.Diff(want, config, cmpopts.EquateComparable(netip.Prefix{}, netip.Addr{})); diff != "" {
				t.Errorf("configuration (-want +got):\n%s", diff)
			}

			s, err := parseScrape(bytes.NewReader(testdata(t, name+".metrics")))
			if err != nil {
				t.Fatal(err)
			}
			if got := s.version(); got != (service.Version{Minor: tc.minor, Patch: tc.patch}) {
				t.Errorf("version %v", got)
			}
			r := s.reading(mode)
			if syncs, failures := summary(r); syncs != tc.syncs || failures != tc.failures {
				t.Errorf("syncs %q, want %q\nfailures %q, want %q", syncs, tc.syncs, failures, tc.failures)
			}
			for _, d := range r.Durations {
				if len(d.Buckets) != 7 || d.Buckets[16.384] != d.Count || d.Sum <= 0 {
					t.Errorf("histogram %+v", d)
				}
			}
			v4, v6 := r.Families[inet.IPv4], r.Families[inet.IPv6]
			if tc.minor < 33 {
				if v4 != nil || v6 != nil {
					t.Errorf("invented families: %v, %v", v4, v6)
				}
				return
			}
			if v4.Failures != 0 || v4.LastSynced.Before(v4.LastQueued) || v6.Failures != 3 || !v6.LastSynced.Before(v6.LastQueued) {
				t.Errorf("want IPv4 in sync and IPv6 behind, got %+v and %+v", v4, v6)
			}
		})
	}
}

func prefixes(texts ...string) (out []netip.Prefix) {
	for _, text := range texts {
		out = append(out, netip.MustParsePrefix(text))
	}
	return out
}

func TestDecodeConfigz(t *testing.T) {
	wrap := func(s string) []byte { return []byte(`{"kubeproxy.config.k8s.io":` + s + `}`) }
	for _, tc := range []struct {
		data []byte
		mode service.Mode
		want service.ProxyConfig
	}{
		{testdata(t, "1.36-nftables.configz"), "nftables", service.ProxyConfig{
			NodeName: "node-a", SyncPeriod: 30 * time.Second, DetectLocal: service.DetectClusterCIDR,
			ClusterCIDRs: prefixes("10.244.0.0/14", "fd00:244::/56"), NodePortPrimary: true,
			MinSyncPeriod: time.Second, MasqueradeBit: new(14), NFTablesMasqueradeBit: new(14),
		}},
		{wrap(`{"mode":"ipvs","ipvs":{"scheduler":"lc","strictARP":true},"conntrack":{"tcpBeLiberal":true}}`), "ipvs",
			service.ProxyConfig{DetectLocal: service.DetectClusterCIDR, Scheduler: "lc", StrictARP: true, TCPBeLiberal: true}},
		{wrap(`{"mode":"ipvs","detectLocalMode":"NodeCIDR","ipvs":{"syncPeriod":"1m","excludeCIDRs":["010.1.2.3/8","x"]}}`), "ipvs",
			service.ProxyConfig{SyncPeriod: time.Minute, DetectLocal: service.DetectNodeCIDR, ExcludeCIDRs: prefixes("10.0.0.0/8")}},
		{wrap(`{"HostnameOverride":" Node-B ","IPTables":{"LocalhostNodePorts":false},"NodePortAddresses":["localhost","all"]}`), "iptables",
			service.ProxyConfig{NodeName: "node-b", DetectLocal: service.DetectClusterCIDR, NoLocalhostNodePorts: true,
				NodePortCIDRs: prefixes("127.0.0.0/8", "::1/128", "0.0.0.0/0", "::/0")}},
		{wrap(`{"Mode":"nftables","BindAddress":"192.0.2.7","IPTables":{"MasqueradeAll":true}}`), "nftables",
			service.ProxyConfig{DetectLocal: service.DetectClusterCIDR, BindAddress: netip.MustParseAddr("192.0.2.7")}},
		{wrap(`{"Mode":"ipvs","BindAddress":"::","IPTables":{"MasqueradeAll":true}}`), "ipvs",
			service.ProxyConfig{DetectLocal: service.DetectClusterCIDR, MasqueradeAll: true}},
		{wrap(`{"Linux":{"MasqueradeAll":true},"DetectLocalMode":"BridgeInterface","DetectLocal":{"BridgeInterface":"cni0"}}`), "iptables",
			service.ProxyConfig{DetectLocal: service.DetectBridge, PodInterface: "cni0", MasqueradeAll: true}},
		{wrap(`{"mode":"nftables","nftables":{"masqueradeAll":true},"detectLocalMode":"InterfaceNamePrefix",` +
			`"detectLocal":{"bridgeInterface":"cni0","interfaceNamePrefix":"cali"}}`), "nftables",
			service.ProxyConfig{DetectLocal: service.DetectInterfacePrefix, PodInterface: "cali", MasqueradeAll: true}},
	} {
		z, err := decodeConfigz(tc.data)
		if err != nil {
			t.Fatalf("%.80s: %v", tc.data, err)
		}
		got, mode := z.config(), z.mode()
		if diff := cmp.Diff(&tc.want, got, cmpopts.EquateComparable(netip.Prefix{}, netip.Addr{})); mode != tc.mode || diff != "" {
			t.Errorf("%.80s: mode %q (-want +got):\n%s", tc.data, mode, diff)
		}
	}
	for _, bad := range []string{"", "<html>", "{}", string(wrap("null")), string(wrap(`{"SyncPeriod":"soon"}`))} {
		if _, err := decodeConfigz([]byte(bad)); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}

func TestKnownSeriesStartAtZero(t *testing.T) {
	s, err := parseScrape(strings.NewReader(lastQueued + `{ip_family="IPv6"} 1.7e9` + "\n"))
	if err != nil {
		t.Fatal(err)
	}
	for mode, want := range map[service.Mode]string{
		"iptables": "IPv6/full=0 IPv6/partial=0; IPv6/full=0 IPv6/partial=0",
		"nftables": "IPv6/full=0 IPv6/partial=0; IPv6/any=0 IPv6/cleanup=0",
		"ipvs":     "IPv6/any=0; IPv6/any=0",
	} {
		r := s.reading(mode)
		if syncs, failures := summary(r); syncs+"; "+failures != want || len(r.Durations[0].Buckets) != 7 {
			t.Errorf("%s: %s; %s, want %s", mode, syncs, failures, want)
		}
		if r.Families[inet.IPv4] != nil || *r.Families[inet.IPv6] != (Signals{LastQueued: time.Unix(1.7e9, 0)}) {
			t.Errorf("%s: families %v", mode, r.Families)
		}
	}
}

// k3s serves every component's metrics, which need not even parse.
func TestOtherMetricsAreSkipped(t *testing.T) {
	own := testdata(t, "1.34-iptables.metrics")
	s, err := parseScrape(io.MultiReader(
		strings.NewReader(strings.Repeat("apiserver_request_total{broken 1\n", 100_000)),
		strings.NewReader(strings.Repeat("x", maxLine)+lastQueued+" not a line of its own\n"),
		bytes.NewReader(own)))
	if err != nil || s.value(restoreFailures, "IPv6") != 3 {
		t.Errorf("failures %v, error %v", s.value(restoreFailures, "IPv6"), err)
	}
}

func TestHealthBase(t *testing.T) {
	for _, tc := range []struct{ bind, metrics, want string }{
		{"0.0.0.0:10256", "http://127.0.0.1:10249", "http://127.0.0.1:10256"},
		{"[::]:10256", "http://[::1]:10249", "http://[::1]:10256"},
		{"127.0.0.1:9", "http://192.0.2.10:10249", "http://127.0.0.1:9"},
		{"192.0.2.10:10256", "http://192.0.2.10:10249", "http://192.0.2.10:10256"},
		{"192.0.2.99:10256", "http://127.0.0.1:10249", ""},
		{"example.com:10256", "http://127.0.0.1:10249", ""},
		{"", "http://127.0.0.1:10249", ""},
	} {
		if got := healthBase(tc.bind, tc.metrics); got != tc.want {
			t.Errorf("healthBase(%q, %q) = %q, want %q", tc.bind, tc.metrics, got, tc.want)
		}
	}
}

func FuzzScrape(f *testing.F) {
	f.Add(testdata(f, "1.25-iptables.metrics"))
	f.Add(testdata(f, "1.34-nftables.metrics"))
	f.Fuzz(func(t *testing.T, data []byte) {
		s, err := parseScrape(bytes.NewReader(data))
		if err != nil {
			return
		}
		for _, c := range s.reading(service.ModeIPTables).Failures {
			if !(c.Value >= 0) {
				t.Errorf("counter %+v", c)
			}
		}
	})
}
