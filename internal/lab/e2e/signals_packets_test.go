package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// sendInvalid has the node forward TCP segments with both SYN and FIN, which
// kube-proxy's rules count and drop. Each is 40 bytes in IPv4 and 60 in IPv6.
func (n *signalsNode) sendInvalid(t *testing.T, f inet.Family, count int) {
	t.Helper()
	segment := [20]byte{1: 1, 3: 80, 12: 5 << 4, 13: 0x03}
	must(t, n.Outside.Do(func() error {
		conn, err := net.DialIP("ip:6", nil, &net.IPAddr{IP: lab.EndpointIP(f, 1).AsSlice()})
		if err != nil {
			return err
		}
		defer conn.Close()
		for i := 0; i < count && err == nil; i++ {
			_, err = conn.Write(segment[:])
		}
		return err
	}))
}

func (s *signalsLab) nfacct(t *testing.T) {
	const object = "ct_state_invalid_dropped_pkts"
	for round := 1.0; round <= 2; round++ {
		for _, n := range s.nodes {
			n.sendInvalid(t, inet.IPv4, 3)
			n.sendInvalid(t, inet.IPv6, 5)
		}
		// A sync rewrites the rule, and so zeroes its counter. The last round has none.
		for _, f := range inet.Families() {
			if round == 1 {
				s.move(t, f, 14, 0)
			}
		}
		s.await(t, func(n *signalsNode, m lab.Metrics) error {
			const packets, bytes = "proxyhealth_nfacct_packets_total", "proxyhealth_nfacct_bytes_total"
			if n.version == "1.29" || n.proxy.Backend == lab.NFTables {
				if got := m.Select(packets); len(got) > 0 ||
					m.WantSome("proxyhealth_source_errors_total", "source", "nfacct") == nil {
					return fmt.Errorf("want no nfacct series and no error, got %v", got)
				}
				return nil
			}
			for _, before := range n.base.Select(packets) {
				labels := []string{"counter", string(before.Metric["counter"]), "ip_family",
					string(before.Metric["ip_family"])}
				if m.Value(t, packets, labels...) < float64(before.Value) {
					t.Fatalf("%s: %v fell to %v", n, before, m.Select(packets, labels...))
				}
			}
			n.base = m
			if err := m.Want(8*round, packets, "counter", object); err != nil {
				return err
			}
			total := fmt.Sprintf("pkts = %020.0f, bytes = %020.0f", m.Sum(t, packets, "counter", object),
				m.Sum(t, bytes, "counter", object))
			if kernel := n.Run(t, "nfacct", "get", object); !strings.Contains(kernel, total) {
				return fmt.Errorf("the kernel has %s, the exporter %v", kernel, m.Select(packets))
			}
			if n.proxy.Backend == lab.IPTablesLegacy {
				// Between polls a count can be lost to its family, but never given to the other.
				for _, f := range inet.Families() {
					for _, s := range signalsOf(m, f, "nfacct_packets_total") {
						if float64(s.Value) > pick(f, 3.0, 5.0)*round {
							t.Fatalf("%s: %v", n, m.Select(packets))
						}
					}
				}
				return nil
			}
			return errors.Join(
				signalsIs(3*round, 5*round, "nfacct_packets_total", "counter", object)(n, m),
				signalsIs(3*40*round, 5*60*round, "nfacct_bytes_total", "counter", object)(n, m))
		})
	}
}

// makeFlows sends packets for the conntrack step to find. It comes first,
// because passes over the table are seconds apart.
func (n *signalsNode) makeFlows(t *testing.T) {
	t.Helper()
	n.Sysctl(t, "net/netfilter/nf_conntrack_udp_timeout", "900")
	n.Sysctl(t, "net/netfilter/nf_conntrack_tcp_timeout_time_wait", "900")
	send := func(to netip.AddrPort) {
		conn, err := n.Pod.DialContext(t.Context(), "udp", to.String())
		must(t, err)
		t.Cleanup(func() { conn.Close() }) // so that no later flow has its port
		_, err = conn.Write([]byte("?"))
		must(t, err)
		lab.Eventually(t, func() error {
			port := fmt.Sprintf("sport=%d ", conn.LocalAddr().(*net.UDPAddr).Port)
			flows := n.Run(t, "conntrack", "-L", "-p", "udp", "-d", to.Addr().String())
			if !strings.Contains(flows, port) {
				return fmt.Errorf("no flow to %v in %q", to, flows)
			}
			return nil
		})
	}
	// A rule that is soon gone stands in for the past.
	sendVia := func(f inet.Family, to, replyFrom netip.AddrPort) {
		table := lab.NFTFamily(f) + " past"
		n.Run(t, "nft", fmt.Sprintf("add table %s; add chain %[1]s c { type nat hook prerouting priority -150; }; "+
			"add rule %[1]s c udp dport %d dnat to %s", table, to.Port(), replyFrom))
		send(to)
		n.Run(t, "nft", "delete table "+table)
	}
	n.ServeEndpoints(t, lab.TargetPort)
	for _, f := range inet.Families() {
		dns := n.Frontend(t, "dns", f)
		send(dns)
		send(netip.AddrPortFrom(lab.EndpointIP(f, 99), 53)) // not to a Service
		sendVia(f, dns, netip.AddrPortFrom(lab.EndpointIP(f, 99), lab.TargetPort))
	}
	// One that bypasses DNAT is inserted directly, since nftables mode would now reject its first packet.
	n.Run(t, "conntrack", "-I", "-t", "900", "-p", "udp", "-s", lab.PodIP(inet.IPv6).String(), "--sport", "1",
		"-d", n.Frontend(t, "dns", inet.IPv6).Addr().String(), "--dport", strconv.Itoa(lab.Port))
	_, err := n.Pod.Reach(n.Frontend(t, "web", inet.IPv6), lab.Patience)
	must(t, err)
}

func (s *signalsLab) conntrack(t *testing.T) {
	s.await(t,
		signalsIs(3, 4, "conntrack_entries", "protocol", "udp"),
		signalsIs(1, 2, "conntrack_stale_udp_flows"),
		signalsIs(1, 2, "warnings", "reason", "stale_udp_flows"),
		func(_ *signalsNode, m lab.Metrics) error {
			// The lab's own connections are all IPv4.
			return errors.Join(
				m.WantSome("proxyhealth_conntrack_entries", "ip_family", "IPv4", "protocol", "tcp"),
				m.Want(1, "proxyhealth_conntrack_entries", "ip_family", "IPv6", "protocol", "tcp"))
		})
	for _, n := range s.nodes {
		for _, f := range inet.Families() {
			n.mendStaleFlows(t, f, endpoint(f, 99), pick(f, 1, 2))
		}
	}

	off := s.nodes[0].StartExporter(t, lab.ExporterOptions{Flags: []string{"--no-collector.conntrack"}})
	off.AwaitSynced(t)
	if _, text := off.Get(t, "/metrics"); regexp.MustCompile(`proxyhealth_(conntrack|recent|silent)_`).MatchString(text) {
		t.Error("--no-collector.conntrack left conntrack series")
	}
}
