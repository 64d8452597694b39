package preflight

import (
	"net/netip"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/snapshot"
)

// These findings are for kernels and versions that the lab can't run. Package e2e has the rest.

func expectKinds(t *testing.T, name any, findings []Finding, want ...Kind) {
	t.Helper()
	var got []Kind
	for _, f := range findings {
		got = append(got, f.Kind)
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%v (-want +got):\n%s", name, diff)
	}
}

func TestKernels(t *testing.T) {
	onlyIPv4, both := []*move{{family: inet.IPv4}}, []*move{{family: inet.IPv4}, {family: inet.IPv6}}
	for release, want := range map[string][]Kind{
		"4.18.0-553.el8_10.x86_64": {OldKernel}, "5.4.0-150-generic": {OldKernel}, "5.12.19": {OldKernel},
		"5.13.0": nil, "5.14.0-427.el9.x86_64": nil, "6.1": nil, "": nil,
	} {
		expectKinds(t, release, kernelFindings(&Node{Details: snapshot.Details{Kernel: release}}, both), want...)
	}
	n := &Node{Details: snapshot.Details{KernelOptions: map[string]bool{"NFT_FIB_IPV4": true, "NFT_FIB_IPV6": false}}}
	expectKinds(t, "IPv4 alone", kernelFindings(n, onlyIPv4))
	expectKinds(t, "both families", kernelFindings(n, both), KernelLacks)
}

func TestVersions(t *testing.T) {
	byPrefix := &service.ProxyConfig{DetectLocal: service.DetectInterfacePrefix}
	for v, want := range map[service.Version][]Kind{
		{Minor: 29, Patch: 4}: {OldProxy, InterfacePrefix}, {Minor: 30}: {GateNeeded, InterfacePrefix},
		{Minor: 33, Patch: 5}: {InterfacePrefix}, {Minor: 33, Patch: 6}: nil,
		{Minor: 34, Patch: 1}: {InterfacePrefix}, {Minor: 34, Patch: 2}: nil, {Minor: 35}: nil,
	} {
		expectKinds(t, v, versionFindings(v, byPrefix), want...)
	}
	if ready := (&Result{Findings: versionFindings(service.Version{}, byPrefix)}).Ready(); ready != nil {
		t.Errorf("with an unknown version, ready is %v", *ready)
	}
}

func TestInvalidPackets(t *testing.T) {
	for _, tc := range []struct {
		kernel  string
		dropped uint64
		liberal bool
		want    []Kind
	}{{"5.15.0", 3, false, []Kind{InvalidPackets}}, {"5.15.0", 0, false, nil}, {"5.15.0", 3, true, nil}, {"6.1.0", 3, false, nil}} {
		n := &Node{Details: snapshot.Details{Kernel: tc.kernel, Counters: map[string]uint64{dataplane.InvalidDropObject: tc.dropped}}}
		expectKinds(t, tc, settingFindings(n, &service.ProxyConfig{TCPBeLiberal: tc.liberal}), tc.want...)
	}
}

func TestOnlySettingsThatDifferAreLost(t *testing.T) {
	config := &service.ProxyConfig{SyncPeriod: 30 * time.Second, MinSyncPeriod: time.Second, MasqueradeBit: new(15), NFTablesMasqueradeBit: new(15)}
	expectKinds(t, "as in nftables mode", settingFindings(&Node{}, config))
	config.SyncPeriod, config.NFTablesMasqueradeBit = time.Minute, nil
	if lost, _ := lostSettings(config); !cmp.Equal(lost, NFTablesSettings{MasqueradeBit: new(15), SyncPeriod: "1m0s"}) {
		t.Errorf("got %+v", lost)
	}
}

func TestNodePortsOnLocalhostByVersion(t *testing.T) {
	loopback := []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8")}
	for _, tc := range []struct {
		minor int
		gates map[string]bool
		want  bool
	}{{36, nil, false}, {37, nil, false}, {37, map[string]bool{localhostGate: true}, true}, {38, nil, true}, {38, map[string]bool{localhostGate: false}, false}} {
		config := &service.ProxyConfig{NodePortCIDRs: loopback, FeatureGates: tc.gates}
		if got := listensOnLocalhost(config, service.Version{Minor: tc.minor}); got != tc.want {
			t.Errorf("%+v: got %v", tc, got)
		}
	}
}
