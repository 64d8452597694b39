//go:build cluster

package shiptest

import (
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/kubelets"
	"proxyhealth_exporter/internal/node/inet"
)

// shop is a cluster with testdata/shop.yaml.
type shop struct {
	cluster
	near, far *kubelets.Node
}

// checkTraceFromPod holds each conclusion to a real connection from the same pod.
func (c cluster) checkTraceFromPod(t *testing.T) {
	c.sh(t, "kubectl apply -f testdata/shop.yaml\n"+
		"kubectl -n shop create role pods --verb=get --resource=pods\n"+
		"kubectl -n shop create rolebinding pods --role=pods --user=from-pod\n"+
		"kubectl -n shop wait --for=condition=Ready pods --all")
	s := shop{c, c.Nodes[0], c.Nodes[1]}
	c.Eventually(t, func() error { // without a connection, whose answer would keep a peer from being silent
		_, err := c.try(t, s.near.Namespace, "ip6tables-nft-save | grep -cE 'shop/(cart|pay|edge).* -j DNAT' | grep -x 3")
		return err
	})
	step(t, "the network between them", s.checkNetwork)
	step(t, "rules at either end", s.checkRules)
	step(t, "an overlay's port", s.checkOverlay)
	step(t, "no exporter", s.checkWithoutExporter)
	c.sh(t, "kubectl -n shop delete pods,services --all")
}

func (s shop) podIP(t *testing.T, name string, f inet.Family) netip.Addr {
	t.Helper()
	return netip.MustParseAddr(s.pods(t, "shop", "fieldSelector=metadata.name="+name)[0].Status.PodIPs[f].IP)
}

// works makes a real connection.
func (s shop) works(t *testing.T, pod, service string, f inet.Family) bool {
	t.Helper()
	var svc corev1.Service
	must(t, s.Request(http.MethodGet, "/api/v1/namespaces/shop/services/"+service, nil, &svc))
	ip := svc.Spec.ClusterIPs[slices.Index(svc.Spec.IPFamilies, corev1.IPFamily(f.String()))]
	_, err := s.try(t, s.Namespace, fmt.Sprintf("kubectl -n shop exec %s -- /busybox timeout 1 /busybox wget -qO- 'http://%s/hostname'",
		pod, netip.AddrPortFrom(netip.MustParseAddr(ip), lab.Port)))
	return err == nil
}

// trace runs the command with the least rights, and wants some words in its conclusion.
func (s shop) trace(t *testing.T, pod, service string, code int, words ...string) string {
	t.Helper()
	out := s.expect(t, fmt.Sprintf("kubectl proxyhealth trace --from-pod shop/%s --to shop/%s --as=from-pod", pod, service), code)
	t.Log(out)
	_, conclusion, _ := strings.Cut(out, "\nConclusion: ")
	for _, word := range words {
		if !strings.Contains(conclusion, word) {
			t.Errorf("from %s to %s, the conclusion lacks %q", pod, service, word)
		}
	}
	return out
}

func (s shop) checkNetwork(t *testing.T) {
	s.Run(t, "nft", fmt.Sprintf("add table bridge cloud; add chain bridge cloud forward { type filter hook forward priority 0; }; "+
		"add rule bridge cloud forward ip6 daddr %v/64 drop", s.podIP(t, "cart-1", inet.IPv6)))
	s.Eventually(t, func() error {
		if s.works(t, "web-1", "cart", inet.IPv6) || s.works(t, "web-1", "pay", inet.IPv6) {
			t.Fatal("the fault does not break connections")
		}
		_, err := s.try(t, s.Namespace, "kubectl proxyhealth status --as=status | grep 'silent peers IPv6:node-2'")
		return err
	})
	if !s.works(t, "web-1", "cart", inet.IPv4) {
		t.Error("the fault breaks IPv4")
	}
	t.Log(s.expect(t, "kubectl proxyhealth status --as=status", 0, "The evidence points at:", "1 node finds it silent"))
	t.Log(s.expect(t, "kubectl proxyhealth status --service shop/cart --as=service", 1,
		"(pod cart-1 on node-2)", "shop/cart on 2 nodes: 1 unanswered, 1 fine."))
	s.expect(t, "kubectl proxyhealth status --service shop/edge --as=service", 0, "2 fine")
	s.expect(t, "kubectl proxyhealth status --service shop/crat --as=service", 2, "misspelt")
	t.Log(s.expect(t, "kubectl proxyhealth explain node-1 --as=explain", 0, "Silent peer: node-2", "Unanswered: ", "shop/pay"))
	if out := s.trace(t, "web-1", "cart", 1, "IPv6", "both nodes would pass it, yet it goes unanswered", "from this pod",
		"look at the network between them, or at the pod"); !strings.Contains(out, "both nodes would pass it, and it is answered") {
		t.Error("IPv4 is not said to work")
	}
	s.trace(t, "web-1", "pay", 1, "yet it goes unanswered")
	s.Run(t, "nft", "delete table bridge cloud")
	s.near.Run(t, "conntrack", "--delete", "--family=ipv6", "--proto=tcp", "--state=SYN_SENT")
}

func (s shop) checkRules(t *testing.T) {
	const (
		v4, v6   = inet.IPv4, inet.IPv6
		atClient = "it is stopped on node-1, the client's node"
		atServer = "it is stopped on node-2, the endpoint's node"
	)
	type rule struct {
		node *kubelets.Node
		text string
	}
	drops := func(n *kubelets.Node, chain string, from netip.Addr) rule {
		return rule{n, fmt.Sprintf("%s -s %v/%d -p tcp -m tcp --dport 8080 -j DROP", chain, from, from.BitLen())}
	}
	masquerade := rule{s.near, "POSTROUTING -t nat -p tcp --dport 8080 -j MASQUERADE"}
	for _, tc := range []struct {
		name, pod, service string
		family             inet.Family
		rules              []rule
		// stops is empty if the connection works. Otherwise the last rule does that.
		stops string
	}{
		{"on the client's node", "web-1", "cart", v6, []rule{drops(s.near, "FORWARD", s.podIP(t, "web-1", v6))}, atClient},
		{"on the endpoint's node", "web-1", "cart", v4, []rule{drops(s.far, "FORWARD", s.podIP(t, "web-1", v4))}, atServer},
		{"masqueraded", "web-1", "cart", v6, []rule{masquerade, drops(s.far, "FORWARD", s.near.IP(v6))}, atServer},
		{"masqueraded past a rule", "web-1", "cart", v4, []rule{masquerade, drops(s.far, "FORWARD", s.podIP(t, "web-1", v4))}, ""},
		{"from the host's network", "agent", "cart", v4, []rule{drops(s.far, "FORWARD", s.near.IP(v4))}, atServer},
		{"to the host's network", "web-1", "edge", v6, []rule{drops(s.far, "INPUT", s.podIP(t, "web-1", v6))}, atServer},
		{"on the host's network at both ends", "agent", "edge", v6, nil, ""},
		{"on one node", "pay-1", "cart", v4, nil, ""},
	} {
		t.Run(tc.name, func(t *testing.T) {
			apply := func(verb string) {
				for _, r := range tc.rules {
					r.node.Run(t, lab.IPTablesNFT.IPTables(tc.family), append([]string{verb}, strings.Fields(r.text)...)...)
				}
				s.near.Run(t, "conntrack", "--flush")
			}
			apply("-I")
			defer apply("-D")
			if s.works(t, tc.pod, tc.service, tc.family) != (tc.stops == "") {
				t.Fatal("the real connection does the opposite")
			}
			if tc.stops == "" {
				s.trace(t, tc.pod, tc.service, 0, "nothing on the nodes stops it, and recent connections were answered")
				return
			}
			out := s.trace(t, tc.pod, tc.service, 1, tc.family.String(), tc.stops, "-A "+tc.rules[len(tc.rules)-1].text)
			_, command, _ := strings.Cut(out, "Each step: ")
			command, _, _ = strings.Cut(command, "\n")
			s.expect(t, command, 1, "IT GOES WRONG HERE")
		})
	}
	s.trace(t, "web-1", "empty", 1, atClient, "no ready endpoint", "REJECT")
	s.expect(t, "kubectl proxyhealth trace --from-pod shop/web-1 --to shop/crat", 2, "misspelt")
	s.expect(t, "kubectl proxyhealth trace --from-pod shop/web-1 --to shop/cart --as=exec", 2, "right to get pods in namespace shop")
}

// checkOverlay sends the pods' IPv4 through VXLAN, as flannel does, and then closes its port on the far node.
func (s shop) checkOverlay(t *testing.T) {
	for i, n := range s.Nodes {
		other := s.Nodes[1-i]
		n.Pipe(t, fmt.Sprintf("link add overlay type vxlan id 1 local %v remote %v dstport 8472\nlink set overlay up\n"+
			"address add 10.244.%d.0/32 dev overlay\nroute add 10.244.%d.0/25 via 10.244.%[4]d.0 dev overlay onlink\n",
			n.IP(inet.IPv4), other.IP(inet.IPv4), 1+i, 2-i), "ip", "-batch", "-")
		defer n.Run(t, "ip", "link", "delete", "overlay")
	}
	if !s.works(t, "web-1", "cart", inet.IPv4) {
		t.Fatal("the overlay does not work")
	}
	s.trace(t, "web-1", "cart", 0)
	const rule = "INPUT -p udp -m udp --dport 8472 -j DROP"
	s.far.Run(t, "iptables-nft", strings.Fields("-I "+rule)...)
	defer s.far.Run(t, "iptables-nft", strings.Fields("-D "+rule)...)
	if s.works(t, "web-1", "cart", inet.IPv4) {
		t.Fatal("the fault does not break connections")
	}
	s.trace(t, "web-1", "cart", 1, "stopped on node-2", "the tunnel overlay", rule)
	s.near.Run(t, "conntrack", "--flush")
}

// checkWithoutExporter keeps the DaemonSet off one node, as a taint or a selector does.
func (s shop) checkWithoutExporter(t *testing.T) {
	s.sh(t, "kubectl label node node-2 eks.amazonaws.com/compute-type=fargate")
	s.Eventually(t, func() error {
		if pods := s.exporterPods(t); len(pods) != 1 {
			return fmt.Errorf("%d exporters run", len(pods))
		}
		return nil
	})
	s.trace(t, "web-1", "cart", 2, "node-1 would pass it, but can't tell on node-2", "no exporter")
	s.expect(t, "kubectl proxyhealth trace --from-pod shop/pay-1 --to shop/cart", 2, "can't trace on node-2", "no exporter")
	s.expect(t, "kubectl proxyhealth status --service shop/edge", 2, "no exporter", "1 unknown, 1 fine")
	s.sh(t, "kubectl label node node-2 eks.amazonaws.com/compute-type-")
	s.awaitHealthy(t)
	s.AwaitDaemonSet(t, name)
}
