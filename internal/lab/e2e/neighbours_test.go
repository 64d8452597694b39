package e2e

import (
	"embed"
	"fmt"
	"maps"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// A neighbour is a program, or several, that leaves rules on a node that works.
type neighbour struct {
	name string
	// files are in testdata/neighbours, and are loaded in order.
	files string
	// routed is set if it gives each pod an interface, where others have a bridge.
	routed bool
	// denies picks the flows that a NetworkPolicy stops.
	denies func(flow) bool
}

func neighbours() []neighbour {
	// The only local endpoint of "internal" is in the first local pod.
	toInternal := func(f flow) bool { return f.service == "internal" && f.origin == fromPod }
	fromClientPod := func(f flow) bool { return f.origin == fromPod }
	return []neighbour{
		{name: "Calico", routed: true, files: "calico.ipset calico.iptables"},
		{name: "Cilium beside kube-proxy", routed: true, files: "cilium.iptables"},
		{name: "kindnet", routed: true, files: "kindnet.iptables"},
		{name: "AWS", routed: true, files: "aws.iptables"},
		{name: "Azure", routed: true, files: "azure.ipset azure.iptables"},
		{name: "firewalld", routed: true, files: "firewalld.nft"},
		{
			name: "NetworkPolicy by interface", routed: true, denies: fromClientPod,
			files: "calico.ipset calico.iptables calico-deny.iptables",
		},
		{
			name: "NetworkPolicy by ipset", routed: true, denies: toInternal,
			files: "azure.ipset azure.iptables azure-deny.ipset",
		},
		{name: "flannel", files: "flannel.iptables"},
		{name: "Docker beside flannel", files: "docker.iptables flannel.iptables"},
		{name: "kube-router", files: "kube-router.ipset kube-router.iptables"},
		{name: "Antrea", files: "antrea.ipset antrea.iptables"},
		{name: "ufw", files: "ufw.iptables ufw-kubernetes.iptables"},
		{name: "Tailscale", files: "tailscale.iptables"},
		{
			name: "NetworkPolicy by address", denies: toInternal,
			files: "kube-router.ipset kube-router.iptables kube-router-deny.iptables",
		},
	}
}

// TestNeighbours loads rules in the shapes of other programs' onto working
// nodes. Real connections must go on as before, and the exporter must have nothing to say.
func TestNeighbours(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, serviceShapes()...)
	runs := map[string]func(*testing.T){}
	layouts := map[string]func(lab.TB, string) *lab.Cluster{"bridged": c.AddWiredNode, "routed": c.AddRoutedNode}
	for _, p := range everyBackend(lab.ProxyOptions{}) {
		for layout, add := range layouts {
			if !lab.Long() && (layout == "routed") != (p.Backend == lab.IPTablesNFT) {
				continue
			}
			name := string(p.Backend) + "-" + layout
			runs[name] = func(t *testing.T) {
				n := startTraffic(t, add(t, name), p, lab.ExporterOptions{StaleAfter: shortStaleAfter})
				testNeighbours(t, n, layout == "routed")
			}
		}
	}
	together(t, runs)
}

func testNeighbours(t *testing.T, n *node, routed bool) {
	var calls inet.PerFamily[*traffic]
	var working inet.PerFamily[outcomes]
	for _, f := range inet.Families() {
		calls[f] = newTraffic(t, n, f)
		working[f] = calls[f].survey(t, calls[f].flows)
		// A firewall may keep the outside from ClusterIPs, and change how a connection fails that must fail anyway.
		maps.DeleteFunc(working[f], func(f flow, o outcome) bool {
			return f.origin == fromOutside && f.kind == toClusterIP ||
				!o.has(string(lab.Answered)) && f.kind != toHealthCheck
		})
	}
	for _, other := range neighbours() {
		if other.routed != routed {
			continue
		}
		t.Run(other.name, func(t *testing.T) {
			for _, f := range inet.Families() {
				t.Cleanup(n.checkpoint(t, f))
				n.install(t, f, strings.Fields(other.files)...)
			}
			loaded := time.Now()
			n.catchUp(t, inet.IPv6)
			for _, f := range inet.Families() {
				other.checkConnections(t, calls[f], working[f])
			}
			group{n}.hold(t, blockDelay-time.Since(loaded), nothingFound(t))
			group{n}.await(t, allClear(t))
		})
	}
}

func (other neighbour) checkConnections(t *testing.T, calls *traffic, working outcomes) {
	t.Helper()
	if other.denies != nil {
		for f := range working {
			if other.denies(f) && calls.answers(t, f) {
				t.Errorf("the policy does not stop %v", f)
			}
		}
		working = maps.Clone(working)
		maps.DeleteFunc(working, func(f flow, _ outcome) bool { return other.denies(f) || f.service == "internal" })
	}
	if changes := calls.changes(t, working, 1); len(changes) > 0 {
		t.Errorf("these rules are not those of a working node:\n%s", strings.Join(changes, "\n"))
	}
}

// expand fills in a family's values for the names in braces. Lines that start with
// "4 " or "6 " are for that family alone.
func expand(f inet.Family, text string) string {
	var kept strings.Builder
	for line := range strings.Lines(text) {
		if !strings.HasPrefix(line, pick(f, "6 ", "4 ")) {
			kept.WriteString(strings.TrimPrefix(line, pick(f, "4 ", "6 ")))
		}
	}
	return strings.NewReplacer(
		"{v}", pick(f, "4", "6"),
		"{ip}", lab.NFTFamily(f),
		"{inet}", pick(f, "inet", "inet6"),
		"{prohibited}", pick(f, "icmp-host-prohibited", "icmp6-adm-prohibited"),
		"{loopback}", pick(f, "127.0.0.0/8", "::1/128"),
		"{multicast}", pick(f, "224.0.0.0/4", "ff00::/8"),
		"{node}", lab.NodeIP(f).String(),
		"{services}", serviceRange(f),
		"{pods}", podRange(f),
		"{node-pods}", lab.NodePodCIDR(f),
		"{client-pod}", lab.PodIP(f).String(),
		"{server-pod}", lab.LocalIP(f, 4).String(),
		"{other-pod}", lab.LocalIP(f, otherPod).String(),
		"{private}", pick(f, "10.0.0.0/8", "fd00::/8"),
		"{peer}", lab.BackendsIP(f).String(),
		"{peer-pods}", pick(f, "10.244.1.0/24", "fd00:10:244:1::/64"),
		"{bridge}", lab.Bridge,
		"{veth}", lab.Veth,
	).Replace(kept.String())
}

// iptablesBackend returns where a program on this node that uses iptables writes.
func (n *node) iptablesBackend() lab.Backend {
	if n.backend == lab.IPTablesLegacy {
		return lab.IPTablesLegacy
	}
	return lab.IPTablesNFT
}

// The virtual machine has no working directory to read them from.
//
//go:embed testdata/neighbours
var neighbourFiles embed.FS

// install loads files from testdata/neighbours, each with the tool that its extension names.
func (n *node) install(t *testing.T, f inet.Family, files ...string) {
	t.Helper()
	for _, name := range files {
		text, err := neighbourFiles.ReadFile("testdata/neighbours/" + name)
		must(t, err)
		switch script := expand(f, string(text)); filepath.Ext(name) {
		case ".ipset":
			_, err = n.Try(script, lab.Tool(t, "ipset"), "restore", "-exist")
		case ".nft":
			err = n.writeTo(lab.NFTables, f, script)
		default:
			err = n.writeTo(n.iptablesBackend(), f, script)
		}
		if err != nil {
			t.Fatal(fmt.Errorf("%s in %v: %w", name, f, err))
		}
	}
}
